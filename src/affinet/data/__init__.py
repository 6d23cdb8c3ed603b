"""Images to train and try things on: a folder of your own, sample digits and rendered pages."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

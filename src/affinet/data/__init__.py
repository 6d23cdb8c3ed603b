"""Images to train and try things on: a folder of your own, sample digits and rendered pages."""

from affinet._lazy import attach_stub

__getattr__, __dir__, __all__ = attach_stub(__name__, __file__)

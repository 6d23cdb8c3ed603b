"""Networks made of equivariant layers. Each is rebuilt by ``type(net)(**net.config)``."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

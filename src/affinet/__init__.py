"""Affine equivariant layers, and canonicalizers that find an image's pose and straighten it."""

import lazy_loader

__version__ = "0.1.0"

# Names load on first use: the kernel's build reads the tables where torch is not installed.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

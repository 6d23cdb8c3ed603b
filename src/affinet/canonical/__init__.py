"""The contract that every canonicalizer follows, and the public names of all the families."""

from affinet._lazy import attach_stub

# The families are built on this package, so their names are imported only when they are used.
__getattr__, __dir__, __all__ = attach_stub(__name__, __file__)

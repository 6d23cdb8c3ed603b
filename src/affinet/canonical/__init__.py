"""The families of canonicalizer, the steps that they are built from, and their view."""

from importlib import import_module

import lazy_loader

_own, __dir__, _names = lazy_loader.attach_stub(__name__, __file__)
__all__ = [*_names, "Canonicalized"]


def __getattr__(name: str) -> type:
    # The wrapper is built on this package, and was released under it too.
    return getattr(import_module("affinet"), name) if name == "Canonicalized" else _own(name)

"""Images to train and try things on: a folder of your own, sample digits and rendered pages."""

from importlib import import_module
from typing import Any

_MODULES = {
    "ImageFolder": "data.folder",
    "render_page": "pages.rendering.pages",
    "sample_digits": "data.sample",
}
__all__ = sorted(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"affinet.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__

"""The contract that every canonicalizer follows, and the public names of all the families."""

from importlib import import_module
from typing import Any

# The families are built on this package, so their names are imported only when they are used.
_HOMES = {
    "canonical.pooling": ("DetPooling", "ModePooling", "Pooled"),
    "canonical.reasons": ("Reason",),
    "canonical.view": ("Estimate", "View"),
    "objects.verification": ("Calibration", "Judge", "Screen"),
    "objects.canonicalizer": ("Canonicalizer",),
    "objects.centring": ("CentreCrop", "Centred", "Whitening"),
    "pages.canonicalizer": ("TiledCanonicalizer",),
    "pages.judge": ("TileJudge",),
    "pages.lines": ("Alignment", "LineAlignment"),
    "pages.tiling": ("Tiling",),
    "parts.canonicalizer": ("ReferenceCanonicalizer",),
    "photos.backbone": ("Backbone",),
    "photos.canonicalizer": ("PhotoCanonicalizer",),
    "photos.head": ("TurnHead",),
}
_MODULES = {name: module for module, names in _HOMES.items() for name in names}
__all__ = sorted(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"affinet.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__

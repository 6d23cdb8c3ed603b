"""Affine equivariant layers, and canonicalizers that find an image's pose and straighten it."""

from importlib import import_module
from typing import Any

__version__ = "0.1.0"

# Names load on first use: the kernel's build reads the tables where torch is not installed.
_HOMES = {
    "GROUPS": "geometry.groups",
    "Group": "geometry.groups",
    "PoseRanges": "geometry.poses",
    "FieldType": "geometry.fields",
    "Transform": "geometry.transform",
    "InvarLayer": "nn.invar_layer",
    "EquivarLayer": "nn.equivar_layer",
    "convert": "models.convert",
    "Canonicalizer": "canonical.canonicalizer",
    "Canonicalized": "canonical.wrapper",
    "Limits": "canonical.limits",
    "View": "canonical.view",
    "load": "zoo.loading",
    "fit": "tasks.fit",
    "evaluate": "tasks.evaluate",
    "export": "tasks.export",
}
_PACKAGES = ("canonical", "models", "nn", "testing")

__all__ = [*_HOMES, *_PACKAGES]


def __getattr__(name: str) -> Any:
    if name in _PACKAGES:
        return import_module(f"affinet.{name}")
    if name in _HOMES:
        return getattr(import_module(f"affinet.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'affinet' has no attribute {name!r}")

"""Affine equivariant layers, and canonicalizers that find an image's pose and straighten it."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from affinet import canonical, models, nn, testing
    from affinet.canonical.canonicalizer import Canonicalizer
    from affinet.canonical.limits import Limits
    from affinet.canonical.view import View
    from affinet.canonical.wrapper import Canonicalized
    from affinet.geometry.fields import FieldType
    from affinet.geometry.groups import GROUPS, Group
    from affinet.geometry.poses import PoseRanges
    from affinet.geometry.transform import Transform
    from affinet.models.convert import convert
    from affinet.nn.equivar_layer import EquivarLayer
    from affinet.nn.invar_layer import InvarLayer
    from affinet.tasks.evaluate import evaluate
    from affinet.tasks.export import export
    from affinet.tasks.fit import fit
    from affinet.tasks.fit_text import fit_text
    from affinet.zoo.loading import load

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
    "fit_text": "tasks.fit_text",
    "evaluate": "tasks.evaluate",
    "export": "tasks.export",
}

__all__ = [
    "GROUPS",
    "Canonicalized",
    "Canonicalizer",
    "EquivarLayer",
    "FieldType",
    "Group",
    "InvarLayer",
    "Limits",
    "PoseRanges",
    "Transform",
    "View",
    "canonical",
    "convert",
    "evaluate",
    "export",
    "fit",
    "fit_text",
    "load",
    "models",
    "nn",
    "testing",
]


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(import_module(f"affinet.{_HOMES[name]}"), name)
    if name in __all__:
        return import_module(f"affinet.{name}")
    raise AttributeError(f"module 'affinet' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]

"""Finding the images and annotations in nested lists, tuples and dicts."""

import copy
from collections.abc import Callable, Mapping, MutableMapping
from dataclasses import fields, is_dataclass, replace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from affinet.geometry.transform_coordinates import map_relative_boxes
from affinet.geometry.transform_inputs import tv_kind

if TYPE_CHECKING:
    from affinet.geometry.transform import Transform

# Maps one tensor, given the dict key it stands under. That is "" in a tuple, and None if the
# tensor stands alone or in a list of one an image, and so is surely meant to be mapped.
Leaf = Callable[["Transform", Tensor, str | None], Tensor]

_KINDS = {"Image": "images", "Video": "images", "Mask": "masks"}
_KINDS |= {"BoundingBoxes": "boxes", "KeyPoints": "points"}
_NAMES = {name: name for name in ("images", "masks", "boxes", "points", "keypoints", "polygons")}
_NAMES |= {"image": "images", "mask": "masks", "bboxes": "boxes", "pred_boxes": "relative"}


def declared_kind(x: Any, key: str | None) -> str | None:
    """What ``x`` is, if its type or its key says."""
    return _KINDS.get(tv_kind(x) or "") or _NAMES.get(key or "")


def entries_of(x: Any) -> dict[Any, Any] | None:
    """The named parts of a dict, dataclass or named tuple, and None for anything else."""
    if isinstance(x, Mapping):
        return dict(x.items())
    if is_dataclass(x) and not isinstance(x, type):
        return {field.name: getattr(x, field.name) for field in fields(x) if field.init}
    return x._asdict() if isinstance(x, tuple) and hasattr(x, "_asdict") else None


def with_entries(x: Any, entries: dict[Any, Any]) -> Any:
    """A copy of ``x``, of the same type, with other values under the same names."""
    if isinstance(x, MutableMapping):
        result = copy.copy(x)
        for key, value in entries.items():
            result[key] = value
        return result
    if isinstance(x, Mapping):
        return entries
    return x._replace(**entries) if isinstance(x, tuple) else replace(x, **entries)  # type: ignore[attr-defined]


def _covers_batch(item: Any, count: int) -> bool:
    """Whether a list's item is a whole batch, as the levels of a feature pyramid are."""
    if isinstance(item, Mapping):
        return "pred_boxes" in item
    return isinstance(item, Tensor) and not tv_kind(item) and item.ndim == 4 and len(item) == count


def _is_per_image(transform: "Transform", items: list | tuple, key: str | None) -> bool:
    if declared_kind(None, key):
        return True
    if isinstance(items, tuple) and not (items and all(isinstance(i, Mapping) for i in items)):
        return False
    if items and all(_covers_batch(item, len(transform)) for item in items):
        return False
    return not key or len(items) == len(transform)


def walk(transform: "Transform", x: Any, leaf: Leaf, key: str | None = None) -> Any:
    """Rebuild ``x`` with ``leaf`` applied to its tensors, each with its own image's transform."""
    if isinstance(x, Tensor):
        return leaf(transform, x, key)
    if (entries := entries_of(x)) is not None:
        # Hugging Face's detectors take targets in the units in which they answer.
        names = {"boxes": "pred_boxes"} if "class_labels" in entries else {}
        return with_entries(
            x, {k: walk(transform, v, leaf, names.get(k, str(k))) for k, v in entries.items()}
        )
    if isinstance(x, list | tuple):
        if _is_per_image(transform, x, key):
            pairs = zip(transform._for_each(x), x, strict=True)
            return type(x)(walk(one, item, leaf, key) for one, item in pairs)
        return type(x)(walk(transform, item, leaf, key or "") for item in x)
    is_picture = hasattr(x, "__array_interface__") and getattr(x, "ndim", 2) >= 2
    if x is not None and (key is None or declared_kind(x, key) or is_picture):
        where = f" under {key!r}" if key else ""
        raise TypeError(
            f"expected tensors, or lists, tuples and dicts of them, got {type(x).__name__}{where}; "
            "convert it with torch.as_tensor"
        )
    return x


def coordinate_kind(x: Tensor, key: str | None) -> str | None:
    """Whether a tensor that is neither named nor on the grid holds points or boxes."""
    # Beside other things, a table of two or four columns is as likely to be class scores.
    if key or x.ndim < (1 if key is None else 3):
        return None
    return {2: "points", 4: "boxes"}.get(int(x.shape[-1]))


def _grid_kind(transform: "Transform", x: Tensor) -> str | None:
    if tuple(x.shape[-2:]) != transform.input_size:
        return None
    if x.dtype == torch.uint8 and (x.ndim == 2 or (x.ndim == 3 and len(x) == len(transform))):
        raise ValueError(
            f"uint8 of shape {tuple(x.shape)} could be grey images or label masks; "
            'call transform.images or transform.masks, or name it, as in {"masks": x}'
        )
    return "images" if x.is_floating_point() or x.dtype == torch.uint8 else "masks"


def map_kind(transform: "Transform", x: Tensor, kind: str) -> Tensor:
    if kind == "relative":
        return map_relative_boxes(transform, x)
    if kind == "keypoints":  # as torchvision's detectors count them, like their boxes
        return transform.points(x, origin="corner")
    return getattr(transform, kind)(x)


def map_tensor(transform: "Transform", x: Tensor, key: str | None) -> Tensor:
    kind = declared_kind(x, key) or _grid_kind(transform, x) or coordinate_kind(x, key)
    if kind is not None:
        return map_kind(transform, x, kind)
    if key is None or (not key and x.ndim > 1):
        raise ValueError(
            f"expected images or masks of size {transform.input_size}, (..., 2) points or "
            f"(..., 4) boxes, got shape {tuple(x.shape)}; in a dict, names say what is what"
        )
    return x

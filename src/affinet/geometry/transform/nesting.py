"""Finding the images and annotations in nested lists, tuples and dicts."""

import copy
from collections.abc import Callable, Mapping, MutableMapping
from dataclasses import fields, is_dataclass, replace
from typing import Any

from torch import Tensor

from affinet.geometry.transform.inputs import tv_kind

# Maps one tensor, given the dict key it stands under. That is "" in a tuple, and None if the
# tensor stands alone or in a list of one an image, and so is surely meant to be mapped.
Leaf = Callable[[Any, Tensor, str | None], Tensor]

_KINDS = {"Image": "images", "Video": "images", "Mask": "masks"}
_KINDS |= {"BoundingBoxes": "boxes", "KeyPoints": "keypoints"}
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


def _is_per_image(transform: Any, items: list | tuple, key: str | None) -> bool:
    if declared_kind(None, key):
        return True
    if isinstance(items, tuple) and not (items and all(isinstance(i, Mapping) for i in items)):
        return False
    if items and all(_covers_batch(item, len(transform)) for item in items):
        return False
    return not key or len(items) == len(transform)


def walk(transform: Any, x: Any, leaf: Leaf, key: str | None = None) -> Any:
    """Rebuild ``x`` with ``leaf`` applied to its tensors, each with its own image's transform."""
    if isinstance(x, Tensor):
        return transform._each(x, leaf, key)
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

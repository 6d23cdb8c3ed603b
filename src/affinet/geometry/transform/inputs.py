"""Finds and checks the tensors that a Transform is given, in nested lists, tuples and dicts."""

import copy
import re
import sys
import warnings
from collections.abc import Callable, Container, Iterator, Mapping, MutableMapping
from dataclasses import dataclass, fields, is_dataclass, replace
from numbers import Real
from typing import Any

import torch
from torch import Tensor

_TV_KINDS = ("Image", "Video", "Mask", "BoundingBoxes", "KeyPoints")


@dataclass(frozen=True, eq=False)
class Maps:
    """The fields of a ``Transform``. They are declared here to avoid an import cycle."""

    matrix: Tensor
    input_size: tuple[int, int]
    output_size: tuple[int, int]


def tv_kind(x: Any) -> str | None:
    """Return the name of the tv_tensor class of ``x``, if it has one."""
    # A caller with a tv_tensor has already imported torchvision, so it is never imported here.
    module = sys.modules.get("torchvision.tv_tensors")
    return next((kind for kind in _TV_KINDS if isinstance(x, getattr(module, kind, ()))), None)


def plain(x: Any, what: str) -> Tensor:
    if not isinstance(x, Tensor):
        raise TypeError(
            f"{what} must be a tensor, or a list with one for each image, got "
            f"{type(x).__name__}; torch.as_tensor converts arrays and nested numbers"
        )
    return x.as_subclass(Tensor) if tv_kind(x) else x


def rewrap(result: Tensor, like: Tensor, transform: Maps) -> Tensor:
    """Give ``result`` the tv_tensor type of ``like``, on the output's canvas."""
    if tv_kind(like) is None:
        return result
    canvas = {"canvas_size": transform.output_size} if hasattr(like, "canvas_size") else {}
    return sys.modules["torchvision.tv_tensors"].wrap(result, like=like, **canvas)


def check_batch(transform: Maps, x: Tensor, item_dims: int, what: str) -> None:
    """Raise unless ``x`` has a batch axis before its last ``item_dims`` axes, or needs none."""
    count, kind = transform.matrix.shape[0], tv_kind(x)
    item_dims = {"Image": 3, "Video": 4, "BoundingBoxes": x.ndim, "KeyPoints": x.ndim}.get(
        kind or "", item_dims
    )
    if not ((x.ndim > item_dims and x.shape[0] == count) or count == 1):
        raise ValueError(
            f"this transform holds {count} maps, so {what} need a batch axis of {count}, or a "
            f"list of {count} items; got {kind or 'a tensor'} of shape {tuple(x.shape)}. "
            "For one image's use transform[i]"
        )
    canvas = getattr(x, "canvas_size", None)
    if canvas is not None and tuple(canvas) != transform.input_size:
        raise ValueError(
            f"this transform starts from size {transform.input_size}, but the {kind} have "
            f"canvas_size {tuple(canvas)}; to map from its output use transform.inverse()"
        )


# A Leaf maps one tensor, given its dict key. The key is "" inside a tuple. It is None if the tensor
# stands alone or in a per-image list, in which case it must be mapped.
Leaf = Callable[[Any, Tensor, str | None], Tensor]

_KINDS = {"Image": "images", "Video": "images", "Mask": "masks"}
_KINDS |= {"BoundingBoxes": "boxes", "KeyPoints": "keypoints"}
_NAMES = {name: name for name in ("images", "masks", "boxes", "points", "keypoints", "polygons")}
_NAMES |= {"image": "images", "mask": "masks", "bboxes": "boxes", "pred_boxes": "relative"}


def declared_kind(x: Any, key: str | None) -> str | None:
    """Return the kind of data that ``x`` holds, if its type or its key declares one."""
    return _KINDS.get(tv_kind(x) or "") or _NAMES.get(key or "")


def entries_of(x: Any) -> dict[Any, Any] | None:
    """Return the entries of a dict, dataclass or named tuple, or ``None`` for anything else."""
    if isinstance(x, Mapping):
        return dict(x.items())
    if is_dataclass(x) and not isinstance(x, type):
        return {field.name: getattr(x, field.name) for field in fields(x) if field.init}
    return x._asdict() if isinstance(x, tuple) and hasattr(x, "_asdict") else None


def with_entries(x: Any, entries: dict[Any, Any]) -> Any:
    """Return a copy of ``x``, of the same type, with these values under the same names."""
    if isinstance(x, MutableMapping):
        result = copy.copy(x)
        for key, value in entries.items():
            result[key] = value
        return result
    if isinstance(x, Mapping):
        return entries
    return x._replace(**entries) if isinstance(x, tuple) else replace(x, **entries)  # type: ignore[attr-defined]


def _covers_batch(item: Any, count: int) -> bool:
    """Return whether a list's item is a whole batch, as the levels of a feature pyramid are."""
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
        # Hugging Face's detectors take targets in the same units as their predictions.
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
    """Guess whether a tensor that is neither named nor on the grid holds points or boxes."""
    # Next to other tensors, a table of two or four columns may just as well be class scores.
    if key or x.ndim < (1 if key is None else 3):
        return None
    return {2: "points", 4: "boxes"}.get(int(x.shape[-1]))


_COORDINATE_WORDS = re.compile(
    r"(b?box|(key|land)?(point|mark)|kpt?|pt|corner|poly(gon)?|quad|coord(inate)?|joint|contour"
    r"|cent(er|re|roid)|vert(ex|ic)|rect|det(ection)?|xy(xy|wh)?n?|cxcywh)(e?s)?"
)
# The last four words mark internal outputs of Hugging Face's detectors.
_OTHER_WORDS = re.compile(
    r"(score|conf(idence)?|prob|logit|label|class|id|vis(ible|ibility)?|loss|num|count|weight"
    r"|feature|embedding|name|enc|init|intermediate|reference)(e?s)?"
)


def _looks_like_coordinates(key: str) -> bool:
    words = [word.lower() for word in re.findall(r"[A-Z]+[a-z]*|[a-z]+", key)]
    return any(map(_COORDINATE_WORDS.fullmatch, words)) and not any(
        map(_OTHER_WORDS.fullmatch, words)
    )


def _unmapped_keys(before: Any, after: Any, key: str) -> Iterator[str]:
    if (entries := entries_of(before)) is not None:
        moved = entries_of(after) or {}
        for name, value in entries.items():
            yield from _unmapped_keys(value, moved.get(name), str(name))
    elif isinstance(before, list | tuple):
        if len(before) > 1 and isinstance(before[0], Real):
            yield key
        elif isinstance(after, list | tuple):
            for pair in zip(before, after, strict=True):
                yield from _unmapped_keys(*pair, key)
    elif before is after and getattr(before, "ndim", 0) > 0 and before.shape[-1] > 1:
        yield key


def warn_of_unmapped(before: Any, after: Any, known: Container, frame: str, advice: str) -> None:
    """Warn about entries that look like coordinates but were not mapped, as their key is unknown.

    ``advice`` ends the message, and may contain ``{key}``.
    """
    if torch.compiler.is_compiling():
        return
    for key in dict.fromkeys(_unmapped_keys(before, after, "")):
        if key not in known and _looks_like_coordinates(key):
            warnings.warn(
                f"{key!r} looks like coordinates, but was left in the {frame}'s frame. "
                + advice.format(key=key),
                stacklevel=4,
            )

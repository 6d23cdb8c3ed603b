"""Applies a Transform to points, polygons, boxes, and tables whose columns the user names."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from affinet._extras import require
from affinet.geometry.canvas import rectangle
from affinet.geometry.homographies import map_point, project_near_side
from affinet.geometry.transform.inputs import Maps, check_batch, plain, rewrap, tv_kind

# The coordinate of the top-left pixel's centre.
_ORIGINS = {"centre": 0.0, "center": 0.0, "corner": 0.5}
_AXIS_ALIGNED_FORMATS = ("xyxy", "xywh", "cxcywh")
_NEAR_HORIZON = 1e-3  # A box that crosses the horizon is cut this near to it.


def _read(transform: Maps, x: Tensor, what: str) -> Tensor:
    data = plain(x, what)
    check_batch(transform, x, 1, what)
    return data.to(torch.promote_types(data.dtype, transform.matrix.dtype))


def _finish(transform: Maps, result: Tensor, x: Tensor) -> Tensor:
    # Integer coordinates are returned as floats, since rounding would move them.
    return rewrap(result.to(x.dtype) if x.is_floating_point() else result, x, transform)


def _matrix_for(transform: Maps, rows: Tensor) -> Tensor:
    """Return the matrices, shaped to broadcast over all but the last axis of ``rows``."""
    matrix = transform.matrix.to(rows)
    return matrix[0] if rows.ndim == 1 else matrix[:, *[None] * (rows.ndim - 2)]


def _move(transform: Maps, points: Tensor, origin: str) -> Tensor:
    if origin not in _ORIGINS:
        raise ValueError(f'origin must be "centre" or "corner", got {origin!r}')
    matrix, offset = _matrix_for(transform, points), _ORIGINS[origin]
    return map_point(matrix, points - offset) + offset


def map_points(transform: Maps, x: Tensor, origin: str | None) -> Tensor:
    points = _read(transform, x, "points")
    if points.shape[-1:] not in ((2,), (3,)):
        raise ValueError(
            f"points must end in (x, y) or (x, y, visibility), got shape {tuple(x.shape)}"
        )
    if origin is None:
        origin = "corner" if tv_kind(x) == "KeyPoints" else "centre"
    moved = _move(transform, points[..., :2], origin)
    return _finish(transform, torch.cat([moved, points[..., 2:]], -1), x)


def map_polygons(transform: Maps, x: Tensor, origin: str | None) -> Tensor:
    if plain(x, "polygons").ndim != 1:
        return map_points(transform, x, origin)
    if len(x) % 2 or len(transform.matrix) != 1:
        raise ValueError(
            f"a flat polygon is (x1, y1, x2, y2, ...) in one image, got {len(x)} numbers for "
            f"{len(transform.matrix)} images; give each image a list of its polygons"
        )
    return map_points(transform, x.reshape(-1, 2), origin).flatten()


def _axis_aligned_boxes(transform: Maps, boxes: Tensor, format: str, clip: bool) -> Tensor:
    first, second = boxes[..., :2], boxes[..., 2:]
    extent = second - first if format == "xyxy" else second
    centre = (first if format == "cxcywh" else first + extent / 2) - 0.5
    matrix, corners = _matrix_for(transform, boxes), rectangle(centre, extent)
    corners = project_near_side(matrix, corners, centre, _NEAR_HORIZON) + 0.5
    low, high = corners.amin(-2), corners.amax(-2)
    if clip:
        sides = torch.stack([boxes.new_full((), side) for side in transform.output_size[::-1]])
        low, high = (torch.minimum(corner.clamp_min(0), sides) for corner in (low, high))
    if format == "xyxy":
        return torch.cat([low, high], -1)
    return torch.cat([low if format == "xywh" else (low + high) / 2, high - low], -1)


def _rotated_boxes(transform: Maps, boxes: Tensor, like: Any, clip: bool) -> Tensor:
    """Return the rectangle around each mapped box that keeps the direction of its first edge."""
    functional = require("torchvision.transforms.v2.functional", "vision")
    eight = type(like.format).XYXYXYXY
    corners = functional.convert_bounding_box_format(boxes, like.format, eight).unflatten(
        -1, (4, 2)
    )
    corners = _move(transform, corners, "corner")
    edge = corners[:, 1] - corners[:, 0]
    angle = torch.atan2(edge[:, 1], edge[:, 0])
    along = torch.stack([angle.cos(), angle.sin()], -1)[:, None]
    across = torch.stack([-angle.sin(), angle.cos()], -1)[:, None]
    left, right = (corners * along).sum(-1).aminmax(dim=-1)
    top, bottom = (corners * across).sum(-1).aminmax(dim=-1)
    us, vs = (
        torch.stack([left, right, right, left], -1),
        torch.stack([top, top, bottom, bottom], -1),
    )
    rectangles = (us[..., None] * along + vs[..., None] * across).flatten(1)
    rectangles = functional.convert_bounding_box_format(rectangles, eight, like.format)
    mode = "hard" if clip else like.clamping_mode
    return functional.clamp_bounding_boxes(rectangles, like.format, transform.output_size, mode)


def map_boxes(transform: Maps, x: Any, format: str, clip: bool) -> Tensor:
    boxes = _read(transform, x, "boxes")
    if tv_kind(x) == "BoundingBoxes":
        format = x.format.name.lower()
        if format not in _AXIS_ALIGNED_FORMATS:
            return _finish(transform, _rotated_boxes(transform, boxes, x, clip), x)
        clip = clip or x.clamping_mode is not None
    if format not in _AXIS_ALIGNED_FORMATS:
        raise ValueError(
            f"format must be one of {', '.join(_AXIS_ALIGNED_FORMATS)}, got {format!r}; "
            "pass rotated boxes as torchvision's BoundingBoxes, or their corners as polygons"
        )
    if boxes.shape[-1:] != (4,):
        raise ValueError(f"{format} boxes must end in an axis of 4, got shape {tuple(x.shape)}")
    return _finish(transform, _axis_aligned_boxes(transform, boxes, format, clip), x)


def map_relative_boxes(transform: Maps, x: Tensor) -> Tensor:
    """Map boxes in Hugging Face's detector format: (cx, cy, w, h) as shares of the sides."""
    boxes = _read(transform, x, "boxes")
    before, after = (
        torch.stack([boxes.new_full((), side) for side in size[::-1] * 2])
        for size in (transform.input_size, transform.output_size)
    )
    return _finish(transform, map_boxes(transform, boxes * before, "cxcywh", True) / after, x)


_COORDINATE_WIDTHS = {"xyxy": 4, "xywh": 4, "cxcywh": 4, "xy": 2}
_WIDTHS = _COORDINATE_WIDTHS | {f"{word}n": width for word, width in _COORDINATE_WIDTHS.items()}
_WIDTHS |= {"score": 1, "label": 1, "_": 1}


@dataclass(frozen=True)
class Layout:
    """Names the columns of a table's last axis. If ``open`` is set, more columns may follow."""

    words: tuple[str, ...]
    open: bool

    def __str__(self) -> str:
        return " ".join(self.words + ("...",) * self.open)

    @property
    def width(self) -> int:
        return sum(_WIDTHS[word] for word in self.words)

    @property
    def box_word(self) -> str | None:
        return next((word for word in self.words if _WIDTHS[word] == 4), None)

    def columns(self, word: str) -> slice:
        start = sum(_WIDTHS[before] for before in self.words[: self.words.index(word)])
        return slice(start, start + _WIDTHS[word])

    def fits(self, x: Tensor) -> bool:
        return x.ndim > 0 and (
            x.shape[-1] >= self.width if self.open else x.shape[-1] == self.width
        )


Layouts = dict[str | None, Layout]
"""Layouts by dict key. The key ``None`` applies to tensors that have no name."""


def _parsed(text: Any) -> Layout:
    if isinstance(text, Layout):
        return text
    words = text.split() if isinstance(text, str) else []
    is_open = words[-1:] == ["..."]
    if not words or any(word not in _WIDTHS for word in words[: len(words) - is_open]):
        raise ValueError(
            f'a layout names columns, as "xyxy score label" does, with the words '
            f'{", ".join(_WIDTHS)} and a last "..."; got {text!r}'
        )
    return Layout(tuple(words[: len(words) - is_open]), is_open)


def as_layouts(layout: str | Mapping[Any, Any] | None) -> Layouts:
    if isinstance(layout, Mapping):
        return {key if key is None else str(key): _parsed(text) for key, text in layout.items()}
    return {} if layout is None else {None: _parsed(layout)}


def layout_for(layouts: Layouts, x: Tensor, key: str | None) -> Layout | None:
    layout = None if tv_kind(x) else layouts.get(key or None)
    # A tuple may hold other tensors as well as the table.
    is_other = key == "" and layout is not None and not (x.ndim in (2, 3) and layout.fits(x))
    return None if is_other else layout


def _map_columns(transform: Maps, x: Tensor, word: str, clip: bool) -> Tensor:
    if word.endswith("n"):
        before, after = (
            torch.stack([x.new_full((), side) for side in size[::-1] * (_WIDTHS[word] // 2)])
            for size in (transform.input_size, transform.output_size)
        )
        return _map_columns(transform, x * before, word[:-1], clip) / after
    if word == "xy":
        return map_points(transform, x, "corner")
    return map_boxes(transform, x, word, clip) if word in _COORDINATE_WIDTHS else x


def map_table(transform: Maps, x: Tensor, layout: Layout, clip: bool) -> Tensor:
    if not layout.words:
        return x
    if not layout.fits(x):
        raise ValueError(
            f'the layout "{layout}" needs a last axis of {layout.width}{" or more" * layout.open}, '
            f"got shape {tuple(x.shape)}. If the rows come last, pass x.mT"
        )
    # An (N, 6) table must not be read as one row per image when N equals the batch size.
    check_batch(transform, x, 2, "tables")
    x = x if x.is_floating_point() else x.to(transform.matrix.dtype)
    widths = [_WIDTHS[word] for word in layout.words]
    *parts, rest = x.split([*widths, x.shape[-1] - layout.width], -1)
    pairs = zip(parts, layout.words, strict=True)
    return torch.cat([*(_map_columns(transform, *pair, clip) for pair in pairs), rest], -1)

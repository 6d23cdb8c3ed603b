"""Telling a model's maps and coordinates from its scores, and taking them back to the input."""

from typing import Any

import torch
from torch import Tensor

from affinet.geometry.devices import on_device
from affinet.geometry.fields import FieldType, as_field_type
from affinet.geometry.matrices import affine
from affinet.geometry.transform import Transform
from affinet.geometry.transform.coordinates import Layouts, layout_for, map_table
from affinet.geometry.transform.grids import mix_components
from affinet.geometry.transform.inputs import (
    coordinate_kind,
    declared_kind,
    plain,
    rewrap,
    tv_kind,
    walk,
    warn_of_unmapped,
)
from affinet.geometry.transform.transform import map_kind

# Keys under which torchvision's and Hugging Face's models give maps.
_MAP_KEYS = (None, "", "out", "aux", "logits", "depth", "predicted_depth", "segmentation")
LAYOUT_ADVICE = (
    'Name its columns, as in layout={{"{key}": "xy"}}, or pass layout={{"{key}": "..."}} to keep it'
)


def _is_map(x: Tensor, key: str | None, size: tuple[int, int]) -> bool:
    if x.ndim < 2 or "attention" in (key or ""):
        return False
    (h, w), (height, width) = x.shape[-2:], size
    if (h, w) == size:
        return True
    # A stride rounds each side by less than a pixel.
    in_proportion = (h - 1) * width < (w + 1) * height and (w - 1) * height < (h + 1) * width
    if x.ndim > 3:
        return in_proportion or (key in _MAP_KEYS and w not in (2, 4))
    # With no channel axis, it may well be tokens, class scores or coordinates.
    if key not in _MAP_KEYS or key == "logits" or (key == "" and x.ndim == 2):
        return False
    return in_proportion and not (x.is_floating_point() and w in (2, 4))


def _resize(source: tuple[int, int], target: tuple[int, int], like: Tensor) -> Transform:
    """The map that lays one grid's outer edges on another's."""
    zoom = torch.stack([like.new_full((), target[axis] / source[axis]) for axis in (1, 0)])
    eye = torch.eye(2, dtype=like.dtype, device=like.device)
    return Transform(affine(eye * zoom, (zoom - 1) / 2), source, target)


def _restore_map(back: Transform, x: Tensor, labels: bool, fill: Any) -> Tensor:
    size = (x.shape[-2], x.shape[-1])
    back = Transform(on_device(back.matrix, x.device), back.input_size, back.output_size)
    if size != back.input_size:
        back = back @ _resize(size, back.input_size, back.matrix)
    if labels:
        return back.masks(x, fill=fill)
    # Blending with the fill would fade a coarse map over half a cell along its border.
    out = plain(back.images(x, fill="edge"), "maps")
    if fill != "edge":
        if not isinstance(fill, int | float):
            raise ValueError(f'fill must be a number or "edge", got {fill!r}')
        inside = back.valid_mask()[:, 0]
        inside = inside[0] if x.ndim == 2 else inside[:, *[None] * (x.ndim - 3)]
        out = torch.where(inside, out, out.new_full((), fill))
    return rewrap(out, x, back)


def _restore_tensor(
    back: Transform, x: Tensor, key: str | None, fill: Any, field_type: str | FieldType | None
) -> Tensor:
    """Map one tensor of a model's output through ``back``, or keep it if it has no place."""
    kind = declared_kind(x, key)
    if kind in ("images", "masks") or (kind is None and _is_map(x, key, back.input_size)):
        labels = tv_kind(x) == "Mask" or not (x.is_floating_point() or kind == "images")
        if field_type is not None and kind is None and not labels:
            x = mix_components(back, x, as_field_type(field_type))
        return _restore_map(back, x, labels, fill)
    kind = kind or coordinate_kind(x, key)
    if kind == "boxes":
        return back.boxes(x, clip=not tv_kind(x))
    if kind is not None:
        return map_kind(back, x, kind)
    if key is None:
        raise ValueError(
            f"expected maps with the proportions of the view, {back.input_size}, (..., 2) points "
            f"or (..., 4) boxes, got shape {tuple(x.shape)}. For a detector's rows, name the "
            'columns, as in layout="xyxy score label"'
        )
    return x


def restore(
    back: Transform, output: Any, fill: Any, field_type: str | FieldType | None, layouts: Layouts
) -> Any:
    is_table = isinstance(output, Tensor) and not tv_kind(output) and output.ndim < 3
    if is_table and not layouts and output.shape[:1] == back.matrix.shape[:1]:
        raise ValueError(
            f"an output of shape {tuple(output.shape)} has no place in the image. Class scores "
            'need no restoring (use output="invariant"); name coordinates: {"boxes": output}, '
            'or layout="xyxy score label"'
        )
    tables, others = [], []

    def leaf(transform: Transform, x: Tensor, key: str | None) -> Tensor:
        if (layout := layout_for(layouts, x, key)) is not None:
            tables.append(key)
            return map_table(transform, x, layout, clip=True)
        if x.ndim:  # A model that is training may give nothing but losses.
            others.append((key, tuple(x.shape)))
        return _restore_tensor(transform, x, key, fill, field_type)

    restored = walk(back, output, leaf)
    if layouts and others and not tables:
        named = {key or "a tensor with no name": str(layout) for key, layout in layouts.items()}
        raise ValueError(
            f"the output has nothing for the layout {named}; its keys and shapes are {others[:8]}. "
            "A table in a dict needs layout={key: ...}"
        )
    warn_of_unmapped(output, restored, layouts, "view", LAYOUT_ADVICE)
    return restored

"""What a Transform does to things stored pixel by pixel: images, masks and fields."""

import math
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from affinet.geometry.transform_inputs import check_batch, plain, rewrap
from affinet.geometry.warp import Fill, source_points, warp

if TYPE_CHECKING:
    from affinet.geometry.transform import Transform

# PyTorch cannot index the wide unsigned types, so their bits travel as signed ones.
_SIGNED = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}


def _planes(transform: "Transform", x: Tensor, what: str) -> Tensor:
    """``x`` as ``(B, planes, H, W)``, where B is the transform's length."""
    data = plain(x, what)
    if tuple(data.shape[-2:]) != transform.input_size:
        raise ValueError(
            f"this transform takes {what} whose last two axes are {transform.input_size}, got "
            f"shape {tuple(data.shape)}. Channels go before them, and transform.inverse() takes "
            f"size {transform.output_size}"
        )
    check_batch(transform, x, 2, what)
    count = transform.matrix.shape[0]
    batched = data.ndim > 2 and data.shape[0] == count
    return data.reshape(count, math.prod(data.shape[int(batched) : -2]), *transform.input_size)


def _as_fill(fill: Any, images: Tensor, planes: Tensor) -> Fill:
    if isinstance(fill, str | int | float):
        return fill  # type: ignore[return-value]
    colours = torch.as_tensor(fill, device=images.device)
    if colours.ndim == 0:
        return colours
    given = tuple(colours.shape)
    if colours.ndim == 2:
        colours = colours.reshape(given[0], *[1] * (images.ndim - 4), given[1])
    try:
        return colours.expand(images.shape[:-2]).reshape(planes.shape[:2])
    except RuntimeError:
        raise ValueError(
            f"fill must be a number, (C,) or (B, C) for images of shape {tuple(images.shape)}, "
            f"got shape {given}"
        ) from None


def map_images(transform: "Transform", x: Tensor, mode: str, fill: Any, antialias: bool) -> Tensor:
    planes = _planes(transform, x, "images")
    if not (x.is_floating_point() or x.dtype == torch.uint8):
        raise TypeError(
            f"images must be float or uint8, got {x.dtype}; for labels use transform.masks"
        )
    out = warp(
        planes if x.is_floating_point() else planes.float(),
        transform.matrix.to(x.device),
        transform.output_size,
        mode=mode,
        fill=_as_fill(fill, x, planes),
        antialias=antialias,
    )
    if x.dtype == torch.uint8:
        out = out.round().clamp(0, 255).to(torch.uint8)
    return rewrap(out.reshape(*x.shape[:-2], *transform.output_size), x, transform)


def nearest_pixels(transform: "Transform") -> tuple[Tensor, Tensor]:
    """Each output pixel's nearest input pixel, as a flat index, and whether it lies in that."""
    height, width = transform.input_size
    points = source_points(transform.matrix.detach(), transform.output_size)
    x, y = (points + 0.5).floor().unbind(-1)
    inside = (x >= 0) & (x < width) & (y >= 0) & (y < height)
    column, row = (v.long().clamp(0, side - 1) for v, side in ((x, width), (y, height)))
    return row * width + column, inside


def _as_label(fill: Any, dtype: torch.dtype) -> Tensor:
    if isinstance(fill, int | float):
        if dtype.is_floating_point:
            return torch.tensor(fill, dtype=dtype)
        low, high = (
            (0, 1) if dtype == torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
        )
        if low <= fill <= high and fill == int(fill):
            return torch.tensor(int(fill), dtype=dtype)
    raise ValueError(f'fill must be "edge" or a label that {dtype} can hold, got {fill!r}')


def map_masks(transform: "Transform", x: Tensor, fill: Any) -> Tensor:
    planes = _planes(transform, x, "masks").flatten(2)
    index, inside = nearest_pixels(transform.to(x.device))
    bits = _SIGNED.get(x.dtype)
    planes = planes.view(bits) if bits else planes
    out = planes.gather(2, index.flatten(1)[:, None].expand(-1, planes.shape[1], -1))
    if fill != "edge":
        label = _as_label(fill, x.dtype).to(x.device)
        out = torch.where(inside.flatten(1)[:, None], out, label.view(bits) if bits else label)
    out = out.view(x.dtype) if bits else out
    return rewrap(out.reshape(*x.shape[:-2], *transform.output_size), x, transform)

"""Applies a Transform to data on a pixel grid: images, masks and fields."""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor

from affinet.geometry.devices import on_device
from affinet.geometry.fields import FieldType
from affinet.geometry.homographies import is_surely_affine, jacobian
from affinet.geometry.transform.inputs import Maps, check_batch, plain, rewrap
from affinet.geometry.warp import Fill, in_bands, warp

# PyTorch cannot index the wide unsigned types, so they are viewed as signed ones.
_SIGNED = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}


def _planes(transform: Maps, x: Tensor, what: str) -> Tensor:
    """Reshape ``x`` to ``(B, planes, H, W)``, where B is the transform's length."""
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
    colours = (fill if isinstance(fill, Tensor) else torch.tensor(fill)).to(images.device)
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


def map_images(transform: Maps, x: Tensor, mode: str, fill: Any, antialias: bool) -> Tensor:
    planes = _planes(transform, x, "images")
    if not (x.is_floating_point() or x.dtype == torch.uint8):
        raise TypeError(
            f"images must be float or uint8, got {x.dtype}; for labels use transform.masks"
        )
    out = warp(
        planes if x.is_floating_point() else planes.float(),
        on_device(transform.matrix, x.device),
        transform.output_size,
        mode=mode,
        fill=_as_fill(fill, x, planes),
        antialias=antialias,
    )
    if x.dtype == torch.uint8:
        out = out.round_().clamp_(0, 255).to(torch.uint8)
    return rewrap(out.reshape(*x.shape[:-2], *transform.output_size), x, transform)


def mix_components(transform: Maps, x: Tensor, field_type: FieldType) -> Tensor:
    """Rotate and scale the components of ``(B, C, H, W)`` or ``(C, H, W)`` fields."""
    data = plain(x, "fields")
    if data.ndim not in (3, 4) or not data.is_floating_point():
        raise ValueError(
            f"fields must be float (B, C, H, W), got {data.dtype} of shape {tuple(data.shape)}"
        )
    check_batch(transform, data, 3, "fields")
    batch = data if data.ndim == 4 else data[None]
    if field_type.is_scalar or is_surely_affine(transform.matrix):
        mixed = field_type.act(transform.matrix[:, :2, :2], batch)
    else:
        mixed = _mixed_by_pixel(transform, batch, field_type)
    return rewrap(mixed.reshape(data.shape), x, transform)


def _mixed_by_pixel(transform: Maps, fields: Tensor, field_type: FieldType) -> Tensor:
    """A homography has another linear part at each pixel. The fields cover the whole input."""
    matrix = on_device(transform.matrix, fields.device)
    ys, xs = (
        (torch.arange(cells, dtype=matrix.dtype, device=matrix.device) + 0.5) * side / cells - 0.5
        for cells, side in zip(fields.shape[2:], transform.input_size, strict=True)
    )
    places = torch.stack(torch.meshgrid(xs, ys, indexing="xy"), -1)
    linear = jacobian(matrix[:, None, None], places).expand(fields.shape[0], -1, -1, -1, -1)
    pixels = fields.permute(0, 2, 3, 1)
    mixed = field_type.act(linear.flatten(0, 2), pixels.flatten(0, 2))
    return mixed.reshape(pixels.shape).permute(0, 3, 1, 2)


def _inside(points: Tensor, size: tuple[int, int]) -> Tensor:
    x, y = (points[:, None] + 0.5).unbind(-1)
    return (x >= 0) & (x < size[1]) & (y >= 0) & (y < size[0])


def valid_mask(transform: Maps) -> Tensor:
    inside = partial(_inside, size=transform.input_size)
    return in_bands(inside, transform.matrix.detach(), transform.output_size, 1)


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


def map_masks(transform: Maps, x: Tensor, fill: Any) -> Tensor:
    planes = _planes(transform, x, "masks").flatten(2)
    label = None if fill == "edge" else _as_label(fill, x.dtype).to(x.device)
    if bits := _SIGNED.get(x.dtype):
        planes, label = planes.view(bits), None if label is None else label.view(bits)
    (height, width), channels = transform.input_size, planes.shape[1]

    def read(points: Tensor) -> Tensor:
        column, row = (points + 0.5).floor().long().unbind(-1)
        index = row.clamp(0, height - 1) * width + column.clamp(0, width - 1)
        out = planes.gather(2, index.flatten(1)[:, None].expand(-1, channels, -1))
        out = out.unflatten(2, index.shape[1:])
        return out if label is None else torch.where(_inside(points, (height, width)), out, label)

    matrix = on_device(transform.matrix.detach(), x.device)
    out = in_bands(read, matrix, transform.output_size, channels)
    out = out.view(x.dtype) if bits else out
    return rewrap(out.reshape(*x.shape[:-2], *transform.output_size), x, transform)

"""Resampling images through affine matrices and homographies.

Matrices take an input pixel (x, y, 1) to an output pixel, as in OpenCV: x runs right, y down, and
the top-left pixel's centre is (0, 0). Sizes are (height, width).
"""

from collections.abc import Callable, Sequence
from math import isfinite
from numbers import Integral
from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn.functional import grid_sample, pad

from affinet.geometry.devices import (
    finest_dtype,
    gathered_sums,
    is_traced,
    onnx_opset,
    sample_border,
    split_table,
    split_table_sums,
)
from affinet.geometry.homographies import check_not_transposed, invert, is_surely_affine, nonzero
from affinet.geometry.matrices import affine, apply

MODES = ("bilinear", "bicubic", "nearest")
Fill = float | Tensor | Literal["edge"]
# Larger jobs are done in pieces: scratch space is tens of bytes a value, in double precision.
PIECE = 2**24
_WIDEST = 1e9  # Footprints have no bound at the horizon.


def as_size(size: Any, name: str = "size") -> tuple[int, int]:
    """Read one side, or (height, width)."""
    sides = tuple(size) if isinstance(size, Sequence) else (size, size)
    # While tracing, sides are symbols or tensors.
    whole: Any = (Integral, torch.SymInt, *((Tensor,) if torch.jit.is_tracing() else ()))
    if len(sides) != 2 or not all(isinstance(side, whole) and side > 0 for side in sides):
        raise ValueError(f"{name} must be (height, width) in whole pixels above 0, got {size!r}")
    height, width = (int(side) if isinstance(side, Integral) else side for side in sides)
    return height, width


def centre_of(size: Sequence[int], like: Tensor) -> Tensor:
    """The (x, y) pixel position of an image's middle."""
    return torch.stack([like.new_full((), (side - 1) / 2) for side in (size[1], size[0])])


def between(linear: Tensor, source: Tensor, target: Tensor) -> Tensor:
    """The ``(B, 3, 3)`` matrix that applies ``linear`` and carries ``source`` to ``target``."""
    return affine(linear, target - apply(linear, source))


def source_points(matrix: Tensor, size: Sequence[int], first_row: int = 0) -> Tensor:
    """Where each output pixel reads the input: ``(B, h, w, 2)``, in (x, y) pixels."""
    flat = is_surely_affine(matrix)
    inverse = invert(matrix)[:, : 2 if flat else 3, None, None]
    ys, xs = (torch.arange(side, dtype=matrix.dtype, device=matrix.device) for side in size)
    ys = ys + first_row
    # x and y are separate planes in memory: arithmetic along an axis of 2 is several times slower.
    planes = inverse[..., 0] * xs + (inverse[..., 1] * ys[:, None] + inverse[..., 2])
    return (planes if flat else planes[:, :2] / nonzero(planes[:, 2:])).permute(0, 2, 3, 1)


def _footprints(matrix: Tensor, points: Tensor) -> Tensor:
    """The (width, height) of input that output pixels cover, at least 1, given where they read."""
    inverse = invert(matrix)
    linear = inverse[:, None, None, :2, :2]
    if not is_surely_affine(matrix):
        w = apply(matrix[:, None, None, 2:, :2], points) + matrix[:, None, None, 2:, 2]
        linear = (linear - points[..., None] * inverse[:, None, None, 2:, :2]) * w[..., None]
    return linear.square().sum(-1).sqrt().clamp(1.0, _WIDEST)


def in_bands(
    read: Callable[[Tensor], Tensor], matrix: Tensor, size: Sequence[int], channels: int
) -> Tensor:
    """``read(source_points(matrix, size))``, a few rows at a time if the output is large."""
    height, width = size
    if is_traced():
        return read(source_points(matrix, size))
    rows = max(1, PIECE // max(1, len(matrix) * (2 * channels + 8) * width))
    bands = [
        read(source_points(matrix, (min(rows, height - top), width), top))
        for top in range(0, height, rows)
    ]
    return _join(bands, -2)


def _sample(images: Tensor, points: Tensor, mode: str, edge: bool) -> Tensor:
    sides = 2 * centre_of(images.shape[-2:], points) + 1
    grid = ((2 * points + 1) / sides - 1).to(images.dtype)
    if edge:
        return sample_border(images, grid, mode)
    return grid_sample(images, grid, mode, align_corners=False)


def _summed_areas(images: Tensor) -> Tensor:
    padded = pad(images, [1, 0, 1, 0])
    if finest_dtype(images.device) != torch.float64:
        return split_table(padded.float())
    return padded.double().cumsum_(-1).cumsum_(-2)


def _table_sums(table: Tensor, low: Tensor, high: Tensor) -> Any:
    if (onnx_opset() or 20) < 20:  # Before that, ONNX Runtime samples no float64.
        return gathered_sums(table, low, high)
    return sum(
        sign
        * _sample(table, torch.stack([x[..., 0], y[..., 1]], 1).movedim(1, 3), "bilinear", True)
        for sign, x, y in ((1, high, high), (-1, low, high), (-1, high, low), (1, low, low))
    )


def _box_sample(table: Tensor, points: Tensor, widths: Tensor, edge: bool) -> Tensor:
    """Average boxes of these widths about the points. A width of 1 is bilinear sampling.

    A summed-area table serves any width at one cost, and unlike a pyramid it does not depend on
    where the image lies on its canvas.
    """
    points, half = points.to(table.dtype), widths.to(table.dtype) / 2
    last = 2 * centre_of(table.shape[-2:], points) - 1
    if edge:
        points = torch.minimum(points.clamp_min(0), last)
    low, high = (torch.minimum((points + 0.5 + h).clamp_min(0), last + 1) for h in (-half, half))
    sums = _table_sums if table.dtype == torch.float64 else split_table_sums
    total = sums(table, low, high)
    extent = high - low if edge else 2 * half
    return total / (extent[..., 0] * extent[..., 1])[:, None]


def _surely_no_shrink(matrix: Tensor) -> bool:
    matrix = matrix.detach()
    anywhere = matrix.new_zeros(2)
    return is_surely_affine(matrix) and not bool((_footprints(matrix, anywhere) > 1 + 1e-6).any())


def _resample(
    images: Tensor, matrix: Tensor, size: Sequence[int], mode: str, fill: Fill, antialias: bool
) -> Tensor:
    work = images.to(torch.promote_types(images.dtype, torch.float32))
    matrix = matrix.to(torch.promote_types(matrix.dtype, work.dtype))
    edge = isinstance(fill, str)
    offset = 0.0 if isinstance(fill, str) else fill
    if isinstance(offset, Tensor):
        offset = offset.to(work.dtype)[..., None, None]
    shifted = isinstance(offset, Tensor) or offset != 0
    work = work - offset if shifted else work

    sharp = mode == "nearest" or not antialias or _surely_no_shrink(matrix)
    table = None if sharp else _summed_areas(work)

    def read(points: Tensor) -> Tensor:
        if table is None:
            out = _sample(work, points, mode, edge)
        else:
            widths = _footprints(matrix, points)
            out = _box_sample(table, points, widths, edge).to(work.dtype)
            if mode == "bicubic":
                # Its extra sharpness fades out as the footprint grows, so zooming has no jump.
                share = (2 - widths.amax(-1)).clamp(0, 1).to(out.dtype)[:, None]
                cubic, linear = (_sample(work, points, m, edge) for m in ("bicubic", "bilinear"))
                out = out + share * (cubic - linear)
        return (out + offset if shifted else out).to(images.dtype)

    split = table is not None and table.dtype != torch.float64
    return in_bands(read, matrix, size, images.shape[1] * (16 if split else 1))


def warp(
    images: Tensor,
    matrix: Tensor,
    size: Sequence[int],
    *,
    mode: str = "bilinear",
    fill: Fill = 0.0,
    antialias: bool = True,
) -> Tensor:
    """Resample float ``(B, C, H, W)`` images through ``(B, 3, 3)`` matrices onto ``size``.

    Args:
        mode: ``bilinear``, ``bicubic`` or ``nearest``.
        fill: What lies outside the input: a number, ``(B, C)`` colours, or ``"edge"`` for the
            nearest pixel.
        antialias: Where the image shrinks, average over each output pixel's footprint. A
            non-finite pixel then spoils all that lies below and right of it.
    """
    if mode not in MODES:
        raise ValueError(f"mode must be one of {MODES}, got {mode!r}")
    if fill != "edge" if isinstance(fill, str) else isinstance(fill, float) and not isfinite(fill):
        raise ValueError(f'fill must be a finite number, colours or "edge", got {fill!r}')
    check_not_transposed(matrix)
    if is_traced() or images.numel() <= 4 * PIECE:
        return _resample(images, matrix, size, mode, fill, antialias)

    def piece(rows: slice, planes: slice) -> Tensor:
        colour = fill.expand(images.shape[:2])[rows, planes] if isinstance(fill, Tensor) else fill
        return _resample(images[rows, planes], matrix[rows], size, mode, colour, antialias)

    count, channels, height, width = images.shape
    planes = max(1, 4 * PIECE // (height * width))
    by_image, by_channel = _slices(count, max(1, planes // channels)), _slices(channels, planes)
    return _join([_join([piece(i, c) for c in by_channel], 1) for i in by_image], 0)


def _slices(count: int, step: int) -> list[slice]:
    return [slice(start, start + step) for start in range(0, count, step)]


def _join(parts: list[Tensor], dim: int) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts, dim)

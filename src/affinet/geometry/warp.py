"""Resampling images through affine matrices.

Matrices take an input pixel (x, y, 1) to an output pixel, as in OpenCV: x runs right, y down, and
the top-left pixel's centre is (0, 0). Sizes are (height, width).
"""

from collections.abc import Sequence
from numbers import Integral
from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn.functional import grid_sample, pad

from affinet.geometry.matrices import affine, apply, invert_affine

MODES = ("bilinear", "bicubic", "nearest")
Fill = float | Tensor | Literal["edge"]


def as_size(size: Any, name: str = "size") -> tuple[int, int]:
    """Read one side, or (height, width)."""
    sides = tuple(size) if isinstance(size, Sequence) else (size, size)
    # While tracing, sides are symbols or tensors.
    whole = (Integral, torch.SymInt, *((Tensor,) if torch.jit.is_tracing() else ()))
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


def source_points(matrix: Tensor, size: Sequence[int]) -> Tensor:
    """Where each output pixel reads the input: ``(B, h, w, 2)``, in (x, y) pixels."""
    inverse = invert_affine(matrix)[:, None, None, :2]
    ys, xs = (torch.arange(side, dtype=matrix.dtype, device=matrix.device) for side in size)
    return inverse[..., 0] * xs[:, None] + (inverse[..., 1] * ys[:, None, None] + inverse[..., 2])


def finest_dtype(device: torch.device) -> torch.dtype:
    return torch.float32 if device.type == "mps" else torch.float64


def _sample(images: Tensor, points: Tensor, mode: str, edge: bool) -> Tensor:
    sides = 2 * centre_of(images.shape[-2:], points) + 1
    grid = ((2 * points + 1) / sides - 1).to(images.dtype)
    return grid_sample(images, grid, mode, "border" if edge else "zeros", align_corners=False)


def _box_sample(images: Tensor, points: Tensor, widths: Tensor, edge: bool) -> Tensor:
    """Average boxes of ``(B, 2)`` widths about the points. A width of 1 is bilinear sampling.

    A summed-area table serves any width at one cost, and unlike a pyramid it does not depend on
    where the image lies on its canvas.
    """
    dtype = finest_dtype(images.device)
    table = pad(images.to(dtype), [1, 0, 1, 0]).cumsum(-1).cumsum(-2)
    points, half = points.to(dtype), widths.to(dtype)[:, None, None] / 2
    last = 2 * centre_of(images.shape[-2:], points)
    if edge:
        points = torch.minimum(points.clamp_min(0), last)
    low, high = (torch.minimum((points + 0.5 + h).clamp_min(0), last + 1) for h in (-half, half))
    total = sum(
        sign * _sample(table, torch.stack([x[..., 0], y[..., 1]], -1), "bilinear", edge=True)
        for sign, x, y in ((1, high, high), (-1, low, high), (-1, high, low), (1, low, low))
    )
    extent = high - low if edge else 2 * half
    return (total / (extent[..., 0] * extent[..., 1])[:, None]).to(images.dtype)


def can_look_at(x: Tensor) -> bool:
    """Looking at values would stall an accelerator, and would be baked into an exported graph."""
    return x.is_cpu and not (torch.compiler.is_compiling() or torch.jit.is_tracing())


def _surely_no_shrink(widths: Tensor) -> bool:
    return can_look_at(widths) and not bool((widths > 1 + 1e-6).any())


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
        antialias: Where the image shrinks, average over each output pixel's footprint.
    """
    if mode not in MODES:
        raise ValueError(f"mode must be one of {MODES}, got {mode!r}")
    work = images.to(torch.promote_types(images.dtype, torch.float32))
    matrix = matrix.to(torch.promote_types(matrix.dtype, work.dtype))
    points = source_points(matrix, size)
    edge = isinstance(fill, str)
    offset = 0.0 if isinstance(fill, str) else fill
    if isinstance(offset, Tensor):
        offset = offset.to(work.dtype)[..., None, None]
    shifted = isinstance(offset, Tensor) or offset != 0
    work = work - offset if shifted else work

    widths = invert_affine(matrix)[:, :2, :2].square().sum(-1).sqrt().clamp_min(1)
    if mode == "nearest" or not antialias or _surely_no_shrink(widths):
        out = _sample(work, points, mode, edge)
    else:
        out = _box_sample(work, points, widths, edge)
        if mode == "bicubic":
            # Its extra sharpness fades out as the footprint grows, so zooming has no jump.
            share = (2 - widths.amax(-1)).clamp(0, 1).to(out.dtype)[:, None, None, None]
            cubic, linear = (_sample(work, points, m, edge) for m in ("bicubic", "bilinear"))
            out = out + share * (cubic - linear)
    return (out + offset if shifted else out).to(images.dtype)

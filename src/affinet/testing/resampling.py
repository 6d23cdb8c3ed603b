"""Warping feature maps finely enough that the measure adds little error of its own."""

import torch
from torch import Tensor

from affinet.geometry.matrices import apply, inverse2
from affinet.testing.images import centred_points

_NODES = range(-2, 4)


def _taps(position: Tensor, side: int) -> list[tuple[Tensor, Tensor]]:
    """Pixel and weight of each tap of the quintic through the six nearest pixels."""
    base = position.floor()
    taps = []
    for node in _NODES:
        weight = torch.ones_like(position)
        for other in _NODES:
            if other != node:
                weight = weight * (position - base - other) / (node - other)
        taps.append(((base.long() + node).clamp(0, side - 1), weight))
    return taps


def move(maps: Tensor, linear: Tensor, shift: Tensor, margin: float) -> tuple[Tensor, Tensor]:
    """Warp float64 ``(B, C, H, W)`` maps about their centre, channel by channel.

    ``grid_sample``'s bicubic is not exact even on a ramp, and would hide errors below 1%.

    Returns:
        The warped maps, and an ``(H, W)`` mask of the pixels that are at least ``margin`` of
        the side away from the border, both before and after the warp.
    """
    height, width = maps.shape[-2:]
    points = centred_points(height, width)
    sources = apply(inverse2(linear), points - shift)
    middle = points[-1, -1]
    x, y = torch.minimum((sources + middle).clamp_min(0), 2 * middle).unbind(-1)
    moved = torch.zeros_like(maps)
    columns = _taps(x, width)
    for row, down in _taps(y, height):
        for column, across in columns:
            moved.addcmul_(maps[..., row, column], down * across)
    reach = middle - (margin * (2 * middle + 1)).floor() + 1e-4
    return moved, ((points.abs() <= reach) & (sources.abs() <= reach)).all(-1)

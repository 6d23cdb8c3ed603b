"""Second-order jets of images."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from affinet.invariants.stencils import Stencil

PADDINGS = ("replicate", "zeros")


class Jet(NamedTuple):
    """Values and derivatives per pixel, each ``(B, C, H, W)``; x runs right and y down."""

    u: Tensor
    ux: Tensor
    uy: Tensor
    uxx: Tensor
    uxy: Tensor
    uyy: Tensor


def _differences(padded: Tensor, radius: int, dim: int) -> tuple[Tensor, list, list]:
    length = padded.shape[dim] - 2 * radius
    centre = padded.narrow(dim, radius, length)
    even, odd = [], []
    for offset in range(1, radius + 1):
        ahead = padded.narrow(dim, radius + offset, length)
        behind = padded.narrow(dim, radius - offset, length)
        even.append((ahead - centre) + (behind - centre))
        odd.append(ahead - behind)
    return centre, even, odd


def _weigh(taps: tuple[float, ...], terms: list[Tensor]) -> Tensor:
    total = taps[0] * terms[0]
    for tap, term in zip(taps[1:], terms[1:], strict=True):
        total = torch.add(total, term, alpha=tap)
    return total


def jet_of(images: Tensor, stencil: Stencil, padding: str = "replicate") -> Jet:
    """Differentiate ``(B, C, H, W)`` images. ``u`` is the image itself, not smoothed."""
    radius = len(stencil.smooth)
    padded = pad(images, [radius] * 4, mode="constant" if padding == "zeros" else padding)
    centre, even, odd = _differences(padded, radius, -2)
    along_y = (
        centre + _weigh(stencil.smooth, even),
        _weigh(stencil.first, odd),
        _weigh(stencil.second, even),
    )
    (_, even0, odd0), (dy, even1, odd1), (dyy, even2, _) = (
        _differences(rows, radius, -1) for rows in along_y
    )
    return Jet(
        u=images,
        ux=_weigh(stencil.first, odd0),
        uy=dy + _weigh(stencil.smooth, even1),
        uxx=_weigh(stencil.second, even0),
        uxy=_weigh(stencil.first, odd1),
        uyy=dyy + _weigh(stencil.smooth, even2),
    )

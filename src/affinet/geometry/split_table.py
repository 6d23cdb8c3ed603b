"""A summed-area table that is accurate in float32, for devices that have no float64.

A large image's totals reach millions, where one float32 step is more than a pixel's value. So the
table is kept as a coarse part, whose differences are exact, and the small remainder.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad


def _areas(table: Tensor) -> Tensor:
    steps = table[..., 1:] - table[..., :-1]
    return steps[..., 1:, :] - steps[..., :-1, :]


def split_table(padded: Tensor) -> Tensor:
    """Both parts, ``(B, 2 C, H, W)``, for images whose first row and column are zeros."""
    rough = padded.detach().cumsum(-1).cumsum_(-2)
    # Multiples of a power of two, with bits to spare for adding four of them.
    largest = rough.abs().amax((-2, -1), keepdim=True).clamp_min(1e-20)
    step = torch.exp2(largest.log2().ceil() - 20)
    coarse = (rough / step).round_() * step
    remainder = padded - pad(_areas(coarse), [1, 0, 1, 0])
    return torch.cat([coarse, remainder.cumsum(-1).cumsum(-2)], 1)


def split_table_sums(table: Tensor, low: Tensor, high: Tensor) -> Tensor:
    coarse, remainder = gathered_sums(table, low, high).chunk(2, 1)
    return coarse + remainder


def gathered_sums(table: Tensor, low: Tensor, high: Tensor) -> Tensor:
    """The ``(B, C, h, w)`` sums over boxes with ``(B, h, w, 2)`` corners, in (x, y) on the table.

    Interpolating the table would round its large entries. So each box is made of 3 x 3 rectangles
    with whole corners, which are summed first and weighted after.
    """
    ends, shares = [], []
    for axis, side in enumerate((table.shape[-1], table.shape[-2])):
        start, stop = low[..., axis], high[..., axis]
        first, last = (
            x.detach().floor().clamp_min(0).long().clamp_max(side - 2) for x in (start, stop)
        )
        ends.append(torch.stack([first, first + 1, last, last + 1], -1))
        shares.append(torch.stack([first + 1 - start, torch.ones_like(start), stop - last], -1))
    index = ends[1][..., None] * table.shape[-1] + ends[0][..., None, :]
    corners = table.flatten(2).gather(2, index.flatten(1)[:, None].expand(-1, table.shape[1], -1))
    areas = _areas(corners.reshape(*table.shape[:2], *index.shape[1:]))
    weights = shares[1][..., None] * shares[0][..., None, :]
    return (areas * weights[:, None]).sum((-2, -1))

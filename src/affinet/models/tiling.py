"""Running a network whose outputs are local on an image that is too large for one pass."""

from collections.abc import Callable
from itertools import product

from torch import Tensor

from affinet._progress import counting


def _spans(side: int, tile: int, reach: int, period: int) -> list[tuple[slice, slice, slice]]:
    """For each tile along one axis: what it reads, what it writes, and which part of it that is.

    Pooling is centred, so a tile has the image's own grids only if whole periods are cut off on
    both sides of it.
    """
    spans = []
    for start in range(0, side, tile):
        end = min(start + tile, side)
        first = max(start - reach, 0) // period * period
        last = side - max(side - end - reach, 0) // period * period
        spans.append((slice(first, last), slice(start, end), slice(start - first, end - first)))
    return spans


def in_tiles(
    network: Callable[[Tensor], Tensor], x: Tensor, tile: int, reach: int, period: int, quiet: bool
) -> Tensor:
    """Return ``network(x)`` on the device of ``x``.

    Args:
        reach: An output depends on no pixel that is further away along an axis.
        period: The network commutes with translations by multiples of this.
    """
    out = None
    tiles = list(product(*(_spans(side, tile, reach, period) for side in x.shape[2:])))
    with counting("Tiles", len(tiles), quiet) as advance:
        for rows, columns in tiles:
            read, written, kept = zip(rows, columns, strict=True)
            part = network(x[:, :, *read])[:, :, *kept]
            if out is None:
                out = part.new_empty(*part.shape[:2], *x.shape[2:], device=x.device)
            out[:, :, *written] = part
            advance(1)
    assert out is not None
    return out

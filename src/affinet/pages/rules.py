"""Long straight edges, such as rules, staves and a chart's bars. No weights are needed for them."""

import math
from functools import partial
from typing import NamedTuple, TypeVar

import cv2
import numpy as np
import torch
from torch import Tensor

from affinet.pages.pyramid import as_float, brightness_of, cell_means

Angle = TypeVar("Angle", float, Tensor)

_LONGEST_SIDE = 1400
_CELL = 24
_WITHIN = 1.5  # Degrees.
_DIFFERENCE, _SMOOTHING = (np.convolve([1, 2, 1], taps) / 4 for taps in ([-1, 0, 1], [3, 10, 3]))


class Rules(NamedTuple):
    """The commonest direction of an image's straight edges, to within a quarter turn.

    Attributes:
        turn: Clockwise degrees that level most of them.
        places: ``(N, 2)``, the middles of the cells that they cross, in the image's pixels.
        level: Of the pyramid, where they were found.
        share: Of all cells that show anything, those that they cross.
        thin: How many separate thin lines, not borders between shades, run along ``turn``.
    """

    turn: float
    places: Tensor
    level: int
    share: float
    thin: int


def off_axis(turn: Angle) -> Angle:
    """Degrees from the nearest quarter turn."""
    return abs((turn + 45) % 90 - 45)


def _slope_maps(image: Tensor, rows: slice) -> list[np.ndarray]:
    """Scharr's slopes, after a slight blur so that a thin line's steps do not show."""
    pixels = as_float(image[rows.start : rows.stop + 4]).cpu().numpy()
    dx, dy = (
        cv2.sepFilter2D(pixels, -1, *pair)[2:-2, 2:-2]
        for pair in ((_DIFFERENCE, _SMOOTHING), (_SMOOTHING, _DIFFERENCE))
    )
    xx, yy = dx * dx, dy * dy
    return [xx, yy, dx * dy, dx, dy, np.sqrt(xx + yy)]


def find_rules(pyramid: list[Tensor]) -> Rules | None:
    """``None`` if there are hardly any."""
    level = sum(max(image.shape) > _LONGEST_SIDE for image in pyramid[:-1])
    if min(pyramid[level].shape) < 5 * _CELL:
        return None
    # The outermost cells show the scanner's edges.
    image = pyramid[level]
    inner = image[*(slice(_CELL, ((side - 4) // _CELL - 1) * _CELL + 4) for side in image.shape)]
    means = cell_means(partial(_slope_maps, inner), len(inner) - 4, _CELL)
    xx, yy, xy, mean_x, mean_y, steep = means.to(image.device)
    energy, faintest = xx + yy, 0.05 * brightness_of(image)
    inked = energy > max(0.03 * float(energy.max()), 30 * faintest**2)
    straight = inked & (torch.hypot(xx - yy, 2 * xy) > 0.9 * energy)
    if straight.sum() < 16:
        return None
    turns = torch.atan2(2 * xy, yy - xx)[straight].rad2deg() / 2
    near = ((turns[:, None] - turns + 45) % 90 - 45).abs() < _WITHIN
    along = near[near.sum(1).argmax()]
    turn = float(turns[along].median())
    parallel = along & (((turns - turn + 90) % 180 - 90).abs() < 45)
    places = (straight.nonzero().flip(1) + 1.5) * _CELL + 2
    # Across a thin line the slopes cancel.
    is_thin = parallel & (torch.hypot(mean_x, mean_y) < 0.3 * steep)[straight]
    normal = places.new_tensor([math.sin(math.radians(turn)), math.cos(math.radians(turn))])
    offsets = (places[is_thin] * normal).sum(1)
    _, lengths = (offsets / (2 * _CELL)).floor().unique(return_counts=True)
    share = float(along.sum() / inked.sum())
    return Rules(turn, places[along] * 2**level, level, share, int((lengths >= 5).sum()))

"""Long straight edges, such as rules, staves and a chart's bars. No weights are needed for them."""

import math
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.nn.functional import avg_pool2d

Angle = TypeVar("Angle", float, Tensor)

_LONGEST_SIDE = 1400
_CELL = 24
_WITHIN = 1.5  # Degrees.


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


def _slopes(image: Tensor) -> tuple[Tensor, Tensor]:
    """Scharr's, after a slight blur so that a thin line's steps do not show."""
    image = avg_pool2d(avg_pool2d(image[None], 2, 1), 2, 1)[0]
    dx, dy = image[:, 2:] - image[:, :-2], image[2:] - image[:-2]
    return 10 * dx[1:-1] + 3 * (dx[2:] + dx[:-2]), 10 * dy[:, 1:-1] + 3 * (dy[:, 2:] + dy[:, :-2])


def find_rules(pyramid: list[Tensor]) -> Rules | None:
    """``None`` if there are hardly any."""
    level = sum(max(image.shape) > _LONGEST_SIDE for image in pyramid[:-1])
    if min(pyramid[level].shape) < 5 * _CELL:
        return None
    dx, dy = _slopes(pyramid[level])
    maps = torch.stack([dx * dx, dy * dy, dx * dy, dx, dy, torch.hypot(dx, dy)])
    # The outermost cells show the scanner's edges.
    xx, yy, xy, mean_x, mean_y, steep = avg_pool2d(maps, _CELL)[:, 1:-1, 1:-1]
    energy, faintest = xx + yy, 0.05 * float(pyramid[level].abs().max())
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

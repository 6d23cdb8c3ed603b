"""Finding the paper in a scan. In doubt, more is kept.

The scan is surveyed in square cells. A box is ``(2, 2)``: its middle and then half its sides, each
as (x, y) in the upright frame, whose origin is the scan's middle.
"""

import itertools
import math

import torch
from torch import Tensor
from torch.nn.functional import avg_pool2d, max_pool2d, pad

from affinet.canonical.files import UprightPage
from affinet.canonical.inputs import as_float_images
from affinet.canonical.proposal import Reason
from affinet.geometry.canvas import bounds, rectangle
from affinet.pages.lid import sheet_under_lid

_CELLS = 1200  # Along the longer side: a quarter of a millimetre on A4.
_EDGE = 3  # Cells over which the paper's edge is blurred, and so looks like a mark.
_FAINTEST_MARK = 0.06
_FAINTEST_BACKGROUND = 0.08
_STEEPEST_EDGE = math.tan(math.radians(5))  # Print is seldom more askew on its paper.
_MARGIN = 0.01  # Of the longer side, around marks that no edge is near.
# Any other reason is a doubt or a limit, and then the page is not touched.
MAY_BE_CROPPED = (None, Reason.STRAIGHT, Reason.NO_TEXT, Reason.WAY_UP_UNKNOWN)


def _grown(cells: Tensor, reach: int) -> Tensor:
    """The largest value within ``reach`` of each of ``(C, h, w)`` cells."""
    side = 2 * reach + 1
    return max_pool2d(max_pool2d(cells, (side, 1), 1, (reach, 0)), (1, side), 1, (0, reach))


def _distance(colours: Tensor, colour: Tensor) -> Tensor:
    return (colours.movedim(0, -1) - colour).abs().amax(-1)


def _spanned(mask: Tensor) -> Tensor:
    """With what lies between its cells, along rows and then columns."""
    for axis in 1, 0:
        counts = mask.cumsum(axis, dtype=torch.int32)
        mask = mask | ((counts > 0) & (counts < counts.amax(axis, keepdim=True)))
    return mask


def _sheet(colours: Tensor, paper: Tensor) -> Tensor | None:
    """Which cells belong to the sheet; None if no scanner background is seen."""
    rim = torch.cat([colours[:, [0, -1]].flatten(1), colours[:, :, [0, -1]].flatten(1)], 1)
    foreign = _distance(rim, paper) > _FAINTEST_BACKGROUND
    if foreign.float().mean() < 0.05:
        return None
    background = rim[:, foreign].median(1).values
    # Only what lies all round may have a grain, as a desk has. On one side it may be a picture.
    grain = (
        _distance(rim[:, foreign], background).quantile(0.9) if foreign.float().mean() > 0.7 else 0
    )
    tolerance = min(
        max(2 * float(grain), _FAINTEST_BACKGROUND), float(_distance(background, paper)) / 2
    )
    other = _distance(colours, background) > tolerance
    # Dust on the background is isolated, and white letters on a dark band are not.
    near = avg_pool2d(pad(other[None].float(), [5] * 4), (11, 1), 1)
    sheet = _spanned(other & (avg_pool2d(near, (1, 11), 1)[0] > 0.2))
    if sheet.float().mean() < 0.02:
        return None
    # Shadows are not cropped: they fade into the paper, and may have writing in them.
    outside = colours[:, ~sheet]
    edge = sheet & (_grown((~sheet)[None].float(), _EDGE)[0] > 0)
    if (
        not outside.numel()
        or _distance(colours[:, edge], background).quantile(0.75) < 1.5 * tolerance
    ):
        return None
    return sheet


def _foreground(image: Tensor, cell: int, inside: Tensor) -> Tensor:
    """Which cells hold a mark, however thin, that stands out from the paper's grain."""
    spread = torch.zeros(inside.shape)
    for plane in image.split(1):
        light, dark = (_grown(max_pool2d(x, cell, ceil_mode=True), 1) for x in (plane, -plane))
        spread = torch.maximum(spread, (light + dark)[0])
    grain = float(spread[inside].quantile(0.1)) if inside.any() else 0.0
    return inside & (spread > max(_FAINTEST_MARK, 2.5 * grain))


def _edge(out: Tensor, along: Tensor, at_rim: Tensor, cell: int) -> float | None:
    """How far the sheet is whole in one direction, if it has a straight edge there.

    Args:
        out: How far each cell of its outline lies in that direction.
        along: And at right angles to it.
        at_rim: Where the scan ends, and not the paper.
    """
    rows = ((along - along.min()) / (2 * cell)).long()
    farthest = out.new_full((int(rows.max()) + 1,), -torch.inf).scatter_reduce(0, rows, out, "amax")
    seen = (out == farthest[rows]) & ~at_rim
    if len(rows[seen].unique()) < max(4, 0.1 * len(farthest)):
        return None
    along_seen, order = along[seen].sort()
    out_seen, half = out[seen][order], len(order) // 2
    # Medians, so that a torn corner or a punched hole does not tilt the line.
    rises, runs = (x[-half:] - x[:half] for x in (out_seen, along_seen))
    slope = (rises / runs.clamp_min(1e-6)).median()
    beyond = out - slope * along
    offset = beyond[seen].median()
    straight = ((beyond[seen] - offset).abs() < 2 * cell).float().mean() > 0.5
    if not straight or slope.abs() > _STEEPEST_EDGE or beyond.max() > offset + 2 * _EDGE * cell:
        return None
    return float(offset + (slope * along).min()) - cell


def _box(low: Tensor, high: Tensor) -> Tensor:
    return torch.stack([high + low, high - low]) / 2


def _paper_box(points: Tensor, at_rim: Tensor, cell: int) -> Tensor:
    """From the ``(N, 2)`` outline of the sheet."""
    sides = points.new_zeros(2, 2)
    for (index, sign), axis in itertools.product(enumerate((-1, 1)), (0, 1)):
        out = sign * points[:, axis]
        edge = _edge(out, points[:, 1 - axis], at_rim, cell)
        sides[index, axis] = sign * (out.max() + cell if edge is None else edge)
    return _box(*sides)


def _within_scan(box: Tensor, linear: Tensor, reach: Tensor) -> Tensor:
    """Shrunk until no corner lies outside the scan, each side as little as it can be."""
    back, (middle, half) = linear.inverse(), box
    least = half / 4
    signs = box.new_tensor([[-1, -1], [-1, 1], [1, -1], [1, 1]])
    for _ in range(100):
        corners = (middle + signs * half) @ back.T
        outside = (corners - corners.clamp(-reach, reach)) @ linear.T
        # Small steps of all the corners at once, so that no side takes another's share.
        cuts = (outside * signs).clamp_min(0) / 4
        low, high = (torch.where(signs == sign, cuts, 0).amax(0) for sign in (-1, 1))
        middle, half = middle + (low - high) / 2, torch.maximum(half - (low + high) / 2, least)
    return torch.stack([middle, half])


def foreground_reach(image: Tensor, colour: Tensor, linear: Tensor) -> Tensor:
    """How far the foreground reaches from the middle once upright, in x and y."""
    cell = math.ceil(max(image.shape[1:]) / _CELLS)
    colours = avg_pool2d(image, cell, ceil_mode=True)
    inside = torch.ones(colours.shape[1:], dtype=torch.bool)
    if (sheet := _sheet(colours, colour)) is not None:
        inside = _grown((~sheet)[None].float(), _EDGE + 1)[0] == 0
    cells = _foreground(image, cell, inside).nonzero().flip(1)
    places = ((cells + 0.5) * cell - linear.new_tensor(image.shape[:0:-1]) / 2) @ linear.T
    return places.abs().amax(0) + cell if len(places) else linear.new_zeros(2)


def paper_box(image: Tensor, colour: Tensor, linear: Tensor) -> Tensor:
    """The box that shows the paper alone, or as much more as holds all the marks on it.

    Args:
        image: ``(C, H, W)``, with square pixels.
        colour: ``(C,)``, the paper's.
        linear: ``(2, 2)`` float64, which rotates it upright.
    """
    reach = linear.new_tensor(image.shape[:0:-1]) / 2
    whole = linear.abs() @ reach
    cell = math.ceil(max(image.shape[1:]) / _CELLS)
    colours = avg_pool2d(image, cell, ceil_mode=True)

    def places(mask: Tensor) -> Tensor:
        return ((mask.nonzero().flip(1) + 0.5) * cell - reach) @ linear.T

    inside = torch.ones(colours.shape[1:], dtype=torch.bool)
    box, margin = _box(-whole, whole), max(2 * cell, _MARGIN * 2 * float(reach.max()))
    sheet, strays = _sheet(colours, colour), torch.zeros_like(inside)
    if sheet is None and (faint := sheet_under_lid(colours[:3].permute(1, 2, 0).float().numpy())):
        sheet, strays = map(torch.from_numpy, faint)
    if sheet is not None:
        background = (~sheet)[None].float()
        inside, margin = _grown(background, _EDGE + 1)[0] == 0, (_EDGE + 1) * cell
        rim = pad(torch.zeros_like(background), [1] * 4, value=1)
        at_rim = _grown(rim, 1)[0, 1:-1, 1:-1] > 0
        outline = sheet & (at_rim | (_grown(background, 1)[0] > 0))
        box = _paper_box(places(outline), at_rim[outline], cell)
    middle, half = _within_scan(box, linear, reach)
    low, high = middle - half, middle + half
    if len(marks := places(_foreground(image, cell, inside) | strays)):
        low = torch.minimum(low, marks.amin(0) - margin)
        high = torch.maximum(high, marks.amax(0) + margin)
    return _box(low.clamp(-whole, whole), high.clamp(-whole, whole))


def paper_region(page: UprightPage) -> Tensor | None:
    """The corners of the paper, for ``canvas="crop"``. None if the page is to stay as it is."""
    found = page.decision
    if found.reason[0] not in MAY_BE_CROPPED:
        return None
    scale = page.sides / page.sides.new_tensor(page.image.shape[:0:-1])[page.axes]
    image = as_float_images(page.image[None])[0]
    middle, half = paper_box(image, found.fill[0].cpu(), found.matrix[0, :2, :2]) * scale
    # The box lies on the grid of the expanded canvas, so that a quarter turn stays lossless.
    centre, sides = bounds(page.expanded)
    sides = sides.round()
    low = (middle - half + sides / 2).round()
    high = torch.maximum((middle + half + sides / 2).round(), low + 1)
    if not found.changed and torch.equal(high - low, page.sides):
        return None
    return rectangle(centre + (low + high - sides) / 2, high - low)

"""The vote of a page's regions, for pages that are not plain running text.

A chart's slanted labels or a caption in the margin may hold most of a page's legible tiles, but
they cover little of it. So here the text and the rules that agree on a pose count by the area that
they cover, and the judge sees each tile at all four quarter turns.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from affinet.pages.judge import TileJudge
from affinet.pages.lines import Alignment
from affinet.pages.orientation import MIRROR_WEIGHT, SAME_AXIS, SQUARE, Reading
from affinet.pages.rules import Rules, off_axis
from affinet.pages.tiling import Tiles
from affinet.pages.votes import Candidate, TilePoses

_CELLS = 24  # Along a page's longer side. A tile or a rule covers its own and the adjoining ones.
_EDGE = 0.06  # Rules within this share of an edge may be the scanner's.
# These were chosen on validation pages.
_SQUARE_AXIS = 3.0  # How much more an axis counts if it is the image's own.
_AS_IT_LIES = 2.0  # How much more the orientation that a page already has counts.
_COUNTER_CLOCKWISE = 1.4  # Sideways labels read upwards more often than downwards.
_SIGNIFICANT = 2.3  # Standard errors by which one orientation must lead.


def area_covered(places: Tensor, weights: Tensor | float, shape: torch.Size) -> float:
    """The cells of an ``(H, W)`` page that lie near ``(N, 2)`` places, with weights up to 1."""
    cell = max(shape) / _CELLS
    across, down = (
        (-(torch.arange(0.5, side / cell + 0.5)[:, None] - places[:, i].cpu() / cell).square() / 2)
        for i, side in enumerate(shape[::-1])
    )
    nearness = (down[:, None] + across).exp() * torch.as_tensor(weights).cpu()
    return float(nearness.amax(2).sum()) if len(places) else 0.0


def inner_rules(rules: Rules | None, shape: torch.Size) -> Tensor:
    """The ``(N, 2)`` places of the rules that are clear of the page's edges, on the CPU."""
    places = rules.places.cpu() if rules else torch.zeros(0, 2)
    return places[((places / torch.tensor(shape[::-1]) - 0.5).abs() < 0.5 - _EDGE).all(1)]


def area_of_content(tiles: Tiles, rules: Rules | None, shape: torch.Size) -> float:
    """What anything covers, legible or not."""
    return area_covered(torch.cat([tiles.centre.cpu(), inner_rules(rules, shape)]), 1.0, shape)


class Axis(NamedTuple):
    """The tiles whose text runs along one direction or across it.

    Attributes:
        turn: Clockwise degrees that make that direction level.
        votes: ``(N, 4)``, each tile's vote for the further quarter turn that makes it upright.
        significance: ``(4,)``, the standard errors by which each quarter turn leads its opposite.
        text_area: What the text covers, and ``ruled_area`` what the rules along this axis do.
    """

    turn: float
    places: Tensor
    zooms: Tensor
    votes: Tensor
    significance: Tensor
    text_area: float
    ruled_area: float


def _judged(judge: TileJudge, tiles: Tensor) -> tuple[Tensor, Tensor]:
    """The probabilities of four further quarter turns, and that of an unknown script.

    Tiles are judged both ways up, which cancels any bias towards one of them.
    """
    plain, turned = judge.beliefs(tiles), judge.beliefs(tiles.flip(2, 3))
    upright = judge.quarter_turns(plain.ways + turned.ways.flip(2)).sum(1)
    return upright.cpu() / 2, (plain.unknown + turned.unknown).cpu() / 2


def _votes(upright: Tensor) -> Tensor:
    """A tile votes for its likeliest quarter turn, and only as far as that is clear."""
    best, second = upright.topk(2).values.T
    clarity = ((best - second - 0.2) / 0.5).clamp(0, 1)
    return torch.zeros_like(upright).scatter(1, upright.argmax(1, True), clarity[:, None])


def _significance(counts: Tensor, mirrored: Tensor, unknown: Tensor) -> Tensor:
    leads = counts - counts.roll(2)
    # An unknown script looks a little like a known one.
    leads -= unknown / 2
    # What still looks upright in a mirror is the weight of the strokes, and not known letters.
    leads -= MIRROR_WEIGHT * (mirrored - mirrored.roll(2)).clamp_min(0)
    # What reads better in a mirror shows through from the back of the paper.
    leads -= (mirrored.max() - counts.max()).clamp_min(0)
    return leads / (counts + counts.roll(2) + 1).sqrt()


def survey_axis(
    poses: TilePoses, rules: Rules | None, judge: TileJudge, pyramid: list[Tensor], turn: float
) -> Axis:
    chosen, shape = off_axis(poses.turns - turn) < 20, pyramid[0].shape
    places, zooms = poses.places[chosen], poses.zooms[chosen]
    along = rules if rules and off_axis(rules.turn - turn) < SAME_AXIS else None
    ruled_area = area_covered(inner_rules(along, shape), 1.0, shape)
    if not len(places):
        return Axis(turn, places, zooms, torch.zeros(0, 4), torch.zeros(4), 0.0, ruled_area)
    views = [judge.cut(pyramid, places, zooms, turn + more) for more in (0, 90)]
    (level, unknown), (crosswise, more_unknown) = (_judged(judge, view) for view in views)
    upright, unknown = level + crosswise.roll(1, 1), unknown + more_unknown
    votes = _votes(upright)
    leading = int(votes.sum(0).argmax()) % 2
    mirrored = _votes(_judged(judge, views[leading].flip(3))[0]).sum(0).roll(leading)
    significance = _significance(votes.sum(0), mirrored, unknown.sum())
    is_text = (upright[:, :2] + upright[:, 2:]).amax(1) + unknown
    text_area = area_covered(places, (2 * is_text - 1).clamp(0, 1), shape)
    return Axis(turn, places, zooms, votes, significance, text_area, ruled_area)


def distinct_axes(turns: list[float]) -> list[float]:
    """The first of each set of directions that are parallel or at right angles."""
    kept: list[float] = []
    for turn in turns:
        kept += [turn] * all(off_axis(turn - other) >= SAME_AXIS for other in kept)
    return kept


def widest(axes: list[Axis]) -> Axis:
    def strength(axis: Axis) -> float:
        return (axis.text_area + axis.ruled_area) * _SQUARE_AXIS ** (off_axis(axis.turn) < SQUARE)

    return max(axes, key=strength)


def _probability(lead: float, softness: float) -> float:
    """It is 0.75, the default threshold, at a lead of 0."""
    return float(torch.tensor(lead / softness + math.log(3)).sigmoid())


def _strengths(axis: Axis, content: float, shape: torch.Size) -> Tensor:
    """``(4,)``, the area that speaks for each further quarter turn."""
    votes = axis.votes
    areas = torch.tensor([area_covered(axis.places, column, shape) for column in votes.T])
    # Stray votes fall on both ways up alike, so only the difference between them counts.
    counts = votes.sum(0)
    leads = (counts - counts.roll(2)).clamp_min(0)
    areas *= leads / (counts + 1)
    areas *= axis.text_area / areas.sum().clamp_min(1)  # Unclear tiles follow the clear ones.
    as_it_lies = (axis.turn + 90 * torch.arange(4) + 180).remainder(360).sub(180).abs() < SQUARE
    # Where some text is upright already, the drawing around it is taken to be upright too.
    is_labelled = (leads / math.sqrt(len(votes) / 100 + 0.5) - 0.7).clamp(0, 1)
    drawing = is_labelled * max(content - axis.text_area, 0)
    return torch.where(as_it_lies, _AS_IT_LIES * areas + drawing, areas)


def reading_of(
    axis: Axis, first: Reading | None, content: float, shape: torch.Size
) -> Reading | None:
    """The orientation that the regions of an axis vote for, or ``None`` if they hold no text.

    Args:
        first: What the running text along this axis says.
        content: The area that anything on the page covers.
    """
    strengths = _strengths(axis, content, shape)
    # Text that needs one more clockwise quarter turn than the page reads upwards on it.
    rivals = torch.maximum(
        strengths.roll(-1) / _COUNTER_CLOCKWISE, strengths.roll(1) * _COUNTER_CLOCKWISE
    )
    best = int((strengths - rivals).argmax())
    confidence = _probability(float(axis.significance[best]) - _SIGNIFICANT, 0.3)
    offset = round((first.lines.alignment.turn - axis.turn) / 90) if first else 0
    agrees = first is not None and (int(first.ways.argmax()) + offset) % 4 == best
    if first and agrees:
        confidence = max(confidence, first.up_confidence)
    margin = float(((strengths[best] + 1) / (rivals[best] + 1)).log())
    confidence = min(confidence, _probability(margin, 0.15))

    if first and (agrees or confidence < 0.5):
        return first._replace(up_confidence=confidence * agrees)
    if confidence < 0.5:
        return None
    agree = (axis.votes[:, best] > 0).to(axis.places.device)
    # Lines are refined along the direction in which they run.
    alignment = Alignment(axis.turn + 90 * best, 0)
    lines = Candidate(alignment, axis.places[agree], axis.zooms[agree], float(agree.sum()))
    return Reading(lines, strengths.roll(-best).clamp_max(strengths[best]), confidence)

"""The vote of a page's regions, for pages that are not plain running text.

A chart's slanted labels or a caption in the margin may hold most of a page's legible tiles, but
they cover little of it. So here the text and the rules that agree on a pose count by the area that
they cover, and the judge sees each tile at all four quarter turns.
"""

import math
from functools import cached_property

import torch
from torch import Tensor

from affinet.pages.judge import PageJudge
from affinet.pages.lines import Alignment
from affinet.pages.orientation import MIRROR_WEIGHT, SAME_AXIS, SQUARE, Reading, probability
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
_CERTAIN = 0.9999  # A confidence that is not worth raising.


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


def _judged(judge: PageJudge, tiles: Tensor) -> tuple[Tensor, Tensor]:
    """The probabilities of four further quarter turns, and that of an unknown script."""
    ways, unknown, _ = judge.both_ways(tiles)
    return judge.model.quarter_turns(ways).sum(1).cpu(), unknown.cpu()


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


class Axis:
    """The tiles and rules that run along one direction or across it.

    The judge sees the tiles only when an answer needs it.

    Attributes:
        turn: Clockwise degrees that make that direction level.
        utmost: Its :meth:`strength` if all its tiles were text.
    """

    def __init__(
        self, poses: TilePoses, rules: Rules | None, judge: PageJudge, turn: float
    ) -> None:
        self.judge, self.turn, self.shape = judge, turn, judge.pyramid[0].shape
        chosen = off_axis(poses.turns - turn) < 20
        self.places, self.zooms = poses.places[chosen], poses.zooms[chosen]
        along = rules if rules and off_axis(rules.turn - turn) < SAME_AXIS else None
        self.ruled_area = area_covered(inner_rules(along, self.shape), 1.0, self.shape)
        self.utmost = self.strength(area_covered(self.places, 1.0, self.shape))

    def strength(self, text_area: float) -> float:
        return (text_area + self.ruled_area) * _SQUARE_AXIS ** (off_axis(self.turn) < SQUARE)

    @cached_property
    def _views(self) -> list[Tensor]:
        return [self.judge.cut(self.places, self.zooms, self.turn + more) for more in (0, 90)]

    @cached_property
    def _beliefs(self) -> tuple[Tensor, Tensor]:
        (level, unknown), (crosswise, more) = (_judged(self.judge, view) for view in self._views)
        return level + crosswise.roll(1, 1), unknown + more

    @cached_property
    def text_area(self) -> float:
        if not len(self.places):
            return 0.0
        upright, unknown = self._beliefs
        is_text = (upright[:, :2] + upright[:, 2:]).amax(1) + unknown
        return area_covered(self.places, (2 * is_text - 1).clamp(0, 1), self.shape)

    @cached_property
    def votes(self) -> Tensor:
        """``(N, 4)``, each tile's vote for the further quarter turn that makes it upright."""
        return _votes(self._beliefs[0]) if len(self.places) else torch.zeros(0, 4)

    @cached_property
    def significance(self) -> Tensor:
        """``(4,)``, the standard errors by which each quarter turn leads its opposite."""
        if not len(self.places):
            return torch.zeros(4)
        counts = self.votes.sum(0)
        leading = int(counts.argmax()) % 2
        mirrored = _votes(_judged(self.judge, self._views[leading].flip(3))[0]).sum(0)
        return _significance(counts, mirrored.roll(leading), self._beliefs[1].sum())


def widest_axis(
    poses: TilePoses, rules: Rules | None, judge: PageJudge, turns: list[float]
) -> Axis:
    """Of these directions, the one whose text and rules cover most of the page."""
    axes = [Axis(poses, rules, judge, turn) for turn in turns]
    strengths: dict[Axis, float] = {}
    for axis in sorted(axes, key=lambda axis: -axis.utmost):
        # An axis that would lose even if all its tiles were text need not be judged.
        if axis.utmost >= max(strengths.values(), default=0):
            strengths[axis] = axis.strength(axis.text_area)
    return max(axes, key=lambda axis: strengths.get(axis, -1))


def distinct_axes(turns: list[float]) -> list[float]:
    """The first of each set of directions that are parallel or at right angles."""
    kept: list[float] = []
    for turn in turns:
        kept += [turn] * all(off_axis(turn - other) >= SAME_AXIS for other in kept)
    return kept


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
    offset = round((first.lines.alignment.turn - axis.turn) / 90) if first else 0
    agrees = first is not None and (int(first.ways.argmax()) + offset) % 4 == best
    confidence = first.up_confidence if first and agrees else 0.0
    most = probability(float(((strengths[best] + 1) / (rivals[best] + 1)).log()), 0.15)
    if confidence < min(most, _CERTAIN):  # The significance costs a further look at every tile.
        confidence = max(
            confidence, probability(float(axis.significance[best]) - _SIGNIFICANT, 0.3)
        )
    confidence = min(confidence, most)

    if first and (agrees or confidence < 0.5):
        return first._replace(up_confidence=confidence * agrees)
    if confidence < 0.5:
        return None
    agree = (axis.votes[:, best] > 0).to(axis.places.device)
    # Lines are refined along the direction in which they run.
    alignment = Alignment(axis.turn + 90 * best, 0)
    lines = Candidate(alignment, axis.places[agree], axis.zooms[agree], float(agree.sum()))
    return Reading(lines, strengths.roll(-best).clamp_max(strengths[best]), confidence)

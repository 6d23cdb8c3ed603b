"""Finding the orientation of running text, given the direction of its lines."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from affinet.pages.judge import Beliefs, PageJudge, TileJudge
from affinet.pages.rules import off_axis
from affinet.pages.votes import PARALLEL, Candidate

_FIRST_LOOK, _SECOND_LOOK = 24, 48  # Tiles shown to the judge.
# The share of the tiles by which one orientation must lead, and the width of that threshold.
_LEAD, _LEAD_TO_TURN_OVER, _SOFTNESS = 0.08, 0.2, 0.03
SQUARE = 8.0  # Degrees from the axes, by the tiles' rough votes.
SAME_AXIS = 15.0  # Degrees within which rough directions count as parallel or at right angles.
_CLEAR_LEAD = 0.7
MIRROR_WEIGHT = 0.7


class Reading(NamedTuple):
    """Lines at one angle, to within a quarter turn.

    Attributes:
        lines: Those of its two directions that have more support.
        ways: ``(4,)``, the support for each further quarter turn after the one that levels them.
        up_confidence: That the best of those is right.
    """

    lines: Candidate
    ways: Tensor
    up_confidence: float


def directions_of(candidates: list[Candidate]) -> list[tuple[Candidate, float]]:
    """Merge opposite candidates, best first, and give the share of each that is upside down."""
    groups: list[list[Candidate]] = []
    for candidate in candidates:
        if alike := [group for group in groups if abs(_cosine(candidate, group[0])) > PARALLEL]:
            alike[0].append(candidate)
        else:
            groups.append([candidate])
    merged = []
    for group in groups:
        support = sum(each.support for each in group)
        flipped = sum(each.support for each in group if _cosine(each, group[0]) < 0)
        merged.append((group[0]._replace(support=support), flipped / max(support, 1e-9)))
    return sorted(merged, key=lambda pair: -pair[0].support)


def _cosine(one: Candidate, other: Candidate) -> float:
    return math.cos(math.radians(one.alignment.turn - other.alignment.turn))


def by_votes(lines: Candidate, flipped: float) -> Reading:
    """Without a judge, the orientation is the one that the tiles voted for."""
    ways = lines.support * torch.tensor([1 - flipped, 0, flipped, 0])
    return Reading(lines, ways, float((2 * ways[::2] / (ways.sum() + 1).sqrt()).softmax(0).max()))


def probability(lead: float, softness: float) -> float:
    """A logistic curve that is 0.75, the default threshold, at a lead of 0."""
    return (1 + math.tanh((lead / softness + math.log(3)) / 2)) / 2


def by_judge(lines: Candidate, judge: PageJudge) -> Reading | None:
    """``None`` if the judge sees no lines there."""
    beliefs, mirrored = _beliefs(lines, judge)
    seen = 1 - beliefs.neither
    shares, lead = _shares(beliefs, judge.model)
    if not _are_lines(beliefs, len(lines.places), lead):
        return None
    if mirrored is not None:
        mirror_shares, mirror_lead = _shares(mirrored, judge.model)
        if len(lines.places) > _FIRST_LOOK / 2 and mirror_lead > max(lead, 0) + 0.5:
            return None  # It shows through from the back of the paper.
        # What looks upright in a mirror too comes from stroke weights, not from known letters.
        best, read = int(shares.argmax()), mirror_shares * (1 - float(mirrored.neither.mean()))
        lead -= MIRROR_WEIGHT * max(float(read[best] - read[best - 2]), 0)
    keep = torch.ones(len(lines.places), dtype=torch.bool, device=seen.device)
    keep[: len(seen)] = seen[: len(keep)] > 0.5
    keep |= ~keep.any()
    # The judged tiles are a sample of all the tiles in this direction.
    support = float(seen.square().mean()) * len(keep)
    # A few tiles may agree by chance.
    lead -= 0.5 / math.sqrt(min(len(seen), 2 * len(keep)))
    needed = _lead_needed(lines.alignment.turn + 90 * int(shares.argmax()))
    confidence = probability(lead - needed, _SOFTNESS)
    lines = Candidate(lines.alignment, lines.places[keep], lines.zooms[keep], support)
    return Reading(lines, support * shares, confidence)


def _lead_needed(turn: float) -> float:
    """A page that lies square is probably upright, so flipping it needs more evidence."""
    turns_over = off_axis(turn) < SQUARE and abs((turn + 180) % 360 - 180) > 45
    return _LEAD_TO_TURN_OVER if turns_over else _LEAD


def _are_lines(beliefs: Beliefs, tiles: int, lead: float) -> bool:
    """Specks and pictures may look a little like text, but seldom clearly, and not all over."""
    seen = 1 - float(beliefs.neither.mean())
    is_clear = torch.maximum(beliefs.ways.sum(1).amax(1), beliefs.unknown) > 0.8
    clear = float(is_clear.float().mean())
    reads = seen > 0.35 and clear > 0.15 and (tiles >= 10 or lead > 0.4)
    return reads or (seen > 0.68 and tiles * (clear + 0.05) > 2)


def _beliefs(lines: Candidate, judge: PageJudge) -> tuple[Beliefs, Beliefs | None]:
    """Judge the tiles, and also their mirror images unless the first few leave no doubt."""
    turn = lines.alignment.turn
    along = lines.places.new_tensor([math.cos(math.radians(turn)), -math.sin(math.radians(turn))])
    step = along * judge.model.size[1] / (3 * judge.model.zoom * lines.zooms[:, None])
    # If there are too few tiles, their neighbours along the lines are added.
    places = torch.cat([lines.places + shift * step for shift in (0, 1, -1)])
    zooms = lines.zooms.repeat(3)

    def cut(count: int) -> Tensor:
        return judge.cut(places[:count], zooms[:count], turn)

    first = judge.beliefs(cut(_FIRST_LOOK))
    if _shares(first, judge.model)[1] > _CLEAR_LEAD:
        return first, None
    tiles = cut(_SECOND_LOOK)
    return judge.both_ways(tiles), judge.beliefs(tiles.flip(3))


def _shares(beliefs: Beliefs, judge: TileJudge) -> tuple[Tensor, float]:
    """Return each quarter turn's share of the tiles with lines, and the best one's lead."""
    ways = beliefs.ways.sum(0).cpu() / max(float((1 - beliefs.neither).sum()), 1e-6)
    by_script = judge.quarter_turns(ways)
    shares = by_script.sum(0)
    best, second = shares.topk(2).indices
    # An unknown script resembles many known ones, but a page seldom mixes more than two.
    return shares, float(by_script[:, best].sort().values[-2:].sum() - shares[second])


def joined_crosswise(readings: list[Reading]) -> list[Reading]:
    """Merge readings at right angles, since they agree on the skew. The best comes first."""
    joined: list[Reading] = []
    for new in sorted(readings, key=lambda reading: -reading.lines.support):
        gaps = [new.lines.alignment.turn - old.lines.alignment.turn for old in joined]
        index = next((i for i, gap in enumerate(gaps) if off_axis(gap) < SAME_AXIS), None)
        if index is None:
            joined.append(new)
            continue
        old = joined[index]
        ways = old.ways + new.ways.roll(round(gaps[index] / 90))
        # Text that runs two ways leaves the orientation open, unless one part is far larger.
        best, second = ways.topk(2).values
        agreement = float((2 * (best - second) / (ways.sum() + 1).sqrt()).sigmoid())
        confidence = min(old.up_confidence, agreement) if ways.argmax() == old.ways.argmax() else 0
        lines = old.lines._replace(support=old.lines.support + new.lines.support)
        joined[index] = Reading(lines, ways, confidence)
    return sorted(joined, key=lambda reading: -reading.lines.support)

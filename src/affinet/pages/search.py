"""Finding the pose of one page: by its running text, or else by the vote of its regions."""

import math
from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor, nn

from affinet.canonical.proposal import Reason
from affinet.models.pose_field import PoseField
from affinet.pages import regions
from affinet.pages.corrections import Found, Scope, linear_of, smallest_turn
from affinet.pages.judge import PageJudge, TileJudge
from affinet.pages.lines import Alignment
from affinet.pages.orientation import (
    SAME_AXIS,
    Reading,
    by_judge,
    by_votes,
    directions_of,
    joined_crosswise,
)
from affinet.pages.pyramid import as_float, grey_of
from affinet.pages.remembering import Remembering
from affinet.pages.rules import Rules, find_rules, off_axis
from affinet.pages.tiling import Tiles, Tiling
from affinet.pages.votes import (
    Candidate,
    Votes,
    background_at,
    confidences,
    pool_tiles,
    tile_poses,
    weighed,
)

_MOST_RULED_SKEW = 12.0  # Degrees by which a page without text is deskewed.
_SLIGHT = 2.0  # Degrees by which text may differ from the rules around it.
_RULES_SLACK = 0.5  # Degrees. Rules give a coarser angle than lines of text do.
_PLAIN = 0.65  # The share of a page's text that must be legible in one direction.
_SURE = 0.9  # A confidence in the orientation that needs no closer look.
_EFFORTS = (4, 12)  # How many times more tiles each closer look reads.
_PROMISING = 0.7  # The significance from which a second closer look may settle the orientation.

Directions = list[tuple[Candidate, float]]


class Steps(NamedTuple):
    """The parts of a page model."""

    tiling: Tiling
    network: Callable[[Tensor], PoseField]
    pooling: nn.Module
    judge: TileJudge | None
    refining: nn.Module | None


class PageSearch:
    """The search on one ``(C, H, W)`` image, which is float, or uint8 on the CPU."""

    def __init__(self, steps: Steps, image: Tensor) -> None:
        self.steps, self.image, self.shape = steps, image, image.shape[1:]
        self.pyramid = steps.tiling.pyramid(grey_of(image))
        self._network = Remembering(steps.network)
        self._judge = None if steps.judge is None else PageJudge(steps.judge, self.pyramid)

    @cached_property
    def rules(self) -> Rules | None:
        return find_rules(self.pyramid)

    def poses(self, count: int, scope: Scope, min_confidence: float) -> tuple[list[Found], Tensor]:
        """At least ``count`` poses, likeliest first, and the colour of the background."""
        readings, disputed = self._readings()
        found: list[Found] = []
        for pair in zip(readings, confidences([each.lines for each in readings]), strict=True):
            found += self._orientations(*pair, scope, min_confidence) if len(found) < count else []
        found = [one._replace(reason=Reason.LINES_DISAGREE) if disputed else one for one in found]
        found += [Found(linear_of(0, 0), valid=bool(found))] * count
        if not readings:
            return found, background_at(self.image)
        best = readings[0].lines
        reach = self.steps.tiling.side / float(best.zooms.median())
        return found, background_at(self.image, best.places, reach)

    def _readings(self) -> tuple[list[Reading], bool]:
        """Best first, and whether the rest of the page disputes them."""
        tiles = self.steps.tiling(self.pyramid, self._network)
        if tiles is None:
            return [], False
        votes = weighed(tiles)
        directions = directions_of(pool_tiles(votes, self.steps.pooling))
        strong = [pair for pair in directions if pair[0].support >= 0.3 * directions[0][0].support]
        readings, disputed = self._read(strong), False
        if directions and not (readings and self._is_plain(readings[0], tiles, votes)):
            readings, disputed = self._by_regions(readings, directions)
        return readings or self._by_rules(), disputed

    def _read(self, directions: Directions) -> list[Reading]:
        judge = self._judge
        readings = [
            by_votes(lines, flipped) if judge is None else by_judge(lines, judge)
            for lines, flipped in directions
        ]
        return joined_crosswise([reading for reading in readings if reading is not None])

    def _is_plain(self, reading: Reading, tiles: Tiles, votes: Votes) -> bool:
        """Whether one legible text fills the page, so that a closer look would add nothing."""
        lines = reading.lines
        legible = min(lines.support / len(lines.places), 1) * self._area(lines.places)
        if reading.up_confidence < _SURE or legible < _PLAIN * self._area(tile_poses(votes).places):
            return False
        if _is_oblique(lines, 0):
            return not self._is_crossed(lines, weight=4)
        if not _flips_square_page(reading):
            return True
        # To be laid on its side, the page must be text throughout, and not a labelled drawing.
        return legible > _PLAIN * regions.area_of_content(tiles, self.rules, self.shape)

    def _area(self, places: Tensor) -> float:
        return regions.area_covered(places, 1.0, self.shape)

    def _rules_outweigh(self, lines: Candidate, weight: float = 1) -> bool:
        ruled = self._area(regions.inner_rules(self.rules, self.shape))
        return weight * ruled > self._area(lines.places)

    def _is_crossed(self, lines: Candidate, weight: float = 1) -> bool:
        """Whether the rules run oblique to the text, as a chart's do to its slanted labels."""
        oblique = self.rules is not None and _is_oblique(lines, self.rules.turn)
        return oblique and self._rules_outweigh(lines, weight)

    def _by_regions(
        self, readings: list[Reading], directions: Directions
    ) -> tuple[list[Reading], bool]:
        if (judge := self._judge) is None:
            return readings, bool(readings) and self._is_crossed(readings[0].lines)
        candidates = [each.lines for each in readings] + [lines for lines, _ in directions]
        turns = [lines.alignment.turn for lines in candidates]
        turns = regions.distinct_axes(turns + ([self.rules.turn] if self.rules else []))
        for effort in _EFFORTS:
            tiles = self.steps.tiling(self.pyramid, self._network, effort)
            axis = regions.widest_axis(tile_poses(weighed(tiles)), self.rules, judge, turns)
            first = next((one for one in readings if not _is_oblique(one.lines, axis.turn)), None)
            content = regions.area_of_content(tiles, self.rules, self.shape)
            reading, turns = regions.reading_of(axis, first, content, self.shape), [axis.turn]
            # In running text, more tiles would only make a slight bias of the judge look certain.
            settled = first or (reading and reading.up_confidence > _SURE)
            if settled or axis.significance.max() < _PROMISING:
                break
        # Text that was overruled may be the page's own after all, so nothing else may flip it.
        overruled = any(_is_oblique(one.lines, axis.turn) for one in readings)
        if reading is None or (overruled and _flips_square_page(reading)):
            return readings, bool(readings)
        return [reading], False

    def _by_rules(self) -> list[Reading]:
        """For a page with no text. Hatching is made of rules too, so only a small skew counts."""
        rules = self.rules
        if not rules or rules.share < 0.4 or rules.thin < 4:
            return []
        if off_axis(rules.turn) > _MOST_RULED_SKEW:
            return []
        zooms = torch.full_like(rules.places[:, 0], 2.0**-rules.level)
        lines = Candidate(Alignment(rules.turn, 0), rules.places, zooms, len(zooms))
        return [Reading(lines, torch.zeros(4), 0.0)]

    def _refined(self, lines: Candidate, shear: bool) -> Alignment:
        if self.steps.refining is None:
            return lines.alignment
        level = math.floor(0.3 - math.log2(lines.zooms.median()))
        level = min(max(level, 0), len(self.pyramid) - 1)
        places = (lines.places + 0.5) / 2**level - 0.5
        fine = self.steps.refining(as_float(self.pyramid[level]), places, lines.alignment, shear)
        if off_axis(fine.turn) > _SLIGHT and self.rules:
            gap = math.remainder(self.rules.turn - fine.turn, 90)
            if _SLIGHT < abs(gap) < SAME_AXIS and self._rules_outweigh(lines):
                return fine._replace(turn=fine.turn + gap, turn_slack=_RULES_SLACK)
        return fine

    def _orientations(
        self, reading: Reading, confidence: float, scope: Scope, min_confidence: float
    ) -> list[Found]:
        """The two likeliest poses of lines at one angle."""
        level, sure = self._refined(reading.lines, scope.shear), reading.up_confidence
        ways: list[int] = reading.ways.argsort(descending=True, stable=True).tolist()
        levelled_only = sure < min_confidence <= confidence or not reading.ways.any()
        if levelled_only:
            ways.insert(0, least := smallest_turn(level.turn, reading.ways))
            ways[1] = next(way for way in ways if way != least)
        first = confidence if levelled_only else min(confidence, sure)
        beliefs = first, min(confidence, 1 - sure) / 2
        return [
            scope.correction(level, way, levelled_only)._replace(
                confidence=belief, up_confidence=up
            )
            for way, belief, up in zip(ways, beliefs, (sure, 1 - sure), strict=False)
        ]


def _flips_square_page(reading: Reading) -> bool:
    """Whether a page that lies square would be rotated by a quarter or a half turn."""
    turn = reading.lines.alignment.turn + 90 * int(reading.ways.argmax())
    return off_axis(turn) < SAME_AXIS and abs(math.remainder(turn, 360)) > 45


def _is_oblique(lines: Candidate, to: float) -> bool:
    return off_axis(lines.alignment.turn - to) >= SAME_AXIS

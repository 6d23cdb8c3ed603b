"""Finds a part in a frame: it asks each source of placements in turn, and refines the best."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import chain

import numpy as np
from torch import nn

from affinet.geometry.camera import linear_at
from affinet.parts.correlation import MOST_WORKING_PIXELS, Correlator, bands_of
from affinet.parts.keypoints import Matcher
from affinet.parts.placements import (
    FREEDOM,
    Array,
    Candidates,
    in_group,
    size_of,
    stretch_of,
)
from affinet.parts.pyramid import Pyramid, normalised
from affinet.parts.refinement import Match, Refiner
from affinet.parts.symmetries import Symmetries, symmetries_of
from affinet.parts.template import SMALLEST_RADIUS, Template
from affinet.parts.votes import octaves_of, voted

Scales = tuple[float, float]
Source = Iterator[Candidates]  # Batches, the likeliest first.

_SOME_KEYPOINTS, _MANY_KEYPOINTS = 12, 100
_PAGE_SIDE, _PAGE_RADIUS = 500, 0.2  # In pixels, and as a share of the diagonal.
_SHEET_RADIUS, _MOST_INK = 0.3, 0.15
# Shares at which a search goes on to other parts, at which it may end, and at which it does end.
_FOUND, _GOOD, _SETTLED = 0.3, 0.6, 0.9
_SAME_PART = 0.9  # Placements that overlap more are one part, whatever the limit.
_SCALE_SLACK = 1.2  # A pose may be refined to this factor beyond the range.
_ANCHORS = 12  # Chance makes fewer keypoints than this agree with one placement.
_STEEPEST = 24  # The most that a view from the side is compressed.
_BATCHES = (12, 64)  # The first for a single part, and all others.


@dataclass(frozen=True)
class Request:
    """What to look for in one frame.

    Attributes:
        count: The number of parts, which may be infinite.
        scales: Ranges of the frame's pixels for each of the template's, the likeliest first.
        symmetry: The order that the user declared.
    """

    count: float
    scales: tuple[Scales, ...]
    max_overlap: float = 0.5
    symmetry: int = 1
    network: nn.Module | None = None


class Finder:
    """Holds all that a search needs to know about one reference. Each piece is made on first use.

    Args:
        shear: The largest to look for, in degrees.
        sides: The (height, width) of the whole reference, in the template's pixels.
    """

    def __init__(self, template: Template, shear: float, sides: tuple[float, float]) -> None:
        self.template, self.sides = template, sides
        slope = math.tan(math.radians(shear)) * (template.freedom >= FREEDOM["affine"])
        self.stretch = (slope / 2 + math.hypot(1, slope / 2)) ** 2
        self.matcher = Matcher(template, self.stretch)
        self._correlators: dict[float, Correlator] = {}

    @cached_property
    def symmetries(self) -> Symmetries:
        return symmetries_of(self.template, self.stretch**4)

    @cached_property
    def is_page(self) -> bool:
        """Whether the reference is a whole page or picture, with detail over much of it."""
        return (
            min(self.sides) >= _PAGE_SIDE
            and self.template.radius >= _PAGE_RADIUS * math.hypot(*self.sides)
            and self.matcher.richness >= _MANY_KEYPOINTS
        )

    @cached_property
    def _is_paper(self) -> bool:
        return float(np.median(self.template.image[0][::4, ::4])) > 0.9

    @property
    def is_form(self) -> bool:
        """Whether it is a page that is mostly light paper."""
        return self.is_page and self._is_paper

    @property
    def is_sheet(self) -> bool:
        """Whether it is paper with thin lines across it, which may be too few for keypoints."""
        return (
            min(self.sides) >= _PAGE_SIDE
            and self.template.radius >= _SHEET_RADIUS * math.hypot(*self.sides)
            and self.template.inside[0].mean() < _MOST_INK
            and self._is_paper
        )

    @cached_property
    def is_detailed(self) -> bool:
        """Whether keypoints are the first thing to try, and fine detail decides on a match."""
        is_projective = self.template.freedom == FREEDOM["projective"]
        return self.is_page or (is_projective and self.matcher.richness >= _MANY_KEYPOINTS)

    def correlator(self, width: float) -> Correlator:
        if (width := round(width, 3)) not in self._correlators:
            self._correlators[width] = Correlator(self.template, width, self.stretch)
        return self._correlators[width]

    def __call__(self, grey: Array, request: Request) -> list[Match]:
        """The parts in a frame, best first. If there is none, there may be one guess."""
        return _Search(self, grey, request).run()


class _Search:
    def __init__(self, finder: Finder, grey: Array, request: Request) -> None:
        self.finder, self.template, self.request = finder, finder.template, request
        self.grey, self.frame = grey, Pyramid(normalised(grey))
        self.refiner = Refiner(self.template, finder.symmetries, request.symmetry, self.frame)
        self.matches: list[Match] = []
        self.guess: Match | None = None

    def run(self) -> list[Match]:
        for source in self._sources():
            before = self._count(_FOUND)
            self._exhaust(source)
            # A second source that adds nothing to a good answer is taken to confirm it.
            is_answered = self.request.count > 1 or (self.finder.is_detailed and self._count(_GOOD))
            has_stalled = is_answered and 0 < before == self._count(_FOUND)
            if self._count(_SETTLED) >= self.request.count or has_stalled:
                break
        return self.matches or ([] if self.guess is None else [self.guess])

    def _count(self, least: float) -> int:
        return sum(match.share >= least for match in self.matches)

    def _sources(self) -> Iterator[Source]:
        by_shape, by_keypoints = self._by_shape(), self._by_keypoints()
        order = (by_keypoints, by_shape) if self.finder.is_detailed else (by_shape, by_keypoints)
        return chain(*order)

    def _by_keypoints(self) -> Iterator[Source]:
        # Edge directions find a part that faces the camera, and an empty frame should cost little.
        is_worthwhile = self.finder.is_page or self.template.freedom == FREEDOM["projective"]
        if is_worthwhile and self.finder.matcher.richness >= _SOME_KEYPOINTS:
            yield from self.finder.matcher.rounds(self.frame, self.finder.is_page)

    def _by_shape(self) -> Iterator[Source]:
        radius, network, searched = self.template.radius, self.request.network, False
        for low, high in self.request.scales:
            if self.finder.is_detailed and high > 4 * low:  # Keypoints serve the far ends.
                low, high = math.sqrt(low * high) / 2, math.sqrt(low * high) * 2
            low = min(max(low, 0.8 * SMALLEST_RADIUS / radius), high)
            bands, width = bands_of(low, high)
            correlator = self.finder.correlator(width)
            bands = [
                x for x in bands if correlator.working_pixels(self.frame, x) <= MOST_WORKING_PIXELS
            ]
            if bands:
                searched = True
                yield self._batches([correlator(self.frame, scale) for scale in bands])
            if bands and network is not None:
                frame, octaves = Pyramid(self.grey), octaves_of(min(bands), max(bands))
                yield self._batches([voted(network, frame, radius * x) for x in octaves])
        if not (searched or self.finder.is_detailed):
            raise ValueError(
                f"a frame of {self.frame.size[1]} x {self.frame.size[0]} is too large to search "
                f"for a part that is {2 * radius * high:.0f} pixels across; crop it"
            )

    def _batches(self, proposals: list[tuple[Array, Array]]) -> Source:
        placements, scores = map(np.concatenate, zip(*proposals, strict=True))
        placements = placements[np.argsort(-scores, kind="stable")]
        size, cleared = _BATCHES[self.request.count > 1], set()
        while len(placements):
            yield Candidates(placements[:size])
            placements, size = placements[size:], _BATCHES[1]
            for match in self.matches:
                if match.share >= _SETTLED and match.score not in cleared:
                    cleared.add(match.score)
                    placements = placements[~_is_near(placements, match.placement)]

    def _exhaust(self, source: Source) -> None:
        """Take batches until enough parts are found, or two batches in a row bring none."""
        barren, is_detailed = 0, self.finder.is_detailed
        for batch, support in source:
            before, placements = self._count(_FOUND), self._in_group(batch)
            if support is None or not is_detailed:
                placements = self.refiner.screened(placements, self.request.count)
                support = np.zeros(len(placements))
            for placement, is_anchored in zip(placements, support >= _ANCHORS, strict=True):
                if not self._is_taken(placement):
                    self._add(
                        self.refiner.as_picture(placement, self.finder.is_form, is_anchored)
                        if is_detailed
                        else self.refiner.as_part(placement)
                    )
                if self._count(_SETTLED) >= self.request.count:
                    return
            barren = 0 if self._count(_FOUND) > before else barren + 1
            if barren == 2:
                return

    def _in_group(self, placements: Array) -> Array:
        radii = self.template.radius * np.array(self.request.scales)[:, 0]
        sizes = size_of(placements[:, :2, :2])[:, None] + 1e-9
        nearest = radii[np.abs(np.log(sizes / radii)).argmin(1), None, None]
        return in_group(placements, self.template.freedom, nearest)

    def _overlaps(self, placement: Array, matches: list[Match]) -> Array:
        """For each match, whether it and the placement overlap by more than the limit."""
        others = np.reshape([match.placement for match in matches], (-1, 3, 3))
        limit = min(self.request.max_overlap, _SAME_PART)
        return self.template.overlap(placement, others) > limit

    def _is_taken(self, placement: Array) -> bool:
        settled = [match for match in self.matches if match.share >= _SETTLED]
        return bool(self._overlaps(placement, settled).any())

    def _is_in_range(self, match: Match) -> bool:
        linear = linear_at(match.placement, match.middle)
        if not (np.isfinite(linear).all() and np.linalg.det(linear) > 0):
            return False
        scale = size_of(linear) / self.template.radius
        is_projective = self.template.freedom == FREEDOM["projective"]
        steepest = _STEEPEST if is_projective else 1.1 * self.finder.stretch**2
        return bool(stretch_of(linear) <= steepest) and any(
            low / _SCALE_SLACK <= scale <= high * _SCALE_SLACK for low, high in self.request.scales
        )

    def _add(self, match: Match) -> None:
        """Keep a match unless a better one overlaps it, and drop those that it outranks."""
        if not self._is_in_range(match):
            return
        if not match.share > 0:
            self.guess = max(self.guess or match, match, key=_rank)
            return
        overlaps = self._overlaps(match.placement, self.matches)
        rivals = [one for one, hit in zip(self.matches, overlaps, strict=True) if hit]
        if all(_rank(match) > _rank(rival) for rival in rivals):
            others = [one for one, hit in zip(self.matches, overlaps, strict=True) if not hit]
            self.matches = sorted([*others, match], key=_rank, reverse=True)


def _rank(match: Match) -> tuple[float, float]:
    return match.confidence, match.score


def _is_near(placements: Array, other: Array) -> Array:
    """Which affine placements have their centre at another's."""
    gaps = np.linalg.norm(placements[:, :2, 2] - other[:2, 2] / other[2, 2], axis=1)
    return gaps < 0.2 * size_of(linear_at(other))

"""Refines rough placements in one frame to exact ones, and says how sure each is."""

import math
from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple

import numpy as np

from affinet.geometry.camera import angle_of, linear_at
from affinet.parts.patches import Edges, Patches, compare, correlations, refined
from affinet.parts.placements import (
    FREEDOM,
    Array,
    about,
    is_inside,
    placed,
    project,
    rotations,
    size_of,
)
from affinet.parts.pyramid import Pyramid
from affinet.parts.symmetries import Symmetries
from affinet.parts.template import Template, level_for
from affinet.parts.uncertainty import determined, expected_error

# The confidence rises from 0 to 1 between these two shares of matching patches.
_PART_SHARES = (0.45, 0.85)
_SCENE_SHARES = (0.2, 0.6)  # Two views of a scene differ wherever it is not flat, or has moved.
_FORM_SHARES = (0.25, 0.6)  # Another edition of a form may have moved some of its paragraphs.
_SPREADS = (0.5, 0.85)  # The same for the extent of the matching patches, against that of all.
_GAINS = (0.15, 0.3)  # The same for a patch's contrast, against that of the others.
_SIMPLE_SHARES, _SIMPLE_LIKENESS = (0.7, 0.95), (0.65, 0.9)  # For a part with few edges.
_ALIKE, _LEEWAY = (0.8, 0.92), 0.2
_CONSTRAINTS = (0.0, 0.2)  # The same for the evidence on the least certain motion.
_EXPECTED_ERRORS = (3.5, 6)  # It falls to 0 between these, which are in pixels.
_SHARP = 0.82  # This share of the edges must also be sharp, or some may belong to a shadow.
_SHARP_INSIDE = 0.5  # Where the outline is not compared, no shadow can be taken for it.
# This scales the confidence if too few are sharp, or if a near symmetry may be right.
_AMBIGUOUS = 0.75
_LEAST_SCORE = 0.15  # A rough placement under this is not refined further.
# A whole picture is first fitted, and then judged, at up to so many pixels.
_FIRST_RADIUS, _JUDGED_RADIUS = 100, 512
_CLEAR_LEAD = 0.05
_CONVERGED = 0.9  # With a lower share, its fit is tried again.
_POLISH = 16  # The strictness of the last steps.
_LEAST_PATCHES = 40
_MOST_OPTIONS = 12


class Match(NamedTuple):
    """A refined placement.

    Attributes:
        middle: The middle of what the frame shows of the part, in the part's coordinates.
        share: From 0 to 1, by how much of the part matches.
        certainty: A factor on that, for doubts that a longer search cannot remove.
        score: It ranks matches that are equally sure.
    """

    placement: Array
    middle: Array
    share: float
    certainty: float = 1.0
    score: float = 0.0

    @property
    def confidence(self) -> float:
        return self.share * self.certainty


class _Fit(NamedTuple):
    """A picture's ``(1, 3, 3)`` placement, and the shares by which it is judged."""

    best: Array
    score: float = 0.0
    inside: float = 0.0
    constraint: float = 0.0
    spread: float = 0.0


def _matched(similarity: Array) -> Array:
    return 1 / (1 + np.exp((0.75 - similarity.astype(float)) / 0.04))


def _ramp(share: float, ends: tuple[float, float]) -> float:
    return float(np.interp(share, ends, (0, 1)))


def _in_contrast(patches: Patches, seen: Array, matched: Array) -> Array:
    """From 0 to 1, and low for patches that are far fainter than the others that match.

    Each patch has its own gain, so some of them would otherwise match mere noise.
    """
    gains, factors = seen.std(1) / (patches.values.std(1) + 1e-9), np.ones(len(seen))
    for kind in patches.on_outline, ~patches.on_outline:
        if len(good := np.sort(gains[kind & (matched > 0.5)])):
            factors[kind] = np.interp(gains[kind] / good[len(good) * 3 // 4], _GAINS, (0, 1))
    return factors


def _spread(patches: Patches, matched: Array) -> float:
    """How far the patches that match extend, as a share of how far all of them do."""
    areas = [
        np.linalg.det(np.cov(patches.centres.T, aweights=weights, bias=True))
        for weights in (matched**2 + 1e-9, None)
    ]
    return float(max(areas[0], 0) / max(areas[1], 1e-12)) ** 0.25


def _filled_in(patches: Patches, seen: Array, matched: Array) -> Array:
    """Which patches of a form fail to match only because ink was added to them."""
    if (good := matched > 0.5).sum() < len(matched) / 3:
        return np.zeros_like(good)
    values = patches.values
    gain = np.median(seen[good].std(1) / (values[good].std(1) + 1e-9))
    excess = seen - gain * values
    excess -= np.median(excess[good].mean(1))
    lighter, darker = ((patches.window * np.maximum(x, 0)).sum(1) for x in (excess, -excess))
    return ~good & (lighter < 0.2 * gain * values.std(1)) & (darker > 3 * lighter)


class Refiner:
    """Fits a template to one frame.

    Args:
        symmetry: The order that the user declared.
    """

    def __init__(
        self, template: Template, symmetries: Symmetries, symmetry: int, frame: Pyramid
    ) -> None:
        self.template, self.symmetries, self.symmetry = template, symmetries, symmetry
        self.frame = frame

    def _octave(self, linear: Array) -> Array:
        """By how many levels the frame's pyramid is ahead of the reference's."""
        return np.round(np.log2(size_of(linear) / self.template.radius + 1e-9)).astype(int)

    def screened(self, placements: Array, wanted: float) -> Array:
        """Roughly refine many placements, and return the promising ones, best first."""
        octaves = self._octave(linear_at(placements))
        found = [self._screened(placements[octaves == n], n, wanted) for n in np.unique(octaves)]
        placements, scores = map(np.concatenate, zip(*found, strict=True))
        return placements[np.argsort(-scores, kind="stable")]

    def _screened(self, placements: Array, octave: int, wanted: float) -> tuple[Array, Array]:
        top = self.template.top
        last = min(max(self.template.distinctive, -octave), top)
        for level in range(top, last - 1, -1):
            patches = self.template.patches(level)
            how = (5, 1) if level == top else (3, 2) if level > last else (2, 2)
            placements, similarity = refined(
                patches, self.frame, max(level + octave, 0), placements, *how
            )
            scores = patches.score(similarity)
            least = max(_LEAST_SCORE, (0.7 if wanted == 1 else 0.4) * scores.max())
            most = wanted * (4 if level == top else 2)
            kept: list[int] = []
            for index in np.argsort(-scores, kind="stable"):
                gaps = np.abs(placements[kept, :2] - placements[index, :2]).max((1, 2), initial=0)
                if scores[index] < least or len(kept) >= most:
                    break
                if (gaps > 2.0 ** (level + octave)).all():
                    kept.append(index)
            placements, scores = placements[kept], scores[kept]
            if not kept:
                break
        return placements, scores

    def as_part(self, placement: Array) -> Match:
        """Finish a screened placement. Whatever lies outside the frame counts against it."""
        template, octave = self.template, int(self._octave(linear_at(placement)))
        finest = min(max(0, -octave), template.top)
        judged = max(template.distinctive, finest)
        seen_at = max(judged + octave, 0)
        best, is_clear = self._among_symmetries(placement[None], octave)
        patches = template.patches(judged)
        best, similarity = refined(patches, self.frame, seen_at, best, 3, 2)
        score = float(patches.score(similarity)[0])
        share = self._share_of_part(best, similarity[:, 0], judged, octave)
        if not share > 0:
            return Match(best[0], np.zeros(2), 0.0, 1.0, score)
        best, sharp = self._finely(best, judged, finest, octave)
        for _ in range(2 * template.plain):
            if sharp >= _SHARP:
                break
            # A shadow's edge is told from the part's on a finer level than the one that is judged.
            level = max(judged - 1, finest)
            patches, starts = template.patches(level, True), best @ _pulled_in(template.freedom)
            starts, similarity = refined(patches, self.frame, max(level + octave, 0), starts, 5, 2)
            start = starts[None, patches.score(similarity).argmax()]
            other, sharper = self._finely(start, level, finest, octave)
            if sharper <= sharp + 0.01:
                break
            best, sharp = other, sharper
        # An edge with a shadow beside it still matches roughly, and pulls the pose aside.
        patches = template.patches(finest, strict=True)
        best, _ = refined(patches, self.frame, max(finest + octave, 0), best, 8, _POLISH)
        is_sharp = sharp >= (_SHARP if template.plain else _SHARP_INSIDE)
        is_doubtful = not (is_clear and is_sharp)
        certainty = _AMBIGUOUS if is_doubtful else 1.0
        if 360 not in (self.symmetry, self.symmetries.order):  # A round part may turn freely.
            certainty *= self._determined(best, judged, seen_at)
            if is_doubtful:
                detail = partial(template.patches, strict=True)
                certainty *= self._precision(best, range(finest, judged + 1), octave, detail)
        return Match(best[0], np.zeros(2), share, certainty, score)

    def _determined(self, best: Array, level: int, seen_at: int) -> float:
        """From 0 to 1, and 0 if the part matches as well when it slides."""
        template, patches = self.template, self.template.patches(level)
        similarity = correlations(patches, self.frame, seen_at, best)[:, 0]
        matched, pixel = _matched(similarity), 2**level / template.radius
        return determined(
            patches, self.frame, seen_at, best, similarity, matched, template.body, pixel
        )

    def _precision(
        self, best: Array, levels: range, octave: int, detail: Callable[[int], Patches | None]
    ) -> float:
        """From 0 to 1, by how well the strict patches of ``detail`` fix the visible part."""
        body, least = self.template.body, math.inf
        points = body[is_inside(project(best[0], body), self.frame.size)]
        if not len(points):
            return 0.0
        # The unit is the coarsest pixel: the frame's, the reference's, or that of a reduced view.
        radius = float(size_of(linear_at(best[0], points.mean(0))))
        pixel = max(1, radius / min(self.template.radius, _JUDGED_RADIUS))
        for level in levels:  # A blurred frame matches only on the coarser ones.
            if least > _EXPECTED_ERRORS[0] and (patches := detail(level)):
                compared = compare(patches, self.frame, max(level + octave, 0), best)[:, 0]
                found = expected_error(patches, best[0], compared, _matched(compared[:, 0]), points)
                least = min(least, found / pixel)
        return 1 - _ramp(least, _EXPECTED_ERRORS)

    def _share_of_part(self, best: Array, similarity: Array, level: int, octave: int) -> float:
        template, patches = self.template, self.template.patches(level)
        simplicity, likeness = template.simplicity, 1.0
        if simplicity > 0 or not template.plain:
            likeness = float(template.likeness(self.frame, octave, best)[0])
        # Real parts differ in detail, so less is asked of each patch if the whole is much alike.
        leeway = 0 if template.plain else _LEEWAY * _ramp(likeness, _ALIKE) * (1 - simplicity)
        matched = _matched(similarity + leeway)
        seen = patches.seen(self.frame, max(level + octave, 0), best)[0]
        matched *= _in_contrast(patches, seen, matched)
        ends = np.add(_PART_SHARES, simplicity * np.subtract(_SIMPLE_SHARES, _PART_SHARES))
        return min(
            _ramp(np.average(matched, weights=patches.importance), tuple(ends)),
            _ramp(patches.constraint(matched), _CONSTRAINTS),
            _ramp(likeness + 1 - simplicity, _SIMPLE_LIKENESS),
        )

    def _finely(self, best: Array, first: int, finest: int, octave: int) -> tuple[Array, float]:
        """Refine to the finest level, and also return the share of edges that match sharp ones."""
        for level in range(first, finest - 1, -1):
            patches = self.template.patches(level, strict=True)
            steps = 8 if level == finest else 2
            best, similarity = refined(patches, self.frame, max(level + octave, 0), best, steps, 4)
        return best, float(np.average(similarity[:, 0] > 0.6, weights=patches.importance))

    def _among_symmetries(self, best: Array, octave: int) -> tuple[Array, bool]:
        """Choose among the part's symmetries, and also return whether the choice is unambiguous."""
        symmetries, step = self.symmetries, math.tau / self.symmetry
        turns = angle_of(linear_at(symmetries.moves))
        is_declared = np.abs((turns + step / 2) % step - step / 2) < math.radians(1.5)
        is_clear = bool((is_declared | ~symmetries.exact).all())
        level = self.template.distinctive
        if not (symmetries.exact | is_declared).all():
            options = best @ symmetries.moves
            options = options[np.argsort(-self._telling(options, octave).sum(0))]
            best, is_told = self._told(options[:2], range(level, level - 1, -1), 2, octave)
            if (
                not is_told
            ):  # A wrong pose fits loosely, so the right one is not exactly a move away.
                options = np.concatenate([best, options[:_MOST_OPTIONS]])
                levels = range(self.template.top, level - 1, -1)
                best, is_told = self._told(options, levels, 4, octave)
            is_clear = is_clear and is_told
        return self._smallest_rotation(best), is_clear

    def _told(self, options: Array, levels: range, steps: int, octave: int) -> tuple[Array, bool]:
        """Refine similar poses. Return the best, and whether what sets it apart matches."""
        for level in levels:
            patches = self.template.patches(level)
            options, _ = refined(patches, self.frame, max(level + octave, 0), options, steps, 2)
        scores = self._telling(options, octave)
        winner = scores.sum(0).argmax()
        return options[None, winner], bool(scores[0, winner] > 0.6)

    def _smallest_rotation(self, placement: Array) -> Array:
        """Of those that the declared symmetry makes equal."""
        step = math.tau / self.symmetry
        excess = np.round(angle_of(linear_at(placement)) / step) * step
        return placement @ about(rotations(-excess), self.symmetries.pivot)

    def _telling(self, options: Array, octave: int) -> Array:
        """``(2, K)``: scores of the patches that tell similar poses apart, and of the whole."""
        patches, level = self.symmetries.distinctive, max(self.template.distinctive + octave, 0)
        scores = patches.score(correlations(patches, self.frame, level, options))
        if self.template.plain:
            return np.stack([scores, 0 * scores])
        return np.stack([scores, self.template.likeness(self.frame, octave, options)])

    def _shown(self, placement: Array, edges: Edges) -> Array:
        return is_inside(project(placement, edges.centres), self.frame.size)

    def as_picture(self, placement: Array, is_form: bool, is_anchored: bool) -> Match:
        """Finish a good placement of a detailed reference, by its fine detail.

        Args:
            is_anchored: Keypoints agree with it. If it is also large in the frame, only the overlap
                of the two images counts.
        """
        template = self.template
        edges = template.edges(max(template.distinctive - 1, 0), not is_form)
        if len(visible := edges.centres[self._shown(placement, edges)]) < _LEAST_PATCHES:
            return Match(placement, np.zeros(2), 0.0)
        linear = linear_at(placement, middle := visible.mean(0))
        octave = int(self._octave(linear))
        radius = template.radius * np.linalg.norm(visible - middle, axis=1).max()
        finest = min(max(0, -octave), template.top)
        first = max(level_for(radius, _FIRST_RADIUS), finest)
        # At half its size, the print of a small form looks like any other.
        judged = min(max(finest + (not is_form), level_for(radius, _JUDGED_RADIUS)), first)

        def fitted(best: Array, levels: range, strictness: int = 4) -> _Fit:
            fit = _Fit(best)
            for level in levels:
                edges = template.edges(level, not is_form)
                if (shown := self._shown(fit.best[0], edges)).sum() < _LEAST_PATCHES:
                    continue
                patches = template.picture_patches(edges, level < judged, shown)
                steps, seen_at = 10 if level in (levels[0], finest) else 4, max(level + octave, 0)
                best, similarity = refined(
                    patches, self.frame, seen_at, fit.best, steps, strictness
                )
                fit = _Fit(best)
                if level == judged:
                    matched, weights = _matched(similarity[:, 0]), patches.importance
                    if is_form:
                        seen = patches.seen(self.frame, seen_at, best)[0]
                        weights = weights * ~_filled_in(patches, seen, matched)
                    score = np.average(matched, weights=weights)
                    score *= matched.sum() >= _LEAST_PATCHES / 2
                    facts = shown.mean(), patches.constraint(matched), _spread(patches, matched)
                    fit = _Fit(best, float(score), *facts)
            return fit

        def detail(best: Array, level: int) -> Patches | None:
            edges = template.edges(level, not is_form)
            shown = self._shown(best[0], edges)
            return template.picture_patches(edges, True, shown) if shown.any() else None

        best, is_clear = self._among_symmetries(placement[None], octave)
        fit = fitted(best, range(first, judged - 1, -1))
        if fit.score < _CONVERGED and len(self.symmetries.moves) > 1:
            # What tells similar poses apart may be hidden, or outside the frame.
            given = fitted(self._smallest_rotation(placement[None]), range(first, judged - 1, -1))
            if given.score > fit.score + _CLEAR_LEAD:
                fit, is_clear = given, self.symmetries.exact.sum() == 1
        if _LEAST_SCORE < fit.score < _CONVERGED:
            # It may hold in one corner only. On coarser levels, the far side pulls it in.
            start = fitted(fit.best, range(min(first + 2, template.top), first - 1, -1), 1).best
            fit = max(fit, fitted(start, range(first, judged - 1, -1)), key=lambda one: one.score)

        is_scene = template.freedom == FREEDOM["projective"]
        ends = _FORM_SHARES if is_form else _SCENE_SHARES if is_scene else _PART_SHARES
        is_large = template.area * size_of(linear) ** 2 > math.prod(self.frame.size) / 3
        if is_anchored:
            share = _ramp(fit.score * (1 if is_large else fit.inside), ends)
        else:
            share = _ramp(fit.score * fit.inside, _PART_SHARES)
            share = min(share, _ramp(fit.constraint, _CONSTRAINTS))
        if is_form:  # A paragraph that has moved matches in a pose of its own.
            share = min(share, _ramp(fit.spread, _SPREADS))
        best = fit.best
        if share > 0:
            best = fitted(best, range(judged - 1, finest - 1, -1)).best
            levels = range(finest, judged + 1)
            share = min(share, self._precision(best, levels, octave, partial(detail, best)))
        return Match(best[0], middle, share, 1 if is_clear else _AMBIGUOUS, fit.score * fit.inside)


@cache
def _pulled_in(freedom: int) -> Array:
    """Moves that pull in each side of a part, since a dark one can be stretched over its shadow."""
    sides = np.tile(rotations(np.arange(12) * (math.tau / 12))[..., 0], (4, 1))
    amounts = np.repeat([0.018, 0.036, 0.055, 0.075], 12)[:, None, None]
    if freedom >= FREEDOM["affine"]:
        shrinking = sides[:, :, None] * sides[:, None]
    else:
        shrinking = np.eye(2) * (freedom == FREEDOM["similarity"])
    return placed(np.eye(2) - amounts * shrinking, -0.75 * amounts[:, 0] * sides)

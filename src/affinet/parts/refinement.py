"""Refines rough placements in one frame to exact ones, and says how sure each is."""

import math
from typing import NamedTuple

import numpy as np

from affinet.parts.patches import Patches, correlations, refined
from affinet.parts.placements import (
    FREEDOM,
    Array,
    about,
    angle_of,
    is_inside,
    jacobian,
    placed,
    project,
    rotations,
    size_of,
)
from affinet.parts.pyramid import Pyramid
from affinet.parts.symmetries import Symmetries
from affinet.parts.template import Template, level_for

# The confidence rises from 0 to 1 between these two shares of matching patches.
_PART_SHARES = (0.45, 0.85)
_SCENE_SHARES = (0.2, 0.6)  # Two views of a scene differ wherever it is not flat, or has moved.
LOG=[]
_CONSTRAINTS = (0.0, 0.2)  # The same for the evidence on the least certain motion.
_SHARP = 0.82  # This share of the edges must also be sharp, or some may belong to a shadow.
# This scales the confidence if too few are sharp, or if a near symmetry may be right.
_AMBIGUOUS = 0.75
_LEAST_SCORE = 0.15  # A rough placement under this is not refined further.
_JUDGED_RADIUS = 512  # A whole picture is judged at up to this many pixels.
_LEAST_PATCHES = 40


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


def _matched(similarity: Array) -> Array:
    return 1 / (1 + np.exp((0.75 - similarity.astype(float)) / 0.04))


def _ramp(share: float, ends: tuple[float, float]) -> float:
    return float(np.interp(share, ends, (0, 1)))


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
        octaves = self._octave(jacobian(placements))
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
        template, octave = self.template, int(self._octave(jacobian(placement)))
        finest = min(max(0, -octave), template.top)
        judged = max(template.distinctive, finest)
        seen_at = max(judged + octave, 0)
        best, is_clear = self._among_symmetries(placement[None], octave)
        patches = template.patches(judged)
        best, similarity = refined(patches, self.frame, seen_at, best, 3, 2)
        matched, score = _matched(similarity[:, 0]), float(patches.score(similarity)[0])
        share = _ramp(np.average(matched, weights=patches.importance), _PART_SHARES)
        share = min(share, _ramp(patches.constraint(matched), _CONSTRAINTS))
        LOG.append((np.average(matched, weights=patches.importance), patches.constraint(matched)))
        if not share > 0:
            return Match(best[0], np.zeros(2), 0.0, 1.0, score)
        best, sharp = self._finely(best, judged, finest, octave)
        if sharp < _SHARP and template.freedom >= FREEDOM["affine"]:
            patches = template.patches(judged, strict=True)
            starts, similarity = refined(patches, self.frame, seen_at, best @ _PULLED_IN, 4, 2)
            start = starts[None, patches.score(similarity).argmax()]
            best, sharp = max(
                (best, sharp), self._finely(start, judged, finest, octave), key=lambda x: x[1]
            )
        certainty = 1 if is_clear and sharp >= _SHARP else _AMBIGUOUS
        return Match(best[0], np.zeros(2), share, certainty, score)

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
        turns = angle_of(jacobian(symmetries.moves))
        is_declared = np.abs((turns + step / 2) % step - step / 2) < math.radians(1.5)
        is_clear = bool((is_declared | ~symmetries.exact).all())
        level = self.template.distinctive
        if not (symmetries.exact | is_declared).all():
            on_level = self.frame, max(level + octave, 0)
            telling, options = symmetries.distinctive, best @ symmetries.moves
            scores = telling.score(correlations(telling, *on_level, options))
            options = options[np.argsort(-scores)[:2]]
            options, _ = refined(self.template.patches(level), *on_level, options, 2, 2)
            scores = telling.score(correlations(telling, *on_level, options))
            best, is_clear = options[None, scores.argmax()], is_clear and scores.max() > 0.6
        excess = np.round(angle_of(jacobian(best)) / step) * step
        return best @ about(rotations(-excess), symmetries.pivot), is_clear

    def shown(self, placement: Array, level: int) -> Array:
        """Which of a level's edges lie in the frame."""
        return is_inside(project(placement, self.template.edges(level).centres), self.frame.size)

    def as_picture(self, placement: Array, is_form: bool, is_anchored: bool) -> Match:
        """Finish a good placement of a detailed reference, by its fine detail.

        Args:
            is_anchored: Keypoints agree with it. If it is also large in the frame, only the overlap
                of the two images counts.
        """
        template, best = self.template, placement[None]
        edges = template.edges(max(template.distinctive - 1, 0))
        visible = edges.centres[self.shown(placement, max(template.distinctive - 1, 0))]
        if len(visible) < _LEAST_PATCHES:
            return Match(placement, np.zeros(2), 0.0)
        middle = visible.mean(0)
        linear = jacobian(placement, middle)
        octave = int(self._octave(linear))
        radius = template.radius * np.linalg.norm(visible - middle, axis=1).max()
        finest = min(max(0, -octave), template.top)
        first = max(level_for(radius, 100), finest)
        judged = min(max(finest + 1, level_for(radius, _JUDGED_RADIUS)), first)
        area = template.area * size_of(linear) ** 2
        is_large = is_anchored and area > math.prod(self.frame.size) / 3
        best, is_clear = self._among_symmetries(best, octave)
        share = score = 0.0
        for level in range(first, finest - 1, -1):
            if (shown := self.shown(best[0], level)).sum() < _LEAST_PATCHES:
                return Match(placement, middle, 0.0)
            strict, seen_at = level < judged, max(level + octave, 0)
            patches = template.picture_patches(level, strict, shown)
            steps = 6 if level in (first, finest) else 4
            best, similarity = refined(patches, self.frame, seen_at, best, steps, 4)
            if level != judged:
                continue
            matched, weights = _matched(similarity[:, 0]), patches.importance
            if is_form:
                seen = patches.seen(self.frame, seen_at, best)[0]
                weights = weights * ~_filled_in(patches, seen, matched)
            inside = self.shown(best[0], level).mean()
            score = float(np.average(matched, weights=weights))
            is_scene = template.freedom == FREEDOM["projective"] and is_anchored and not is_form
            share = _ramp(score * (1 if is_large else inside), _SCENE_SHARES if is_scene else _PART_SHARES)
            LOG.append((score, patches.constraint(matched), inside, is_anchored))
            if not is_anchored:
                share = min(share, _ramp(patches.constraint(matched), _CONSTRAINTS))
            if not share > 0 or matched.sum() < _LEAST_PATCHES / 2:
                return Match(best[0], middle, 0.0, 1.0, score * inside)
            score *= inside
        return Match(best[0], middle, share, 1 if is_clear else _AMBIGUOUS, score)


def _pulled_in() -> Array:
    """Moves that pull in each side of a part, since a dark one can be stretched over its shadow."""
    sides = np.tile(rotations(np.arange(12) * (math.tau / 12))[..., 0], (3, 1))
    pulls = np.repeat([0.025, 0.05, 0.08], 12)[:, None] * sides
    return placed(np.eye(2) - pulls[:, :, None] * sides[:, None], -0.75 * pulls)


_PULLED_IN = _pulled_in()

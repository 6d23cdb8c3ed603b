"""Finds the poses in which a part looks like itself, by fitting it to rotated copies."""

import math
from dataclasses import dataclass

import numpy as np

from affinet.geometry.camera import linear_at
from affinet.parts.patches import Patches, correlations, refined
from affinet.parts.placements import FREEDOM, Array, about, rotations, size_of, stretch_of
from affinet.parts.template import Template

_ROTATIONS_TRIED, _DISTINCTIVE_PATCHES = 120, 24
_MIN_SIMILARITY, _APART = 0.5, 0.035


@dataclass(frozen=True)
class Symmetries:
    """Exact and near symmetries of the part, such as the rotation of a gear by one tooth.

    Attributes:
        pivot: The point that the rotations leave in place, in the part's coordinates.
        moves: ``(K, 3, 3)``, the identity first.
        exact: ``(K,)``, true where the move cannot be distinguished from the identity.
        coarsely: ``(K,)``, the same at the pose network's resolution.
        distinctive: The patches that distinguish the other moves.
        order: Of the part's rotational symmetry, which is 360 for a round part.
    """

    pivot: Array
    moves: Array
    exact: Array
    coarsely: Array
    distinctive: Patches
    order: int


def _fitted(template: Template, moves: Array, levels: range) -> tuple[Array, Array]:
    """Those of the moves that can be refined to a good match, and their scores."""
    placements, scores = template.to_reference @ moves, np.zeros(0)
    for level in levels:
        patches = template.patches(level)
        placements, similarity = refined(patches, template.image, level, placements, 5, 2)
        scores = patches.score(similarity)
        promising = scores > (0.6 if level > template.distinctive else 1) * _MIN_SIMILARITY
        promising[0] = True
        placements, scores = placements[promising], scores[promising]
    return template.to_part @ placements, scores


def _pivot(template: Template) -> Array:
    """A template that was cut from a picture is seldom centred on its part."""
    turns = about(rotations(math.tau / np.array([2, 3, 5])), np.zeros(2))
    moves, scores = _fitted(template, turns, range(template.top, template.distinctive - 1, -1))
    best = moves[scores.argmax()]
    gap = np.eye(2) - linear_at(best)
    if scores.max() < _MIN_SIMILARITY or np.linalg.det(gap) < 0.5:
        return np.zeros(2)
    return np.linalg.solve(gap, best[:2, 2] / best[2, 2])


def symmetries_of(template: Template, stretch: float) -> Symmetries:
    """Args:
    stretch: The largest factor by which two poses can differ in aspect ratio.
    """
    pivot, level = _pivot(template), template.distinctive
    turns = rotations(np.arange(_ROTATIONS_TRIED) * (math.tau / _ROTATIONS_TRIED))
    if template.freedom >= FREEDOM["affine"]:
        # After whitening, a rectangle has the symmetries of a square.
        root = np.linalg.cholesky(template.covariance + np.eye(2))
        turns = np.concatenate([turns, root @ turns @ np.linalg.inv(root)])
    levels = range(min(template.top, level + 1), level - 1, -1)
    moves, scores = _fitted(template, about(turns, pivot), levels)
    moves[0] = np.eye(3)
    moves /= moves[:, 2:, 2:]
    stretches, sizes = stretch_of(linear_at(moves)), size_of(linear_at(moves))
    possible = (stretches < 1.05 * stretch) & (np.abs(np.log(sizes)) < 0.05)
    apart = max(_APART, 1.5 / template.radius) * math.sqrt(2)
    kept = [0]
    for index in np.argsort(-scores):
        if (
            possible[index]
            and np.linalg.norm(moves[kept] - moves[index], axis=(1, 2)).min() > apart
        ):
            kept.append(index)

    def compared(level: int, moves: Array) -> Array:
        placements = template.to_reference @ moves
        return correlations(template.patches(level), template.image, level, placements)

    misfit = (0.9 - compared(level, moves[kept])).clip(0, 0.5)
    exact = (misfit <= 0.2).all(0)
    exact[0] = True
    coarsely = template.patches(template.top).score(compared(template.top, moves[kept])) > 0.7
    distinctive = template.patches(level).only(_covering(misfit[:, ~exact]))
    # No gear's tooth angle divides all of these angles.
    is_round = compared(level, about(rotations(np.array([0.37, 1.0, 2.1])), pivot)).min() > 0.7
    order = 360 if is_round else int((exact & (stretches[kept] < 1.04)).sum())
    return Symmetries(pivot, moves[kept], exact, coarsely, distinctive, order)


def _covering(misfit: Array) -> Array:
    """Greedily choose a few rows so that every column has some large entries among them."""
    misfit, chosen = misfit.copy(), []
    covered = np.zeros(misfit.shape[1])
    for _ in range(min(_DISTINCTIVE_PATCHES, len(misfit))):
        chosen.append(best := (misfit @ np.exp(-3 * covered)).argmax())
        covered += misfit[best]
        misfit[best] = -1
    return np.array(chosen)

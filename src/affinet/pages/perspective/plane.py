"""Fitting the page's orientation in space, and the focal length, to directions seen in the photo.

The page's rows meet in one vanishing point and its columns in another. Together with the focal
length, the two give the rotation from the page to the camera.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import cv2
import numpy as np

from affinet.geometry.camera import (
    USUAL_FOCAL_LENGTH,
    focal_pixels,
    lifted,
    mapped,
    middle_of,
    shift,
)
from affinet.pages.perspective.cues import NO_DIRECTIONS, Directions, Spacing

STEEPEST = math.radians(62)
_USUAL_SLANT = 0.45  # Radians about each axis.
_STROKE_SLANT = math.radians(0.6)  # By which upright type may seem to lean.
_ITALIC_SLANT = math.radians(15)
_ITALIC_COST = 3.0  # Minus the logarithm of the odds that a page's strokes all lean.
_TAIL = 4.0  # Beyond about twice its error, a measurement's pull fades.


class Evidence(NamedTuple):
    """All is in the photo's pixels but ``spacing``, which is in the view of ``to_view``."""

    rows: Directions
    columns: Directions
    strokes: Directions = NO_DIRECTIONS
    spacing: Spacing | None = None
    to_view: np.ndarray = np.eye(3)


@dataclass(frozen=True)
class Plane:
    """The page as a camera sees it.

    Attributes:
        size: The photo's.
        focal_length: The 35 mm equivalent, if it is known.
        axes: ``(3, 3)``. Its columns are the page's rows, columns and normal, for the camera.
        zoom: The logarithm of the focal length over the known or the usual one.
        lean: Radians by which the strokes lean on the page.
        is_italic: They may lean by any angle, as in italics and handwriting.
    """

    size: tuple[int, int]
    focal_length: float | None
    axes: np.ndarray
    zoom: float = 0.0
    lean: float = 0.0
    is_italic: bool = False

    @property
    def focal(self) -> float:
        usual = focal_pixels(self.focal_length or USUAL_FOCAL_LENGTH, self.size)
        return usual * math.exp(self.zoom)

    @property
    def camera(self) -> np.ndarray:
        return shift(middle_of(self.size)) @ np.diag([self.focal, self.focal, 1])

    @property
    def to_front(self) -> np.ndarray:
        """The homography from the photo to the page, at about the photo's scale."""
        return np.diag([self.focal, self.focal, 1]) @ np.linalg.inv(self.camera @ self.axes)

    @property
    def slant(self) -> float:
        return math.acos(min(abs(self.axes[2, 2]), 1))

    def moved(self, change: np.ndarray) -> "Plane":
        axes = self.axes @ cv2.Rodrigues(change[:3])[0]
        return replace(self, axes=axes, zoom=self.zoom + change[3], lean=self.lean + change[4])

    def crosswise(self) -> "Plane":
        """With rows and columns exchanged."""
        return replace(self, axes=self.axes[:, [1, 0, 2]] * [1, -1, 1], lean=0.0)

    def angles_at(self, points: np.ndarray) -> np.ndarray:
        """``(2, N)``, the directions of the rows and of the columns in the photo."""
        vanishing = (self.camera @ self.axes).T[:2, None]
        towards = vanishing[..., :2] - vanishing[..., 2:] * points
        return np.arctan2(towards[..., 1], towards[..., 0])


def moved_through(matrix: np.ndarray, seen: Directions) -> Directions:
    points = mapped(matrix, seen.points)
    steps = mapped(matrix, seen.points + seen.steps) - points
    return seen._replace(points=points, steps=steps / np.hypot(*steps.T)[:, None])


def misses(vanishing: np.ndarray, seen: Directions) -> np.ndarray:
    """``(..., N)``, the tangent of the angle by which directions miss ``(..., 3)`` points."""
    lines = np.cross(lifted(seen.points), np.c_[seen.steps, np.zeros(len(seen.steps))])
    ahead = np.c_[seen.steps, -(seen.steps * seen.points).sum(1)]
    along = vanishing @ ahead.T
    return vanishing @ lines.T / np.where(np.abs(along) < 1e-9, 1e-9, along)


def _votes(vanishing: np.ndarray, seen: Directions, spread: float) -> np.ndarray:
    return 1 / (1 + (misses(vanishing, seen) / spread) ** 2) @ seen.weights


def _normals(rows: np.ndarray, pitches: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The columns and normals of planes that hold a direction, and are rotated about it."""
    level = np.cross([0, 0, 1], rows)
    level /= np.linalg.norm(level)
    columns = np.cos(pitches)[:, None] * level + np.sin(pitches)[:, None] * np.cross(rows, level)
    return columns, np.cross(rows, columns)


def usual_angles(seen: Directions) -> list[float]:
    """The two commonest directions. The first may be that of slanted handwriting's strokes."""
    angles = np.radians(np.arange(0, 180, 5))
    doubled = 2 * (np.arctan2(*seen.steps.T[::-1])[:, None] - angles)
    votes = seen.weights @ np.exp(6 * np.cos(doubled))
    is_peak = (
        (votes >= np.roll(votes, 1)) & (votes > np.roll(votes, -1)) & (votes > 0.2 * votes.max())
    )
    return angles[is_peak][np.argsort(-votes[is_peak])[:2]].tolist()


def rough_plane(
    seen: Directions, usual: float, size: tuple[int, int], focal_length: float | None
) -> Plane:
    """The plane that most directions follow, among those whose rows run at about this angle."""
    plane = Plane(size, focal_length, np.eye(3))
    turns, yaws = np.meshgrid(
        usual + np.radians(np.arange(-24, 25, 1.5)), np.radians(np.arange(-54, 55, 3))
    )
    rows = np.stack([np.cos(turns) * np.cos(yaws), np.sin(turns) * np.cos(yaws), np.sin(yaws)], -1)
    votes = _votes(rows @ plane.camera.T, seen, math.radians(2.5)) * (1 - 0.05 * yaws**2)
    best = rows.reshape(-1, 3)[votes.argmax()]
    columns, normals = _normals(best, pitches := np.radians(np.arange(-50, 51, 2)))
    votes = _votes(columns @ plane.camera.T, seen, math.radians(3)) - 8 * pitches**2
    return replace(
        plane, axes=np.stack([best, columns[votes.argmax()], normals[votes.argmax()]], 1)
    )


def _column_errors(
    columns: np.ndarray, lean: float, evidence: Evidence
) -> list[tuple[np.ndarray, np.ndarray]]:
    """For ``(..., 3)`` vanishing points, the residuals in standard errors, and their weights."""
    _, lines, strokes, spacing, to_view = evidence
    terms = [
        (misses(columns, lines) / lines.errors, lines.weights),
        ((misses(columns, strokes) - lean) / strokes.errors, strokes.weights),
    ]
    if spacing is not None:
        point = columns @ (shift(-spacing.middle) @ to_view).T
        rates = -point[..., 2:] / np.where(point[..., 1:2] == 0, 1e-9, point[..., 1:2])
        terms.append(((rates - spacing.rate) / spacing.error, np.array([3.0])))
    return terms


def _zoom_spread(plane: Plane) -> float:
    return 0.04 if plane.focal_length else 0.25


def _residuals(plane: Plane, evidence: Evidence) -> tuple[np.ndarray, np.ndarray]:
    rows, columns, _ = (plane.camera @ plane.axes).T
    lean = plane.lean / (_ITALIC_SLANT if plane.is_italic else _STROKE_SLANT)
    # A long lens would explain any shear, so that prior counts as nine wide ones, with less tail.
    priors = [*plane.axes[:2, 2] / _USUAL_SLANT, plane.zoom / _zoom_spread(plane) / 3, lean]
    terms = [
        (misses(rows, evidence.rows) / evidence.rows.errors, evidence.rows.weights),
        *_column_errors(columns, plane.lean, evidence),
        (np.array(priors), np.array([1, 1, 9, 1])),
    ]
    residuals, weights = map(np.concatenate, zip(*terms, strict=True))
    return residuals, weights


def _costs(residuals: np.ndarray, weights: np.ndarray) -> np.ndarray:
    return _TAIL / 2 * np.log1p(residuals**2 / _TAIL) @ weights


def _jacobian(function: Callable[[Plane], np.ndarray], plane: Plane) -> np.ndarray:
    here = function(plane)
    return np.stack([function(plane.moved(step)) - here for step in 1e-6 * np.eye(5)], -1) / 1e-6


def _descended(
    plane: Plane, evidence: Evidence, slack: tuple[float, ...]
) -> tuple[Plane, np.ndarray]:
    """Reweighted Gauss-Newton steps, and the covariance. ``slack`` widens the errors at each."""
    for factor in slack:
        residuals, weights = _residuals(plane, evidence)
        slopes = _jacobian(lambda other: _residuals(other, evidence)[0], plane)
        weights = weights / (1 + (residuals / factor) ** 2 / _TAIL)
        covariance = np.linalg.inv(slopes.T * weights @ slopes + 0.1 * np.eye(5))
        plane = plane.moved((-covariance @ (slopes.T * weights @ residuals)).clip(-0.2, 0.2))
    return plane, covariance


def _best_pitch(plane: Plane, evidence: Evidence) -> Plane:
    """Keep the rows' vanishing point, and try every rotation about them at every focal length."""
    rows, found = plane.camera @ plane.axes[:, 0], []
    pitches = np.radians(np.arange(-56, 56.1, 0.7))
    for steps in np.arange(-2, 3.1, 0.5):
        other = replace(plane, zoom=steps * _zoom_spread(plane), lean=0.0)
        axis = np.linalg.solve(other.camera, rows)
        columns, normals = _normals(axis := axis / np.linalg.norm(axis), pitches)
        terms = _column_errors(columns @ other.camera.T, 0, evidence)
        costs = sum(_costs(residuals / 2, weights) for residuals, weights in terms)
        costs = costs + ((pitches / _USUAL_SLANT) ** 2 + steps**2) / 4
        best = costs.argmin()
        found.append(
            (costs[best], replace(other, axes=np.stack([axis, columns[best], normals[best]], 1)))
        )
    return min(found, key=lambda pair: pair[0])[1]


class Fit(NamedTuple):
    """A plane, and the covariance of the five numbers that :meth:`Plane.moved` takes."""

    plane: Plane
    covariance: np.ndarray

    def errors_at(self, points: np.ndarray) -> np.ndarray:
        """``(2, N)``, the standard errors of :meth:`Plane.angles_at`."""
        here = self.plane.angles_at(points)
        slopes = _jacobian(lambda other: np.sin(other.angles_at(points) - here), self.plane)
        return np.sqrt((slopes @ self.covariance * slopes).sum(-1))


def _fitted(plane: Plane, evidence: Evidence) -> tuple[float, Fit]:
    """The best plane that keeps about these rows, after its cost."""
    strokes = evidence.strokes
    plane = _best_pitch(
        plane, evidence._replace(strokes=NO_DIRECTIONS) if plane.is_italic else evidence
    )
    if plane.is_italic:
        plane = replace(
            plane, lean=float(np.median(misses(plane.camera @ plane.axes[:, 1], strokes)))
        )
    plane, covariance = _descended(plane, evidence, (2, 1.5, 1, 1, 1))
    cost = _costs(*_residuals(plane, evidence)) + _ITALIC_COST * plane.is_italic
    return float(cost), Fit(plane, covariance)


def fit_plane(start: Plane, evidence: Evidence) -> Fit:
    plane, _ = _descended(start, Evidence(evidence.rows, NO_DIRECTIONS), (6, 3, 1.5))
    kinds = (False, True) if len(evidence.strokes.points) else (False,)
    fits = [_fitted(replace(plane, is_italic=kind), evidence) for kind in kinds]
    return min(fits, key=lambda pair: pair[0])[1]

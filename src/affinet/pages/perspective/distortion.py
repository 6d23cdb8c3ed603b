"""How far from a rectangle a page appears, and how well that is known. Angles are in degrees."""

import math

import numpy as np

from affinet.geometry.camera import angle_of, linear_at, mapped
from affinet.pages.perspective.content import Content
from affinet.pages.perspective.plane import misses


def turn_at(matrix: np.ndarray, point: np.ndarray) -> float:
    """The clockwise rotation that is nearest to a homography around a point."""
    return math.degrees(angle_of(linear_at(matrix, point)))


def _side_middles(front: np.ndarray, points: np.ndarray) -> np.ndarray:
    """The middles of the sides of the upright box around points, clockwise from the top."""
    seen = mapped(front, points)
    low, high = seen.min(0), seen.max(0)
    return low + np.array([[0.5, 0], [1, 0.5], [0.5, 1], [0, 0.5]]) * (high - low)


def distortion(front: np.ndarray, points: np.ndarray, other: np.ndarray | None = None) -> float:
    """By how much the sides of the box around points stay off after the best rotation.

    Args:
        front: The homography that shows the page from the front.
        other: One that the photo is first warped with.
    """
    back = np.linalg.inv(front) if other is None else other @ np.linalg.inv(front)
    middles = _side_middles(front, points)
    sides = [linear_at(back, middle)[:, index % 2] for index, middle in enumerate(middles)]
    turns = np.degrees([math.atan2(y, x) for x, y in sides]) - [0, 90, 0, 90]
    return float(np.ptp((turns - turns[0] + 180) % 360) / 2)


def uncertainty(content: Content) -> float:
    """The standard error of those sides' directions. Lines that fit no plane, if curled, add."""
    plane = content.fit.plane
    middles = mapped(np.linalg.inv(plane.to_front), _side_middles(plane.to_front, content.hull))
    errors = content.fit.errors_at(middles)[[0, 1, 0, 1], range(4)]
    misfit = np.quantile(
        np.abs(misses(plane.camera @ plane.axes[:, 0], content.evidence.rows)), 0.8
    )
    return math.degrees(max(errors.max(), misfit))

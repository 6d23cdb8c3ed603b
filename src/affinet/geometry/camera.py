"""The front view of a rectangle that a pinhole camera saw. It works on NumPy, in float64.

The camera has square pixels, and its axis passes through the middle of the image. Focal lengths
are 35 mm equivalents, as EXIF gives them.
"""

import math
from collections.abc import Sequence

import numpy as np

_FILM_DIAGONAL = math.hypot(36, 24)
# Phones' main cameras have 24 to 30 mm. Video and cropped photos have more.
USUAL_FOCAL_LENGTH = 29.0
_SPREAD_IF_UNKNOWN, _SPREAD_IF_KNOWN = 0.25, 0.03  # Of the focal length's logarithm.
_SQUARENESS = math.radians(0.5)  # How far real paper's corners are from right angles.
_UNIT_SQUARE = np.array([[0.0, 0], [1, 0], [1, 1], [0, 1]])


def focal_pixels(focal_length: float, size: Sequence[int]) -> float:
    return focal_length / _FILM_DIAGONAL * math.hypot(*size)


def middle_of(size: Sequence[int]) -> np.ndarray:
    return (np.array([size[1], size[0]]) - 1) / 2


def outline_of(size: Sequence[int]) -> np.ndarray:
    """The ``(4, 2)`` outer corners of an image, clockwise from the top left."""
    return _UNIT_SQUARE * [size[1], size[0]] - 0.5


def shift(offset: np.ndarray) -> np.ndarray:
    return np.array([[1, 0, offset[0]], [0, 1, offset[1]], [0, 0, 1.0]])


def resizing(factors: np.ndarray | float) -> np.ndarray:
    """The matrix from an image's pixels to a copy's, resized by one factor or by those of x, y."""
    x, y = np.broadcast_to(factors, 2)
    return np.array([[x, 0, (x - 1) / 2], [0, y, (y - 1) / 2], [0, 0, 1.0]])


def angle_of(linear: np.ndarray) -> np.ndarray:
    """Radians of the nearest rotation, clockwise on screen."""
    return np.arctan2(linear[..., 1, 0] - linear[..., 0, 1], linear[..., 0, 0] + linear[..., 1, 1])


def lifted(points: np.ndarray) -> np.ndarray:
    """``(..., 2)`` points as (x, y, 1)."""
    return np.concatenate([points, np.ones_like(points[..., :1])], -1)


def mapped(matrix: np.ndarray, points: np.ndarray) -> np.ndarray:
    result = lifted(points) @ matrix.T
    return result[..., :2] / result[..., 2:]


def linear_at(matrix: np.ndarray, point: np.ndarray | None = None) -> np.ndarray:
    """The ``(..., 2, 2)`` linear maps of homographies near points, by default the origin."""
    moved = matrix[..., 2:] if point is None else matrix @ lifted(point)[..., None]
    depth = moved[..., 2:, :]
    return (matrix[..., :2, :2] - moved[..., :2, :] / depth * matrix[..., 2:, :2]) / depth


def is_clockwise_convex(corners: np.ndarray) -> bool:
    edges = np.roll(corners, -1, 0) - corners
    after = np.roll(edges, -1, 0)
    return bool((edges[:, 0] * after[:, 1] - edges[:, 1] * after[:, 0] > 0).all())


def from_unit_square(corners: np.ndarray) -> np.ndarray:
    """The homography that takes (0, 0), (1, 0), (1, 1) and (0, 1) to four corners."""
    first, second, third, fourth = lifted(corners)
    a, b, c = np.linalg.solve(np.stack([second, fourth, -first], 1), third)
    return np.stack([a * second - c * first, b * fourth - c * first, c * first], 1) / c


def rectangle_shape(
    corners: np.ndarray, size: Sequence[int], focal_length: float | None = None
) -> tuple[float, float]:
    """A seen rectangle's width over its height, and how many degrees it is out of square.

    The right angle between its sides gives the focal length, unless two of them are parallel in
    the image. So that is weighed against the given or the usual focal length.
    """
    across, down, _ = from_unit_square(corners - middle_of(size)).T
    offsets = np.linspace(-0.9, 1.6, 501)
    focals = focal_pixels(focal_length or USUAL_FOCAL_LENGTH, size) * np.exp(offsets)
    widths, heights = (np.hypot(np.hypot(*side[:2]), focals * side[2]) for side in (across, down))
    cosines = (across[:2] @ down[:2] + focals**2 * across[2] * down[2]) / (widths * heights)
    spread = _SPREAD_IF_KNOWN if focal_length else _SPREAD_IF_UNKNOWN
    # Both have heavy tails: a photo may have been cropped, and a corner may be bent.
    costs = np.log1p((cosines / _SQUARENESS) ** 2 / 4) + np.log1p((offsets / spread) ** 2 / 4)
    best = costs.argmin()
    return float(widths[best] / heights[best]), math.degrees(math.asin(abs(cosines[best])))


def at_own_resolution(matrix: np.ndarray, point: np.ndarray) -> np.ndarray:
    """A homography, scaled to shrink nothing around ``point``, and moved to put that at (0, 0)."""
    zoom = 1 / np.linalg.svd(linear_at(matrix, point), compute_uv=False)[1]
    matrix = np.diag([zoom, zoom, 1]) @ shift(-mapped(matrix, point)) @ matrix
    return matrix / (matrix[2] @ lifted(point))


def front_view(
    corners: np.ndarray, size: Sequence[int], focal_length: float | None = None
) -> np.ndarray:
    """The homography that shows a rectangle from the front, in its true proportions.

    Its middle goes to (0, 0), and its sides become whole numbers of pixels.

    Args:
        corners: ``(4, 2)`` in pixels, clockwise from the one that is to be at the top left.
        size: The image's (height, width).
    """
    if not (np.isfinite(corners).all() and is_clockwise_convex(corners)):
        raise ValueError(
            f"corners must go clockwise around a convex quadrilateral, got {corners.tolist()}"
        )
    to_image = from_unit_square(corners)
    middle = mapped(to_image, np.array([0.5, 0.5]))
    aspect, _ = rectangle_shape(corners, size, focal_length)
    matrix = at_own_resolution(np.diag([aspect, 1, 1]) @ np.linalg.inv(to_image), middle)
    sides = 2 * mapped(matrix, corners[2])
    return np.diag([*(np.maximum(sides.round(), 1) / sides), 1]) @ matrix

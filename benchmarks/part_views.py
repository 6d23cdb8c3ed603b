"""Flat parts seen from the side in clutter, drawn with OpenCV. It shares no code with affinet."""

from pathlib import Path

import cv2
import numpy as np

SIZE, PART = (800, 600), 299  # The frame, and the longer side of a reference.
FOCAL = 900


def photo(path: Path, longest: int) -> np.ndarray:
    image = cv2.imread(str(path))[..., ::-1]
    zoom = longest / max(image.shape[:2])
    return cv2.resize(image, None, fx=zoom, fy=zoom, interpolation=cv2.INTER_AREA)


def corners_of(image: np.ndarray) -> np.ndarray:
    height, width = image.shape[:2]
    return np.array([[0, 0], [width - 1, 0], [width - 1, height - 1], [0, height - 1]], float)


def mapped(matrix: np.ndarray, points: np.ndarray) -> np.ndarray:
    return cv2.perspectiveTransform(np.asarray(points, float)[None], matrix)[0]


def _view(part: np.ndarray, tilt: float, rng: np.random.Generator) -> np.ndarray:
    """A pinhole camera's homography, at any rotation and a scale of 0.7 to 1.3, wholly in view."""
    middle = corners_of(part)[2] / 2
    while True:
        axis, spin = rng.uniform(0, 2 * np.pi, 2)
        turn = cv2.Rodrigues(np.radians(tilt) * np.array([np.cos(axis), np.sin(axis), 0]))[0]
        turn = turn @ cv2.Rodrigues(np.array([0, 0, spin]))[0]
        plane = np.c_[turn[:, :2], [0, 0, FOCAL / rng.uniform(0.7, 1.3)]]
        x, y = rng.uniform(0.2, 0.8, 2) * SIZE
        camera = np.array([[FOCAL, 0, x], [0, FOCAL, y], [0, 0, 1]])
        matrix = camera @ plane @ [[1, 0, -middle[0]], [0, 1, -middle[1]], [0, 0, 1]]
        corners = mapped(matrix, corners_of(part))
        if corners.min() > 2 and (corners < np.subtract(SIZE, 3)).all():
            return matrix / matrix[2, 2]


def _lay(scene: np.ndarray, part: np.ndarray, matrix: np.ndarray) -> None:
    """Drawn at twice the size and averaged. A fourth channel is the part's opacity."""
    alpha = part[..., 3:] / 255 if part.shape[2] == 4 else np.ones_like(part[..., :1])
    layer = np.dstack([part[..., :3] * alpha, alpha]).astype(np.float32)
    corners = mapped(matrix, corners_of(part))
    (left, top), (right, bottom) = corners.min(0).astype(int) - 1, corners.max(0).astype(int) + 3
    double = np.array([[2, 0, 0.5 - 2 * left], [0, 2, 0.5 - 2 * top], [0, 0, 1]]) @ matrix
    large = cv2.warpPerspective(layer, double, (2 * (right - left), 2 * (bottom - top)))
    layer = cv2.resize(large, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA)
    under = scene[top:bottom, left:right]
    under[:] = under * (1 - layer[..., 3:]) + layer[..., :3]


def side_view(
    part: np.ndarray | None, tilt: float, clutter: list[Path], rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray | None]:
    """A frame, and the homography from the part's pixels to its own.

    The first photo of the clutter is the background, and the others lie on it as the part does.
    """
    scene = cv2.resize(photo(clutter[0], PART), SIZE, interpolation=cv2.INTER_CUBIC).astype(
        np.float32
    )
    for other in (photo(path, PART) for path in clutter[1:]):
        _lay(scene, other, _view(other, rng.uniform(0, 60), rng))
    matrix = None if part is None else _view(part, tilt, rng)
    if matrix is not None:
        _lay(scene, part, matrix)
    light = cv2.resize(rng.uniform(0.6, 1.1, (2, 3)).astype(np.float32), SIZE)[..., None]
    scene = cv2.GaussianBlur(scene * light, (0, 0), 0.6)
    scene += 2 * rng.standard_normal(scene.shape, np.float32)
    return scene.round().clip(0, 255).astype(np.uint8), matrix

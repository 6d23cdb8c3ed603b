"""What is to be done to a page. ``affinet.pictures.corrected`` applies it to the pixels."""

from typing import NamedTuple

import numpy as np


def is_sideways(matrix: np.ndarray, aspect: float = 1.0) -> bool:
    """Whether the rotation on paper is nearer to 90 degrees than to 0 or 180."""
    # The margin gives 45 degrees one answer, whatever the rounding.
    return bool(abs(matrix[0, 1]) > abs(matrix[0, 0]) * aspect * (1 + 1e-9))


def moves_whole_pixels(matrix: np.ndarray) -> bool:
    """Whether a ``(3, 3)`` matrix only rearranges pixels, as quarter turns, flips and crops do."""
    is_whole = (matrix == matrix.round()).all() and matrix[2].tolist() == [0, 0, 1]
    return bool(is_whole and abs(matrix[:2, :2]).sum() == 2)


def jacobians(matrix: np.ndarray, points: np.ndarray) -> np.ndarray:
    """The ``(N, 2, 2)`` linear maps that a homography comes to near ``(N, 2)`` points."""
    mapped = points @ matrix[:, :2].T + matrix[:, 2]
    depths = mapped[:, 2, None, None]
    return (matrix[:2, :2] - mapped[:, :2, None] / depths * matrix[2, :2]) / depths


def normalised(matrix: np.ndarray, size: tuple[int, int]) -> tuple[np.ndarray, np.ndarray]:
    """A homography onto a result of ``size``, and its ``(2, 2)`` linear part at the middle.

    Any multiple of a homography is the same map. This one's last coordinate is 1 at the middle of
    the result, and so it is positive on the visible side of the horizon.
    """
    matrix = np.asarray(matrix, np.float64)
    if not (np.isfinite(matrix).all() and np.linalg.det(matrix)):
        raise ValueError(f"a correction's matrix must be invertible, got {matrix.tolist()}")
    if not matrix[2, :2].any():
        matrix = matrix / matrix[2, 2]
        return matrix, matrix[:2, :2]
    source = np.linalg.solve(matrix, [(size[1] - 1) / 2, (size[0] - 1) / 2, 1])
    matrix = matrix * source[2]
    return matrix, jacobians(matrix, source[None, :2] / source[2])[0]


class Correction(NamedTuple):
    """How a page is to be warped.

    Attributes:
        matrix: ``(3, 3)``, from the page's pixels to the result's. It may be a homography.
        size: The result's (height, width).
        fill: The background, as a colour of ``Picture.appearance``.
        margins: Rows and columns, at each end of the result, that show only the background.
    """

    matrix: np.ndarray
    size: tuple[int, int]
    fill: np.ndarray
    margins: tuple[int, int] = (0, 0)

    @property
    def is_affine(self) -> bool:
        """False if it corrects perspective."""
        return not self.matrix[2, :2].any()

    @property
    def is_lossless(self) -> bool:
        """Whether it only rearranges pixels, as quarter turns, flips and crops do."""
        return moves_whole_pixels(self.matrix)

    def quarter_turns(self, size: tuple[int, int]) -> int | None:
        """Its clockwise quarter turns of a page of this size, or None if it does anything else."""
        if not self.is_lossless:
            return None
        height, width = size
        right, bottom = width - 1, height - 1
        exact = {
            1: ([[0, -1, bottom], [1, 0, 0]], (width, height)),
            2: ([[-1, 0, right], [0, -1, bottom]], (height, width)),
            3: ([[0, 1, 0], [-1, 0, right]], (width, height)),
        }
        found = self.matrix[:2].tolist(), tuple(self.size)
        return next((turns for turns, wanted in exact.items() if found == wanted), None)

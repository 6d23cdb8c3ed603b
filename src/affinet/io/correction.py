"""What is to be done to a page. ``affinet.pictures.corrected`` applies it to the pixels."""

from typing import NamedTuple

import numpy as np


def is_sideways(matrix: np.ndarray, aspect: float = 1.0) -> bool:
    """Whether the rotation on paper is nearer to 90 degrees than to 0 or 180."""
    # The margin gives 45 degrees one answer, whatever the rounding.
    return bool(abs(matrix[0, 1]) > abs(matrix[0, 0]) * aspect * (1 + 1e-9))


class Correction(NamedTuple):
    """How a page is to be warped.

    Attributes:
        matrix: ``(3, 3)``, from the page's pixels to the result's.
        size: The result's (height, width).
        fill: The background, as a colour of ``Picture.appearance``.
        margins: Rows and columns, at each end of the result, that show only the background.
    """

    matrix: np.ndarray
    size: tuple[int, int]
    fill: np.ndarray
    margins: tuple[int, int] = (0, 0)

    @property
    def is_lossless(self) -> bool:
        """Whether it only rearranges pixels, as quarter turns, flips and crops do."""
        return bool(
            (self.matrix == self.matrix.round()).all() and abs(self.matrix[:2, :2]).sum() == 2
        )

    def quarter_turns(self, size: tuple[int, int]) -> int | None:
        """Its clockwise quarter turns of a page of this size, or None if it does anything else."""
        height, width = size
        right, bottom = width - 1, height - 1
        exact = {
            1: ([[0, -1, bottom], [1, 0, 0]], (width, height)),
            2: ([[-1, 0, right], [0, -1, bottom]], (height, width)),
            3: ([[0, 1, 0], [-1, 0, right]], (width, height)),
        }
        found = self.matrix[:2].tolist(), tuple(self.size)
        return next((turns for turns, wanted in exact.items() if found == wanted), None)

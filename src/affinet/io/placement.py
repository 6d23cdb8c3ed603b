"""Where a file's pixels went, so that the coordinates in its metadata can follow them."""

from dataclasses import dataclass, field, replace

import numpy as np


def _orienting(orientation: int) -> np.ndarray:
    """The map of the unit square that a value of EXIF's orientation tag asks for."""
    matrix = np.eye(3)[[1, 0, 2]] if orientation > 4 else np.eye(3)
    for row, flips in enumerate(((2, 3, 6, 7), (3, 4, 7, 8))):
        if orientation in flips:
            matrix[row] = matrix[2] - matrix[row]
    return matrix


def _to_pixels(size: tuple[int, int]) -> np.ndarray:
    """From the unit square to pixels, where the centre of the first is (0, 0)."""
    return np.array([[size[1], 0, -0.5], [0, size[0], -0.5], [0, 0, 1]])


@dataclass(frozen=True, eq=False)
class Placement:
    """The two steps from the pixels as stored to a page's present ones.

    Attributes:
        orientation: The value of EXIF's orientation tag that was applied on reading.
        size: The (height, width) after that, or None if the page has not been warped since.
        matrix: The ``(3, 3)`` warp since, in pixels.
    """

    orientation: int = 1
    size: tuple[int, int] | None = None
    matrix: np.ndarray = field(default_factory=lambda: np.eye(3))

    @property
    def moved(self) -> bool:
        return self.orientation != 1 or self.size is not None

    def warped(self, matrix: np.ndarray, size: tuple[int, int]) -> "Placement":
        """After a further warp of the page, which had this size before it."""
        return replace(self, size=self.size or size, matrix=matrix @ self.matrix)

    def stored_size(self, size: tuple[int, int]) -> tuple[int, int]:
        """The (height, width) in the file of a page that now has ``size``."""
        height, width = self.size or size
        return (width, height) if self.orientation > 4 else (height, width)

    def _unit_to_pixels(self, size: tuple[int, int]) -> np.ndarray:
        return self.matrix @ _to_pixels(self.size or size) @ _orienting(self.orientation)

    def in_pixels(self, size: tuple[int, int]) -> np.ndarray:
        """The ``(3, 3)`` map from stored pixels to those of the page, which now has ``size``."""
        return self._unit_to_pixels(size) @ np.linalg.inv(_to_pixels(self.stored_size(size)))

    def in_fractions(self, size: tuple[int, int]) -> np.ndarray:
        """The same map for coordinates that run from 0 to 1 across each image."""
        return np.linalg.inv(_to_pixels(size)) @ self._unit_to_pixels(size)

"""EXIF's eight orientations, and where a file's pixels went after one was applied."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from PIL import ExifTags

# Each value is the one before it, and then a clockwise quarter turn. The second row is mirrored.
_CYCLES = (1, 6, 3, 8), (2, 7, 4, 5)
_TIFF_PREFIX = re.compile(rb"""xmlns:([\w.-]+)\s*=\s*["']http://ns\.adobe\.com/tiff/1\.0/["']""")


def rotated(orientation: object, quarter_turns: int) -> int:
    """The orientation after further clockwise quarter turns. An invalid one counts as upright."""
    cycle = _CYCLES[orientation in _CYCLES[1]]
    start = cycle.index(orientation) if orientation in cycle else 0
    return cycle[(start + quarter_turns) % 4]


def mirrored(orientation: int) -> int:
    """The orientation after the displayed image's left and right are exchanged."""
    flipped = orientation in _CYCLES[1]
    return _CYCLES[not flipped][-_CYCLES[flipped].index(orientation)]


def flips(orientation: object) -> tuple[int, int]:
    """The steps, 1 or -1, down and across the pixels. Above 4, they are transposed first."""
    return -1 if orientation in (3, 4, 7, 8) else 1, -1 if orientation in (2, 3, 6, 7) else 1


def _xmp_pattern(xmp: bytes) -> re.Pattern[bytes]:
    """Matches the property, under any prefix that the packet gives it, and then its digit."""
    prefixes = b"|".join(map(re.escape, {b"tiff", *_TIFF_PREFIX.findall(xmp)}))
    name = rb"(?<![\w/.-])(?:%s):Orientation" % prefixes
    return re.compile(rb"""(%s\s*(?:=\s*["']|(?:\s[^<>]*)?>)\s*)(\d)(?!\d)""" % name)


def orientation_in(tags: Mapping[int, Any], xmp: bytes | str | None = None) -> int:
    """EXIF's orientation, or else XMP's, from 1 to 8."""
    packet = xmp if isinstance(xmp, bytes) else str(xmp).encode(errors="replace")
    match = _xmp_pattern(packet).search(packet)
    orientation = tags.get(ExifTags.Base.Orientation, int(match[2]) if match else 1)
    return int(orientation) if orientation in range(1, 9) else 1


def with_xmp_orientation(xmp: bytes, orientation: int) -> bytes:
    """A packet of the same length. One that states no orientation is left as it is."""
    return _xmp_pattern(xmp).sub(rb"\g<1>%d" % orientation, xmp)


def check_page_count(found: int, quarter_turns: Sequence[int]) -> None:
    if found != len(quarter_turns):
        raise ValueError(f"it has {found} pages, but {len(quarter_turns)} rotations were given")


def _orienting(orientation: int) -> np.ndarray:
    """The map of the unit square that a value of EXIF's orientation tag asks for."""
    matrix = np.eye(3)[[1, 0, 2]] if orientation > 4 else np.eye(3)
    for row, step in enumerate(flips(orientation)[::-1]):
        if step < 0:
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

"""From a correction in pixels to one in a page's own coordinates.

Matrices are PDF's: ``a @ b`` applies ``a`` first. Rectangles are in user space, where y runs up.
"""

import math
from collections.abc import Iterable
from decimal import Decimal
from typing import Any, NamedTuple

from pikepdf import Array, Matrix, Rectangle, String

from affinet.io.correction import Correction
from affinet.io.formats.pdf import nearest_affine


def number(value: Any) -> float | None:
    """None if it is no number. pikepdf gives Python's numbers or its own, by a global setting."""
    try:
        return None if isinstance(value, bool | String) else float(value)
    except (TypeError, ValueError):
        return None


def numbers(value: Any, count: int | None = None) -> list[float]:
    """An array's numbers; none if it is missing or malformed, which viewers pass over too."""
    if not isinstance(value, Array) or count not in (None, len(value)):
        return []
    found = [one for one in map(number, value) if one is not None]
    return found if len(found) == len(value) else []


def rectangle(value: Any) -> Rectangle | None:
    if not (sides := numbers(value, 4)):
        return None
    (left, right), (bottom, top) = sorted(sides[::2]), sorted(sides[1::2])
    return Rectangle(left, bottom, right, top)


def matrix_in(owner: Any) -> Matrix:
    return Matrix(*numbers(owner.get("/Matrix"), 6))


def sides(box: Rectangle) -> tuple[float, float, float, float]:
    return box.llx, box.lly, box.urx, box.ury


def centre(box: Rectangle) -> tuple[float, float]:
    return (box.llx + box.urx) / 2, (box.lly + box.ury) / 2


def shift(x: float, y: float) -> Matrix:
    return Matrix(1, 0, 0, 1, x, y)


def written(values: Iterable[float], digits: int = 3) -> Array:
    """Without the digits that nobody can see, which would add up over a file of small pages."""
    return Array([Decimal(f"{value:.{digits}f}").normalize() + 0 for value in values])


def operands(values: Iterable[float], digits: int = 3) -> bytes:
    return written(values, digits).unparse().strip(b"[ ]")


def clip(box: Rectangle) -> bytes:
    return operands((box.llx, box.lly, box.width, box.height)) + b" re W n"


class Frame(NamedTuple):
    """What a viewer shows of a page: ``box``, rotated clockwise by ``rotate`` degrees."""

    box: Rectangle
    rotate: int

    @property
    def shown_size(self) -> tuple[float, float]:
        """(height, width)."""
        height, width = self.box.height, self.box.width
        return (width, height) if self.rotate % 180 else (height, width)

    @property
    def to_screen(self) -> Matrix:
        """From user space to the screen: from the top left, with y running down."""
        (x, y), (height, width) = centre(self.box), self.shown_size
        cos, sin = {0: (1, 0), 90: (0, 1), 180: (-1, 0), 270: (0, -1)}[self.rotate]
        return shift(-x, -y) @ Matrix(cos, sin, sin, -cos, width / 2, height / 2)

    @property
    def from_screen(self) -> Matrix:
        """The way back. ``Matrix.inverse`` of pikepdf 9 and 10.0 gets the shift wrong."""
        height, width = self.shown_size
        mirror = self.to_screen.shorthand[:4]  # Its own inverse.
        return shift(-width / 2, -height / 2) @ Matrix(*mirror, *centre(self.box))


class Move(NamedTuple):
    """What happens to a page.

    Attributes:
        matrix: From its old user space to its new.
        shifts: False if ``/Rotate`` does all, and the matrix is the identity.
    """

    before: Frame
    after: Frame
    matrix: Matrix
    shifts: bool


def plan(before: Frame, pixels: tuple[int, int], correction: Correction) -> Move:
    """The move that ``correction`` describes, for a page that was rendered at (height, width).

    For a homography it is the nearest affine one, which bookmarks and boxes follow.
    """
    (a, c, e), (b, d, f) = nearest_affine(correction).matrix[:2].tolist()
    height, width = before.shown_size
    pixel = max(height, width) / max(pixels)
    rotate = (before.rotate + 90 * round(math.degrees(math.atan2(b - c, a + d)) / 90)) % 360

    box = before.box
    new_height, new_width = (side * pixel for side in correction.size[:: -1 if rotate % 180 else 1])
    # Pixels are whole, but A4 should stay A4.
    if max(abs(new_width - box.width), abs(new_height - box.height)) > 1.01 * pixel:
        box = Rectangle(box.llx, box.lly, box.llx + new_width, box.lly + new_height)
    after = Frame(box, rotate)

    # From centre to centre, so that the rounding of the sizes stretches nothing.
    x, y = Matrix(a, b, c, d, e, f).transform(((pixels[1] - 1) / 2, (pixels[0] - 1) / 2))
    x = (x - (correction.size[1] - 1) / 2) * pixel + after.shown_size[1] / 2
    y = (y - (correction.size[0] - 1) / 2) * pixel + after.shown_size[0] / 2
    on_screen = shift(-width / 2, -height / 2) @ Matrix(a, b, c, d, x, y)
    matrix = before.to_screen @ on_screen @ after.from_screen

    rotates = max(abs(matrix.a - 1), abs(matrix.b), abs(matrix.c), abs(matrix.d - 1)) > 1e-6
    shifts = rotates or max(abs(matrix.e), abs(matrix.f)) > pixel or box is not before.box
    shifts |= not correction.is_affine
    return Move(before, after, matrix if shifts else Matrix(), shifts)

"""Draws pages with sparse, scattered text: answer sheets, charts, plans and grids of numbers.

A model that has only seen running text cannot read these, and would then follow whatever caption
runs along their margin.
"""

from collections.abc import Callable
from pathlib import Path
from random import Random

import numpy as np
from PIL import Image, ImageDraw

from affinet.pages.rendering.scripts import number
from affinet.pages.rendering.typesetting import Setter

_FINER = 2  # Lines are drawn this much larger and then reduced, since Pillow does not smooth them.
_CHOICES = ("ABCDE", "ABCDE", "ABCDE", "abcde", "12345", "12345", "TF", "YN", "FGHJK")


class Pen:
    """Draws antialiased lines and shapes in the coordinates of a foreground image."""

    def __init__(self, shape: tuple[int, ...], width: float) -> None:
        self._image = Image.new("L", (_FINER * shape[1], _FINER * shape[0]))
        self._draw, self._width = ImageDraw.Draw(self._image), max(1, round(_FINER * width))

    def line(self, *coordinates: float, shade: int = 255) -> None:
        self._draw.line([_FINER * value for value in coordinates], shade, self._width)

    def shape(
        self,
        x: float,
        y: float,
        half: tuple[float, float],
        rounding: float,
        fill: int | None = None,
    ) -> None:
        """Draw a shape about (x, y): a rectangle if ``rounding`` is 0, an ellipse if it is 1."""
        box = [_FINER * value for value in (x - half[0], y - half[1], x + half[0], y + half[1])]
        if rounding == 1:
            self._draw.ellipse(box, fill, 255, self._width)
        else:
            radius = int(_FINER * rounding * min(half))
            self._draw.rounded_rectangle(box, radius, fill, 255, self._width)

    @property
    def ink(self) -> np.ndarray:
        return np.asarray(self._image.reduce(_FINER))


class Graphic:
    """A graphic with one layer for the print, and another for marks that were added afterwards."""

    def __init__(self, shape: tuple[int, int], font: Path | None, size: float, rng: Random) -> None:
        self.height, self.width = shape
        self.size, self.rng = size, rng
        plane = np.zeros(shape, np.uint8)
        self.text = Setter(plane, font, size, rng)
        self.small = Setter(plane, font, round(size * rng.choice((0.7, 0.8, 0.9, 1))), rng)
        self.small.capitals, self.small.places = False, self.text.places
        self.pen = Pen(shape, size * rng.uniform(0.035, 0.11))
        self.marks = Pen(shape, size * rng.uniform(0.08, 0.16))

    @property
    def ink(self) -> np.ndarray:
        return np.maximum(self.text.ink, self.pen.ink)

    def write(
        self, text: str, x: float, y: float, anchor: float = 0.5, small: bool = False
    ) -> None:
        """Write text centred on ``y``, with the share ``anchor`` of it to the left of ``x``."""
        setter = self.small if small else self.text
        setter.write(text, x - anchor * setter.width(text), y + 0.34 * setter.size)

    def anywhere(self) -> tuple[float, float]:
        return self.rng.uniform(0, self.width), self.rng.uniform(0, self.height)

    def steps(self, pitch: float, end: float) -> list[float]:
        return np.arange(-self.rng.uniform(0, pitch), end + pitch, pitch).tolist()


class _Bubbles:
    """One design of the fields that are filled in on an answer sheet."""

    def __init__(self, sheet: Graphic) -> None:
        rng, self.sheet = sheet.rng, sheet
        radius = sheet.small.size * rng.uniform(0.52, 0.95)
        self.half = radius * rng.choice((1, 1, 1, 1, 0.85, 1.25, 1.5)), radius
        self.rounding = rng.choice((1, 1, 1, 1, 1, 0, 0.9))
        self.across, self.down = (2 * half * rng.uniform(1.08, 1.8) for half in self.half)
        self.filled = rng.choice((0, 0.1, 0.2, 0.25))
        self.crossed = rng.random() < 0.15

    def draw(self, x: float, y: float, letter: str) -> None:
        sheet, rng, (w, h) = self.sheet, self.sheet.rng, self.half
        sheet.pen.shape(x, y, self.half, self.rounding)
        if rng.random() >= self.filled:
            sheet.write(letter, x, y, small=True)
        elif self.crossed:
            sheet.marks.line(x - w, y - h, x + w, y + h * rng.uniform(0.5, 1.3))
            sheet.marks.line(x - w, y + h, x + w * rng.uniform(0.5, 1.3), y - h)
        else:
            half = w * rng.uniform(0.85, 1.15), h * rng.uniform(0.85, 1.15)
            x, y = x + rng.gauss(0, 0.06 * w), y + rng.gauss(0, 0.06 * h)
            sheet.marks.shape(x, y, half, self.rounding, rng.randint(170, 255))


def questions(sheet: Graphic) -> None:
    """Draw numbered rows of bubbles, which may be empty."""
    rng, bubbles = sheet.rng, _Bubbles(sheet)
    letters = rng.choice(_CHOICES)[: rng.choice((4, 4, 5))]
    lettered, ruled = rng.random() < 0.65, rng.random() < 0.3
    style = rng.choice(("{}", "{}", "{}", "{}.", "{}.", "{:02}", "{:03}", "Q{}", "Q.{}", "{})"))
    room, gap = sheet.text.width(style.format(100)), sheet.size * rng.uniform(0.2, 1)
    pitch = room + gap + len(letters) * bubbles.across + sheet.size * rng.uniform(0, 2)
    rows = sheet.steps(max(bubbles.down, 1.1 * sheet.size), sheet.height)
    for left in sheet.steps(pitch, sheet.width):
        for count, y in enumerate(rows, rng.randint(1, rng.choice((20, 90, 190)))):
            sheet.write(style.format(count), left + room, y, anchor=1)
            for place, letter in enumerate(letters):
                x = left + room + gap + bubbles.half[0] + place * bubbles.across
                bubbles.draw(x, y, letter * lettered)
        if ruled:
            sheet.pen.line(left, 0, left, sheet.height)


def code_grid(sheet: Graphic) -> None:
    """Draw columns of bubbles for the digits of a number, or the letters of a name."""
    rng, bubbles = sheet.rng, _Bubbles(sheet)
    symbols = rng.choice(("0123456789", "1234567890", "ABCDEFGHIJKLMNOPQRSTUVWXYZ"))
    first, ruled, lying = rng.randrange(26), rng.random() < 0.4, rng.random() < 0.2
    rows = sheet.steps(bubbles.down, sheet.height)
    for column, x in enumerate(sheet.steps(bubbles.across, sheet.width)):
        for row, y in enumerate(rows):
            bubbles.draw(x, y, symbols[(first + (column if lying else row)) % len(symbols)])
        if ruled:
            sheet.pen.line(x + bubbles.across / 2, 0, x + bubbles.across / 2, sheet.height)


def number_grid(sheet: Graphic) -> None:
    """Draw short numbers whose columns are as close as their rows, as in a calendar or heat map."""
    rng, size = sheet.rng, sheet.size
    style, most = rng.choice((("{:.0f}", 9), ("{:.0f}", 99), ("{:.1f}", 9), ("{:.2f}", 1)))
    across = sheet.text.width(style.format(most)) + size * rng.uniform(0.5, 3)
    down, ruled, share = size * rng.uniform(1.1, 3), rng.random() < 0.6, rng.choice((0.4, 1, 1))
    rows = sheet.steps(down, sheet.height)
    for x in sheet.steps(across, sheet.width):
        for y in rows:
            if rng.random() < share:
                sheet.write(style.format(rng.uniform(0, most)), x, y)
            if ruled:
                sheet.pen.shape(x, y, (across / 2, down / 2), 0)


def chart(sheet: Graphic) -> None:
    """Draw the corner of two axes with tick labels, bars or curves, and sometimes a legend."""
    rng, size, pen = sheet.rng, sheet.size, sheet.pen
    left = rng.uniform(0.35, 0.7) * sheet.width if rng.random() < 0.7 else -size
    bottom = (
        rng.uniform(0.3, 0.65) * sheet.height if left < 0 else rng.uniform(0.5, 1.5) * sheet.height
    )
    pen.line(left, 0, left, bottom, sheet.width, bottom)
    grid = rng.choice((0, 0, 70, 140, 255))

    def tick_labels() -> Callable[[int], str]:
        start, step = (
            rng.choice((0, 0, -4, 20, 199)),
            rng.choice((0.1, 0.25, 1, 2, 5, 10, 100, 500)),
        )
        unit = rng.choice(("", "", "", "%"))
        if rng.random() < 0.2:
            return lambda _: sheet.text.label(1)[: rng.choice((3, 5))]
        return lambda index: f"{(start + index) * step:g}{unit}"

    label, pitch = tick_labels(), size * rng.uniform(1.2, 4)
    for index, y in enumerate(np.arange(bottom, 0, -pitch).tolist()):
        pen.line(left, y, sheet.width, y, shade=grid)
        pen.line(left - 0.25 * size, y, left, y)
        sheet.write(label(index), left - 0.5 * size, y, anchor=1)
    label, bars = tick_labels(), rng.choice((None, 90, 160, 255))
    pitch, curve = sheet.text.width(label(9)) + size * rng.uniform(0.6, 3), []
    for index, x in enumerate(np.arange(left + pitch / 2, sheet.width + pitch, pitch).tolist()):
        pen.line(x, bottom, x, bottom + 0.25 * size)
        sheet.write(label(index), x, bottom + size)
        top = rng.uniform(0, bottom - 1)
        if bars is None:
            curve += [x, top]
        else:
            sheet.marks.shape(x, (top + bottom) / 2, (0.35 * pitch, (bottom - top) / 2), 0, bars)
    if len(curve) > 2:
        sheet.marks.line(*curve)
    if bars is None and rng.random() < 0.5:
        x, y = left + size * rng.uniform(2, 4), size * rng.uniform(1, 4)
        for row in range(rng.randint(2, 4)):
            sheet.marks.shape(x, y + 1.4 * size * row, (size / 3, size / 3), rng.randrange(2), 200)
            sheet.write(sheet.text.label(2), x + size, y + 1.4 * size * row, anchor=0)


def plan(sheet: Graphic) -> None:
    """Draw isolated labels and measurements among walls, wires, boxes and arcs."""
    rng, size, pen = sheet.rng, sheet.size, sheet.pen
    for _ in range(rng.randint(2, 14)):
        (x, y), (far_x, far_y), draw = sheet.anywhere(), sheet.anywhere(), rng.random()
        half = size * rng.uniform(0.3, 5), size * rng.uniform(0.3, 5)
        if draw < 0.5:
            pen.line(x, y, far_x, y, far_x, far_y)
        elif draw < 0.65:
            pen.line(x, y, far_x, far_y)
        elif draw < 0.9:
            pen.shape(x, y, half, rng.randrange(2))
        else:
            sheet.marks.shape(x, y, rng.choice(((size / 4, half[1]), (half[0], size / 4))), 0, 255)
    boxed = rng.choice((None, None, 0, 0.6))
    for y in sheet.steps(size * rng.uniform(2.2, 5), sheet.height):
        text = sheet.text.label(rng.randint(1, 2)) if rng.random() < 0.6 else number(rng)
        x = rng.uniform(0.25, 0.75) * sheet.width
        if boxed is not None:
            pen.shape(x, y, (sheet.text.width(text) / 2 + size / 2, 0.9 * size), boxed, 0)
        sheet.write(text, x, y)


GRAPHICS: dict[Callable[[Graphic], None], int] = {
    questions: 38,
    code_grid: 17,
    number_grid: 10,
    chart: 20,
    plan: 15,
}
"""Each kind of graphic, and how often it is drawn."""


def empty_bubbles(shape: tuple[int, int], size: float, rng: Random) -> np.ndarray:
    """Draw an answer sheet's empty fields as float foreground. They form rows, but are not text."""
    sheet = Graphic(shape, None, size, rng)
    bubbles = _Bubbles(sheet)
    rows = sheet.steps(bubbles.down, sheet.height)
    for x in sheet.steps(bubbles.across, sheet.width):
        for y in rows:
            bubbles.draw(x, y, "")
    return np.maximum(sheet.ink * rng.uniform(0.4, 1), sheet.marks.ink).astype(np.float32) / 255

"""Typesets prose, tables, receipts, forms and single lines, in Latin or any other script."""

import re
from collections.abc import Callable
from pathlib import Path
from random import Random
from typing import NamedTuple

import numpy as np

from affinet.pages.rendering.fonts import Fonts, Glyph, face_of
from affinet.pages.rendering.scripts import (
    LATIN,
    SQUARE,
    UNSHAPED,
    UNSPACED,
    Vocabulary,
    label,
    number,
    sentence,
)


class Box(NamedTuple):
    left: float
    top: float
    right: float
    bottom: float


class Setter:
    """Writes on a uint8 foreground image, in one font and a random style.

    Attributes:
        lines: What was written, in order.
        places: The (x, y) centre of each letter.
    """

    def __init__(self, ink: np.ndarray, font: Path | None, size: float, rng: Random) -> None:
        self.ink, self.face, self.size, self.rng = ink, face_of(font, size), size, rng
        self.leading = size * rng.choice((1.05, 1.15, 1.2, 1.2, 1.3, 1.5, 2)) * rng.uniform(1, 1.08)
        self.tracking = size * rng.choice((0, 0, 0, -0.02, 0.03, 0.1))
        self.capitals = rng.random() < 0.12
        self.typed = rng.random() < 0.12  # A typewriter strikes unevenly.
        self.lines: list[str] = []
        self.places: list[tuple[float, float]] = []

    def label(self, most: int = 3) -> str:
        return label(self.rng, most)

    def sentence(self, english: bool = True) -> list[str]:
        return sentence(self.rng, english)

    def glyphs(self, text: str) -> list[tuple[str, Glyph]]:
        """Split a text into the pieces that are drawn, each with its glyph."""
        return [(letter, self.face.glyph(letter)) for letter in text]

    def _cased(self, text: str) -> str:
        return text.upper() if self.capitals else text

    def width(self, text: str) -> float:
        return sum(glyph.advance + self.tracking for _, glyph in self.glyphs(self._cased(text)))

    def fitted(self, text: str, room: float) -> str:
        while text and self.width(text) > room:
            text = text[:-1]
        return text

    def write(self, text: str, x: float, baseline: float, space: float = 0.0) -> None:
        """Write one line. ``space`` is added to each gap between words."""
        self.lines.append(self._cased(text))
        for letter, glyph in self.glyphs(self.lines[-1]):
            ink, y = glyph.ink, baseline
            if self.typed:
                ink = (ink * self.rng.uniform(0.6, 1)).astype(np.uint8)
                y += self.rng.gauss(0, 0.02 * self.size)
            top, left = round(y) + glyph.top, round(x) + glyph.left
            under = self.ink[top : top + ink.shape[0], left : left + ink.shape[1]]
            if min(top, left) >= 0 and under.shape == ink.shape:
                np.maximum(under, ink, out=under)
                if letter[0].isalnum():
                    self.places.append((x + glyph.advance / 2, y - 0.3 * self.size))
            x += glyph.advance + self.tracking + space * (letter == " ")

    def rule(self, left: float, top: float, right: float, bottom: float) -> None:
        thickness = max(1, round(self.size / 16))
        x0, y0, x1, y1 = (max(0, round(edge)) for edge in (left, top, right, bottom))
        self.ink[y0 : y1 + thickness, x0 : x1 + thickness] = 255

    def baselines(self, box: Box, spread: float = 1.0) -> list[float]:
        first, last = box.top + self.size, box.bottom - 0.25 * self.size
        return np.arange(first, last, self.leading * spread).tolist()


def prose(setter: Setter, box: Box, english: bool | None = None) -> None:
    rng = setter.rng
    english = rng.random() < 0.7 if english is None else english
    justified, indent = rng.random() < 0.5, rng.choice((0, 1.5)) * setter.size
    words: list[str] = []
    for baseline in setter.baselines(box):
        left = box.left
        if not words:
            words = [word for _ in range(rng.randint(2, 7)) for word in setter.sentence(english)]
            left += indent
        line, room = words.pop(0), box.right - left
        used = setter.width(line)
        while words and used + (more := setter.width(f" {words[0]}")) <= room:
            line, used = f"{line} {words.pop(0)}", used + more
        slack = (room - used) / max(1, line.count(" ")) if justified and words else 0
        setter.write(line, left, baseline, min(slack, setter.size))


def table(setter: Setter, box: Box) -> None:
    rng, size = setter.rng, setter.size
    columns = max(2, int((box.right - box.left) / (size * rng.uniform(4, 9))))
    edges = np.linspace(box.left, box.right, columns + 1).tolist()
    kinds = [
        None if rng.random() < (0.2 if i else 0.7) else rng.randrange(99) for i in range(columns)
    ]
    across, down = rng.random() < 0.5, rng.random() < 0.5
    for row, baseline in enumerate(setter.baselines(box, 1.25 if across else 1)):
        for left, right, kind in zip(edges, edges[1:], kinds, strict=False):
            text = setter.label(2) if kind is None or row == 0 else number(rng, kind)
            text = setter.fitted(text, right - left - 0.8 * size)
            x = left + 0.4 * size if kind is None else right - 0.4 * size - setter.width(text)
            setter.write(text, x, baseline)
        if across or row == 0:
            setter.rule(box.left, baseline + 0.3 * size, box.right, baseline + 0.3 * size)
    for edge in edges if down else ():
        setter.rule(edge, box.top, edge, box.bottom)


def receipt(setter: Setter, box: Box) -> None:
    rng, room = setter.rng, box.right - box.left
    setter.capitals, prices = rng.random() < 0.7, rng.randrange(3)
    for row, baseline in enumerate(setter.baselines(box)):
        draw = rng.random()
        if row < 3 or draw < 0.12:
            text = setter.fitted(f"{setter.label()} {number(rng)}", room)
            setter.write(text, box.left + (room - setter.width(text)) / 2, baseline)
        elif draw < 0.22:
            setter.write(setter.fitted(rng.choice("-=*") * 90, room), box.left, baseline)
        elif draw < 0.93:
            price = number(rng, prices)
            item = f"{number(rng, rng.choice((3, 9)))} " * (draw < 0.45) + setter.label()
            setter.write(setter.fitted(item, room - setter.width(f" {price}")), box.left, baseline)
            setter.write(price, box.right - setter.width(price), baseline)


def form(setter: Setter, box: Box) -> None:
    rng, size = setter.rng, setter.size
    for baseline in setter.baselines(box, 1.5):
        x = box.left
        while x < box.right - 5 * size:
            text = setter.fitted(setter.label(), box.right - x - size) + rng.choice(("", ":", ":"))
            setter.write(text, x, baseline)
            start = x + setter.width(text) + size / 2
            end, draw = min(start + size * rng.uniform(1, 14), box.right), rng.random()
            if draw < 0.25:
                setter.write(setter.fitted("." * 60, end - start), start, baseline)
            else:
                setter.rule(start, baseline + 0.2 * size, end, baseline + 0.2 * size)
            if draw > 0.65:
                setter.rule(start, baseline - size, end, baseline - size)
                for edge in (start, end):
                    setter.rule(edge, baseline - size, edge, baseline + 0.2 * size)
            if draw > 0.25 and rng.random() < 0.4:
                setter.write(setter.fitted(number(rng), end - start - size), start + 4, baseline)
            x = end + size


def boxed_form(setter: Setter, box: Box) -> None:
    """Draw rows of boxes, each with a caption at its top left and sometimes an entry below."""
    rng, size, top = setter.rng, setter.size, box.top
    while (bottom := top + size * rng.uniform(2.4, 4.5)) < box.bottom:
        left = box.left
        while left < box.right:
            right = left + size * rng.uniform(4, 18)
            right = box.right if right > box.right - 4 * size else right
            x, room = left + size * rng.uniform(0.15, 0.5), right - left - size
            caption = f"{rng.randint(1, 30)}. " * (rng.random() < 0.5) + setter.label(4)
            setter.write(setter.fitted(caption, room), x, top + size * rng.uniform(0.85, 1.1))
            if rng.random() < 0.6:
                entry = number(rng) if rng.choice((True, False)) else setter.label()
                indent = size * rng.uniform(0, 1.5)
                baseline = rng.uniform(top + 2.1 * size, bottom - 0.3 * size)
                setter.write(setter.fitted(entry, room - indent), x + indent, baseline)
            for edge in (left, right):
                setter.rule(edge, top, edge, bottom)
            left = right
        for edge in (top, bottom):
            setter.rule(box.left, edge, box.right, edge)
        top = bottom


def lone_lines(setter: Setter, box: Box) -> None:
    """Write one or two lines near the centre, as on a title page."""
    rng, room = setter.rng, box.right - box.left
    for row in range(rng.randint(1, 2)):
        words = (
            setter.sentence()
            if rng.random() < 0.6
            else [setter.label(), setter.label(), number(rng)]
        )
        text = setter.fitted(" ".join(words), room)
        baseline = (box.top + box.bottom) / 2 + row * setter.leading
        setter.write(text, box.left + (room - setter.width(text)) / 2, baseline)


BLOCKS: dict[str, Callable[[Setter, Box], None]] = {
    "prose": prose,
    "table": table,
    "receipt": receipt,
    "form": form,
    "boxed": boxed_form,
    "sparse": lone_lines,
}


class ScriptSetter(Setter):
    """Typesets words in a non-Latin script, shaping whole words where letters join or stack.

    The words mean nothing, so their order on a line is left to right in any script.

    Args:
        in_columns: Lay each character on its side, so that rotating the image 90 degrees clockwise
            gives columns of upright characters.
    """

    def __init__(
        self,
        ink: np.ndarray,
        font: Path | None,
        size: float,
        rng: Random,
        script: str,
        in_columns: bool = False,
    ) -> None:
        super().__init__(ink, font, size, rng)
        self.face, self.words = face_of(font, size, script), Vocabulary(script, rng)
        self._shaped, self._in_columns = script not in UNSHAPED, in_columns
        self._gap = rng.choice((0, 0, 0.2)) if script in UNSPACED else 1
        if self._shaped or script in SQUARE:
            self.leading *= 1.15

    def _word(self) -> str:
        return number(self.rng) if self.rng.random() < 0.015 else self.words.word(self.rng)

    def label(self, most: int = 3) -> str:
        return " ".join(self._word() for _ in range(self.rng.randint(1, most)))

    def sentence(self, english: bool = True) -> list[str]:
        return [self._word() for _ in range(self.rng.randint(4, 20))]

    def fitted(self, text: str, room: float) -> str:
        while " " in text and self.width(text) > room:
            text = text.rpartition(" ")[0]
        return "" if self._shaped and self.width(text) > room else super().fitted(text, room)

    def glyphs(self, text: str) -> list[tuple[str, Glyph]]:
        pieces = re.findall(r" |[^ ]+" if self._shaped else ".", text)
        return [(piece, self._glyph(piece)) for piece in pieces]

    def _glyph(self, piece: str) -> Glyph:
        glyph = self.face.glyph(piece)
        if piece == " ":
            return glyph._replace(
                advance=self._gap * (glyph.advance + self.tracking) - self.tracking
            )
        if not self._in_columns:
            return glyph
        ink = np.rot90(glyph.ink)
        left, top = (self.size - ink.shape[1]) / 2, -0.3 * self.size - ink.shape[0] / 2
        return Glyph(ink, round(left), round(top), self.size)


def setter_for(ink: np.ndarray, fonts: Fonts, size: float, rng: Random) -> Setter:
    if fonts.script == LATIN:
        return Setter(ink, fonts.pick(rng), size, rng)
    return ScriptSetter(ink, fonts.pick(rng), size, rng, fonts.script)

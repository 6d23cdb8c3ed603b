"""Fonts, scaled so that one size means the same in all of them."""

import unicodedata
from collections import Counter
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from random import Random
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from affinet.files.finding import is_special

FONT_SUFFIXES = frozenset({".ttf", ".otf", ".ttc"})
# The mean height of "x" and "H", as a share of the size. It is about this in common fonts.
_LETTER_HEIGHT = 0.58


class Glyph(NamedTuple):
    """Coverage in uint8, and its corner's offset from the pen on the baseline."""

    ink: np.ndarray
    left: int
    top: int
    advance: float


def _open(path: Path | None, size: float) -> Any:
    return ImageFont.load_default(size) if path is None else ImageFont.truetype(path, size)


class Face:
    """One font at one size. Keeping its glyphs makes a page far quicker than drawing strings."""

    def __init__(self, path: Path | None, size: float) -> None:
        probe = _open(path, 100)
        height = -sum(probe.getbbox(letter, anchor="ls")[1] for letter in "xH") / 200
        self.size = size
        self._font = _open(path, size * _LETTER_HEIGHT / max(height, 0.2))
        self._glyphs: dict[str, Glyph] = {}
        self._missing = self._draw("\U0010fffd").ink

    def _draw(self, letter: str) -> Glyph:
        left, top, right, bottom = self._font.getbbox(letter, anchor="ls")
        image = Image.new("L", (right - left, bottom - top))
        ImageDraw.Draw(image).text((-left, -top), letter, 255, self._font, anchor="ls")
        return Glyph(np.asarray(image), left, top, self._font.getlength(letter))

    def has(self, letter: str) -> bool:
        return letter == " " or not np.array_equal(self._draw(letter).ink, self._missing)

    def glyph(self, letter: str) -> Glyph:
        """A letter that the font lacks loses its accent, or becomes a space."""
        if letter not in self._glyphs:
            choices = (letter, unicodedata.normalize("NFD", letter)[0], " ")
            self._glyphs[letter] = self._draw(next(filter(self.has, choices)))
        return self._glyphs[letter]


@lru_cache(maxsize=512)
def face_of(path: Path | None, size: float) -> Face:
    return Face(path, size)


class Fonts:
    """Font files to draw from: families equally often, and italics seldom.

    With no files, it holds the one font that Pillow carries.

    Attributes:
        broken: Why each file that is left out could not be used.
    """

    def __init__(self, paths: Sequence[Path] = ()) -> None:
        self.paths: list[Path | None] = []
        self.broken: list[str] = []
        names = []
        candidates: Sequence[Path | None] = paths or [None]
        for path in candidates:
            try:
                if path is not None and is_special(path):
                    raise OSError("it is not a regular file")
                if not all(map(Face(path, 20).has, "aeHT")):
                    raise OSError("it has no Latin letters")
                names.append(_open(path, 20).getname())
                self.paths.append(path)
            except OSError as error:
                self.broken.append(f"{path}: cannot be used as a font ({error})")
        slanted = [any(s in str(style) for s in ("Ital", "Obli", "Slant")) for _, style in names]
        members = Counter(family for family, _ in names)
        self.families = sorted(map(str, members))
        self._weights = [
            (0.3 if italic else 1) / members[family]
            for (family, _), italic in zip(names, slanted, strict=True)
        ]

    def pick(self, rng: Random) -> Path | None:
        return rng.choices(self.paths, self._weights)[0]

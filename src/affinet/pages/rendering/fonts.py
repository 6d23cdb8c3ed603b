"""Loads fonts, and scales them so that the same size gives similar letter heights in all."""

import unicodedata
from collections import Counter
from collections.abc import Sequence
from functools import cache, lru_cache
from pathlib import Path
from random import Random
from typing import Any, NamedTuple

import numpy as np
from PIL import ImageFont, features

from affinet.io.finding import is_special
from affinet.pages.rendering.scripts import LATIN, SQUARE, UNSHAPED, Vocabulary, texts_in

FONT_SUFFIXES = frozenset({".ttf", ".otf", ".ttc"})
# In common fonts, the mean height of "x" and "H" is about this share of the size.
_LETTER_HEIGHT = 0.58
# For other scripts, this is the height of the band that holds 90% of the foreground.
_BAND_HEIGHTS = {"Cyrl": 0.5, "Grek": 0.54, "Hebr": 0.56, "Arab": 0.74, "Khmr": 0.8}
_BAND_HEIGHTS |= dict.fromkeys(SQUARE, 0.8)
_USUAL_BAND_HEIGHT = 0.66


class Glyph(NamedTuple):
    """A glyph's uint8 coverage, and the offset of its corner from the origin on the baseline."""

    ink: np.ndarray
    left: int
    top: int
    advance: float


def _open(path: Path | None, size: float, script: str = LATIN) -> Any:
    if path is None:
        return ImageFont.load_default(size)
    layout = ImageFont.Layout.BASIC if script in UNSHAPED else ImageFont.Layout.RAQM
    return ImageFont.truetype(path, size, layout_engine=layout)


def _draw(font: Any, text: str) -> Glyph:
    mask, (left, top) = font.getmask2(text, "L", anchor="ls")
    ink = np.frombuffer(bytes(mask), np.uint8).reshape(mask.size[::-1])
    return Glyph(ink, left, top, font.getlength(text))


@cache
def _sample(script: str) -> str:
    rng = Random(0)
    return " ".join(Vocabulary(script, rng).word(rng) for _ in range(8))


@cache
def _size_of_type(path: Path | None, script: str) -> float:
    """Return the size of a font's letters, as a share of its nominal size."""
    if script == LATIN:
        probe = _open(path, 100)
        height = -sum(probe.getbbox(letter, anchor="ls")[1] for letter in "xH") / 200
        return max(height, 0.2) / _LETTER_HEIGHT
    rows = _draw(_open(path, 40, script), _sample(script)).ink.sum(1).cumsum()
    top, bottom = np.searchsorted(rows, rows[-1:] * [0.05, 0.95]) if len(rows) else (0, 0)
    return max((bottom - top) / 40, 0.2) / _BAND_HEIGHTS.get(script, _USUAL_BAND_HEIGHT)


class Face:
    """One font at one size. It caches glyphs, which is much faster than drawing whole strings."""

    def __init__(self, path: Path | None, size: float, script: str = LATIN) -> None:
        self.size = size
        self._font = _open(path, size / _size_of_type(path, script), script)
        self._glyphs: dict[str, Glyph] = {}
        self._has = {" ": True}
        self._missing = _draw(self._font, "\U0010fffd").ink

    def has(self, letter: str) -> bool:
        if letter not in self._has:
            self._has[letter] = not np.array_equal(_draw(self._font, letter).ink, self._missing)
        return self._has[letter]

    def glyph(self, letter: str) -> Glyph:
        """Draw a letter or shaped word. A missing letter loses its accent, or else is left out."""
        if letter not in self._glyphs:
            bare = (x if self.has(x) else unicodedata.normalize("NFD", x)[0] for x in letter)
            self._glyphs[letter] = _draw(self._font, "".join(filter(self.has, bare)) or " ")
        return self._glyphs[letter]


@lru_cache(maxsize=2048)
def face_of(path: Path | None, size: float, script: str = LATIN) -> Face:
    return Face(path, size, script)


def _check(path: Path | None, script: str) -> None:
    if path is not None and is_special(path):
        raise OSError("it is not a regular file")
    if script == LATIN:
        if not all(map(Face(path, 20).has, "aeHT")):
            raise OSError(
                "it has no Latin letters; put it in a folder named for its script, such as Hebr"
            )
    elif np.mean([*map(Face(path, 20, script).has, _sample(script)[:20])]) < 0.7:
        raise OSError(f"it lacks the letters of {script}")


class Fonts:
    """Samples the font files of one script: all families equally often, and italics rarely.

    If no files are given, it uses Pillow's built-in font.

    Attributes:
        broken: Why each file that is left out could not be used.
    """

    def __init__(self, paths: Sequence[Path] = (), script: str = LATIN) -> None:
        if script != LATIN and not texts_in(script):
            raise ValueError(f"there are no words to set in {script}; give scans of it instead")
        if script not in UNSHAPED and not features.check("raqm"):
            raise ValueError(
                f"Pillow cannot shape {script} until FriBiDi (libfribidi0) is installed"
            )
        self.script = script
        self.paths: list[Path | None] = []
        self.broken: list[str] = []
        names = []
        candidates: Sequence[Path | None] = paths or [None]
        for path in candidates:
            try:
                _check(path, script)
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

"""Setting text in scripts other than Latin."""

import re
from pathlib import Path
from random import Random

import numpy as np

from affinet.pages.rendering.fonts import Fonts, Glyph, face_of
from affinet.pages.rendering.scripts import LATIN, SQUARE, UNSHAPED, UNSPACED, Vocabulary
from affinet.pages.rendering.setting import Setter
from affinet.pages.rendering.words import number


class ScriptSetter(Setter):
    """Sets a script's words, each shaped as a whole where its letters join or stack.

    The words mean nothing, so their order on a line is left to right in any script.

    Args:
        in_columns: Lay each character on its side. The plane then shows columns of upright
            characters once it is turned a quarter clockwise.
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

"""Saving pictures in the format, depth and resolution that they were read in."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from affinet.io.correction import Correction
from affinet.io.formats import FORMATS
from affinet.io.formats.base import Format, Outcome
from affinet.io.picture import Picture
from affinet.io.reading import BrokenImage, Document


@contextmanager
def _encoding(path: Path, kind: Format) -> Iterator[IO[bytes]]:
    try:
        with path.open("w+b") as file:
            yield file
    except Exception as error:  # Encoders raise anything from KeyError to struct.error.
        if isinstance(error, BrokenImage | MemoryError) or getattr(error, "errno", None):
            raise
        raise ValueError(f"cannot be saved as {kind.name}: {error}") from error


class Rewrite:
    """A document, and what is to be done to each of its pages. ``None`` leaves a page alone.

    Args:
        corrected: Applies a correction to the pixels of a page.
        keep_format: Write the document's own format, or fail.
        turn_pixels: If false, and every correction is a quarter turn, only the orientation is
            rewritten where the format has one.
        convert_to: Write this format, which is not the document's, even if no page changes.
    """

    def __init__(
        self,
        document: Document,
        corrected: Callable[[Picture, Correction | None], Picture],
        keep_format: bool = False,
        turn_pixels: bool = True,
        convert_to: Format | None = None,
    ) -> None:
        document.check_rewritable()
        self._document, self._corrected, self._keep_format = document, corrected, keep_format
        self._corrections: list[Correction | None] = []
        self._turn_pixels, self._convert_to = turn_pixels or convert_to is not None, convert_to
        self._quarter_turns: list[int | None] = []
        self._longest_side = 0

    def add(self, page: Picture | None, correction: Correction | None) -> None:
        """Give the next page's correction. A format that counts its pages needs no ``page``."""
        self._corrections.append(correction)
        if page is None:
            return
        self._last = page
        self._quarter_turns.append(correction.quarter_turns(page.size) if correction else 0)
        self._longest_side = max(self._longest_side, *(correction or page).size)

    @property
    def is_copy(self) -> bool:
        """Whether the result has the document's own bytes."""
        return not (any(self._corrections) or self._convert_to)

    @property
    def _reorients(self) -> bool:
        if self._turn_pixels or self.is_copy or None in self._quarter_turns:
            return False
        return self._document.format.has_orientation

    @property
    def format(self) -> Format:
        """The one that is written."""
        own = self._document.format
        if self._convert_to:
            return self._convert_to
        if self.is_copy or self._reorients:
            return own
        if self._keep_format or not self._quarter_turns:
            if self._longest_side > own.longest_side:
                raise ValueError(
                    f"straightened it has a side of {self._longest_side:,} pixels, and {own.name} "
                    f"holds {own.longest_side:,}; leave out --keep-format"
                )
            return own
        exact = all(made.is_lossless for made in self._corrections if made)
        outcome = Outcome(self._last, len(self._corrections), self._longest_side, exact)
        return FORMATS[own.saved_as(outcome)]

    @property
    def suffix(self) -> str:
        """The document's own, unless its format has to change."""
        kind = self.format
        return self._document.path.suffix if kind is self._document.format else kind.suffixes[0]

    def write(self, path: Path) -> list[str]:
        """Returns the names of what could not be carried over."""
        source = self._document.file
        # Several pages are decoded twice rather than held in memory together.
        pages = [self._last] if len(self._quarter_turns) == 1 else self._document.pages()
        with _encoding(path, kind := self.format) as file:
            if not self._reorients:
                corrected = map(self._corrected, pages, self._corrections)
                if self._convert_to:
                    return kind.write(corrected, file)
                return kind.rewrite(source, corrected, self._corrections, file)
            kind.reorient(source, [turns or 0 for turns in self._quarter_turns], file)
        return []

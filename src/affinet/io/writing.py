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
    """

    def __init__(
        self,
        document: Document,
        corrected: Callable[[Picture, Correction | None], Picture],
        keep_format: bool = False,
        turn_pixels: bool = True,
    ) -> None:
        document.check_rewritable()
        self._document, self._corrected, self._keep_format = document, corrected, keep_format
        self._corrections: list[Correction | None] = []
        self._turn_pixels = turn_pixels
        self._quarter_turns: list[int | None] = []
        self._longest_side = 0

    def add(self, page: Picture, correction: Correction | None) -> None:
        """Give the next page's correction."""
        self._last = page
        self._corrections.append(correction)
        self._quarter_turns.append(correction.quarter_turns(page.size) if correction else 0)
        self._longest_side = max(self._longest_side, *(correction or page).size)

    @property
    def is_copy(self) -> bool:
        """Whether every page is left alone."""
        return not any(self._corrections)

    @property
    def _reorients(self) -> bool:
        if self._turn_pixels or self.is_copy or None in self._quarter_turns:
            return False
        return self._document.format.has_orientation

    @property
    def _format(self) -> Format:
        own = self._document.format
        if self.is_copy or self._reorients:
            return own
        if self._keep_format:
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
        kind = self._format
        return self._document.path.suffix if kind is self._document.format else kind.suffixes[0]

    def write(self, path: Path) -> list[str]:
        """Returns the names of what could not be carried over."""
        source = self._document.file
        # Several pages are decoded twice rather than held in memory together.
        pages = [self._last] if len(self._corrections) == 1 else self._document.pages()
        with _encoding(path, kind := self._format) as file:
            if not self._reorients:
                corrected = map(self._corrected, pages, self._corrections)
                return kind.rewrite(source, corrected, self._corrections, file)
            kind.reorient(source, [turns or 0 for turns in self._quarter_turns], file)
        return []

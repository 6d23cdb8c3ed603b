"""Saving pictures in the format, depth and resolution that they were read in."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from affinet.files.formats import FORMATS
from affinet.files.formats.base import Format, Outcome
from affinet.files.picture import Picture
from affinet.files.reading import BrokenImage, Document
from affinet.files.warping import Correction
from affinet.geometry.resampling import moves_whole_pixels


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
        keep_format: Write the document's own format, or fail.
    """

    def __init__(self, document: Document, keep_format: bool = False) -> None:
        document.check_rewritable()
        self._document, self._keep_format = document, keep_format
        self._corrections: list[Correction | None] = []
        self._longest_side = 0

    def add(self, page: Picture, correction: Correction | None) -> None:
        """Give the next page's correction."""
        self._last = page
        self._corrections.append(correction)
        self._longest_side = max(self._longest_side, *(correction or page).size)

    @property
    def _format(self) -> Format:
        own = self._document.format
        if not (made := [correction for correction in self._corrections if correction]):
            return own
        if self._keep_format:
            if self._longest_side > own.longest_side:
                raise ValueError(
                    f"straightened it has a side of {self._longest_side:,} pixels, and {own.name} "
                    f"holds {own.longest_side:,}; leave out --keep-format"
                )
            return own
        exact = all(moves_whole_pixels(correction.matrix) for correction in made)
        outcome = Outcome(self._last, len(self._corrections), self._longest_side, exact)
        return FORMATS[own.saved_as(outcome)]

    @property
    def suffix(self) -> str:
        """The document's own, unless its format has to change."""
        kind = self._format
        return self._document.path.suffix if kind is self._document.format else kind.suffixes[0]

    def write(self, path: Path) -> None:
        # Several pages are decoded twice rather than held in memory together.
        pages = [self._last] if len(self._corrections) == 1 else self._document.pages()
        with _encoding(path, kind := self._format) as file:
            kind.rewrite(self._document.file, pages, self._corrections, file)

"""Saving pictures in the format, depth and resolution that they were read in."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import torch

from affinet.geometry.resampling import moves_whole_pixels
from affinet.io.formats import FORMATS
from affinet.io.formats.base import Format, Outcome
from affinet.io.orientation import can_reorient, reorient
from affinet.io.picture import Picture
from affinet.io.reading import BrokenImage, Document
from affinet.io.warping import Correction


@contextmanager
def _encoding(path: Path, kind: Format) -> Iterator[IO[bytes]]:
    try:
        with path.open("w+b") as file:
            yield file
    except Exception as error:  # Encoders raise anything from KeyError to struct.error.
        if isinstance(error, BrokenImage | MemoryError) or getattr(error, "errno", None):
            raise
        raise ValueError(f"cannot be saved as {kind.name}: {error}") from error


def _quarter_turns(page: Picture, correction: Correction | None) -> int | None:
    """How many clockwise quarter turns a correction is, or None if it does anything else."""
    if correction is None:
        return 0
    height, width = page.size
    right, bottom = width - 1, height - 1
    exact = {
        1: ([[0, -1, bottom], [1, 0, 0]], (width, height)),
        2: ([[-1, 0, right], [0, -1, bottom]], (height, width)),
        3: ([[0, 1, 0], [-1, 0, right]], (width, height)),
    }
    for turns, (rows, size) in exact.items():
        same = torch.equal(correction.matrix[:2], correction.matrix.new_tensor(rows))
        if same and tuple(correction.size) == size:
            return turns
    return None


class Rewrite:
    """A document, and what is to be done to each of its pages. ``None`` leaves a page alone.

    Args:
        keep_format: Write the document's own format, or fail.
        turn_pixels: If false, and every correction is a quarter turn, only the orientation is
            rewritten where the format has one.
    """

    def __init__(
        self, document: Document, keep_format: bool = False, turn_pixels: bool = True
    ) -> None:
        document.check_rewritable()
        self._document, self._keep_format = document, keep_format
        self._corrections: list[Correction | None] = []
        self._turn_pixels = turn_pixels
        self._quarter_turns: list[int | None] = []
        self._longest_side = 0

    def add(self, page: Picture, correction: Correction | None) -> None:
        """Give the next page's correction."""
        self._last = page
        self._corrections.append(correction)
        self._quarter_turns.append(_quarter_turns(page, correction))
        self._longest_side = max(self._longest_side, *(correction or page).size)

    @property
    def is_copy(self) -> bool:
        """Whether every page is left alone."""
        return not any(self._corrections)

    @property
    def _reorients(self) -> bool:
        if self._turn_pixels or self.is_copy or None in self._quarter_turns:
            return False
        return can_reorient(self._document.format.name)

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
        exact = all(moves_whole_pixels(made.matrix) for made in self._corrections if made)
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
                return kind.rewrite(source, pages, self._corrections, file)
            source.seek(0)
            reorient(source, kind.name, [turns or 0 for turns in self._quarter_turns], file)
        return []

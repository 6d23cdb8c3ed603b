"""Showing a PDF's pages one at a time."""

import os
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from typing import IO, TypeVar

import pypdfium2 as pdfium

from affinet.io.correction import Correction
from affinet.io.formats.pdf import ONLY_AFFINE, geometry
from affinet.io.formats.pdf.opening import check_intact, damaged, opened
from affinet.io.formats.pdf.photos import Photo, corrected_photo, single_photo
from affinet.io.formats.pdf.survey import Survey, drawn, survey, without_needless_colour
from affinet.io.formats.pdf.typeset import typeset_turns
from affinet.io.picture import Picture

T = TypeVar("T")

_PDFIUM = threading.Lock()  # It is not safe in threads, even on separate documents.
# An open document keeps every stream that it has read, so it is reopened after a few pages.
# Opening reads the index of the whole file, so a long file is opened no more often than this.
_LEAST_PAGES_AN_OPENING, _MOST_OPENINGS = 4, 32


def _units(file: IO[bytes]) -> list[float]:
    """Each page's unit of length in inches, which PDFium does not tell."""
    with opened(file) as pdf:
        if any(page.obj is None for page in pdf.pages):  # Newer qpdf warns instead.
            raise damaged("a page is missing")
        units = [geometry.number(page.obj.get("/UserUnit")) for page in pdf.pages]
        check_intact(pdf)
    return [(n if n and n > 0 else 1) / 72 for n in units]


def _path_or_bytes(file: IO[bytes]) -> str | bytes:
    """PDFium would read a file object through a callback, in which a Ctrl-C is swallowed.

    The page would then be drawn without its image, and the run would go on.
    """
    if isinstance(name := getattr(file, "name", None), str):
        path = os.path.realpath(name)
        is_readable = os.path.isfile(path) and path.isprintable()  # pypdfium2 5.0 needs UTF-8.
        if is_readable and os.path.samestat(os.stat(path), os.fstat(file.fileno())):
            return path
    file.seek(0)
    return file.read()


def _visit(
    file: IO[bytes],
    units: Sequence[float],
    indices: Sequence[int],
    action: Callable[[pdfium.PdfPage, Survey], T],
) -> Iterator[T]:
    source = _path_or_bytes(file)
    step = max(_LEAST_PAGES_AN_OPENING, -(-len(indices) // _MOST_OPENINGS))
    for start in range(0, len(indices), step):
        with _PDFIUM:
            document = pdfium.PdfDocument(source)
            count = len(document)
        try:
            if count != len(units):
                raise damaged(f"it claims {count} pages, but holds {len(units)}")
            for index in indices[start : start + step]:
                with _PDFIUM, closing(document[index]) as page:
                    result = action(page, survey(page, units[index]))
                yield result
        finally:
            with _PDFIUM:
                document.close()


def _render(page: pdfium.PdfPage, found: Survey) -> Picture:
    samples = without_needless_colour(drawn(page, *found.pixels))
    return Picture(
        samples,
        "L" if samples.shape[2] == 1 else "RGB",
        "PDF",
        dpi=(found.dpi, found.dpi),
        options={ONLY_AFFINE: single_photo(page, found.frame) is None},
        typeset_turns=typeset_turns(page, found.frame),
    )


def rendered_pages(file: IO[bytes], number: int) -> Iterator[tuple[int, Picture]]:
    """From the page of that number on, or only the last if there are fewer."""
    units = _units(file)
    first = min(number, len(units))
    yield from enumerate(_visit(file, units, range(first - 1, len(units)), _render), first)


def count_pages(file: IO[bytes]) -> int:
    return len(_units(file))


def surveys(file: IO[bytes], indices: Sequence[int]) -> Iterator[Survey]:
    """How some pages are rendered, without rendering them."""
    return _visit(file, _units(file), indices, lambda _, found: found)


def corrected_photos(file: IO[bytes], corrections: Mapping[int, Correction]) -> Iterator[Photo]:
    """For pages that are single photos, given by their indices."""
    remaining = iter(corrections.values())
    return _visit(
        file,
        _units(file),
        list(corrections),
        lambda page, found: corrected_photo(page, found, next(remaining)),
    )


def typeset_turns_of(file: IO[bytes], indices: Sequence[int]) -> Iterator[int | None]:
    """Some pages' ``Picture.typeset_turns``, without rendering them."""
    return _visit(file, _units(file), indices, lambda page, found: typeset_turns(page, found.frame))

"""Showing a PDF's pages one at a time."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from decimal import Decimal
from typing import IO, TypeVar

import numpy as np
import pypdfium2 as pdfium
from pypdfium2 import raw

from affinet.files.formats.pdf.opening import check_intact, opened
from affinet.files.formats.pdf.survey import Survey, survey
from affinet.files.picture import Picture

T = TypeVar("T")

_PDFIUM = threading.Lock()  # It is not safe in threads, even on separate documents.
_PAGES_AN_OPENING = 4  # An open document keeps every stream that it has read.


def _units(file: IO[bytes]) -> list[float]:
    """Each page's unit of length in inches, which PDFium does not tell."""
    with opened(file) as pdf:
        units = [page.obj.get("/UserUnit") for page in pdf.pages]
        check_intact(pdf)
    return [float(n if isinstance(n, int | Decimal) and n > 0 else 1) / 72 for n in units]


def _visit(
    file: IO[bytes],
    units: Sequence[float],
    indices: Sequence[int],
    action: Callable[[pdfium.PdfPage, Survey], T],
) -> Iterator[T]:
    for start in range(0, len(indices), _PAGES_AN_OPENING):
        with _PDFIUM:
            document = pdfium.PdfDocument(file)
            count = len(document)
        try:
            if count != len(units):
                raise ValueError(f"it claims {count} pages, but holds {len(units)}")
            for index in indices[start : start + _PAGES_AN_OPENING]:
                with _PDFIUM, closing(document[index]) as page:
                    result = action(page, survey(page, units[index]))
                yield result
        finally:
            with _PDFIUM:
                document.close()


def _render(page: pdfium.PdfPage, found: Survey) -> Picture:
    height, width = found.pixels
    # `page.render` rounds sizes up, and would stretch a scan by a pixel.
    bitmap = pdfium.PdfBitmap.new_native(width, height, raw.FPDFBitmap_BGR, rev_byteorder=True)
    with closing(bitmap):
        samples = bitmap.to_numpy()  # The memory is Python's, and outlives the bitmap.
        samples[:] = 255
        flags = raw.FPDF_ANNOT | raw.FPDF_REVERSE_BYTE_ORDER
        raw.FPDF_RenderPageBitmap(bitmap, page, 0, 0, width, height, 0, flags)
    strips = np.array_split(samples, 16)  # The first with any colour ends the search.
    grey = all((s[..., 0] == s[..., 1]).all() and (s[..., 1] == s[..., 2]).all() for s in strips)
    return Picture(
        samples[..., :1].copy() if grey else samples,
        "L" if grey else "RGB",
        "PDF",
        dpi=(found.dpi, found.dpi),
        upright=found.upright,
    )


def rendered_pages(file: IO[bytes], number: int) -> Iterator[tuple[int, Picture]]:
    """From the page of that number on, or only the last if there are fewer."""
    units = _units(file)
    first = min(number, len(units))
    yield from enumerate(_visit(file, units, range(first - 1, len(units)), _render), first)


def surveys(file: IO[bytes], indices: Sequence[int]) -> Iterator[Survey]:
    """How some pages are rendered, without rendering them."""
    return _visit(file, _units(file), indices, lambda _, found: found)

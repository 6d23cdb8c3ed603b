"""What a page is made of, and so how finely to render it."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import pypdfium2 as pdfium
from pikepdf import Matrix, Rectangle
from pypdfium2 import raw

from affinet.files.formats.pdf.geometry import Frame
from affinet.files.pixel_limit import pixel_limit

_DPI = 200  # For a page that is no scan. Type of 6 points is still 17 pixels high.
_AMPLE_PIXELS = 12_000_000  # Above A4 at 300 dpi; more only costs time.
_SCAN_COVERS = 0.25  # Of the page. A scan that was turned by 45 degrees covers under half.
_LEAST_SCAN_DPI, _LEAST_SCAN_PIXELS = 99, 1_000_000  # Under both, an image is a backdrop.
_LEVEL = math.radians(0.01)
_LONGEST_SIDE = 60_000  # PDFium draws no image that is stretched much further.


class Survey(NamedTuple):
    """
    Attributes:
        pixels: The (height, width) to render at.
        upright: Its text is typeset, and most of that is level and runs left to right.
    """

    frame: Frame
    pixels: tuple[int, int]
    dpi: float
    upright: bool


def _placed(page: pdfium.PdfPage, frame: Frame) -> Iterator[tuple[pdfium.PdfObject, Matrix]]:
    """Images and text, each with the matrix from the space of what holds it to the screen."""
    spaces = [frame.to_screen]
    kinds = raw.FPDF_PAGEOBJ_IMAGE, raw.FPDF_PAGEOBJ_TEXT, raw.FPDF_PAGEOBJ_FORM
    for item in page.get_objects(kinds):
        if item.type == raw.FPDF_PAGEOBJ_FORM:
            spaces[item.level + 1 :] = [Matrix(*item.get_matrix().get()) @ spaces[item.level]]
        else:
            yield item, spaces[item.level]


def _dpi(scan_dpi: float, square_inches: float) -> float:
    if scan_dpi >= _LEAST_SCAN_DPI or scan_dpi**2 * square_inches >= _LEAST_SCAN_PIXELS:
        while scan_dpi > 1.99 * _DPI and scan_dpi**2 * square_inches > _AMPLE_PIXELS:
            scan_dpi /= 2
        return scan_dpi
    return min(_DPI, math.sqrt(_AMPLE_PIXELS / square_inches))


def survey(page: pdfium.PdfPage, unit: float) -> Survey:
    """Look through a page without decoding its images. ``unit`` is its unit of length in inches."""
    frame = Frame(Rectangle(*page.get_bbox()), page.get_rotation())
    height, width = frame.shown_size
    if not height * width > 0:
        raise ValueError("a page has no area")
    scan_dpi = covered = upright_text = other_text = 0.0
    for item, space in _placed(page, frame):
        a, b, c, d, *_ = (Matrix(*item.get_matrix().get()) @ space).shorthand
        if isinstance(item, pdfium.PdfImage):
            covered += (share := abs(a * d - b * c) / (height * width))
            if share >= _SCAN_COVERS:
                across, down = item.get_px_size()
                finest = max(across / math.hypot(a, b), down / math.hypot(c, d))
                scan_dpi = max(scan_dpi, finest / unit)
        elif raw.FPDFTextObj_GetTextRenderMode(item) != raw.FPDF_TEXTRENDERMODE_INVISIBLE:
            box = space.transform(Rectangle(*item.get_bounds()))
            if abs(math.atan2(b, a)) < _LEVEL:
                upright_text += max(box.width, box.height)
            else:
                other_text += max(box.width, box.height)

    scale = unit * _dpi(scan_dpi, height * width * unit**2)
    scale = min(scale, _LONGEST_SIDE / max(height, width))
    rows, columns = (max(1, round(side * scale)) for side in (height, width))
    if rows * columns > (limit := pixel_limit()):
        scale = min(math.sqrt(limit / (height * width)), limit / max(height, width))
        rows, columns = (max(1, int(side * scale)) for side in (height, width))
    # Level text on a scan is a stamp or OCR's, and says nothing of the scan.
    upright = covered < _SCAN_COVERS and upright_text > other_text
    return Survey(frame, (rows, columns), scale / unit, upright)

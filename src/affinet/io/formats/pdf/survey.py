"""What a page is made of, how finely to render it, and its pixels."""

import math
from collections.abc import Iterator
from contextlib import closing
from typing import NamedTuple

import numpy as np
import pypdfium2 as pdfium
from pikepdf import Matrix, Rectangle
from pypdfium2 import raw

from affinet.io.formats.pdf.geometry import Frame
from affinet.io.pixel_limit import pixel_limit

_DPI = 200  # For a page that is not a scan. Type of 6 points is still 17 pixels high.
_AMPLE_PIXELS = 12_000_000  # Above A4 at 300 dpi; more only costs time.
SCAN_COVERS = 0.25  # Of the page. A scan that was rotated by 45 degrees covers under half.
_LEAST_SCAN_DPI, _LEAST_SCAN_PIXELS = 99, 1_000_000  # Under both, an image is a background.
_LONGEST_SIDE = 60_000  # PDFium draws no image that is stretched much further.


class Survey(NamedTuple):
    """How a page is to be rendered.

    Attributes:
        pixels: The (height, width) to render at.
    """

    frame: Frame
    pixels: tuple[int, int]
    dpi: float


def placed(
    page: pdfium.PdfPage, frame: Frame, kinds: tuple[int, ...]
) -> Iterator[tuple[pdfium.PdfObject, Matrix]]:
    """Objects of some kinds, each with the matrix from the space of what holds it to the screen."""
    spaces = [frame.to_screen]
    for item in page.get_objects((*kinds, raw.FPDF_PAGEOBJ_FORM)):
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
    scan_dpi = 0.0
    for image, space in placed(page, frame, (raw.FPDF_PAGEOBJ_IMAGE,)):
        a, b, c, d, *_ = (Matrix(*image.get_matrix().get()) @ space).shorthand
        if abs(a * d - b * c) >= SCAN_COVERS * height * width:
            across, down = image.get_px_size()
            finest = max(across / math.hypot(a, b), down / math.hypot(c, d))
            scan_dpi = max(scan_dpi, finest / unit)

    scale = unit * _dpi(scan_dpi, height * width * unit**2)
    scale = min(scale, _LONGEST_SIDE / max(height, width))
    rows, columns = (max(1, round(side * scale)) for side in (height, width))
    if rows * columns > (limit := pixel_limit()):
        scale = min(math.sqrt(limit / (height * width)), limit / max(height, width))
        rows, columns = (max(1, int(side * scale)) for side in (height, width))
    return Survey(frame, (rows, columns), scale / unit)


def drawn(page: pdfium.PdfPage, height: int, width: int, annotations: bool = True) -> np.ndarray:
    """The page on white, as RGB bytes."""
    # `page.render` rounds sizes up, and would stretch a scan by a pixel.
    bitmap = pdfium.PdfBitmap.new_native(width, height, raw.FPDFBitmap_BGR, rev_byteorder=True)
    with closing(bitmap):
        samples: np.ndarray = bitmap.to_numpy()  # The memory is Python's, and outlives the bitmap.
        samples[:] = 255
        flags = raw.FPDF_REVERSE_BYTE_ORDER | (raw.FPDF_ANNOT if annotations else 0)
        raw.FPDF_RenderPageBitmap(bitmap, page, 0, 0, width, height, 0, flags)
    return samples


def without_needless_colour(samples: np.ndarray) -> np.ndarray:
    """RGB samples, as one channel if they are all grey."""
    strips = np.array_split(samples, 16)  # The first with any colour ends the search.
    grey = all((s[..., 0] == s[..., 1]).all() and (s[..., 1] == s[..., 2]).all() for s in strips)
    return samples[..., :1].copy() if grey else samples

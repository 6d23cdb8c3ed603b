"""Telling a typeset page from a scan, and reading its orientation from its text matrices.

Amounts of text are lengths along the line, as multiples of the page's shorter side.
"""

import ctypes
import math
import re
from contextlib import closing
from typing import NamedTuple

import numpy as np
import pypdfium2 as pdfium
from pikepdf import Matrix, Rectangle
from pypdfium2 import raw

from affinet.io.formats.pdf.geometry import Frame, centre
from affinet.io.formats.pdf.survey import SCAN_COVERS, drawn, placed

_LEVEL = 0.01  # Degrees.
_MOST_SKEW = 10.0  # Degrees. Steeper text is a watermark or a chart's label.
_MARGIN = 0.12  # Of each side. Headers, Bates numbers and download notices lie in it.
_MARGIN_WEIGHT = 0.25  # So that a running header does not hold back a landscape table.
_FILLS_PAGE = 0.6  # The share of the page that a scan covers, if it has margins around it.
_CAPTION = 0.05  # A word.
_PARAGRAPH = 1.5  # More than a court's header and a Bates number together.
_BODY_TEXT = 2.5  # More than the stamps on one scan.
_ENOUGH_TO_STAY = 0.1  # The share of level text that keeps a page as it is.
_PREVIEW = 600  # Pixels along the longer side.
_PATTERN_GREY = (191, 191, 191)  # What PDFium gives as the colour of a tiling pattern.
# Mongolian, CJK, Phags-pa and Hangul.
_MAY_BE_VERTICAL = re.compile("[\u1800-\u18af\u3000-\u9fff\ua840-\ua87f\uac00-\ud7af]")


class _Run(NamedTuple):
    """A piece of text on the screen.

    Attributes:
        turns: The clockwise quarter turns that bring it nearest to upright.
        skew: The degrees by which it would then miss.
        in_body: It is not in the page's margin.
    """

    item: pdfium.PdfObject
    box: Rectangle
    length: float
    turns: int
    skew: float
    in_body: bool


def _run(item: pdfium.PdfObject, space: Matrix, box: Rectangle, frame: Frame) -> _Run:
    a, b, c, d, *_ = (Matrix(*item.get_matrix().get()) @ space).shorthand
    raw.FPDFTextObj_GetFontSize(item, size := ctypes.c_float())
    angle = math.degrees(math.atan2(-b, a)) + (180 if size.value < 0 else 0)
    quarters = round(angle / 90)
    # Mirror writing runs leftwards, though it stands upright.
    turns = 0 if quarters % 4 == 2 and a * d > b * c else quarters % 4
    (x, y), (height, width) = centre(box), frame.shown_size
    in_body = max(abs(x / width - 0.5), abs(y / height - 0.5)) < 0.5 - _MARGIN
    length = max(box.width, box.height) / min(height, width)
    return _Run(item, box, length, turns, abs(angle - 90 * quarters), in_body)


def _may_be_patterned(path: pdfium.PdfObject) -> bool:
    colour = [ctypes.c_uint() for _ in "rgba"]
    raw.FPDFPageObj_GetFillColor(path, *colour)
    if tuple(part.value for part in colour[:3]) != _PATTERN_GREY:
        return False
    raw.FPDFPath_GetDrawMode(path, fill := ctypes.c_int(), ctypes.c_int())
    return fill.value != raw.FPDF_FILLMODE_NONE


def _within(box: Rectangle, frame: Frame) -> Rectangle | None:
    height, width = frame.shown_size
    left, right = max(box.llx, 0), min(box.urx, width)
    low, high = max(box.lly, 0), min(box.ury, height)
    return Rectangle(left, low, right, high) if left < right and low < high else None


def _share(boxes: list[Rectangle], frame: Frame) -> float:
    return sum(box.width * box.height for box in boxes) / math.prod(frame.shown_size)


def _amount(runs: list[_Run]) -> float:
    return sum(run.length for run in runs)


class _Preview:
    """A page at a low resolution, drawn with its text and without."""

    def __init__(self, page: pdfium.PdfPage, frame: Frame, runs: list[_Run]) -> None:
        self._scale = _PREVIEW / max(frame.shown_size)
        height, width = (math.ceil(side * self._scale) for side in frame.shown_size)
        whole = drawn(page, height, width, annotations=False)
        for run in runs:
            raw.FPDFPageObj_SetIsActive(run.item, False)
        self._bare = drawn(page, height, width, annotations=False).astype(np.int16)
        for run in runs:
            raw.FPDFPageObj_SetIsActive(run.item, True)
        self._text = np.abs(self._bare - whole).max(-1) > 16

    def _area(self, box: Rectangle) -> tuple[slice, slice]:
        return (
            slice(int(box.lly * self._scale), math.ceil(box.ury * self._scale)),
            slice(int(box.llx * self._scale), math.ceil(box.urx * self._scale)),
        )

    def shows(self, run: _Run) -> bool:
        """An OCR layer may be under the scan, transparent, or in a layer that is switched off."""
        return bool(self._text[self._area(run.box)].any())

    def is_plain_grey(self, box: Rectangle) -> bool:
        return bool((self._bare[self._area(box)] == _PATTERN_GREY).mean() > 0.5)


def _is_more_than_stamps(runs: list[_Run], pictures: list[Rectangle], frame: Frame) -> bool:
    """Whether the pictures are figures or a background, and not a scan that this text marks."""
    body = [run for run in runs if run.in_body]
    if _amount(body) >= _BODY_TEXT:
        return True
    if _share(pictures, frame) < _FILLS_PAGE and _amount(runs) >= _PARAGRAPH:
        return True

    def is_beside_pictures(run: _Run) -> bool:
        x, y = centre(run.box)
        return not any(box.llx <= x <= box.urx and box.lly <= y <= box.ury for box in pictures)

    return _amount(list(filter(is_beside_pictures, body))) >= _CAPTION


def _is_vertical_script(page: pdfium.PdfPage) -> bool:
    with closing(page.get_textpage()) as text:
        letters = "".join(filter(str.isalpha, text.get_text_bounded()))
    return 2 * len(_MAY_BE_VERTICAL.findall(letters)) > len(letters)


def typeset_turns(page: pdfium.PdfPage, frame: Frame) -> int | None:
    """The clockwise quarter turns that make a page's typeset text upright.

    Returns:
        None for a scan, whatever is stamped on it, and for a page whose text does not tell.
    """
    pictures: list[Rectangle] = []
    patterned: list[Rectangle] = []
    runs, has_graphics = [], False
    kinds = raw.FPDF_PAGEOBJ_TEXT, raw.FPDF_PAGEOBJ_IMAGE, raw.FPDF_PAGEOBJ_PATH
    for item, space in placed(page, frame, kinds):
        is_text = item.type == raw.FPDF_PAGEOBJ_TEXT
        has_graphics |= not is_text
        if item.type == raw.FPDF_PAGEOBJ_PATH and not _may_be_patterned(item):
            continue
        if is_text and raw.FPDFTextObj_GetTextRenderMode(item) == raw.FPDF_TEXTRENDERMODE_INVISIBLE:
            continue
        if (box := _within(space.transform(Rectangle(*item.get_bounds())), frame)) is None:
            continue
        if is_text:
            runs.append(_run(item, space, box, frame))
        else:
            (pictures if item.type == raw.FPDF_PAGEOBJ_IMAGE else patterned).append(box)

    level = [run for run in runs if run.skew < _LEVEL]
    # Text that is skewed all over was fitted to a scan's lines by OCR.
    if _amount(level) <= _amount([run for run in runs if _LEVEL <= run.skew < _MOST_SKEW]):
        only_a_watermark = not has_graphics and 0 < _amount(runs) < _PARAGRAPH
        return 0 if only_a_watermark and min(run.skew for run in runs) >= _MOST_SKEW else None
    if _share(pictures + patterned, frame) >= SCAN_COVERS:
        preview = _Preview(page, frame, level)
        pictures += [box for box in patterned if not preview.is_plain_grey(box)]
        if _share(pictures, frame) >= SCAN_COVERS:
            level = list(filter(preview.shows, level))
            if not _is_more_than_stamps(level, pictures, frame):
                return None

    votes = [0.0] * 4
    for run in level:
        votes[run.turns] += run.length * (1 if run.in_body else _MARGIN_WEIGHT)
    if votes[0] >= _ENOUGH_TO_STAY * sum(votes):
        return 0
    if has_graphics and _amount(level) < _PARAGRAPH and not any(run.in_body for run in level):
        return None  # A note along the edge does not say how a drawing is oriented.
    turns = votes.index(max(votes))
    # Columns have upright matrices, or else run down the page in a font whose glyphs are rotated.
    return 0 if (turns, frame.rotate) == (3, 0) and _is_vertical_script(page) else turns

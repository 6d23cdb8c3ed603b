"""Telling typeset pages from scans, and reading their orientation."""

import numpy as np
import pytest
from pdf_files import SHAPES, new_pdf, pictures
from pikepdf import Dictionary, Name


def text(words=b"Some words", at=b"100 150", matrix=b"1 0 0 1", size=12):
    return b"BT /F %d Tf %b %b Tm (%b) Tj ET " % (size, matrix, at, words)


def lines(count, top):
    words = b"the quick brown fox jumps over the lazy dog once more"
    return b"".join(text(words, b"15 %d" % (top - 9 * n), size=7) for n in range(count))


def image(place):
    return b"q %b cm /Scan Do Q " % place


LEVEL, UPWARDS, DOWNWARDS = (text(matrix=m) for m in (b"1 0 0 1", b"0 1 -1 0", b"0 -1 1 0"))
SLANTED = text(b"DRAFT", b"60 90", b"0.7 0.7 -0.7 0.7", 30)
BATES = text(b"ABC-000123", b"150 8", size=6)
HEADER = text(b"Case 1:20-cv-01234 Document 1 Filed 01/02/20 Page 1 of 20", b"15 290", size=6)
SCAN, INSET = image(b"200 0 0 300 0 0"), image(b"160 0 0 190 20 55")
FIGURE = image(b"160 0 0 110 20 140")
PATTERN = b"q /Pattern cs /Scan scn 0 0 200 300 re f Q "


def turns(content, **attributes):
    pdf = new_pdf(content, **attributes)
    noise = np.random.default_rng(0).integers(200, 256, 600, np.uint8).tobytes()
    scan = pdf.make_stream(noise, Subtype=Name.Image, Width=20, Height=30, BitsPerComponent=8)
    scan.ColorSpace = Name.DeviceGray
    tile = pdf.make_stream(SCAN, PatternType=1, PaintType=1, TilingType=1, XStep=200, YStep=300)
    tile.BBox, tile.Resources = [0, 0, 200, 300], {"/XObject": {"/Scan": scan}}
    resources = pdf.pages[0].Resources
    resources.XObject, resources.Pattern = {"/Scan": scan}, {"/Scan": tile}
    resources.ExtGState = {"/Clear": {"/ca": 0}}
    encoding = Dictionary(Differences=[65, Name.uni65E5, Name.uni1820])
    resources.Font.V = {**dict(resources.Font.F.items()), "/Encoding": encoding}
    return pictures(pdf)[0].typeset_turns


TYPESET = {
    "plain": LEVEL,
    "a sideways label": LEVEL * 3 + UPWARDS,
    "a chart's sideways labels": LEVEL + UPWARDS * 4 + SHAPES,
    "a chart's slanted labels": LEVEL + SLANTED * 9 + SHAPES,
    "a negative size": text(matrix=b"-1 0 0 -1", size=-12),
    "a paragraph above a figure": lines(3, 290) + FIGURE,
    "a caption under a large figure": image(b"200 0 0 220 0 80") + text(at=b"70 60"),
    "a slide with a backdrop": SCAN + lines(5, 200),
    "a grey backdrop": b"0.75 g 0 0 200 300 re f 0 g " + LEVEL,
}


@pytest.mark.parametrize("rotate", [0, 90])
@pytest.mark.parametrize("name", TYPESET)
def test_typeset_text_tells_the_orientation(name, rotate):
    # Where a tenth of the text is level, it is never certain that the page is on its side.
    expected = 0 if "sideways" in name else -rotate // 90 % 4
    assert turns(TYPESET[name], Rotate=rotate) == expected


def test_a_running_header_does_not_hold_back_a_landscape_table():
    assert turns(HEADER + UPWARDS * 12) == 1
    assert turns(HEADER + DOWNWARDS * 12) == 3


@pytest.mark.parametrize("content", [SLANTED, text(matrix=b"-1 0 0 1")], ids=["draft", "mirror"])
def test_a_watermark_or_mirror_writing_turns_nothing(content):
    assert turns(content) == 0


@pytest.mark.parametrize("letters", [b"AAAA", b"BBBB"], ids=["Japanese", "Mongolian"])
def test_vertical_writing_is_not_laid_on_its_side(letters):
    column = text(letters + b"." * 4, matrix=b"0 -1 1 0").replace(b"/F", b"/V")
    assert turns(column) == 0
    assert turns(text(letters + b"." * 4).replace(b"/F", b"/V"), Rotate=90) == 3


UNTOLD = {
    "no text": SHAPES,
    "a stamp": SCAN + text(b"CONFIDENTIAL", b"30 150", size=20),
    "a header and a Bates number": SCAN + HEADER + BATES,
    "the same around a smaller scan": INSET + HEADER + BATES,
    "a scan in strips": b"".join(image(b"200 0 0 30 0 %d" % y) for y in range(0, 300, 30)) + BATES,
    "a scan painted through a pattern": PATTERN + BATES,
    "invisible OCR": SCAN + b"3 Tr " + lines(20, 250),
    "OCR under the scan": lines(20, 250) + SCAN,
    "transparent OCR": SCAN + b"/Clear gs " + lines(20, 250),
    "text fitted to skewed lines": BATES + b"1 0.02 -0.02 1 0 0 cm " + lines(5, 200),
    "a note along a drawing's edge": SHAPES + text(at=b"15 100", matrix=b"0 1 -1 0"),
    "text off the page": SHAPES + text(at=b"900 900"),
}


@pytest.mark.parametrize("name", UNTOLD)
def test_a_scan_or_a_drawing_is_left_to_the_model(name):
    assert turns(UNTOLD[name]) is None


def test_the_text_is_still_drawn_after_the_page_was_examined():
    pdf = new_pdf(b"0.75 g 0 0 200 300 re f 0 g " + LEVEL)
    assert pictures(pdf)[0].samples.min() == 0

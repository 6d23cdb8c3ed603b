"""A corrected PDF page looks like the old one turned, and holds the same streams."""

import io
import zlib
from functools import partial

import imagecodecs
import pikepdf
import pypdfium2 as pdfium
import pytest
from pdf_files import (
    SHAPES,
    as_bytes,
    colour_at,
    image_streams,
    new_pdf,
    reopened,
    rewritten,
    scanned,
    shown,
    wrong_pixels,
)
from pikepdf import Array, Dictionary, Name
from text_pages import page

LAYOUTS = {
    "plain": {},
    "rotated": {"Rotate": 90},
    "rotated back": {"Rotate": -90, "CropBox": [10, 40, 140, 260]},
    "cropped": {"CropBox": [40, 35, 140, 260]},
    "crop past the media": {"CropBox": [-50, -50, 140, 900]},
    "offset": {"MediaBox": [-30, 20, 170, 310], "Rotate": 180},
    "corners swapped": {"MediaBox": [200, 300, 0, 0]},
    "large unit": {"UserUnit": 2.5},
}


def assert_turned(source, result, degrees, index=0):
    before, after = shown(source, index), shown(result, index)
    assert wrong_pixels(before, after, degrees) == 0
    assert wrong_pixels(before, after, degrees + 4) > 100


@pytest.mark.parametrize("degrees", [3, -41, 90, 172, 277])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_page_looks_turned_whatever_its_boxes(layout, degrees):
    source = new_pdf(**LAYOUTS[layout])
    assert_turned(source, rewritten(source, degrees), degrees)


@pytest.mark.parametrize("degrees", [90, 180, 270])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_quarter_turn_changes_only_rotate(layout, degrees):
    with reopened(as_bytes(new_pdf(**LAYOUTS[layout]))) as old:
        new = reopened(rewritten(old, degrees))
        before, after = old.pages[0].obj, new.pages[0].obj
        assert after.Rotate == (before.get("/Rotate", 0) + degrees) % 360
        assert after.Contents.read_bytes() == SHAPES
        assert set(after.keys()) == {*before.keys(), "/Rotate"}
        assert list(after.MediaBox) == list(before.MediaBox)


@pytest.mark.parametrize("keep", [False, True])
def test_what_the_crop_hid_stays_hidden(keep):
    hidden = b"1 0 0 rg 0 0 200 300 re 39 39 122 222 re f* "
    source = new_pdf(hidden + SHAPES, CropBox=[40, 40, 160, 260])
    result = rewritten(source, 20, keep=keep)
    assert (255, 0, 0) not in {colour for _, colour in shown(result).getcolors(1 << 20)}
    assert_turned(source, result, 20)


def test_a_kept_canvas_keeps_the_boxes_exactly():
    boxes = {"MediaBox": [0, 0, 595.276, 841.89], "CropBox": [1.5, 2, 590.1, 840]}
    result = reopened(rewritten(new_pdf(**boxes), 3, keep=True))
    assert {key: list(map(float, result.pages[0].obj[f"/{key}"])) for key in boxes} == boxes


def test_other_boxes_hold_what_they_held_and_stay_on_the_page():
    source = new_pdf(ArtBox=[20, 30, 80, 50], TrimBox=[0, 0, 200, 300])
    result = reopened(rewritten(source, 10, keep=True))
    left, bottom, right, top = result.pages[0].ArtBox
    assert colour_at(result, ((left + right) / 2, (bottom + top) / 2)) == (0, 0, 255)
    assert list(result.pages[0].TrimBox) == [0, 0, 200, 300]


@pytest.mark.parametrize(
    "content",
    [
        b"q q 1 0 0 1 5 5 cm " + SHAPES,
        b"Q Q " + SHAPES,
        b"1 0 0 1 9 9 cm 5 5 9 9 re f Q " + SHAPES + b" q",
        SHAPES + b" % a comment with no end",
        b"q 30 0 0 30 90 90 cm BI /W 3 /H 1 /BPC 8 /CS /G ID  Q \nEI Q " + SHAPES,
        SHAPES + b" ) <zz",
    ],
    ids=["open q", "stray Q", "Q after cm", "comment", "Q in an inline image", "bad tokens"],
)
def test_untidy_content_turns_whole(content):
    assert_turned(new_pdf(content), rewritten(new_pdf(content), 8), 8)


def test_what_is_stamped_on_later_is_not_turned():
    result = reopened(rewritten(new_pdf(b"q q 2 0 0 2 0 0 cm " + SHAPES), 20))
    result.pages[0].contents_add(b"\n1 0 0 rg 0 0 9 9 re f")
    assert colour_at(result, (4, 4)) == (255, 0, 0)


def test_pages_that_share_content_and_inherit_attributes_turn_apart():
    pdf = new_pdf(b"", b"", b"")
    parts = pdf.make_indirect(Array(map(pdf.make_stream, [b"q " + SHAPES[:20], SHAPES[20:], b"Q"])))
    tree = pdf.Root.Pages
    tree.MediaBox, tree.CropBox, tree.Rotate = [0, 0, 200, 300], [10, 10, 190, 280], 90
    for one in pdf.pages:
        one.Contents = parts
        del one.obj.MediaBox
    source = as_bytes(pdf)
    assert source.count(b"/CropBox") == 1
    result = rewritten(source, 7, None, -100)
    for index, degrees in enumerate([7, 0, -100]):
        assert_turned(source, result, degrees, index)


def test_patterns_turn_too_though_another_page_shares_them():
    pdf = new_pdf(*[b"/Pattern cs /Tiles scn 0 0 200 150 re f /Fade scn 0 150 200 150 re f"] * 2)
    tiles = pdf.make_stream(b"0 0 40 40 re f", PatternType=1, PaintType=1, TilingType=1)
    tiles.BBox, tiles.XStep, tiles.YStep, tiles.Resources = [0, 0, 300, 300], 300, 300, {}
    tiles.Matrix = [1, 0, 0, 1, 20, 20]
    ramp = Dictionary(FunctionType=2, Domain=[0, 1], C0=[0], C1=[1], N=1)
    shading = Dictionary(ShadingType=2, ColorSpace=Name.DeviceGray, Function=ramp)
    shading.Coords = [90, 0, 110, 0]
    patterns = Dictionary(Tiles=tiles, Fade=Dictionary(PatternType=2, Shading=shading))
    shared = pdf.make_indirect(Dictionary(Pattern=patterns))
    for one in pdf.pages:
        one.Resources = shared
    result = rewritten(pdf, 15, None)
    assert_turned(pdf, result, 15)
    assert_turned(pdf, result, 0, index=1)


@pytest.mark.parametrize("resources", [{}, {"Resources": Dictionary()}], ids=["none", "empty"])
def test_a_pattern_that_a_form_inherits_turns_once(resources):
    pdf = new_pdf(b"/Outer Do /Pattern cs /Bar#20s % a comment\n scn 0 150 200 150 re f /Pattern")
    bars = pdf.make_stream(b"1 0 0 rg 40 0 30 300 re f", PatternType=1, PaintType=1, TilingType=1)
    bars.BBox, bars.XStep, bars.YStep, bars.Resources = [0, 0, 300, 300], 300, 300, {}
    form = partial(pdf.make_stream, Subtype=Name.Form, BBox=[0, 0, 200, 300], **resources)
    forms = Dictionary(
        Outer=form(b"/Inner Do"), Inner=form(b"/Pattern cs /Bar#20s scn 0 0 200 120 re f")
    )
    pdf.pages[0].Resources = Dictionary(Pattern={"/Bar s": bars}, XObject=forms)
    assert colour_at(pdf, (50, 50)) == colour_at(pdf, (50, 200)) == (255, 0, 0)
    assert_turned(pdf, once := rewritten(pdf, 15), 15)
    assert_turned(pdf, rewritten(once, 10), 25)


def test_a_hidden_text_layer_stays_on_its_ink():
    result = rewritten(new_pdf(SHAPES + b" BT 3 Tr /F 9 Tf 35 37 Td (needle) Tj ET"), 115)
    with pdfium.PdfDocument(result) as document:
        text = document[0].get_textpage()
        assert text.get_text_range() == "needle"
        boxes = [text.get_charbox(index) for index in (0, 5)]
    for left, bottom, right, top in boxes:
        assert colour_at(result, ((left + right) / 2, (bottom + top) / 2)) == (0, 0, 255)


def test_a_page_can_be_straightened_twice():
    assert_turned(new_pdf(), rewritten(rewritten(new_pdf(), 100), -30), 70)


@pytest.mark.parametrize(
    ("filters", "encode"),
    [
        (None, bytes),
        *((Name(f"/{codec}Decode"), bytes) for codec in ("JPX", "JBIG2", "RunLength")),
        (Name.LZWDecode, imagecodecs.lzw_encode),
        (Name.FlateDecode, partial(zlib.compress, level=0)),
        ([Name.FlateDecode], partial(zlib.compress, level=0)),
        ([Name.FlateDecode, Name.DCTDecode], partial(zlib.compress, level=0)),
        (Name.ASCIIHexDecode, bytes),
    ],
)
def test_no_image_stream_changes(filters, encode):
    pdf = scanned(page(), page().convert("1"))
    # It is not drawn, so that one run of bytes can stand for the codecs that nothing here writes.
    image = pdf.make_stream(encode(b"80" * 500), Subtype=Name.Image, Width=10, Height=100)
    if filters:
        image.Filter = filters
    pdf.pages[0].Resources.XObject.Spare = image
    source = as_bytes(
        pdf, compress_streams=False, stream_decode_level=pikepdf.StreamDecodeLevel.none
    )
    assert len(image_streams(source)) == 3
    assert image_streams(rewritten(source, 3, 93)) == image_streams(source)


@pytest.mark.parametrize("packing", ["generate", "disable"])
def test_a_page_costs_few_bytes(packing):
    mode = getattr(pikepdf.ObjectStreamMode, packing)
    source = as_bytes(new_pdf(*[SHAPES] * 20), object_stream_mode=mode)
    assert len(rewritten(source, *(1 + n / 7 for n in range(20)))) - len(source) < 20 * 280


def test_metadata_attachments_labels_and_claims_survive():
    pdf = new_pdf()
    with pdf.open_metadata() as xmp:
        xmp.update({"dc:title": "Grüße", "pdfaid:part": "1", "pdfaid:conformance": "B"})
    pdf.attachments["notes.txt"] = b"kept"
    pdf.Root.PageLabels = Dictionary(Nums=[0, Dictionary(S=Name.r)])
    pdf.Root.OutputIntents = [Dictionary(DestOutputProfile=pdf.make_stream(b"profile"))]
    source = as_bytes(pdf, linearize=True)
    old, new = reopened(source), reopened(result := rewritten(source, 5))
    assert new.Root.Metadata.read_raw_bytes() == old.Root.Metadata.read_raw_bytes()
    assert dict(new.docinfo.items()) == dict(old.docinfo.items())
    assert new.attachments["notes.txt"].get_file().read_bytes() == b"kept"
    assert new.Root.OutputIntents[0].DestOutputProfile.read_bytes() == b"profile"
    assert (new.pages[0].label, new.pdf_version) == ("i", old.pdf_version)
    assert new.trailer.ID[0] == old.trailer.ID[0]
    assert new.check_linearization(io.StringIO())
    assert result == rewritten(source, 5)

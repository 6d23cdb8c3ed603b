"""EXIF, XMP, IPTC and text survive a warp, and say nothing untrue after it."""

import io
import struct
import xml.etree.ElementTree as ET
from dataclasses import replace

import numpy as np
import pytest
import tifffile
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import ExifTags, Image, IptcImagePlugin, PngImagePlugin
from saving import write_pages

from affinet.io.exif import encode, metadata_in_info
from affinet.io.formats import FORMATS
from affinet.io.formats.base import Outcome, with_updated_metadata
from affinet.io.metadata import Metadata
from affinet.io.picture import Picture
from affinet.io.reading import read_pages, read_picture
from affinet.pictures import warp_picture

TAG, IFD = ExifTags.Base, ExifTags.IFD
IMAGE = Image.linear_gradient("L").resize((16, 32)).convert("RGB")
ARTIST = "Zoë Müller".encode()
IPTC = b"\x1c\x02\x78\x00\x06Letter"
TIFF = "{http://ns.adobe.com/tiff/1.0/}"
XMP = """<x:xmpmeta xmlns:x="adobe:ns:meta/"><rdf:RDF xmlns:rdf="r"><rdf:Description
 xmlns:tiff="http://ns.adobe.com/tiff/1.0/" xmlns:exif="http://ns.adobe.com/exif/1.0/"
 xmlns:dc="d" xmlns:xmp="http://ns.adobe.com/xap/1.0/" tiff:Orientation="6" tiff:ImageWidth='16'
 tiff:XResolution="100/1"><exif:PixelYDimension>32</exif:PixelYDimension><xmp:PageInfo/>
<dc:title>Brief an Zoë</dc:title><xmp:Thumbnails><rdf:Alt>old picture</rdf:Alt></xmp:Thumbnails>
</rdf:Description></rdf:RDF></x:xmpmeta>""".encode()


def exif():
    made = Image.Exif()
    made.update({TAG.Orientation: 6, TAG.Artist: ARTIST, TAG.ImageDescription: "box 7"})
    made[IFD.Exif] = {
        TAG.DateTimeOriginal: "2001:02:03 04:05:06",
        TAG.ExifImageWidth: 16,
        TAG.ExifImageHeight: 32,
        TAG.MakerNote: b"a camera's own notes",
    }
    made[IFD.GPSInfo] = {ExifTags.GPS.GPSLatitude: (52.0, 30.0, 1.5)}
    return made.tobytes()


def saved(path, **options):
    (text := PngImagePlugin.PngInfo()).add_itxt("XML:com.adobe.xmp", XMP)
    if path.suffix == ".tif":
        (tags := Image.Exif()).load(exif())
        tags[TAG.XMLPacket] = XMP
        IMAGE.save(path, exif=tags)
    elif path.suffix == ".heic":
        heif = pytest.importorskip("pillow_heif").from_pillow(IMAGE)
        heif.save(path, exif=exif(), xmp=XMP)
    else:
        IMAGE.save(path, **{"exif": exif(), "xmp": XMP, "pnginfo": text} | options)
    path.write_bytes(path.read_bytes().replace(b"Zo?? M??ller", ARTIST))  # Pillow's doing.
    return path


def grown(picture, kind=None):
    """On a canvas of 50 x 40, to be saved in the format of that name."""
    warped = warp_picture(picture, np.eye(3), (40, 50), picture.samples[0, 0])
    return warped if kind in (None, picture.format) else replace(warped, format=kind, options={})


def check(image):
    tags = image.getexif()
    assert tags.get(TAG.Orientation, 1) == 1
    assert (tags[TAG.Artist].encode("latin-1"), tags[TAG.ImageDescription]) == (ARTIST, "box 7")
    inner = tags.get_ifd(IFD.Exif)
    assert inner[TAG.DateTimeOriginal] == "2001:02:03 04:05:06"
    assert (inner[TAG.ExifImageWidth], inner[TAG.ExifImageHeight]) == image.size == (50, 40)
    assert tags.get_ifd(IFD.GPSInfo)[ExifTags.GPS.GPSLatitude] == (52, 30, 1.5)
    description = ET.fromstring(image.info["xmp"])[0][0]
    assert description.attrib.pop(f"{TIFF}Orientation", "1") == "1"
    assert description.attrib == {f"{TIFF}ImageWidth": "50"}
    assert [child.text for child in description] == ["40", "Brief an Zoë"]


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "TIFF", "WebP", "AVIF"])
@pytest.mark.parametrize("suffix", ["jpg", "png", "tif", "webp", "avif", "heic"])
def test_exif_and_xmp_go_from_any_format_to_any_other(tmp_path, suffix, kind):
    write_pages(tmp_path / "b", [grown(read_picture(saved(tmp_path / f"a.{suffix}")), kind)])
    check(Image.open(tmp_path / "b"))


@pytest.mark.parametrize("kind", ["PNG", "TIFF"])
def test_16_bits_keep_them_too(tmp_path, kind):
    picture = grown(read_picture(saved(tmp_path / "a.png")), kind)
    write_pages(tmp_path / "b", [replace(picture, samples=picture.samples * np.uint16(257))])
    check(Image.open(tmp_path / "b"))


def test_each_page_of_a_fax_keeps_its_own(tmp_path):
    noted = grown(read_picture(saved(tmp_path / "a.tif")))
    noted = replace(noted, mode="L", samples=noted.samples[..., :1], bilevel=True)
    noted = replace(noted, options={"compression": "group4"})
    write_pages(tmp_path / "b.tif", [noted, replace(noted, metadata=Metadata()), noted])
    image = Image.open(tmp_path / "b.tif")
    check(image)
    image.seek(1)
    assert TAG.Artist not in image.getexif()
    image.seek(2)
    check(image)
    for picture in read_pages(tmp_path / "b.tif"):
        np.testing.assert_array_equal(picture.samples > 127, noted.samples > 127)


@pytest.mark.parametrize("layout", [{"byteorder": ">"}, {"bigtiff": True}])
def test_a_tiff_keeps_its_descriptive_tags(tmp_path, layout):
    tags = [(TAG.Artist, "s", 0, "Archive"), (TAG.PageNumber, "H", 2, (3, 9))]
    options = {"description": "box 7", "software": "Scanner", "metadata": None, "extratags": tags}
    tifffile.imwrite(tmp_path / "a.tif", np.array(IMAGE), **layout, **options)
    write_pages(tmp_path / "b.tif", [grown(read_picture(tmp_path / "a.tif"))])
    kept = Image.open(tmp_path / "b.tif").getexif()
    wanted = TAG.ImageDescription, TAG.Software, TAG.Artist, TAG.PageNumber
    assert [kept[tag] for tag in wanted] == ["box 7", "Scanner", "Archive", (3, 9)]


@pytest.mark.parametrize("options", [{}, {"imagej": True}, {"ome": True}, {"metadata": {"box": 7}}])
def test_a_description_of_the_old_shape_is_dropped(tmp_path, options):
    tifffile.imwrite(tmp_path / "a.tif", np.array(IMAGE), **options)
    write_pages(tmp_path / "b.tif", [grown(read_picture(tmp_path / "a.tif"))])
    with tifffile.TiffFile(tmp_path / "b.tif") as tiff:
        assert tiff.asarray().shape == (40, 50, 3)
        assert tiff.pages[0].description == ('{"box": 7}' if "metadata" in options else "")


def test_the_thumbnail_goes_and_a_maker_note_stays_in_its_place(tmp_path):
    block, thumbnail = bytearray(exif()[6:]), io.BytesIO()
    IMAGE.save(thumbnail, "JPEG")
    link = 10 + 12 * struct.unpack_from(">H", block, 8)[0]
    block[link : link + 4] = struct.pack(">I", len(block))
    entries = 513, 4, 1, len(block) + 30, 514, 4, 1, thumbnail.tell()
    block += struct.pack(">H" + "HHII" * 2 + "4x", 2, *entries) + thumbnail.getvalue()
    source = saved(tmp_path / "a.jpg", exif=b"Exif\0\0" + block)
    assert Image.open(source).getexif().get_ifd(IFD.IFD1)
    write_pages(tmp_path / "b.jpg", [grown(read_picture(source))])
    check(image := Image.open(tmp_path / "b.jpg"))
    assert not image.getexif().get_ifd(IFD.IFD1)
    assert b"JFIF" not in image.info["exif"]
    assert image.info["exif"][6:].index(b"a camera's") == block.index(b"a camera's")


def test_iptc_and_a_comment_pass_through_png_and_tiff(tmp_path):
    body = b"Photoshop 3.0\x008BIM\x04\x04\0\0" + struct.pack(">I", len(IPTC)) + IPTC + b"\0"
    segment = b"\xff\xed" + struct.pack(">H", len(body) + 2) + body
    IMAGE.save(tmp_path / "a.jpg", extra=segment, comment="für Zoë")
    for kind in "JPEG", "PNG", "TIFF":
        write_pages(tmp_path / kind, [grown(read_picture(tmp_path / "a.jpg"), kind)])
        assert read_picture(tmp_path / kind).metadata.iptc == IPTC
    jpeg, png, tiff = (Image.open(tmp_path / kind) for kind in ("JPEG", "PNG", "TIFF"))
    for image in jpeg, tiff:
        assert IptcImagePlugin.getiptcinfo(image) == {(2, 120): b"Letter"}
    assert jpeg.info["comment"].decode() == png.text["Comment"] == "für Zoë"
    assert tiff.getexif()[TAG.ImageDescription].encode("latin-1").decode() == "für Zoë"


def test_png_text_is_kept_and_imagemagicks_exif_is_reset(tmp_path):
    text = PngImagePlugin.PngInfo()
    text.add_text("Author", "Zoë", zip=True)
    text.add_itxt("Title", "手紙", lang="ja")
    text.add_text("Raw profile type exif", f"\nexif\n{len(exif())}\n{exif().hex()}\n")
    text.add_text("exif:PixelXDimension", "16")
    IMAGE.save(tmp_path / "a.png", pnginfo=text)
    write_pages(tmp_path / "b.png", [grown(read_picture(tmp_path / "a.png"))])
    image = Image.open(tmp_path / "b.png")
    assert (image.text, image.text["Title"].lang) == ({"Author": "Zoë", "Title": "手紙"}, "ja")
    assert [image.getexif()[tag] for tag in (TAG.Orientation, TAG.ImageDescription)] == [1, "box 7"]


def test_what_a_jpeg_has_no_room_for_is_saved_as_png(tmp_path):
    picture = read_picture(saved(tmp_path / "a.avif"))
    picture = replace(picture, metadata=replace(picture.metadata, comment=b"a" * 70_000))
    assert FORMATS["AVIF"].saved_as(Outcome(picture, 1, 32, exact=False)) == "PNG"


@settings(deadline=None, max_examples=300)
@given(st.dictionaries(st.integers(0, len(exif()) - 1), st.integers(0, 255)), st.integers(0, 400))
def test_damaged_exif_raises_nothing(changes, length):
    damaged = bytes(changes.get(index, byte) for index, byte in enumerate(exif()))[:length]
    page = Picture(np.zeros((4, 5, 1)), "L", "PNG", metadata=metadata_in_info({"exif": damaged}))
    tags = with_updated_metadata(page).metadata.tags
    assert len(encode(tags, (72.5, 72.5))) < 1000

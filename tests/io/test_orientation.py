"""Rewriting the orientation rotates what is displayed, and keeps everything else."""

import io
import json
import shutil
import struct
import subprocess

import numpy as np
import pillow_heif
import pytest
import tifffile
from PIL import Image, ImageOps

from affinet.io.formats import FORMATS

ORIENTATION = 0x0112
PIXELS = np.random.default_rng(0).integers(0, 256, (32, 48, 4), np.uint8)
VIDEO = b"\0\0\0\x10ftypmp42" + bytes(range(256))
REGION = (
    b'<mwg-rs:Regions rdf:parseType="Resource"><mwg-rs:RegionList><rdf:Bag><rdf:li>'
    b'<rdf:Description><mwg-rs:Area stArea:x="0.75" stArea:y="0.25"/></rdf:Description>'
    b"</rdf:li></rdf:Bag></mwg-rs:RegionList></mwg-rs:Regions>"
)


def xmp_with(attributes=b"", elements=b""):
    return (
        b'<x:xmpmeta xmlns:x="adobe:ns:meta/">'
        b'<rdf:RDF xmlns:rdf="http://www.w3.org/1999/02/22-rdf-syntax-ns#">'
        b'<rdf:Description xmlns:tiff="http://ns.adobe.com/tiff/1.0/"'
        b' xmlns:mwg-rs="http://www.metadataworkinggroup.com/schemas/regions/"'
        b' xmlns:stArea="http://ns.adobe.com/xmp/sType/Area#" %s>%s</rdf:Description>'
        b"</rdf:RDF></x:xmpmeta>" % (attributes, elements)
    )


def exif_with(tags, order="<"):
    exif = Image.Exif()
    exif.endian = order
    exif.update(tags)
    return exif.tobytes()


def encoded(name, mode="RGB", **options):
    file, image = io.BytesIO(), Image.fromarray(PIXELS).convert(mode)
    if name == "HEIC":
        pillow_heif.from_pillow(image).save(file, chroma=444, **options)
    else:
        image.save(file, name, **({"subsampling": "4:4:4"} if name == "AVIF" else {}), **options)
    return file.getvalue()


def turned(content, name, *turns):
    FORMATS[name].reorient(io.BytesIO(content), turns, target := io.BytesIO())
    return target.getvalue()


def checked(content, name, *turns):
    """The rotated file, after a check that each of its pages is displayed rotated."""
    result = turned(content, name, *turns)
    before, after = (FORMATS[name].read(io.BytesIO(data)) for data in (content, result))
    for old, new, count in zip(before, after, turns, strict=True):
        np.testing.assert_array_equal(new.samples, np.rot90(old.samples, -count))
    return result


def changed_bytes(old, new):
    return sum(a != b for a, b in zip(old, new, strict=True))


def segment(marker, body):
    return struct.pack(">BBH", 0xFF, marker, 2 + len(body)) + body


def with_segments(jpeg, *segments):
    return jpeg[:20] + b"".join(segments) + jpeg[20:]  # After Pillow's JFIF header.


@pytest.mark.parametrize("name", ["JPEG", "TIFF", "WebP", "AVIF", "HEIC"])
@pytest.mark.parametrize("orientation", [None, *range(1, 9)])
def test_every_orientation_takes_every_quarter_turn(name, orientation):
    options = {"exif": exif_with({ORIENTATION: orientation})} if orientation else {}
    content = encoded(name, **options)
    assert FORMATS[name].has_orientation
    assert turned(content, name, 0) == content
    for count in 1, 2, 3, -1:
        checked(content, name, count)


@pytest.mark.parametrize("order", "<>")
def test_a_tag_that_is_there_is_the_only_change(order):
    content = encoded("JPEG", exif=exif_with({ORIENTATION: 2, 0x010F: "Maker"}, order)) + VIDEO
    result = checked(content, "JPEG", 1)
    assert changed_bytes(content, result) == 1
    before, after = (ImageOps.exif_transpose(Image.open(io.BytesIO(x))) for x in (content, result))
    np.testing.assert_array_equal(after, np.rot90(before, -1))


@pytest.mark.parametrize("order", "<>")
def test_adding_the_tag_moves_nothing_inside_the_exif(order):
    exif = exif_with({0x010F: "Maker", 0x013B: "Artist", 0x8769: {0x927C: b"notes" * 9}}, order)
    content = encoded("JPEG", exif=exif) + VIDEO
    result, start = checked(content, "JPEG", 1), content.index(exif)
    assert result[start + 14 : start + len(exif)] == exif[14:]
    assert result.endswith(content[start + len(exif) :])
    tags = Image.open(io.BytesIO(result)).getexif()
    assert (tags[0x013B], tags.get_ifd(0x8769)[0x927C]) == ("Artist", b"notes" * 9)


def test_new_exif_follows_the_jfif_header_and_keeps_thermal_data():
    content = with_segments(encoded("JPEG"), segment(0xE1, b"FLIR\0" + bytes(range(200)))) + VIDEO
    result = checked(content, "JPEG", 3)
    assert result.startswith(content[:20] + b"\xff\xe1")
    assert result.endswith(content[20:])


@pytest.mark.parametrize(
    "exif",
    [b"Exif\0\0", b"Exif\0\0nonsense", b"Exif\0\0II*\0\xff\xff\0\0", exif_with({ORIENTATION: 0})],
)
@pytest.mark.filterwarnings("ignore:Corrupt EXIF")
def test_damaged_exif_counts_as_upright(exif):
    checked(with_segments(encoded("JPEG"), segment(0xE1, exif)), "JPEG", 1)


def test_full_exif_gives_up_a_tag_that_states_its_default_or_is_refused():
    def full(unit):
        exif = exif_with({0x010F: "Maker", 0x0128: unit}).ljust(65533, b"\1")
        return with_segments(encoded("JPEG"), segment(0xE1, exif))

    result = checked(full(2), "JPEG", 1)
    assert dict(Image.open(io.BytesIO(result)).getexif()) == {0x010F: "Maker", ORIENTATION: 6}
    with pytest.raises(ValueError, match=r"no room.*--turn-pixels"):
        turned(full(3), "JPEG", 1)


@pytest.mark.parametrize("name", ["JPEG", "WebP", "TIFF"])
@pytest.mark.parametrize(
    "form", [(b"tiff:Orientation='%d'", b""), (b"", b"<tiff:Orientation>%d</tiff:Orientation>")]
)
def test_xmp_gets_the_same_orientation_and_keeps_its_regions(name, form):
    packet = xmp_with(form[0], form[1] + REGION)
    options = {"tiffinfo": {700: packet % 6}} if name == "TIFF" else {"xmp": packet % 6}
    result = checked(encoded(name, **options), name, 1)
    assert packet % 3 in result
    assert Image.open(io.BytesIO(result)).getexif()[ORIENTATION] == 3


def multi_picture(kind, *, exif_first):
    """A JPEG whose EXIF lacks the tag, with a second image of this MP type that has it."""
    second = encoded("JPEG", "L", exif=exif_with({ORIENTATION: 1}))
    exif = segment(0xE1, exif_with({0x010F: "Maker"}))

    def first(size, offset):
        rows = struct.pack(">III4xIII4x", 0x030000, size, 0, kind, len(second), offset)
        tags = struct.pack(">HHHIIHHIII", 2, 0xB001, 4, 1, 2, 0xB002, 7, 32, 38, 0)
        index = segment(0xE2, b"MPF\0MM\0*\0\0\0\x08" + tags + rows)
        return with_segments(encoded("JPEG"), *((exif, index) if exif_first else (index, exif)))

    draft = first(0, 0)
    return first(len(draft), len(draft) - draft.index(b"MPF\0") - 4), second


@pytest.mark.parametrize("exif_first", [True, False])
def test_the_index_still_finds_the_gain_map(exif_first):
    first, gain_map = multi_picture(0, exif_first=exif_first)
    result = checked(first + gain_map + VIDEO, "JPEG", 1)
    assert result.endswith(gain_map + VIDEO)
    primary, second = Image.open(io.BytesIO(result)).mpinfo[0xB002]
    start = result.index(b"MPF\0") + 4 + second["DataOffset"]
    assert primary["Size"] == start == result.index(gain_map)


def test_a_large_preview_turns_with_the_image():
    image = Image.open(
        io.BytesIO(turned(b"".join(multi_picture(0x010001, exif_first=True)), "JPEG", 1))
    )
    image.seek(1)
    assert image.getexif()[ORIENTATION] == 6


@pytest.mark.parametrize("bigtiff", [False, True])
@pytest.mark.parametrize("order", "<>")
def test_each_tiff_page_turns_with_its_reduced_copies(bigtiff, order):
    file, image = io.BytesIO(), PIXELS[..., :3]
    with tifffile.TiffWriter(file, bigtiff=bigtiff, byteorder=order) as tiff:
        tiff.write(image, subifds=2, metadata=None)
        for step in 2, 4:
            tiff.write(image[::step, ::step], subfiletype=1, metadata=None)
        tiff.write(image[::2, ::2], subfiletype=1, metadata=None)
        tiff.write(image, metadata=None)
        tiff.write(image, extratags=[(ORIENTATION, "H", 1, 5)], metadata=None)
        tiff.write(image, metadata=None)
    result = checked(file.getvalue(), "TIFF", 1, 0, 2, 3)
    with (
        tifffile.TiffFile(io.BytesIO(result)) as new,
        tifffile.TiffFile(io.BytesIO(file.getvalue())) as old,
    ):
        assert [page.dataoffsets for page in new.pages] == [page.dataoffsets for page in old.pages]
        pages = [*new.pages[0].pages, *new.pages]
        assert [page.tags.valueof(ORIENTATION) for page in pages] == [6, 6, 6, 6, None, 7, 8]
    with pytest.raises(ValueError, match="4 pages, but 1 rotations"):
        turned(file.getvalue(), "TIFF", 1)


@pytest.mark.parametrize("lossless", [False, True])
def test_a_webp_keeps_its_stream_and_its_alpha(lossless):
    content = encoded("WebP", "RGBA", lossless=lossless)
    assert content[content.rindex(b"VP8L" if lossless else b"ALPH") :] in checked(
        content, "WebP", 1
    )


@pytest.mark.parametrize("name", ["HEIC", "AVIF"])
def test_alpha_turns_with_the_image_and_a_second_turn_moves_nothing(name):
    content = encoded(name, "RGBA")
    once = checked(content, name, 1)
    assert once.endswith(content[content.index(b"mdat") :])
    assert changed_bytes(once, checked(once, name, 1)) == 1


def test_the_images_of_a_heic_turn_separately():
    images = pillow_heif.from_pillow(Image.fromarray(PIXELS))
    for step in 1, 2:
        images.add_from_pillow(Image.fromarray(PIXELS[::-step]))
    images.save(file := io.BytesIO(), chroma=444, primary_index=1)
    checked(checked(file.getvalue(), "HEIC", 1, 1, 0), "HEIC", 1, 2, 3)


def box(kind, *parts):
    return struct.pack(">I4s", 8 + sum(map(len, parts)), kind) + b"".join(parts)


def drawn_heif(spare=0):
    """The boxes of a phone's HDR motion photo, with no pixels to decode.

    Its items are a tile, its grid, a thumbnail, a depth map, a gain map and the HDR image.
    """
    kinds = b"hvc1", b"grid", b"hvc1", b"hvc1", b"hvc1", b"tmap"
    links = (b"dimg", 2, 1), (b"thmb", 3, 2), (b"auxl", 4, 2), (b"dimg", 6, 2, 5)
    infos = [box(b"infe", struct.pack(">B3xH2x4sx", 2, i, x)) for i, x in enumerate(kinds, 1)]
    references = [box(x, struct.pack(f">{len(to) + 2}H", i, len(to), *to)) for x, i, *to in links]
    properties = box(b"ispe", struct.pack(">4xII", 48, 32)), *[box(b"free")] * spare
    associations = [struct.pack(">HBB", item, 1, 1) for item in range(1, 7)]

    def head(start):
        return box(b"ftyp", b"heic") + box(
            b"meta",
            bytes(4),
            box(b"pitm", struct.pack(">4xH", 2)),
            box(b"iinf", struct.pack(">4xH", 6), *infos),
            box(b"iref", bytes(4), *references),
            box(
                b"iprp",
                box(b"ipco", *properties),
                box(b"ipma", struct.pack(">4xI", 6), *associations),
            ),
            box(b"iloc", struct.pack(">4xBBHH2xHII", 0x44, 0, 1, 1, 1, start, 4)),
        )

    start = len(head(0)) + 8
    index = box(b"sefd", b"MotionPhoto_Datampv2", struct.pack(">II", start + 12, len(VIDEO)))
    return head(start) + box(b"mdat", b"tile") + box(b"mpvd", VIDEO) + index


def properties_by_item(content):
    file, boxes = io.BytesIO(content[content.index(b"ipco") + 4 :]), [b""]
    while (header := file.read(8))[4:] != b"ipma":
        boxes.append(header[4:] + file.read(int.from_bytes(header[:4]) - 8))
    wide, count = struct.unpack(">II", file.read(8))
    found = {}
    for _ in range(count):
        item, length = struct.unpack(">HB", file.read(3))
        links = [int.from_bytes(file.read(1 + wide)) for _ in range(length)]
        found[item] = [boxes[link & (0x7FFF if wide else 0x7F)] for link in links]
    return found


@pytest.mark.parametrize(("name", "hdr_size"), [("HEIC", (32, 48)), ("AVIF", (48, 32))])
@pytest.mark.parametrize("spare", [0, 126])
def test_thumbnails_depth_and_gain_maps_turn_but_tiles_do_not(name, hdr_size, spare):
    result = turned(drawn_heif(spare), name, 1)
    size, hdr = (b"ispe" + struct.pack(">4xII", *sides) for sides in ((48, 32), hdr_size))
    expected = {1: [size], **{item: [size, b"irot\3"] for item in (2, 3, 4, 5)}, 6: [hdr]}
    assert properties_by_item(result) == expected
    (tile,) = struct.unpack_from(">I", result, result.index(b"iloc") + 18)
    (video,) = struct.unpack_from(">I", result, result.index(b"mpv2") + 4)
    assert result.startswith(b"tile", tile)
    assert result.startswith(VIDEO, video)


@pytest.mark.skipif(not shutil.which("exiftool"), reason="needs ExifTool")
@pytest.mark.parametrize("name", ["JPEG", "WebP", "HEIC"])
@pytest.mark.parametrize(("old", "new"), [(1, 6), (2, 7), (4, 5), (7, 4)])
def test_exiftool_sees_a_new_orientation_and_no_other_change(name, old, new, tmp_path):
    exif = exif_with({ORIENTATION: old, 0x013B: "Artist"})
    content = encoded(name, exif=exif, xmp=xmp_with(b'tiff:Orientation="%d"' % old, REGION))
    (tmp_path / "old").write_bytes(content)
    (tmp_path / "new").write_bytes(turned(content, name, 1))
    command = ["exiftool", "-j", "-n", "-G1", "--System:all", "old", "new"]
    before, after = json.loads(subprocess.check_output(command, cwd=tmp_path))
    moved = "SourceFile", "QuickTime:Rotation", "QuickTime:MediaDataOffset"
    changes = {k: after.get(k) for k in before | after if before.get(k) != after.get(k)}
    changes = {key: value for key, value in changes.items() if key not in moved}
    assert changes == {"IFD0:Orientation": new, "XMP-tiff:Orientation": new}
    assert after["XMP-mwg-rs:RegionAreaX"] == 0.75


def test_what_cannot_be_rewritten_is_refused_and_nothing_is_written():
    frames = {"save_all": True, "append_images": [Image.fromarray(PIXELS[::-1, :, :3])]}
    cases = [
        (encoded("PNG"), "PNG", [1], "PNG has no orientation"),
        (encoded("AVIF", **frames), "AVIF", [1, 1], "image sequence"),
        (encoded("WebP", **frames), "WebP", [1, 2], "different rotations"),
        (encoded("HEIC")[:100], "HEIC", [1], "damaged"),
    ]
    assert not FORMATS["PNG"].has_orientation
    for content, name, turns, cause in cases:
        with pytest.raises(ValueError, match=cause):
            FORMATS[name].reorient(io.BytesIO(content), turns, target := io.BytesIO())
        assert target.getvalue() == b""

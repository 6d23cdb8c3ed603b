"""When pixels are rewritten, what else the file holds is kept, moved with them, or named."""

import base64
import io
import json
import shutil
import struct
import subprocess
from dataclasses import replace

import imagecodecs
import numpy as np
import pytest
import tifffile
import torch
from PIL import ExifTags, Image, ImageCms, PngImagePlugin
from saving import write_pages

from affinet.io.correction import Correction
from affinet.io.formats import FORMATS
from affinet.io.formats.base import Outcome
from affinet.io.metadata import CodePoints
from affinet.io.reading import open_document, read_pages, read_picture
from affinet.pictures import corrected

TAG, IFD = ExifTags.Base, ExifTags.IFD
_DOWN, _ACROSS = np.mgrid[0:1:96j, 0:1:128j]
RAMPS = (255 * np.dstack([_DOWN, _ACROSS, 1 - _DOWN / 2])).astype(np.uint8)
IMAGE = Image.fromarray(RAMPS)
NAMESPACES = {
    "rdf": "http://www.w3.org/1999/02/22-rdf-syntax-ns#",
    "dc": "http://purl.org/dc/elements/1.1/",
    "rs": "http://www.metadataworkinggroup.com/schemas/regions/",
    "area": "http://ns.adobe.com/xmp/sType/Area#",
    "stDim": "http://ns.adobe.com/xap/1.0/sType/Dimensions#",
    "MP": "http://ns.microsoft.com/photo/1.2/",
    "MPRI": "http://ns.microsoft.com/photo/1.2/t/RegionInfo#",
    "MPReg": "http://ns.microsoft.com/photo/1.2/t/Region#",
    "crs": "http://ns.adobe.com/camera-raw-settings/1.0/",
    "GImage": "http://ns.google.com/photos/1.0/image/",
    "GDepth": "http://ns.google.com/photos/1.0/depthmap/",
    "GPano": "http://ns.google.com/photos/1.0/panorama/",
    "hdrgm": "http://ns.adobe.com/hdr-gain-map/1.0/",
    "note": "http://ns.adobe.com/xmp/note/",
    "other": "urn:example:other",
}


def correction(rows, size):
    return Correction(np.array([*rows, [0, 0, 1]], float), size, np.ones(3))


TILT = correction([[0.96, 0.28, -2], [-0.28, 0.96, 37]], (130, 150))
ANTICLOCKWISE = correction([[0, 1, 0], [-1, 0, 127]], (128, 96))
LEFT_HALF = correction([[1, 0, 0], [0, 1, 0]], (96, 64))


def rewrite(path, *corrections, kind=None):
    """The output's path, and the names of what was dropped."""
    with open_document(path) as document:
        kind = FORMATS[kind] if kind else document.format
        with (output := path.with_name("out" + kind.suffixes[0])).open("w+b") as file:
            pages = map(corrected, document.pages(), corrections)
            return output, kind.rewrite(document.file, pages, corrections, file)


def exiftool(path, *arguments):
    if not shutil.which("exiftool"):
        pytest.skip("ExifTool is not installed")
    run = subprocess.run(
        ["exiftool", "-j", "-n", *arguments, path], capture_output=True, check=True
    )
    return json.loads(run.stdout or "[{}]")[0] if b"{" in run.stdout else {}


def packet(body="", attributes=""):
    declared = " ".join(f'xmlns:{prefix}="{uri}"' for prefix, uri in NAMESPACES.items())
    return (
        f'<x:xmpmeta xmlns:x="adobe:ns:meta/"><rdf:RDF {declared}><rdf:Description rdf:about="" '
        f'dc:format="kept" {attributes}>{body}</rdf:Description></rdf:RDF></x:xmpmeta>'
    ).encode()


def jpeg(image=IMAGE, **options):
    image.save(content := io.BytesIO(), "JPEG", **options)
    return content.getvalue()


def segment(marker, body):
    return struct.pack(">BBH", 0xFF, marker, len(body) + 2) + body


def resource(number, data):
    return struct.pack(">4sHHI", b"8BIM", number, 0, len(data)) + data + bytes(len(data) % 2)


def png_with(path, chunks, image=IMAGE):
    image.save(content := io.BytesIO(), "PNG")
    with path.open("wb") as file:
        file.write(content.getvalue()[:33])
        for kind, data in chunks.items():
            PngImagePlugin.putchunk(file, kind, data)
        file.write(content.getvalue()[33:])
    return path


def heic_in(path, primaries, transfer, **options):
    codes = {"color_primaries": primaries, "transfer_characteristics": transfer}
    image = pytest.importorskip("pillow_heif").from_pillow(IMAGE)
    image.save(path, quality=95, matrix_coefficients=6, full_range_flag=1, **codes, **options)
    return path


@pytest.mark.parametrize("image", [IMAGE, IMAGE.convert("P"), IMAGE.convert("L").convert("I;16")])
def test_a_png_keeps_its_colour_chunks(tmp_path, image):
    chunks = {
        b"cICP": bytes([9, 16, 0, 1]),
        b"gAMA": struct.pack(">I", 55556),
        b"cHRM": struct.pack(">8I", 31270, 32900, 68000, 32000, 26500, 69000, 15000, 6000),
        b"cLLI": struct.pack(">II", 10_000_000, 4_000_000),
    }
    output, dropped = rewrite(png_with(tmp_path / "a.png", chunks, image), TILT)
    content = output.read_bytes()
    for kind, data in chunks.items():
        assert content.index(kind + data) < content.index(b"IDAT")
    assert dropped == []


@pytest.mark.parametrize("kind", ["PNG", "HEIC", "AVIF"])
def test_code_points_go_to_the_formats_that_have_them(tmp_path, kind):
    output, dropped = rewrite(heic_in(tmp_path / "a.heic", 12, 13), TILT, kind=kind)
    assert (read_picture(output).metadata.code_points, dropped) == (CodePoints(12, 13), [])
    tags = exiftool(output)
    assert (tags["ColorPrimaries"], tags["TransferCharacteristics"]) == (12, 13)


@pytest.mark.parametrize("kind", ["JPEG", "TIFF", "PNG"])
def test_code_points_become_a_profile(tmp_path, kind):
    output, dropped = rewrite(heic_in(tmp_path / "a.heic", 12, 13), TILT, kind=kind)
    profile = io.BytesIO(Image.open(output).info["icc_profile"])
    # These are sRGB's red and a grey, in Display P3.
    colours = Image.fromarray(np.array([[[234, 51, 35], [60, 60, 60]]], np.uint8))
    shown = ImageCms.profileToProfile(colours, profile, ImageCms.createProfile("sRGB"))
    np.testing.assert_allclose(np.array(shown, int)[0], [[255, 0, 0], [60, 60, 60]], atol=4)
    assert dropped == []


def test_an_hdr_photo_is_written_where_its_transfer_function_can_be_declared(tmp_path):
    path = heic_in(tmp_path / "a.heic", 9, 16)
    assert FORMATS["HEIC"].saved_as(Outcome(read_picture(path), 1, 150, exact=False)) == "PNG"
    assert rewrite(path, TILT, kind="TIFF")[1] == ["colour space"]


def test_a_bmp_keeps_its_profile(tmp_path):
    profile = CodePoints(12, 13).icc_profile(grey=False)
    IMAGE.convert("P").save(path := tmp_path / "a.bmp")
    write_pages(path, [replace(read_picture(path), icc=profile)])
    output, _ = rewrite(path, ANTICLOCKWISE)
    assert read_picture(output).icc == profile
    expected = np.rot90(IMAGE.convert("P").convert("RGB"))
    np.testing.assert_array_equal(Image.open(output).convert("RGB"), expected)


def test_iptc_that_exiftool_wrote_into_a_png_can_be_read_by_it(tmp_path):
    IMAGE.save(path := tmp_path / "a.png")
    exiftool(path)
    subprocess.run(["exiftool", "-q", "-IPTC:Keywords=letter", path], check=True)
    tags = exiftool(rewrite(path, TILT)[0])
    assert (tags["Keywords"], tags.get("Warning")) == ("letter", None)


@pytest.mark.parametrize("title", ["iptc", "IPTC profile"])
def test_iptc_in_a_png_is_read_under_any_title(tmp_path, title):
    iptc = b"\x1c\x02\x19\x00\x06letter"
    block = resource(0x404, iptc)
    text = f"Raw profile type iptc\0\n{title}\n{len(block):8}\n{block.hex()}\n"
    output, _ = rewrite(png_with(tmp_path / "a.png", {b"tEXt": text.encode()}), TILT)
    assert read_picture(output).metadata.iptc == iptc


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16, np.float32])
@pytest.mark.parametrize("kinds", [["unspecified"], ["unassalpha", "unspecified", "unspecified"]])
def test_extra_bands_move_with_the_colours(tmp_path, dtype, kinds):
    opaque = np.full((96, 128), 1 if dtype == np.float32 else np.iinfo(dtype).max)
    extras = [opaque if kind == "unassalpha" else RAMPS[..., 1] for kind in kinds]
    samples, path = np.dstack([RAMPS, *extras]).astype(dtype), tmp_path / "a.tif"
    tifffile.imwrite(path, samples, photometric="rgb", extrasamples=kinds)
    output, dropped = rewrite(path, ANTICLOCKWISE)
    np.testing.assert_array_equal(tifffile.imread(output), np.rot90(samples), strict=True)
    with tifffile.TiffFile(rewrite(path, TILT)[0]) as tiff:
        assert [
            kind.name.lower() for kind in map(tifffile.EXTRASAMPLE, tiff.pages[0].extrasamples)
        ] == kinds
        middle = tiff.asarray()[45:85, 55:95]
    np.testing.assert_allclose(middle[..., -1], middle[..., 1], atol=1e-3)
    assert dropped == []


@pytest.mark.parametrize(
    ("mode", "options"),
    [
        ("RGB", {}),
        ("RGB", {"tile": (32, 32)}),
        ("L", {"rowsperstrip": 16}),
        ("RGB", None),
        ("YCbCr", None),
        ("CMYK", None),
    ],
)
def test_a_tiff_keeps_its_jpeg_compression_and_an_untouched_page_its_pixels(
    tmp_path, mode, options
):
    noise = np.random.default_rng(0).integers(0, 40, RAMPS.shape)
    image = Image.fromarray((0.8 * RAMPS + noise).astype(np.uint8)).convert(mode)
    path = tmp_path / "a.tif"
    if options is None:  # libtiff stores the tables apart from the strips.
        image.save(path, compression="jpeg", quality=60, save_all=True, append_images=[image])
    for _ in range(0 if options is None else 2):
        arguments = {"compression": "jpeg", "compressionargs": {"level": 60}, "append": True}
        tifffile.imwrite(path, np.array(image), **arguments, **options)
    output, _ = rewrite(path, ANTICLOCKWISE, None)
    before, (turned, untouched) = read_picture(path), read_pages(output)
    np.testing.assert_array_equal(untouched.samples, before.samples)
    assert np.abs(turned.samples.astype(int) - np.rot90(before.samples)).mean() < 2
    assert [page.options["jpeg"].quality for page in (turned, untouched)] == [60, 60]
    assert output.stat().st_size < 1.3 * path.stat().st_size
    with Image.open(output) as opened:
        for number, page in enumerate((turned, untouched)):
            opened.seek(number)
            shown = np.atleast_3d(opened.convert(page.mode)).astype(int)
            assert np.abs(shown - page.samples).mean() < 2


def on_the_ground(path, pixel, is_point):
    with tifffile.TiffFile(path) as tiff:
        tags = tiff.pages[0].tags
        raster = np.add(pixel, 0 if is_point else 0.5)
        if 34264 in tags:
            assert 33550 not in tags
            return (np.reshape(tags[34264].value, (4, 4)) @ [*raster, 0, 1])[:2]
        tie, scale = np.array(tags[33922].value), np.array(tags[33550].value)
        return tie[3:5] + (raster - tie[:2]) * scale[:2] * (1, -1)


@pytest.mark.parametrize("is_point", [False, True])
@pytest.mark.parametrize("orientation", [1, 6])
@pytest.mark.parametrize(
    "change", [TILT, ANTICLOCKWISE, correction([[1, 0, -9], [0, 1, -4]], (50, 60))]
)
def test_a_pixel_keeps_its_place_on_the_ground(tmp_path, change, orientation, is_point):
    keys = (1, 1, 0, 2, 1025, 0, 1, 1 + is_point, 3072, 0, 1, 32633)
    tags = [(33550, "d", 3, (2, 3, 0)), (33922, "d", 6, (4, 5, 0, 500_000, 4_000_000, 0))]
    tags += [(34735, "H", 12, keys), (274, "H", 1, orientation)]
    stored = np.rot90(RAMPS, orientation == 6)
    tifffile.imwrite(path := tmp_path / "a.tif", stored, byteorder=">", extratags=tags)
    output, dropped = rewrite(path, change)
    before = (30, 127 - 20) if orientation == 6 else (20, 30)
    after = (change.matrix @ (20, 30, 1))[:2]
    np.testing.assert_allclose(
        on_the_ground(output, after, is_point), on_the_ground(path, before, is_point), 0, 1e-6
    )
    assert (Image.open(output).tag_v2[34735], dropped) == (keys, [])


def test_ground_control_points_move(tmp_path):
    points = (0.5, 0.5, 0, 10, 50, 0, 20.5, 30.5, 0, 11, 51, 0)
    tifffile.imwrite(path := tmp_path / "a.tif", RAMPS, extratags=[(33922, "d", 12, points)])
    moved = Image.open(rewrite(path, ANTICLOCKWISE)[0]).tag_v2[33922]
    assert moved == pytest.approx((0.5, 127.5, 0, 10, 50, 0, 30.5, 107.5, 0, 11, 51, 0))


def faces(width=128, height=96):
    """Ann is on the left, and Bob on the right."""
    people = {"Ann": 0.25, "Bob": 0.8}
    mwg = "".join(
        f'<rdf:li rs:Name="{name}"><rs:Area area:x="{x}" area:y="0.4" area:w="0.1" area:h="0.2" '
        'area:unit="normalized"/></rdf:li>'
        for name, x in people.items()
    )
    microsoft = "".join(
        '<rdf:li rdf:parseType="Resource">'
        f"<MPReg:PersonDisplayName>{name}</MPReg:PersonDisplayName>"
        f"<MPReg:Rectangle>{x - 0.05}, 0.3, 0.1, 0.2</MPReg:Rectangle></rdf:li>"
        for name, x in people.items()
    )
    return packet(
        f'<rs:Regions rdf:parseType="Resource"><rs:AppliedToDimensions stDim:w="{width}" '
        f'stDim:h="{height}"/><rs:RegionList><rdf:Bag>{mwg}</rdf:Bag></rs:RegionList></rs:Regions>'
        '<MP:RegionInfo rdf:parseType="Resource">'
        f"<MPRI:Regions><rdf:Bag>{microsoft}</rdf:Bag></MPRI:Regions></MP:RegionInfo>"
    )


def first_face(path):
    """The box of the one standard, after a check that the other's agrees."""
    tags = exiftool(path, "-struct")
    area = tags["RegionInfo"]["RegionList"][0]["Area"]
    x, y, width, height = box = [float(area[key]) for key in "XYWH"]
    rectangle = tags["RegionInfoMP"]["Regions"][0]["Rectangle"].split(",")
    expected = [x - width / 2, y - height / 2, width, height]
    assert [float(number) for number in rectangle] == pytest.approx(expected, abs=1e-5)
    applied = tags["RegionInfo"]["AppliedToDimensions"]
    assert (applied["H"], applied["W"]) == read_picture(path).size
    return box


@pytest.mark.parametrize("suffix", ["jpg", "heic"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_region_still_marks_its_face(tmp_path, suffix, orientation):
    samples = np.zeros((96, 128, 3), np.uint8)
    samples[34:43, 28:36] = 255
    (exif := Image.Exif())[TAG.Orientation] = orientation
    image, path = Image.fromarray(samples), tmp_path / f"a.{suffix}"
    image = pytest.importorskip("pillow_heif").from_pillow(image) if suffix == "heic" else image
    image.save(path, exif=exif.tobytes(), xmp=faces(), quality=95)
    output, dropped = rewrite(path, TILT._replace(size=(170, 170), fill=torch.zeros(3)), kind="PNG")
    rows, columns = np.nonzero(read_picture(output).samples[..., 0] > 128)
    centre = (columns.mean() + 0.5) / 170, (rows.mean() + 0.5) / 170
    assert (first_face(output)[:2], dropped) == (pytest.approx(centre, abs=0.004), [])


def test_a_region_measured_on_the_displayed_photo_is_not_turned_twice(tmp_path):
    (exif := Image.Exif())[TAG.Orientation] = 6
    IMAGE.rotate(90, expand=True).save(path := tmp_path / "a.jpg", exif=exif, xmp=faces())
    assert first_face(rewrite(path, ANTICLOCKWISE)[0]) == pytest.approx([0.4, 0.75, 0.2, 0.1])


def test_a_face_that_is_cropped_away_is_removed_and_named(tmp_path):
    IMAGE.save(path := tmp_path / "a.jpg", xmp=faces())
    output, dropped = rewrite(path, LEFT_HALF)
    assert (b"Bob" in output.read_bytes(), dropped) == (False, ["image region"])
    assert first_face(output) == pytest.approx([0.5, 0.4, 0.2, 0.2])


PREVIEW = jpeg(IMAGE.reduce(4))
ENCODED = base64.b64encode(PREVIEW).decode()


def in_maker_note(preview):
    (exif := Image.Exif())[IFD.Exif] = {TAG.MakerNote: b"lens data" + preview + b"more"}
    return {"exif": exif.tobytes()}


def in_photoshop(number, data):
    return {"extra": segment(0xED, b"Photoshop 3.0\0" + resource(number, data))}


def extended(main, extension):
    header = b"http://ns.adobe.com/xmp/extension/\0" + b"A" * 32
    extra = segment(0xE1, header + struct.pack(">II", len(extension), 0) + extension)
    return {"xmp": packet(main, f'note:HasExtendedXMP="{"A" * 32}"'), "extra": extra}


@pytest.mark.parametrize("kind", ["JPEG", "PNG"])
@pytest.mark.parametrize(
    "options",
    [
        {"xmp": packet(f"<GImage:Data>{ENCODED}</GImage:Data>")},
        {"xmp": packet(attributes=f'other:Original="{ENCODED}"')},
        extended("", packet(attributes=f'GImage:Data="{ENCODED}"')),
        in_maker_note(PREVIEW),
        in_maker_note(b"\0" + PREVIEW[1:]),
        in_photoshop(0x40C, bytes(28) + PREVIEW),
        in_photoshop(0x404, b"\x1c\x02\xca" + struct.pack(">H", len(PREVIEW)) + PREVIEW),
        {"extra": segment(0xE0, b"JFXX\0\x10" + PREVIEW)},
    ],
)
def test_no_preview_of_the_uncropped_picture_stays(tmp_path, options, kind):
    IMAGE.save(path := tmp_path / "a.jpg", **options)
    output, dropped = rewrite(path, LEFT_HALF, kind=kind)
    content, pixels = output.read_bytes().replace(b"\n", b""), PREVIEW[-30:]
    for form in pixels.replace(b"\n", b""), pixels.hex().encode(), ENCODED[-40:].encode():
        assert form not in content
    assert dropped == ["embedded preview"]
    assert ("exif" in options) == (b"lens data" + bytes(len(PREVIEW)) + b"more" in content)


@pytest.mark.parametrize(
    ("options", "trailer", "names"),
    [
        ({}, bytes(99), []),
        ({"progressive": True}, b"\0\0\0\x18ftypmp42", ["motion video"]),
        ({}, jpeg(xmp=packet(attributes='hdrgm:Version="1.0"')), ["HDR gain map"]),
        ({}, PREVIEW + b"SEFT", ["further image", "data after the image"]),
        ({"extra": segment(0xE1, b"FLIR\0\1")}, b"", ["thermal data"]),
        ({"extra": segment(0xE3, b"raw")}, b"", ["JPEG segment APP3"]),
        (in_photoshop(0x7D0, bytes(26)), b"", ["Photoshop paths"]),
        ({"xmp": packet(attributes='GDepth:Near="1.5"')}, b"", ["depth map"]),
        ({"xmp": packet(attributes='GPano:ProjectionType="e"')}, b"", ["panorama projection"]),
        (
            {"xmp": packet(attributes='crs:HasCrop="True" crs:CropTop="0.2"')},
            b"",
            ["Camera Raw crop"],
        ),
        ({"xmp": packet(attributes='crs:HasCrop="False"')}, b"", []),
        ({"xmp": packet(attributes='tiff:Orientation="1"')}, b"", ["damaged XMP"]),
        ({"xmp": b"no XML"}, b"", ["damaged XMP"]),
    ],
    ids=lambda value: " ".join(value) if isinstance(value, list) else "",
)
def test_what_a_jpeg_loses_is_named(tmp_path, options, trailer, names):
    (path := tmp_path / "a.jpg").write_bytes(jpeg(**options) + trailer)
    output, dropped = rewrite(path, TILT)
    assert dropped == names
    assert b"crs:Crop" not in output.read_bytes()
    assert rewrite(output.rename(tmp_path / "b.jpg"), TILT)[1] == []
    assert rewrite(path, None)[1] == []  # A copy loses nothing.


def test_what_other_formats_lose_is_named(tmp_path):
    assert rewrite(png_with(tmp_path / "a.png", {b"prVw": b"a"}), TILT)[1] == ["PNG chunk prVw"]
    with tifffile.TiffWriter(path := tmp_path / "a.tif") as tiff:
        tiff.write(RAMPS, extratags=[(37724, "B", 5, b"layer"), (65000, "H", 1, 7)])
        tiff.write(RAMPS[::4, ::4], subfiletype=1)
    assert rewrite(path, TILT)[1] == ["Photoshop layers", "TIFF tag 65000", "embedded preview"]
    (path := tmp_path / "a.ppm").write_bytes(b"P6\n# box 7\n2 2\n65535\n" + bytes(24))
    assert rewrite(path, TILT)[1] == ["comment"]
    IMAGE.save(path := tmp_path / "a.webp")
    content = path.read_bytes()[8:] + b"PSAI\2\0\0\0ab"
    path.write_bytes(b"RIFF" + struct.pack("<I", len(content)) + content)
    assert rewrite(path, TILT)[1] == ["WebP chunk PSAI"]
    frames = np.stack([RAMPS, 255 - RAMPS]) * np.uint16(257)
    (path := tmp_path / "b.png").write_bytes(imagecodecs.apng_encode(frames))
    assert rewrite(path, TILT, TILT)[1] == ["bits beyond 8 a sample"]
    path = heic_in(tmp_path / "a.heic", 1, 13, thumbnails=[64])
    assert rewrite(path, TILT)[1] == ["embedded preview"]


def test_xmp_of_any_length_stays_in_a_jpeg(tmp_path):
    long = "word " * 12_000 + "end"
    extension = packet(f"<dc:source>{long}</dc:source>")
    IMAGE.save(
        path := tmp_path / "a.jpg", **extended(f"<dc:coverage>{long}</dc:coverage>", extension)
    )
    assert FORMATS["JPEG"].saved_as(Outcome(read_picture(path), 1, 150, exact=False)) == "JPEG"
    output, dropped = rewrite(path, TILT)
    tags = exiftool(output)
    assert (tags["Source"], tags["Coverage"], tags["Format"], dropped) == (long, long, "kept", [])
    assert "Warning" not in tags


@pytest.mark.parametrize("suffix", ["png", "jpg", "tif", "webp", "bmp"])
@pytest.mark.parametrize(
    ("change", "dpi"),
    [
        (correction([[0.5, 0, -0.25], [0, 0.5, -0.25]], (48, 64)), (100, 50)),
        (correction([[0, 2, 0.5], [-2, 0, 254.5]], (256, 192)), (200, 400)),
        (TILT, (200, 100)),
    ],
)
def test_scaled_content_keeps_its_physical_size(tmp_path, suffix, change, dpi):
    exif = Image.Exif()
    exif.update({282: 200, 283: 100, 296: 2})
    Image.fromarray(RAMPS).save(path := tmp_path / f"a.{suffix}", dpi=(200, 100), exif=exif)
    assert read_picture(rewrite(path, change)[0]).dpi == pytest.approx(dpi, abs=0.05)


@pytest.mark.parametrize("bands", [1, 4])
@pytest.mark.parametrize(
    ("dtype", "text"),
    [("u1", "0"), ("u1", "255"), ("i2", "-9999"), ("f4", "nan"), ("f4", "-3.40282346639e+38")],
)
def test_added_corners_hold_no_data_and_gaps_do_not_blend(tmp_path, dtype, text, bands):
    blank = np.array(float(text)).astype(dtype)
    samples = np.full((96, 128, bands), 100, dtype)
    samples[:, 100:], samples[10:20, 10:20], samples[40:60, 40:60] = 50, 200, blank
    options = {"photometric": "rgb", "extrasamples": ["unspecified"]} if bands > 1 else {}
    path = tmp_path / "a.tif"
    tifffile.imwrite(path, samples.squeeze(), extratags=[(42113, "s", 0, text)], **options)
    assert np.ptp(read_picture(path).to_array()[0, 15, [15, 110]]) > 0.5
    output, dropped = rewrite(path, TILT._replace(margins=(0, 5)))
    result = np.atleast_3d(tifffile.imread(output))
    gaps = np.isnan(result) | (result == blank)
    assert gaps[[0, 0, -1, -1], [8, -8, 8, -8]].all()
    assert gaps[:, :5].all()
    assert 50 <= result[~gaps].min() <= result[~gaps].max() <= 200
    x, y, _ = (TILT.matrix @ (50, 50, 1)).round().astype(int)
    around = np.s_[y - 18 : y + 18, x - 18 : x + 18]
    assert gaps[around].sum() == pytest.approx(400 * bands, rel=0.03)
    np.testing.assert_allclose(result[around][~gaps[around]], 100, 1e-6)
    with tifffile.TiffFile(output) as tiff:
        assert (tiff.pages[0].tags[42113].value, dropped) == (text, [])


def test_a_no_data_index_is_dropped_with_the_order_of_the_palette(tmp_path):
    table = np.tile(np.arange(256, dtype=np.uint16) * 257, (3, 1))
    path, tags = tmp_path / "a.tif", [(42113, "s", 0, "7")]
    tifffile.imwrite(path, RAMPS[..., 0], colormap=table, extratags=tags)
    output, dropped = rewrite(path, TILT)
    assert (42113 in Image.open(output).tag_v2, dropped) == (False, ["no-data value"])


def test_interpolation_makes_no_gaps(tmp_path):
    samples = np.where(np.indices((96, 128)).sum(0) % 2, 1, -1).astype(np.int16)
    tifffile.imwrite(path := tmp_path / "a.tif", samples, extratags=[(42113, "s", 0, "0")])
    result = tifffile.imread(rewrite(path, TILT)[0])
    assert np.count_nonzero(result) == pytest.approx(samples.size, rel=0.01)

import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image, PngImagePlugin
from saving import write_pages

import affinet as an
from affinet.io.picture import Picture
from affinet.io.pillow_images import picture_of
from affinet.io.reading import read_pages, read_picture

UPRIGHT = Image.linear_gradient("L").resize((16, 32)).convert("RGB")
SIDEWAYS = UPRIGHT.transpose(Image.Transpose.ROTATE_90)
XMP = ['tiff:Orientation="6"', "tiff:Orientation = '6'", "<tiff:Orientation>6</tiff:Orientation>"]


def exif(tags):
    made = Image.Exif()
    made.update(tags)
    return made


def before_and_after_saving(path):
    write_pages(copy := path.with_stem("copy"), read_pages(path))
    return read_picture(path), read_picture(copy)


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif", "webp", "bmp"])
def test_no_resolution_is_invented(tmp_path, suffix):
    options = {"dpi": (0, 0)} if suffix == "bmp" else {"exif": exif({0x010F: "A camera"})}
    UPRIGHT.save(path := tmp_path / f"a.{suffix}", **options)
    assert [picture.dpi for picture in before_and_after_saving(path)] == [None, None]


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp"])
@pytest.mark.parametrize(
    ("tags", "dpi"),
    [
        ({282: 204, 283: 98, 296: 2}, (204, 98)),
        ({282: 204, 283: 98}, (204, 98)),
        ({282: 118, 283: 59, 296: 3}, (299.72, 149.86)),
        ({282: 100_000, 283: 100_000}, (100_000, 100_000)),
        ({282: 204, 283: 98, 296: 1}, None),
    ],
)
def test_a_resolution_in_exif_is_kept(tmp_path, suffix, tags, dpi):
    UPRIGHT.save(path := tmp_path / f"a.{suffix}", exif=exif(tags))
    for picture in before_and_after_saving(path):
        assert picture.dpi == pytest.approx(dpi, abs=0.013)  # PNG counts dots a metre.


def test_a_jpegs_header_outranks_its_exif(tmp_path):
    UPRIGHT.save(tmp_path / "a.jpg", dpi=(300, 300), exif=exif({282: 72, 283: 72}))
    assert read_picture(tmp_path / "a.jpg").dpi == (300, 300)


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif", "webp"])
@pytest.mark.parametrize("xmp", XMP)
def test_an_orientation_in_xmp_is_applied_once(tmp_path, suffix, xmp):
    (text := PngImagePlugin.PngInfo()).add_itxt("XML:com.adobe.xmp", xmp)
    options = {"xmp": xmp.encode(), "pnginfo": text, "tiffinfo": {700: xmp.encode()}}
    SIDEWAYS.save(path := tmp_path / f"a.{suffix}", dpi=(100, 200), **options)
    for picture in before_and_after_saving(path):
        np.testing.assert_allclose(picture.samples, UPRIGHT, atol=8)
        assert suffix == "webp" or picture.dpi == pytest.approx((200, 100), abs=0.1)


def test_an_orientation_after_the_pixels_of_a_16_bit_png_is_applied(tmp_path):
    samples = np.arange(18, dtype=np.uint16).reshape(2, 3, 3)
    write_pages(path := tmp_path / "a.png", [Picture(samples, "RGB", "PNG")])
    content = path.read_bytes()
    with path.open("wb") as file:
        file.write(content[:-12])
        PngImagePlugin.putchunk(file, b"iTXt", b"XML:com.adobe.xmp\0\0\0\0\0" + XMP[0].encode())
        file.write(content[-12:])
    np.testing.assert_array_equal(read_picture(path).samples, np.rot90(samples, -1))


def test_exif_outranks_xmp(tmp_path):
    UPRIGHT.save(tmp_path / "a.jpg", exif=exif({274: 1}), xmp=XMP[0].encode())
    assert read_picture(tmp_path / "a.jpg").size == (32, 16)


@pytest.mark.parametrize("mode", ["L", "RGB", "RGBA"])
def test_a_turned_tiff_that_pillow_opened_by_name_is_upright(tmp_path, mode):
    SIDEWAYS.convert(mode).save(tmp_path / "a.tif", exif=exif({274: 6}))
    with Image.open(tmp_path / "a.tif") as image:
        np.testing.assert_array_equal(picture_of(image).samples.squeeze(), UPRIGHT.convert(mode))


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp"])
def test_damaged_exif_does_not_cost_the_pixels(tmp_path, suffix):
    UPRIGHT.save(tmp_path / f"a.{suffix}", exif=b"Exif\0\0nonsense")
    assert an.read_image(tmp_path / f"a.{suffix}").shape == (3, 32, 16)


def test_reading_from_threads_leaves_the_warning_filters_alone(tmp_path):
    paths = [tmp_path / f"a.{suffix}" for suffix in ("png", "tif", "jpg")]
    for path in paths:
        UPRIGHT.save(path)
        an.read_image(path)
    before = list(warnings.filters)
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(an.read_image, paths * 40))
    assert warnings.filters == before

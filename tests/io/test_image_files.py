import struct
import subprocess
import sys
import zlib
from pathlib import Path

import numpy as np
import pytest
import tifffile
import torch
from PIL import Image, ImageCms
from saving import write_pages

from affinet.io.picture import Picture
from affinet.io.pixel_limit import MAX_PIXELS
from affinet.io.reading import BrokenImage, read_pages, read_picture
from affinet.pictures import to_tensor

ODD_IMAGES = Path(__file__).parents[3] / "shared" / "data" / "odd-images"
PROFILE = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()


def noise(channels, dtype=np.uint8, seed=0):
    return np.random.default_rng(seed).integers(0, np.iinfo(dtype).max, (12, 17, channels), dtype)


def image_of(mode, seed=0):
    if mode == "I;16":
        return Image.fromarray(noise(1, np.uint16)[..., 0])
    if mode == "P":
        return Image.fromarray(noise(3, seed=seed)).quantize(11)
    return Image.fromarray(noise(4, seed=seed)).convert(mode)


def saved_again(path):
    copy = path.with_stem("copy")
    write_pages(copy, read_pages(path))
    return copy


LOSSLESS = {
    "png": ["1", "L", "LA", "P", "RGB", "RGBA", "I;16"],
    "tif": ["1", "L", "LA", "P", "RGB", "RGBA", "CMYK", "I;16", "I", "F"],
    "bmp": ["1", "L", "P", "RGB"],
    "webp": ["RGB", "RGBA"],
    "gif": ["P"],
    "pnm": ["1", "L", "RGB"],
}


@pytest.mark.parametrize(("suffix", "mode"), [(s, m) for s in LOSSLESS for m in LOSSLESS[s]])
def test_saving_keeps_mode_pixels_and_resolution(tmp_path, suffix, mode):
    path = tmp_path / f"a.{suffix}"
    image_of(mode).save(path, dpi=(300, 200), icc_profile=PROFILE)
    with Image.open(path) as before, Image.open(saved_again(path)) as after:
        assert (after.format, after.mode) == (before.format, before.mode)
        assert after.info.get("dpi") == pytest.approx(before.info.get("dpi"))
        assert after.info.get("icc_profile") == before.info.get("icc_profile")
        shown = "RGB" if mode == "P" else before.mode
        assert after.convert(shown).tobytes() == before.convert(shown).tobytes()
    tensor = to_tensor(read_picture(path))
    assert tensor.dtype == torch.float32
    assert tensor.shape[1:] == (12, 17)
    assert 0 <= tensor.min() < tensor.max() <= 1


@pytest.mark.parametrize("mode", ["L", "RGB", "CMYK"])
def test_jpeg_keeps_its_colour_space(tmp_path, mode):
    Image.new("RGB", (16, 16), (200, 40, 90)).convert(mode).save(tmp_path / "a.jpg", dpi=(150, 150))
    copy = read_picture(saved_again(tmp_path / "a.jpg"))
    assert (copy.mode, copy.dpi) == (mode, (150, 150))
    expected = [94] if mode == "L" else [200, 40, 90]
    assert (255 * copy.to_array()[:, 8, 8]).tolist() == pytest.approx(expected, abs=3)


@pytest.mark.parametrize("mode", ["LA", "RGB", "RGBA"])
def test_16_bit_png_keeps_every_bit(tmp_path, mode):
    samples = noise(len(mode), np.uint16)
    write_pages(tmp_path / "a.png", [Picture(samples, mode, "PNG", dpi=(300, 300), icc=PROFILE)])
    picture = read_picture(tmp_path / "a.png")
    assert (picture.mode, picture.icc) == (mode, PROFILE)
    assert picture.dpi == pytest.approx((300, 300), abs=0.01)
    np.testing.assert_array_equal(picture.samples, samples)
    with Image.open(tmp_path / "a.png") as image:
        np.testing.assert_array_equal(np.asarray(image.convert(mode)), samples >> 8)


@pytest.mark.parametrize("mode", ["RGB", "RGBA", "CMYK"])
@pytest.mark.parametrize("layout", ["little", "big", "deflate", "planar", "turned"])
def test_16_bit_tiff_keeps_every_bit(tmp_path, mode, layout):
    samples = noise(len(mode), np.uint16)
    stored = {"planar": samples.transpose(2, 0, 1), "turned": np.rot90(samples)}
    tifffile.imwrite(
        tmp_path / "a.tif",
        stored.get(layout, samples),
        photometric="separated" if mode == "CMYK" else "rgb",
        planarconfig="separate" if layout == "planar" else "contig",
        byteorder="<" if layout == "little" else ">",
        compression="zlib" if layout == "deflate" else None,
        extratags=[(274, "H", 1, 6 if layout == "turned" else 1)],
    )
    np.testing.assert_array_equal(tifffile.imread(saved_again(tmp_path / "a.tif")), samples)


def test_writing_a_tiff_with_metadata_prints_no_traceback():
    code = """
import io, numpy
from affinet.io.formats.tiff import Picture, Tiff
from affinet.io.metadata import Metadata
page = Picture(numpy.zeros((4, 4, 1), "uint8"), "L", "TIFF", metadata=Metadata(comment=b"One"))
with io.BytesIO() as file:
    Tiff().write([page], file)
"""
    # Before Python 3.13, only this mode shows an error in closing a collected file.
    command = [sys.executable, "-X", "dev", "-c", code]
    run = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "Traceback" not in run.stderr


def test_16_bit_tiff_where_zero_is_white_is_not_shown_as_a_negative(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", np.zeros((4, 4), np.uint16), photometric="miniswhite")
    assert to_tensor(read_picture(tmp_path / "a.tif")).min() == 1


def test_each_tiff_page_keeps_its_own_depth_resolution_and_compression(tmp_path):
    fax = {"bilevel": True, "dpi": (204, 98), "options": {"compression": "group4"}}
    pages = [
        Picture((noise(1) > 127).astype(np.uint8) * 255, "L", "TIFF", **fax),
        Picture(noise(3, np.uint16)[:5], "RGB", "TIFF", dpi=(600, 600), icc=PROFILE),
        Picture(noise(4), "CMYK", "TIFF"),
    ]
    write_pages(tmp_path / "a.tif", pages)
    again = list(read_pages(tmp_path / "a.tif"))
    for page, read in zip(pages, again, strict=True):
        np.testing.assert_array_equal(read.samples, page.samples)
        assert (read.bilevel, read.dpi, read.icc) == (page.bilevel, page.dpi, page.icc)
    assert again[0].options["compression"] == "group4"


@pytest.mark.parametrize("suffix", ["gif", "webp", "png"])
def test_animations_keep_their_frames_and_timing(tmp_path, suffix):
    frames = [image_of("P", seed).convert("RGB") for seed in range(3)]
    path = tmp_path / f"a.{suffix}"
    frames[0].save(
        path, save_all=True, append_images=frames[1:], duration=[40, 80, 120], lossless=True
    )
    again = list(read_pages(saved_again(path)))
    assert [page.options["duration"] for page in again] == [40, 80, 120]
    for page, frame in zip(again, frames, strict=True):
        np.testing.assert_array_equal(page.samples[..., :3], np.asarray(frame))


def test_a_phone_jpeg_with_a_preview_is_one_page(tmp_path):
    image = image_of("RGB")
    image.save(tmp_path / "a.jpg", "MPO", save_all=True, append_images=[image.reduce(2)])
    assert [page.format for page in read_pages(tmp_path / "a.jpg")] == ["JPEG"]


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif", "webp"])
@pytest.mark.parametrize("mode", ["L", "RGB"])
def test_exif_orientation_is_applied_once(tmp_path, suffix, mode):
    upright = Image.linear_gradient("L").resize((16, 32)).convert(mode)
    exif = Image.Exif()
    exif[0x0112] = 6
    path = tmp_path / f"a.{suffix}"
    upright.transpose(Image.Transpose.ROTATE_90).save(path, exif=exif, dpi=(100, 200))
    for picture in read_picture(path), read_picture(saved_again(path)):
        np.testing.assert_allclose(picture.samples[..., 0], upright.convert("L"), atol=8)
        assert suffix == "webp" or picture.dpi == pytest.approx((200, 100), abs=0.1)


@pytest.mark.parametrize("ink", [0, 255])
@pytest.mark.parametrize("suffix", ["png", "gif", "bmp", "webp"])
def test_transparency_is_kept_and_contrasts_with_the_ink(tmp_path, ink, suffix):
    samples = np.full((10, 10, 4), ink, np.uint8)
    samples[..., 3] = 0
    samples[2:8, 4:6, 3] = 255
    Image.fromarray(samples).save(tmp_path / f"a.{suffix}")
    picture = read_picture(saved_again(tmp_path / f"a.{suffix}"))
    np.testing.assert_array_equal(picture.samples[..., -1], samples[..., 3])
    shown = picture.to_array()
    assert (shown[0, 5, 5], shown[0, 0, 0]) == (ink / 255, 1 - ink / 255)


def test_clear_corners_around_paper_become_paper():
    samples = np.full((20, 20, 2), (230, 255), np.uint8)
    samples[5:15, 9:11, 0] = 10
    samples[:4, :4] = 0
    assert Picture(samples, "LA", "PNG").to_array()[0, 0, 0] == pytest.approx(230 / 255)


@pytest.mark.parametrize("suffix", ["png", "jpg", "tif", "webp", "bmp", "gif"])
def test_a_cut_file_is_named(tmp_path, suffix):
    path = tmp_path / f"cut.{suffix}"
    image_of("RGB").resize((64, 64)).save(path)
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 2 // 3])
    with pytest.raises(BrokenImage, match=f"cut.{suffix}"):
        read_picture(path)


def test_a_tiff_cut_between_pages_does_not_lose_them_silently(tmp_path):
    path = tmp_path / "a.tif"
    write_pages(path, [Picture(noise(1), "L", "TIFF")] * 3)
    whole = path.read_bytes()
    for length in range(len(whole) // 3, len(whole) - 20, 7):
        path.write_bytes(whole[:length])
        with pytest.raises(BrokenImage):
            list(read_pages(path))


@pytest.mark.parametrize(("content", "cause"), [(b"", "empty"), (b"hello", "not a readable")])
def test_a_file_that_is_no_image_says_so(tmp_path, content, cause):
    (tmp_path / "a.png").write_bytes(content)
    with pytest.raises(BrokenImage, match=cause):
        read_picture(tmp_path / "a.png")


@pytest.mark.parametrize("side", [9000, 10_000, 60_000])
def test_an_image_past_the_limit_is_refused_from_its_header(tmp_path, side):
    assert MAX_PIXELS > 7016 * 9921
    path = tmp_path / "a.png"
    Image.new("L", (4, 4)).save(path)
    data = bytearray(path.read_bytes())
    data[16:24] = struct.pack(">II", side, side)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    path.write_bytes(data)
    with pytest.raises(BrokenImage, match="limit of 80,000,000 pixels"):
        read_picture(path)


@pytest.mark.skipif(not ODD_IMAGES.is_dir(), reason="Leptonica's sample images are not here")
def test_files_from_other_programs_survive_saving(tmp_path):
    for path in ODD_IMAGES.iterdir():
        picture = read_picture(path)
        write_pages(tmp_path / path.name, [picture])
        again = read_picture(tmp_path / path.name)
        assert (again.mode, again.samples.dtype) == (picture.mode, picture.samples.dtype), path
        np.testing.assert_array_equal(again.samples, picture.samples, err_msg=path.name)
        assert picture.to_array().std() > 0.01, path


@pytest.mark.parametrize("header", [40, 108])
def test_a_bmp_may_put_its_channels_in_any_bits(tmp_path, header):
    samples, shifts = noise(3), (24, 4, 16)
    pixels = (samples[::-1].astype("<u4") << np.array(shifts, "<u4")).sum(-1, dtype="<u4").tobytes()
    fields = (header, 17, 12, 1, 32, 3, len(pixels), 3937, 7874, *(255 << n for n in shifts))
    info = struct.pack("<IiiHHIIii8x3I", *fields).ljust(header, b"\0")
    start = 14 + len(info)
    content = struct.pack("<2sI4xI", b"BM", start + len(pixels), start) + info + pixels
    (path := tmp_path / "a.bmp").write_bytes(content)
    for picture in read_picture(path), read_picture(saved_again(path)):
        np.testing.assert_array_equal(picture.samples, samples)
        assert picture.dpi == pytest.approx((100, 200), abs=0.01)
    path.write_bytes(content[:-20])
    with pytest.raises(BrokenImage, match="cut short"):
        read_picture(path)


@pytest.mark.parametrize("as_text", [False, True])
def test_16_bit_colour_pnm_keeps_every_bit(tmp_path, as_text):
    samples = noise(3, np.uint16)
    text, binary = " ".join(map(str, samples.ravel())).encode(), samples.astype(">u2").tobytes()
    header = b"P%d\n# A scanner\n17 12\n65535\n" % (3 if as_text else 6)
    (path := tmp_path / "a.ppm").write_bytes(header + (text if as_text else binary))
    assert saved_again(path).read_bytes() == b"P6\n17 12\n65535\n" + binary

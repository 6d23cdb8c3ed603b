import struct

import numpy as np
import pytest
import tifffile
from PIL import Image, ImageDraw, ImageOps
from saving import write_pages

import affinet as an
from affinet.io.picture import Picture
from affinet.io.reading import read_pages, read_picture
from affinet.pictures import warp_picture

SHADES = np.random.default_rng(0).random((20, 35, 5))
SHADES[0, :2] = [[0], [1]]
GREY, RGB = {"photometric": "minisblack"}, {"photometric": "rgb"}
ALPHA = {"extrasamples": ["unassalpha"]}
KINDS = {
    "big-endian int16": ("i2", 1, GREY | {"byteorder": ">", "compression": "zlib"}),
    "big-endian float32": ("f4", 1, GREY | {"byteorder": ">", "compression": "lzw"}),
    "predicted float32": ("f4", 1, GREY | {"compression": "zlib", "predictor": True}),
    "int8": ("i1", 1, GREY),
    "uint32": ("u4", 1, GREY),
    "float16": ("f2", 1, GREY),
    "float64": ("f8", 1, GREY),
    "float RGB": ("f4", 3, RGB),
    "float RGBA": ("f4", 4, RGB | ALPHA),
    "planar 16-bit LZW": ("u2", 3, RGB | {"planarconfig": "separate", "compression": "lzw"}),
    "16-bit grey with alpha": ("u2", 2, GREY | ALPHA | {"planarconfig": "contig"}),
    "CMYK with alpha": ("u1", 5, ALPHA | {"photometric": "separated", "planarconfig": "contig"}),
    "tiled": ("u1", 3, RGB | {"tile": (16, 16), "compression": "zstd"}),
    "BigTIFF": ("u1", 1, GREY | {"bigtiff": True, "byteorder": ">"}),
}


def stored(dtype, channels):
    top = 1 if dtype[0] == "f" else np.iinfo(dtype).max
    return (SHADES[..., :channels] * top).astype(dtype)


def saved_again(path):
    write_pages(copy := path.with_stem("copy"), read_pages(path))
    return copy


def fax():
    page = Image.new("1", (200, 120), 1)
    for top in range(0, 120, 12):
        ImageDraw.Draw(page).text((5, top), "Every line is coded on its own", 0)
    return page


@pytest.mark.parametrize("kind", KINDS)
def test_every_sample_is_read_shown_and_written_back(tmp_path, kind):
    dtype, channels, options = KINDS[kind]
    samples = stored(dtype, channels)
    planar = options.get("planarconfig") == "separate"
    data = samples.transpose(2, 0, 1) if planar else samples.squeeze()
    tifffile.imwrite(path := tmp_path / "a.tif", data, resolution=(204, 98), **options)
    for picture in read_picture(path), read_picture(saved_again(path)):
        np.testing.assert_array_equal(picture.samples, samples, strict=True)
        assert picture.dpi == (204, 98)
    if channels in (1, 3):
        shown = an.read_image(path).permute(1, 2, 0)
        np.testing.assert_allclose(shown, SHADES[..., :channels], atol=0.01)


@pytest.mark.parametrize("kind", KINDS)
def test_warping_changes_no_flat_colour(kind):
    dtype, channels, _ = KINDS[kind]
    samples = np.tile(stored(dtype, channels)[3, 3], (9, 9, 1))
    picture = Picture(samples, ("L", "LA", "RGB", "RGBA", "CMYKA")[channels - 1], "TIFF")
    turn = np.array([[0.8, 0.6, -1], [-0.6, 0.8, 3], [0, 0, 1]])
    turned = warp_picture(picture, turn, (9, 9), picture.sample_like(np.zeros(1)))
    assert turned.samples.dtype == samples.dtype
    np.testing.assert_allclose(turned.samples, samples, rtol=1e-6)


@pytest.mark.parametrize("photometric", ["minisblack", "miniswhite"])
@pytest.mark.parametrize("bits", [1, 2, 4, 10, 12, 14])
@pytest.mark.parametrize("order", ["<", ">"])
def test_packed_samples_span_black_to_white(tmp_path, bits, photometric, order):
    steps = (SHADES[..., 0] * (2**bits - 1)).round()
    planes = (steps.astype(int)[..., None] >> np.arange(bits)[::-1]) & 1
    rows, path = np.packbits(planes.reshape(len(steps), -1), axis=1), tmp_path / "a.tif"
    tifffile.imwrite(path, rows, photometric=photometric, byteorder=order, metadata=None)
    with tifffile.TiffFile(path, mode="r+") as tiff:
        tiff.pages[0].tags["ImageWidth"].overwrite(steps.shape[1])
        tiff.pages[0].tags["BitsPerSample"].overwrite(bits)
    expected = steps / (2**bits - 1) if photometric == "minisblack" else 1 - steps / (2**bits - 1)
    for file in path, saved_again(path):
        np.testing.assert_allclose(an.read_image(file)[0], expected, atol=1e-4)


def test_premultiplied_alpha_is_undone(tmp_path):
    samples = np.full((4, 4, 4), (0.1, 0.2, 0.4, 0.5), np.float32)
    tifffile.imwrite(tmp_path / "a.tif", samples, extrasamples=["assocalpha"], **RGB)
    assert read_picture(tmp_path / "a.tif").samples[0, 0] == pytest.approx([0.2, 0.4, 0.8, 0.5])


@pytest.mark.parametrize(
    ("mode", "compression"),
    [("RGB", "jpeg"), ("YCbCr", "jpeg"), ("L", "jpeg"), ("CMYK", "jpeg"), ("YCbCr", "tiff_lzw")],
)
def test_colours_are_converted(tmp_path, mode, compression):
    image = Image.new("RGB", (40, 30), (200, 40, 90)).convert(mode)
    image.save(path := tmp_path / "a.tif", compression=compression)
    for file in path, saved_again(path):
        expected = [94] if mode == "L" else [200, 40, 90]
        assert (255 * an.read_image(file)[:, 9, 9]).tolist() == pytest.approx(expected, abs=3)


@pytest.mark.parametrize("compression", ["group3", "group4"])
def test_a_turned_fax_keeps_its_pixels_resolution_and_compression(tmp_path, compression):
    sideways, path = fax().transpose(Image.Transpose.ROTATE_90), tmp_path / "a.tif"
    options = {"compression": compression, "dpi": (98, 204), "tiffinfo": {274: 6}}
    sideways.save(path, save_all=True, append_images=[sideways], **options)
    pages = list(read_pages(saved_again(path)))
    assert [(p.dpi, p.options["compression"]) for p in pages] == [((204, 98), compression)] * 2
    np.testing.assert_array_equal(pages[1].samples[..., 0] > 0, fax())


def test_noise_on_the_line_costs_a_fax_only_those_rows(tmp_path):
    fax().save(path := tmp_path / "a.tif", compression="group3")
    content = bytearray(path.read_bytes())
    content[200:204] = b"\x01\x55\x55\x13"
    path.write_bytes(content)
    wrong = (an.read_image(path)[0].numpy() != np.asarray(fax())).any(1)
    assert 0 < wrong.sum() <= 2


def test_thumbnails_and_masks_are_no_pages(tmp_path):
    with tifffile.TiffWriter(path := tmp_path / "a.tif") as tiff:
        tiff.write(np.zeros((8, 8), np.uint8))
        tiff.write(np.zeros((2, 2), np.uint8), subfiletype=1)
        tiff.write(np.zeros((8, 8), bool), subfiletype=4, photometric="mask")
        tiff.write(np.zeros((9, 9), np.uint8))
    assert [page.size for page in read_pages(path)] == [(8, 8), (9, 9)]


def test_pages_that_run_in_a_circle_end(tmp_path):
    tifffile.imwrite(path := tmp_path / "a.tif", np.zeros((8, 8), np.uint8))
    with tifffile.TiffFile(path) as tiff:
        first, link = tiff.pages[0].offset, tiff.pages.next_page_offset
    content = bytearray(path.read_bytes())
    struct.pack_into("<I", content, link, first)
    path.write_bytes(content)
    assert len(list(read_pages(path))) == 1


@pytest.mark.parametrize(
    ("mode", "compression"), [("RGB", "tiff_lzw"), ("P", "packbits"), ("1", "group4")]
)
def test_a_file_cut_anywhere_is_refused_or_read_whole(tmp_path, mode, compression):
    image = Image.fromarray(stored("u1", 3)[:6, :8]).convert(mode)
    path = tmp_path / "a.tif"
    image.save(path, compression=compression, save_all=True, append_images=[image], dpi=(99, 99))
    content, whole = path.read_bytes(), [(p.samples.tobytes(), p.dpi) for p in read_pages(path)]
    for length in range(4, len(content), len(content) // 150 + 1):
        path.write_bytes(content[:length])
        try:
            pages = [(page.samples.tobytes(), page.dpi) for page in read_pages(path)]
        except an.BrokenImage:
            continue
        assert pages == whole, length


@pytest.mark.parametrize(
    ("samples", "cause"),
    [
        (np.zeros((4, 4), np.complex64), "complex"),
        (np.full((4, 4), np.nan), "NaN"),
        (np.zeros((4, 4, 7), np.uint8), "no picture"),
    ],
)
def test_data_that_is_no_picture_is_refused(tmp_path, samples, cause):
    tifffile.imwrite(tmp_path / "a.tif", samples, planarconfig="contig", **GREY)
    with pytest.raises(an.BrokenImage, match=cause):
        an.read_image(tmp_path / "a.tif")


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize(("across", "down"), [(1, 1), (2, 1), (2, 2), (4, 2)])
def test_subsampled_ycbcr_is_read(tmp_path, across, down, orientation):
    image = Image.fromarray(stored("u1", 3)[:4, :6] // 2 + 64).resize((24, 16), Image.NEAREST)
    blocks = np.array(image.convert("YCbCr")).reshape(16 // down, down, 24 // across, across, 3)
    luma = blocks[..., 0].swapaxes(1, 2).reshape(16 // down, 24 // across, -1)
    content = np.dstack([luma, blocks[:, 0, :, 0, 1:]]).tobytes().ljust(16 * 24 * 3, b"\0")
    samples, path = np.frombuffer(content, np.uint8).reshape(16, 24, 3), tmp_path / "a.tif"
    tifffile.imwrite(path, samples, photometric="ycbcr", extratags=[(274, "H", 1, orientation)])
    with tifffile.TiffFile(path, mode="r+") as tiff:
        tiff.pages[0].tags["YCbCrSubSampling"].overwrite((across, down))
        tiff.pages[0].tags["StripByteCounts"].overwrite(luma.size + 2 * luma[..., 0].size)
    image.getexif()[274] = orientation
    np.testing.assert_allclose(read_picture(path).samples, ImageOps.exif_transpose(image), atol=4)


@pytest.mark.parametrize("order", ["<", ">"])
def test_24_bit_samples_have_the_files_byte_order(tmp_path, order):
    samples, path = stored("u4", 1) >> 8, tmp_path / "a.tif"
    octets = samples.astype("<u4").view(np.uint8)[..., :3][..., :: 1 if order == "<" else -1]
    tifffile.imwrite(path, octets.reshape(len(samples), -1), byteorder=order, metadata=None)
    with tifffile.TiffFile(path, mode="r+") as tiff:
        tiff.pages[0].tags["ImageWidth"].overwrite(samples.shape[1])
        tiff.pages[0].tags["BitsPerSample"].overwrite(24)
    np.testing.assert_array_equal(read_picture(path).samples, samples)

import sys

import imagecodecs
import numpy as np
import pytest
from PIL import Image, ImageOps
from pins import pin, pin_canonicalizer
from saving import write_pages

import affinet as an
from affinet.io.reading import read_pages, read_picture

_DOWN, _ACROSS = np.mgrid[0:1:128j, 0:1:192j]
RAMPS = np.dstack([_DOWN, _ACROSS, 1 - _DOWN / 2])


def save(image, path, **options):
    if path.suffix == ".avif":
        image.save(path, quality=95, speed=10, max_threads=1, **options)
    else:
        images = pytest.importorskip("pillow_heif").from_pillow(image)
        for other in options.pop("append_images", []):
            images.add_from_pillow(other)
        images.save(path, quality=90, **options)
    return path


@pytest.mark.parametrize("suffix", ["heic", "avif"])
@pytest.mark.parametrize("orientation", [1, 2, 3, 5, 6, 8])
def test_the_orientation_is_applied_once(tmp_path, suffix, orientation):
    image, exif = Image.fromarray((255 * RAMPS).astype(np.uint8)), Image.Exif()
    exif.update({274: orientation, 282: 100, 283: 200})
    picture = read_picture(save(image, tmp_path / f"a.{suffix}", exif=exif.tobytes()))
    image.getexif()[274] = orientation
    np.testing.assert_allclose(picture.samples, ImageOps.exif_transpose(image), atol=10)
    assert picture.dpi == ((200, 100) if orientation > 4 else (100, 200))


def test_a_heic_grid_is_put_together(tmp_path):
    path = save(Image.fromarray((255 * RAMPS).astype(np.uint8)), tmp_path / "a.heic", tile_size=64)
    assert b"grid" in path.read_bytes()
    np.testing.assert_allclose(an.read_image(path).permute(1, 2, 0), RAMPS, atol=0.04)


@pytest.mark.parametrize(("suffix", "bits"), [("heic", 10), ("avif", 10), ("avif", 12)])
def test_more_than_8_bits_are_kept(tmp_path, suffix, bits):
    path, grey = tmp_path / f"a.{suffix}", np.dstack([RAMPS.mean(-1)] * 3)
    if suffix == "avif":
        samples = (grey * (2**bits - 1)).round().astype(np.uint16)
        path.write_bytes(imagecodecs.avif_encode(samples, 100, speed=10, bitspersample=bits))
    else:
        content = (grey * 65535).astype("<u2").tobytes()
        pytest.importorskip("pillow_heif").encode("RGB;16", (192, 128), content, path, quality=-1)
    np.testing.assert_allclose(an.read_image(path).permute(1, 2, 0), grey, atol=0.0015)


@pytest.mark.parametrize("suffix", ["heic", "avif"])
@pytest.mark.parametrize(("mode", "written"), [("RGB", "JPEG"), ("RGBA", "PNG")])
def test_a_photo_is_written_in_a_format_that_holds_it(tmp_path, suffix, mode, written):
    image = pin(30).convert(mode)
    if mode == "RGBA":
        image.putalpha(pin(30))
    save(image, tmp_path / f"a.{suffix}")
    (result,) = an.straighten(tmp_path, tmp_path / "out", model=pin_canonicalizer())
    assert result.angle == pytest.approx(30, abs=2)
    with Image.open(result.output) as output:
        assert (output.format, output.mode) == (written, mode)
    assert result.output.endswith(".jpg" if written == "JPEG" else ".png")


@pytest.mark.parametrize(("suffix", "written"), [("heic", "TIFF"), ("avif", "PNG")])
def test_no_further_image_is_lost(tmp_path, suffix, written):
    first, second = (pin(angle).convert("RGB") for angle in (30, -100))
    path = save(first, tmp_path / f"a.{suffix}", save_all=True, append_images=[second])
    results = an.straighten(path, tmp_path / "out", model=pin_canonicalizer())
    assert [result.angle for result in results] == pytest.approx([30, -100], abs=2)
    assert [page.format for page in read_pages(results[0].output)] == [written] * 2


@pytest.mark.parametrize("suffix", ["heic", "avif"])
def test_a_cut_file_is_named(tmp_path, suffix):
    path = save(pin(30), tmp_path / f"cut.{suffix}")
    path.write_bytes(path.read_bytes()[:-60])
    with pytest.raises(an.BrokenImage, match=f"cut.{suffix}"):
        an.read_image(path)


@pytest.mark.parametrize("mode", ["L", "RGB", "RGBA"])
def test_a_heic_stays_one_on_request(tmp_path, mode):
    first, second = (pin(angle).convert(mode) for angle in (30, -100))
    path = save(first, tmp_path / "a.heic", append_images=[second])
    results = an.straighten(path, tmp_path / "out", model=pin_canonicalizer(), keep_format=True)
    pages = list(read_pages(results[0].output))
    assert [(page.format, page.mode) for page in pages] == [("HEIC", mode)] * 2
    again = an.straighten(results[0].output, model=pin_canonicalizer())
    assert [result.angle for result in again] == pytest.approx([0, 0], abs=3)


@pytest.mark.parametrize("bits", [10, 12])
def test_a_heic_is_written_with_its_own_depth(tmp_path, bits):
    content, path = (RAMPS * 65535).astype("<u2").tobytes(), tmp_path / "a.heic"
    pytest.importorskip("pillow_heif").encode("RGB;16", (192, 128), content, path, bit_depth=bits)
    write_pages(tmp_path / "b.heic", read_pages(path))
    before, after = read_picture(path), read_picture(tmp_path / "b.heic")
    assert after.options["bit_depth"] == before.options["bit_depth"] > 8
    np.testing.assert_allclose(after.samples / 65535, before.samples / 65535, atol=0.02)


def test_without_its_library_a_heic_names_the_extra(tmp_path, monkeypatch):
    (path := tmp_path / "a.heic").write_bytes(b"\0\0\0\x18ftypheic" + bytes(12))
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    with pytest.raises(
        an.BrokenImage, match=r"a\.heic: it is a HEIC .* 'heic' extra.* pillow-heif"
    ):
        an.read_image(path)

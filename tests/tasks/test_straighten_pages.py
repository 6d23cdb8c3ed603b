"""What `straighten` does with a page once its angle is known."""

import os
import warnings
from pathlib import Path

import imagecodecs
import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageOps, JpegImagePlugin
from saving import write_pages
from text_pages import miss, page, turned

import affinet as an
from affinet.io.reading import read_picture


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def straighten(image, name="a.png", saving=None, **options):
    image.save(name, **saving or {})
    (result,) = an.straighten(name, "out", model="text", overwrite=True, **options)
    assert isinstance(result, an.PageResult), result
    return result, Image.open(result.output)


def applied(result):
    return np.degrees(np.arctan2(result.matrix[1][0], result.matrix[0][0]))


def on_bed(sheet, angle, bed=0, border=(30, 20, 50, 70)):
    return ImageOps.expand(turned(sheet, angle, bed), border, bed)


def shows(result, mask):
    """Whether each pixel of a mask of the input is in the output."""
    ys, xs = np.nonzero(mask)
    points = np.array(result.matrix)[:2] @ [xs, ys, np.ones_like(xs)]
    return (points >= -0.5).all() and (np.array(Image.open(result.output).size) >= points.T).all()


@pytest.mark.parametrize(("correct", "turn"), [("all", 93), ("skew", 3), ("quarter-turns", 90)])
def test_the_angle_is_the_whole_estimate_and_the_matrix_what_was_applied(correct, turn):
    result, _ = straighten(turned(page(), 93), correct=correct)
    assert miss(result.angle, 93) < 0.2
    assert miss(applied(result), turn) < 0.2


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"correct": "some"}, "correct must be one of"),
        ({"canvas": "trim"}, "canvas must be one of"),
        ({"model": "digits", "correct": "skew"}, "correct is not an option of this model"),
        ({"model": "digits", "canvas": "keep"}, "canvas must be one of grow; got 'keep'"),
        ({"jobs": 0}, "jobs must be at least 1"),
        ({"max_pixels": "many"}, "max_pixels must be a whole number"),
    ],
)
def test_a_wrong_option_is_refused_before_any_file(options, cause):
    with pytest.raises((ValueError, TypeError), match=cause):
        an.straighten("a.png", **{"model": "text"} | options)


@pytest.mark.parametrize("angle", [4, -86, 180])
def test_a_kept_canvas_has_the_inputs_size_and_its_middle(angle):
    crooked = turned(page(), angle)
    result, image = straighten(crooked, canvas="keep")
    assert image.size == crooked.size[:: -1 if angle == -86 else 1]
    middle = np.array(result.matrix)[:2] @ [*(np.array(crooked.size) - 1) / 2, 1]
    np.testing.assert_allclose(middle, (np.array(image.size) - 1) / 2, atol=1e-3)


@pytest.mark.parametrize("angle", [0, 1.5, -30, 90, 184])
@pytest.mark.parametrize(("bed", "paper"), [(0, 255), (190, 250), (255, 200)])
def test_a_crop_is_the_paper_alone(angle, bed, paper):
    sheet = page(dpi=150).point(lambda value: value * paper // 255)
    result, image = straighten(on_bed(sheet, angle, bed), canvas="crop")
    assert (result.changed, result.reason) == (True, None)
    np.testing.assert_allclose(image.size, np.array(sheet.size) - 4, atol=4)
    pixels = np.array(image, int)
    rim = np.concatenate([pixels[[0, -1]].ravel(), pixels[:, [0, -1]].ravel()])
    assert np.abs(rim - paper).max() < 25


def test_a_straight_page_is_cropped_without_loss():
    scan = on_bed(page(), 0)
    result, image = straighten(scan, canvas="crop")
    left, top = -np.array(result.matrix)[:2, 2]
    np.testing.assert_array_equal(
        image, scan.crop((left, top, left + image.width, top + image.height))
    )


def test_grain_dust_and_a_torn_corner_do_not_move_the_crop():
    sheet, rng = page(dpi=150).copy(), np.random.default_rng(0)
    ImageDraw.Draw(sheet).polygon([(0, 0), (30, 0), (0, 30)], 30)
    scan = np.array(on_bed(sheet, 2, 30), float)
    scan[8:11, 100:103] = scan[-20:-18, 40:42] = 255
    scan = (0.9 * scan + rng.normal(0, 4, scan.shape)).clip(0, 255).astype(np.uint8)
    _, image = straighten(Image.fromarray(scan), canvas="crop")
    np.testing.assert_allclose(image.size, np.array(sheet.size) - 4, atol=4)


def test_a_bed_on_two_sides_is_cropped():
    _, image = straighten(on_bed(page(), 0, border=(0, 0, 90, 60)), canvas="crop")
    np.testing.assert_allclose(image.size, page().size, atol=3)


def test_a_blank_sheet_is_cropped_too():
    _, image = straighten(on_bed(Image.new("L", (300, 400), 250), 0), canvas="crop")
    np.testing.assert_allclose(image.size, (300, 400), atol=4)


def test_a_page_past_a_limit_is_not_cropped():
    result, _ = straighten(on_bed(page(), 10), canvas="crop", max_angle=5)
    assert (result.changed, result.reason) == (False, an.Reason.PAST_LIMIT)


def test_with_no_bed_a_crop_takes_only_the_added_corners():
    result, _ = straighten(page(), canvas="crop")
    assert (result.reason, Path("out/a.png").read_bytes()) == (
        "straight",
        Path("a.png").read_bytes(),
    )
    _, image = straighten(turned(page(), 3), canvas="crop")
    np.testing.assert_allclose(image.size, page().size, atol=4)


@pytest.mark.parametrize("bed", [None, 0])
@pytest.mark.parametrize("shade", [0, 225])
def test_a_crop_keeps_a_thin_note_in_the_corner_of_the_paper(bed, shade):
    # The print is askew on its paper, so no upright box holds the notes and nothing but paper.
    sheet = page(dpi=150).rotate(3, Image.Resampling.BICUBIC, fillcolor=255)
    notes = Image.new("L", sheet.size)
    for x in 3, sheet.width - 13:
        for y in 3, sheet.height - 4:
            ImageDraw.Draw(notes).line([(x, y), (x + 9, y)], 255)
    sheet.paste(shade, mask=notes)
    if bed is not None:
        sheet, notes = on_bed(sheet, 0), on_bed(notes, 0)
    result, _ = straighten(sheet, canvas="crop")
    assert shows(result, np.array(notes))


def test_a_dark_band_with_white_letters_is_no_bed():
    band = ImageOps.invert(page(seed=1).crop((0, 60, page().width, 90)))
    scan = ImageOps.expand(page(), (0, 60, 0, 0), 0)
    scan.paste(band, (0, 15))
    letters = np.array(scan) > 128
    letters[60:] = False
    assert shows(straighten(scan, canvas="crop")[0], letters)


def test_a_shadow_is_no_bed():
    shadow = np.linspace(0.1, 3, page().width).clip(0, 1)
    result, _ = straighten(Image.fromarray((page() * shadow).astype(np.uint8)), canvas="crop")
    assert shows(result, np.array(page()) < 128)


def test_a_crop_is_fitted_to_a_size():
    _, image = straighten(on_bed(page(), 2), canvas="crop", size=200)
    assert image.size == (200, 200)
    assert np.array(image)[[0, -1]].min() > 200


@pytest.mark.parametrize("angle", [3, -40, 50, 93])
@pytest.mark.parametrize("canvas", ["grow", "keep"])
def test_a_fax_is_measured_and_turned_on_paper(angle, canvas):
    paper = turned(page(dpi=204), angle)
    fax = paper.resize((paper.width, round(paper.height * 98 / 204)), Image.Resampling.BOX)
    fax = fax.convert("1", dither=Image.Dither.NONE)
    saving = {"dpi": (204, 98), "compression": "group3"}
    result, image = straighten(fax, "a.tif", saving, canvas=canvas)
    assert miss(result.angle, angle) < 0.15
    assert (image.mode, image.info["dpi"]) == ("1", (98, 204) if angle > 45 else (204, 98))
    in_inches = np.array(result.matrix)[:2, :2] * (204, 98) / np.array([image.info["dpi"]], float).T
    np.testing.assert_allclose(in_inches @ in_inches.T, np.eye(2), atol=1e-5)
    assert canvas == "grow" or sorted(image.size) == sorted(fax.size)


def test_a_resolution_that_no_scanner_has_is_not_believed():
    result, _ = straighten(turned(page(), 3), saving={"dpi": (2, 300)})
    assert miss(result.angle, 3) < 0.2


@pytest.mark.parametrize("angle", [1.5, 180])
@pytest.mark.parametrize(
    "saving",
    [{"quality": 60}, {"quality": 85, "subsampling": 1, "progressive": True, "optimize": True}],
)
def test_a_jpeg_keeps_its_own_quality(angle, saving):
    colour = ImageOps.colorize(turned(page(dpi=150), angle), "navy", "ivory")
    result, image = straighten(colour, "a.jpg", saving, keep_format=True)
    source = Image.open("a.jpg")
    assert (result.output, image.quantization) == ("out/a.jpg", source.quantization)
    assert JpegImagePlugin.get_sampling(image) == JpegImagePlugin.get_sampling(source)
    assert image.info.get("progressive") == source.info.get("progressive")
    assert os.path.getsize("out/a.jpg") < 1.3 * os.path.getsize("a.jpg")


@pytest.mark.parametrize("angle", [90, 180])
def test_an_exact_turn_of_a_jpeg_of_whole_blocks_loses_next_to_nothing(angle):
    sheet = page().point(lambda value: 60 + value * 0.6).rotate(angle, expand=True)
    _, image = straighten(sheet, "a.jpg", {"quality": 60}, keep_format=True)
    exact = np.array(Image.open("a.jpg").rotate(-angle, expand=True), int)
    assert np.abs(exact - image).mean() < 0.1


def test_noise_at_the_highest_quality_can_be_written():
    noise = np.random.default_rng(0).integers(0, 256, (400, 400, 3), np.uint8)
    Image.fromarray(noise).save("a.jpg", quality=100, subsampling=0)
    write_pages(Path("b.jpg"), [read_picture("a.jpg")])


def test_an_avif_stays_one_on_request():
    result, image = straighten(page().rotate(180), "a.avif", keep_format=True)
    assert (result.output, image.format) == ("out/a.avif", "AVIF")
    assert np.abs(np.array(image.convert("L"), int) - page()).mean() < 3


def test_a_format_that_cannot_be_kept_is_a_failure():
    deep = np.array(page().rotate(180), np.uint16) * 4
    Path("a.avif").write_bytes(imagecodecs.avif_encode(deep, 90, speed=10, bitspersample=10))
    page().rotate(180).save("b.webp")
    failures = an.straighten(
        ["a.avif", "b.webp"], "out", model="text", keep_format=True, size=(2, 16_384)
    )
    assert ["leave out --keep-format" in failure.error for failure in failures] == [True, True]
    assert os.listdir("out") == []


@pytest.mark.parametrize("suffix", ["png", "jpg", "tif", "webp", "bmp", "gif", "ppm", "avif"])
def test_the_limit_on_pixels_can_be_lowered_for_every_format(suffix):
    Image.new("RGB", (40, 30)).save(name := f"a.{suffix}")
    (failure,) = an.straighten(name, model="text", max_pixels=1199)
    assert "limit of 1,199 pixels a page, which --max-pixels sets" in failure.error
    assert an.straighten(name, model="text", max_pixels=1200)[0].page == 1
    assert an.read_image(name).shape[1:] == (30, 40)


def test_a_page_of_139_million_pixels_needs_a_higher_limit():
    Image.new("1", (9921, 14031), 1).save("a.tif", compression="group4")
    pillows = Image.MAX_IMAGE_PIXELS
    assert "--max-pixels" in an.straighten("a.tif", model="text")[0].error
    with warnings.catch_warnings(action="error", category=Image.DecompressionBombWarning):
        (result,) = an.straighten("a.tif", "out", model="text", max_pixels=140_000_000)
    assert (result.reason, pillows) == (an.Reason.NO_TEXT, Image.MAX_IMAGE_PIXELS)


def test_a_huge_page_is_estimated_smaller_and_turned_whole(monkeypatch):
    monkeypatch.setattr("affinet.canonical.files._MOST_PIXELS", 200_000)
    sheet = page(dpi=301)
    np.testing.assert_array_equal(straighten(sheet.rotate(90, expand=True))[1], sheet)
    result, image = straighten(on_bed(sheet, 2), canvas="crop")
    assert miss(result.angle, 2) < 0.1
    np.testing.assert_allclose(image.size, np.array(sheet.size) - 8, atol=8)

from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image

from affinet.geometry.warp import warp
from affinet.io import resampling, xmp
from affinet.io.correction import Correction
from affinet.io.picture import Picture
from affinet.io.pillow_images import to_pillow
from affinet.io.reading import read_picture
from affinet.io.rearranging import contiguous
from affinet.pictures import corrected, warp_picture

OBLIQUE = np.array([[0.96, 0.28, -3.3], [-0.28, 0.96, 12.1], [0, 0, 1]])
SLANT = np.array([[1.1, 0.2, -20], [-0.1, 1.3, 10], [0.0004, 0.001, 1]])


def sources(matrix, size):
    """The x and y at which each output pixel reads, and whether that is before the horizon."""
    ys, xs = np.indices(size)
    x, y, depth = np.tensordot(np.linalg.inv(matrix), [xs, ys, np.ones(size)], 1)
    return x / depth, y / depth, depth > 0


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_a_quarter_turn_is_lossless(dtype):
    samples = np.random.default_rng(0).integers(1, np.iinfo(dtype).max, (30, 50, 4), dtype)
    turn = np.array([[0.0, 1, 0], [-1, 0, 49], [0, 0, 1]])
    turned = warp_picture(Picture(samples, "RGBA", "PNG"), turn, (50, 30), samples[0, 0])
    np.testing.assert_array_equal(turned.samples, np.rot90(samples))


@pytest.mark.parametrize("zoom", [0.3, 0.8, 1.7])
def test_tiles_leave_no_seams(monkeypatch, zoom):
    samples = np.random.default_rng(0).integers(0, 65535, (60, 80, 1), np.uint16)
    matrix = np.array([[0.8 * zoom, 0.6 * zoom, -3], [-0.5 * zoom, 0.9 * zoom, 12], [0, 0, 1]])
    arguments = Picture(samples, "L", "PNG"), matrix, (50, 45), np.array([999], np.uint16)
    whole = warp_picture(*arguments).samples
    monkeypatch.setattr(resampling, "_TILE_REACH", 16)
    np.testing.assert_allclose(warp_picture(*arguments).samples, whole, atol=2)


def test_the_colour_of_clear_pixels_does_not_bleed():
    samples = np.full((8, 8, 4), (0, 255, 0, 0), np.uint8)
    samples[3:5, 3:5] = (255, 0, 0, 255)
    shift = np.array([[1.0, 0, 0.5], [0, 1, 0.5], [0, 0, 1]])
    moved = warp_picture(Picture(samples, "RGBA", "PNG"), shift, (8, 8), samples[0, 0]).samples
    assert moved[moved[..., 3] > 0][:, 1].max() == 0


@pytest.mark.parametrize(
    ("dtype", "low", "span", "channels"),
    [
        (np.uint8, 0, 255, 3),
        (np.uint16, 0, 65535, 1),
        (np.int16, -20_000, 40_000, 2),
        (np.uint32, 4_000_000_000, 1000, 1),
        (np.float32, -5, 3, 7),
        (np.float64, 1e9, 1e-2, 1),
    ],
)
def test_every_depth_agrees_with_bicubic_in_double_precision(dtype, low, span, channels):
    samples = (low + span * np.random.default_rng(0).random((60, 80, channels))).astype(dtype)
    picture = Picture(samples, "L", "TIFF")
    planes = torch.from_numpy(samples.astype(float)).permute(2, 0, 1)[None]
    matrix = torch.from_numpy(OBLIQUE)[None]
    wanted = warp(planes, matrix, (70, 90), mode="bicubic", fill=planes[..., 0, 0])
    wanted = wanted[0].permute(1, 2, 0).clamp(*picture.levels).numpy()
    found = warp_picture(picture, OBLIQUE, (70, 90), samples[0, 0]).samples
    assert found.dtype == dtype
    assert abs(found - wanted).max() <= 5e-5 * span + 0.5 * (found.dtype.kind != "f")


@pytest.mark.parametrize("shift", [(-7, 5), (4, -3), (100, 0)])
def test_a_crop_copies_even_the_colours_of_clear_pixels(shift):
    samples = np.random.default_rng(0).integers(0, 3, (30, 50, 4), np.uint8)
    turn = np.array([[0.0, 1, shift[0]], [-1, 0, 49 + shift[1]], [0, 0, 1]])
    found = warp_picture(Picture(samples, "RGBA", "PNG"), turn, (45, 28), np.full(4, 9)).samples
    padded = np.pad(np.rot90(samples), [(100, 100), (100, 100), (0, 0)], constant_values=9)
    np.testing.assert_array_equal(found, padded[100 - shift[1] :, 100 - shift[0] :][:45, :28])


@pytest.mark.parametrize("multiple", [1, -3])
def test_a_homography_puts_every_pixel_in_its_place(multiple):
    ramps = np.indices((300, 400), np.float32).transpose(1, 2, 0)
    found = warp_picture(Picture(ramps, "L", "TIFF"), multiple * SLANT, (250, 300), np.zeros(2))
    x, y, _ = sources(SLANT, (250, 300))
    inside = (x > 5) & (x < 394) & (y > 5) & (y < 294)
    assert abs(found.samples - np.dstack([y, x]))[inside].max() < 0.06


def test_only_the_part_that_shrinks_is_averaged():
    checks = (np.indices((900, 900)).sum(0) % 2 * 255).astype(np.uint8)[..., None]
    receding = np.array([[1.2, 0, 0], [0, 1.2, 0], [0, 0.004, 1]])
    found = warp_picture(Picture(checks, "L", "PNG"), receding, (230, 200), checks[0, 0]).samples
    assert found[3:12, 3:50].std() > 50
    assert found[190:225, 3:].std() < 3


def test_nothing_shows_beyond_the_horizon():
    white = np.full((200, 200, 1), 255, np.uint8)
    inverse = np.array([[1, -1.5, 70], [0, -1, 60], [0, -0.015, 1]])
    matrix = np.linalg.inv(inverse)
    found = warp_picture(Picture(white, "L", "PNG"), matrix, (120, 100), np.zeros(1, np.uint8))
    x, y, in_front = sources(matrix, (120, 100))
    assert ((x > 0) & (x < 199) & (y > 0) & (y < 199) & ~in_front).any()
    assert found.samples[:20].min() == 255
    assert found.samples[~in_front].max() == 0


def test_resolution_and_regions_follow_a_homography():
    packet = (
        b'<r xmlns:MPReg="http://ns.microsoft.com/photo/1.2/t/Region#" '
        b'MPReg:Rectangle="0.49, 0.49, 0.02, 0.02"/>'
    )
    page = Picture(np.zeros((301, 401, 1), np.uint8), "L", "PNG", dpi=(300, 300))
    x, y, depth = SLANT @ (200, 150, 1)
    size = round(2 * y / depth) + 1, round(2 * x / depth) + 1
    result = corrected(page, Correction(SLANT, size, np.ones(1)))
    assert result.dpi[0] == pytest.approx(300 * (np.linalg.det(SLANT) / depth**3) ** 0.5, 0.002)
    moved, dropped = xmp.updated(packet, b"", result.metadata.placement, size)
    left, top, width, height = map(float, moved.split(b'"')[-2].split(b","))
    assert (left + width / 2, top + height / 2) == pytest.approx((0.5, 0.5), abs=0.002)
    assert not dropped


def test_perspective_is_never_taken_for_a_quarter_turn():
    slanted = Correction(np.array([[0, 1, 0], [-1, 0, 49], [1e-3, 0, 1]]), (50, 30), np.ones(1))
    assert slanted.quarter_turns((30, 50)) is None
    assert not slanted.is_lossless
    assert not slanted.is_affine


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize(
    ("dtype", "channels"), [(np.uint8, 1), (np.uint8, 3), (np.uint8, 5), (np.float32, 3)]
)
@pytest.mark.parametrize("size", [(70, 131), (1, 5), (65, 1)])
def test_an_oriented_view_is_copied_exactly(orientation, dtype, channels, size):
    samples = np.random.default_rng(0).integers(0, 255, (*size, channels)).astype(dtype)
    view = Picture(samples, "L", "TIFF").oriented(orientation).samples
    for part in view, view[::2], view[..., :1]:
        assert contiguous(part).flags.c_contiguous
        np.testing.assert_array_equal(contiguous(part), part)


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("mode", ["L", "LA", "RGB", "RGBA", "CMYK"])
def test_an_oriented_view_reaches_pillow_exactly(orientation, mode):
    samples = np.random.default_rng(0).integers(0, 255, (65, 131, len(mode)), np.uint8)
    picture = Picture(samples, mode, "TIFF").oriented(orientation)
    np.testing.assert_array_equal(np.atleast_3d(to_pillow(picture)), picture.samples)


@pytest.mark.parametrize("zoom", [1, 3.5])
def test_skipping_blank_paper_changes_nothing(monkeypatch, zoom):
    samples = np.full((90, 120, 3), 200, np.uint8)
    samples[[10, 50, 89], [100, 31, 0]] = (0, 255, 90)
    arguments = Picture(samples, "RGB", "PNG"), np.diag([zoom, zoom, 1]) @ OBLIQUE, (400, 500)
    monkeypatch.setattr(resampling, "_TILE_REACH", 48)
    found = warp_picture(*arguments, samples[0, 0]).samples
    monkeypatch.setattr(resampling, "_marked", lambda *given: given[-1][:2])
    np.testing.assert_allclose(found, warp_picture(*arguments, samples[0, 0]).samples, atol=1)


@pytest.mark.parametrize(("spread", "error"), [(12, 0.5), (110, 0)])
def test_a_subsampled_jpeg_keeps_its_detail_and_colours(tmp_path, spread, error):
    rng = np.random.default_rng(0)
    colours = Image.fromarray(rng.integers(70, 70 + spread, (8, 10, 3), np.uint8)).resize((80, 64))
    grain = rng.integers(0, 60, (64, 80, 1), np.uint8)
    Image.fromarray(np.asarray(colours) + grain).save(tmp_path / "a.jpg", quality=95)
    page = read_picture(tmp_path / "a.jpg")
    assert page.subsampled
    np.testing.assert_array_equal(page.samples, Image.open(tmp_path / "a.jpg"))
    quick, full = (
        warp_picture(picture, OBLIQUE, (70, 90), page.samples[0, 0]).samples.astype(int)
        for picture in (page, replace(page, subsampled=False))
    )
    assert abs(quick - full).mean() <= error


@pytest.mark.parametrize("optimize", [False, True])
def test_a_jpeg_is_optimised_only_if_it_was(tmp_path, optimize):
    Image.radial_gradient("L").save(tmp_path / "a.jpg", optimize=optimize)
    assert read_picture(tmp_path / "a.jpg").options["optimize"] == optimize

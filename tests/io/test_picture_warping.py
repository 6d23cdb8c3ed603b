import numpy as np
import pytest

from affinet import pictures
from affinet.io.picture import Picture
from affinet.pictures import warp_picture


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
    monkeypatch.setattr(pictures, "_TILE_REACH", 16)
    np.testing.assert_allclose(warp_picture(*arguments).samples, whole, atol=1)


def test_the_colour_of_clear_pixels_does_not_bleed():
    samples = np.full((8, 8, 4), (0, 255, 0, 0), np.uint8)
    samples[3:5, 3:5] = (255, 0, 0, 255)
    shift = np.array([[1.0, 0, 0.5], [0, 1, 0.5], [0, 0, 1]])
    moved = warp_picture(Picture(samples, "RGBA", "PNG"), shift, (8, 8), samples[0, 0]).samples
    assert moved[moved[..., 3] > 0][:, 1].max() == 0

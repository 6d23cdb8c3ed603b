import numpy as np
import pytest
import torch
from PIL import Image
from random_transforms import blob, oblique, pixel_positions
from torch.nn.functional import avg_pool2d, pad
from torch.testing import assert_close

import affinet as an
from affinet.geometry import warp as warp_module
from affinet.geometry.warp import MODES, warp


def noise(*shape):
    return torch.rand(*shape, dtype=torch.float64, generator=torch.Generator().manual_seed(0))


def pillow_warp(image, matrix, size, resample):
    to_corners = torch.tensor([[1, 0, 0.5], [0, 1, 0.5], [0, 0, 1]], dtype=torch.float64)
    back = to_corners @ torch.linalg.inv(matrix) @ torch.linalg.inv(to_corners)
    picture = Image.fromarray(image.float().numpy())
    moved = picture.transform(size[::-1], Image.AFFINE, back[:2].flatten().tolist(), resample)
    return torch.tensor(np.asarray(moved)).double()


@pytest.mark.parametrize(
    ("mode", "resample"), [("bilinear", Image.BILINEAR), ("nearest", Image.NEAREST)]
)
def test_sampling_equals_pillows_away_from_the_border(mode, resample):
    t, images = oblique(mirrors=True), noise(3, 1, 40, 56)
    ours = warp(images, t.matrix, t.output_size, mode=mode, antialias=False)
    interior = warp(torch.ones_like(images), t.matrix, t.output_size, antialias=False) > 1 - 1e-9
    for image, matrix, got, inside in zip(images, t.matrix, ours, interior, strict=True):
        expected = pillow_warp(image[0], matrix, t.output_size, resample)
        differing = ((got - expected)[inside].abs() > 1e-6).sum()
        # Pillow finds nearest pixels in fixed point, so a near tie can go the other way.
        assert differing <= (2 if mode == "nearest" else 0)


def test_bicubic_is_close_to_pillows_on_a_smooth_image():
    t, image = oblique(1), blob((40, 56), (27.0, 20.0), 4)
    ours = warp(image[None, None], t.matrix, t.output_size, mode="bicubic", antialias=False)
    expected = pillow_warp(image, t.matrix[0], t.output_size, Image.BICUBIC)
    # The two cubics differ a little; half a pixel's shift would make 0.07.
    assert_close(ours[0, 0], expected, atol=0.02, rtol=0)


@pytest.mark.parametrize("factor", [2, 3, 8])
def test_shrinking_by_a_whole_factor_averages_blocks(factor):
    images, shift = noise(1, 2, 24, 48), (1 / factor - 1) / 2
    matrix = torch.tensor(
        [[[1 / factor, 0, shift], [0, 1 / factor, shift], [0, 0, 1]]], dtype=float
    )
    assert_close(warp(images, matrix, (24 // factor, 48 // factor)), avg_pool2d(images, factor))


@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
def test_fine_stripes_shrink_to_grey_and_alias_without_antialiasing(mode):
    stripes = (pixel_positions((300, 320))[0] % 2).expand(3, 1, -1, -1)
    t = oblique(3, (300, 320), (10, 12), zoom=0.1)

    def ripple(antialias):
        small = warp(stripes, t.matrix, t.output_size, mode=mode, antialias=antialias)
        return (small - 0.5).square().mean().sqrt()

    assert ripple(True) < 0.05
    assert ripple(False) > 0.25


def test_antialiasing_starts_without_a_jump():
    images, matrix = noise(1, 1, 12, 12), torch.eye(3, dtype=torch.float64)[None]
    matrix[0, :2, 2] = 0.3
    shrunk = matrix * torch.tensor([0.9999, 0.9999, 1], dtype=torch.float64)[:, None]
    for mode in ("bilinear", "bicubic"):
        before, after = (warp(images, m, (12, 12), mode=mode) for m in (matrix, shrunk))
        assert_close(after, before, atol=0.005, rtol=0)


@pytest.mark.parametrize("zoom", [0.3, 2.0])
def test_a_fill_colour_acts_like_a_wider_canvas(zoom):
    t, images, colours = oblique(zoom=zoom), noise(3, 2, 40, 56), noise(3, 2)
    wider = pad(images - colours[..., None, None], [7, 2, 5, 3]) + colours[..., None, None]
    back = torch.tensor([[1, 0, -7], [0, 1, -5], [0, 0, 1]], dtype=torch.float64)
    assert_close(
        warp(images, t.matrix, t.output_size, fill=colours),
        warp(wider, t.matrix @ back, t.output_size, fill=colours),
    )


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("zoom", [0.3, 2.0])
def test_edge_fill_keeps_a_constant_image_constant(mode, zoom):
    t = oblique(zoom=zoom)
    out = warp(torch.full((3, 1, 40, 56), 0.7), t.matrix, (90, 90), mode=mode, fill="edge")
    assert_close(out, torch.full_like(out, 0.7))


@pytest.mark.parametrize("zoom", [0.4, 2.5])
@pytest.mark.parametrize("fill", [0.0, "edge"])
def test_gradients_of_images_and_matrices_match_finite_differences(zoom, fill):
    matrix = oblique(2, (7, 9), (3, 4), zoom=zoom).matrix.requires_grad_()
    images = noise(2, 1, 7, 9).requires_grad_()
    assert torch.autograd.gradcheck(
        lambda x, m: warp(x, m, (3, 4), fill=fill), (images, matrix), fast_mode=True
    )


@pytest.mark.parametrize("piece", [1000, 1250, 3500])
def test_work_done_in_pieces_equals_work_done_at_once(monkeypatch, piece):
    t, images, colours = oblique(zoom=0.5), noise(3, 3, 40, 56), noise(3, 3)
    labels = (9 * images).long()
    expected = warp(images, t.matrix, t.output_size, fill=colours), t.masks(labels), t.valid_mask()
    monkeypatch.setattr(warp_module, "PIECE", piece)
    got = warp(images, t.matrix, t.output_size, fill=colours), t.masks(labels), t.valid_mask()
    assert_close(got, expected)


def test_a_nan_stays_in_its_own_image():
    t, images = oblique(zoom=0.5), noise(3, 1, 40, 56)
    clean = warp(images, t.matrix, t.output_size)
    images[1, 0, 20, 20] = torch.nan
    assert_close(warp(images, t.matrix, t.output_size)[[0, 2]], clean[[0, 2]])


def test_half_precision_images_are_placed_at_full_precision():
    t, images = oblique(1, (8, 2000), (8, 8)), noise(1, 1, 8, 2000).bfloat16()
    with torch.autocast("cpu", torch.bfloat16):
        out = warp(images, t.matrix.float(), t.output_size)
    assert_close(out, warp(images.double(), t.matrix, t.output_size).bfloat16(), atol=0.01, rtol=0)


@pytest.mark.parametrize("options", [{"mode": "lanczos"}, {"fill": "white"}, {"fill": torch.nan}])
def test_unknown_options_are_refused(options):
    with pytest.raises(ValueError, match=f"{next(iter(options))} must be"):
        warp(noise(1, 1, 4, 4), torch.eye(3)[None], (4, 4), **options)


@pytest.mark.parametrize(
    "call",
    [
        lambda m: warp(noise(1, 1, 4, 4), m[None], (4, 4)),
        lambda m: an.Transform(m, (4, 4), (4, 4)),
        lambda m: an.FieldType("1 vector").rho(m),
        lambda m: an.FieldType("1 vector").act(m, noise(1, 2)),
        lambda m: an.Group("affine").project(m),
        lambda m: an.Limits(shear=5).allow(m),
    ],
)
def test_a_third_row_is_checked_before_it_is_dropped(call):
    shift = torch.tensor([[1.0, 0, 2], [0, 1, 3], [0, 0, 1]])
    call(shift)
    with pytest.raises(ValueError, match="is it transposed"):
        call(shift.T)


def test_a_shift_is_no_shear_and_the_measures_take_no_third_row():
    shift = torch.tensor([[1.0, 0, 2], [0, 1, 3], [0, 0, 1]])
    assert an.Limits(shear=5).allow(shift)
    with pytest.raises(ValueError, match="2 x 2"):
        an.testing.equivariance_error(torch.nn.Identity(), shift)
    with pytest.raises(ValueError, match="2 x 2"):
        an.testing.smooth_image(1, shift)


def test_transforms_compose_across_devices():
    here = oblique()
    there = here.inverse().to("meta")
    assert (there @ here).matrix.is_meta
    assert (here @ there).matrix.is_meta


@pytest.fixture
def drop_float64(monkeypatch):
    return lambda: monkeypatch.setattr(warp_module, "finest_dtype", lambda _: torch.float32)


@pytest.mark.parametrize(("zoom", "fill"), [(0.8, 0.0), (0.02, "edge")])
def test_a_large_image_shrinks_accurately_without_float64(drop_float64, zoom, fill):
    images = 0.5 + 0.5 * noise(1, 1, 1500, 2000).float()
    matrix = oblique(1, (1500, 2000), (60, 60), zoom=zoom / 2).matrix.float()
    expected = warp(images, matrix, (60, 60), fill=fill)
    drop_float64()
    assert_close(warp(images, matrix, (60, 60), fill=fill), expected, atol=2e-4, rtol=0)


def test_gradients_are_the_same_without_float64(drop_float64):
    def gradients():
        images = noise(2, 2, 17, 19).float().requires_grad_()
        matrix = oblique(2, (17, 19), (8, 9), zoom=0.5).matrix.float().requires_grad_()
        return torch.autograd.grad(warp(images, matrix, (8, 9)).square().sum(), (images, matrix))

    expected = gradients()
    drop_float64()
    assert_close(gradients(), expected, atol=1e-3, rtol=1e-3)

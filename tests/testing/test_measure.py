import math

import pytest
import torch
from torch import nn

from affinet import GROUPS, EquivarLayer, Group, InvarLayer
from affinet.testing import (
    assert_equivariant,
    equivariance_error,
    probe_warps,
    smooth_image,
    warp_matrix,
)

OBLIQUE = warp_matrix(angle=30, scale=1.1, shear=0.3)
QUARTER = warp_matrix(angle=90)


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def gradient(x):
    down, across = torch.gradient(x, dim=(2, 3))
    return torch.stack([across, down], 2).flatten(1, 2)


def zero_sum_conv(stride=1):
    conv = nn.Conv2d(4, 8, 3, stride, 1)
    conv.weight.data -= conv.weight.data.mean((2, 3), keepdim=True)
    return conv


@pytest.mark.parametrize("kind", ["2 scalar", "1 vector + 1 density(2)", "1 tensor(1, 1, 0, 1)"])
def test_the_measure_adds_almost_no_error_of_its_own(kind):
    error = equivariance_error(nn.Identity(), OBLIQUE, shift=(2.3, -1), in_type=kind, out_type=kind)
    assert error < 1e-4


def test_a_gradient_passes_as_a_covector_and_as_nothing_else():
    def error(out_type):
        return equivariance_error(gradient, OBLIQUE, in_type=1, out_type=out_type)

    assert error("1 covector") < 0.01
    assert error("1 vector") > 0.2
    assert error(None) > 0.2


def test_a_large_bias_or_large_scalars_hide_nothing():
    conv = zero_sum_conv()
    plain = equivariance_error(conv, OBLIQUE)
    assert equivariance_error(lambda x: conv(x) + 5, OBLIQUE) == pytest.approx(plain, rel=0.01)

    def mixed(x):
        return torch.cat([1000 * x, gradient(x)], 1)

    assert equivariance_error(mixed, OBLIQUE, in_type=1, out_type="1 scalar + 1 vector") > 0.2


def test_grid_error_falls_with_fineness_and_true_error_does_not():
    layer, conv = InvarLayer(4, 8), zero_sum_conv()
    coarse, fine = (equivariance_error(layer, OBLIQUE, fineness=f) for f in (0.5, 1))
    assert fine < coarse / 2
    assert equivariance_error(conv, OBLIQUE, fineness=2) > 10 * fine


def test_strided_outputs_are_compared_about_the_centre():
    assert equivariance_error(InvarLayer(4, 8, stride=2), QUARTER, margin=0) < 1e-4
    assert equivariance_error(nn.AvgPool2d(3, (2, 1), 1), OBLIQUE, shift=(4, 2)) < 0.01
    assert equivariance_error(lambda x: x[..., 1::2, :-1:2], QUARTER) > 0.03


def test_a_vector_output_is_checked_for_invariance():
    zoom = warp_matrix(scale=1.25)
    assert equivariance_error(lambda x: x.amax((2, 3)), zoom) < 0.01
    assert equivariance_error(lambda x: x.mean((2, 3)) + 9, zoom) == pytest.approx(0.5625, abs=0.01)


def test_own_images_may_be_oblong_and_are_not_changed():
    images = smooth_image(4)[..., 8:-9, :].repeat(2, 1, 1, 1) - 0.1
    kept = images.clone()
    net = nn.Sequential(nn.ReLU(inplace=True), nn.AvgPool2d(3, 1, 1))
    assert equivariance_error(net, OBLIQUE, images=images) < 0.01
    assert equivariance_error(zero_sum_conv(), OBLIQUE, images=images) > 0.2
    assert torch.equal(images, kept)


def test_modes_statistics_and_dtype_are_left_as_found():
    net = nn.Sequential(nn.Conv2d(3, 2, 1), nn.BatchNorm2d(2), nn.Dropout().eval()).double()
    state = {name: value.clone() for name, value in net.state_dict().items()}
    assert equivariance_error(net, QUARTER) < 1e-12
    assert [part.training for part in net.modules()] == [True, True, True, False]
    torch.testing.assert_close(dict(net.state_dict()), state, rtol=0, atol=0)


@pytest.mark.parametrize("group", GROUPS, ids=str)
def test_probe_warps_lie_in_their_group(group):
    for matrix in probe_warps(group).values():
        torch.testing.assert_close(group.project(matrix), matrix)


def test_a_generated_group_is_probed_with_its_own_elements():
    stretches = Group.from_generators([[[1, 0], [0, 0]], [[0, 0], [0, 1]]])
    for (a, b), (c, d) in probe_warps(stretches).values():
        assert b == c == 0 != a - d


def test_types_are_read_through_a_sequence():
    net = nn.Sequential(nn.Identity(), EquivarLayer("1 vector", "1 covector", "rotation"))
    assert equivariance_error(net, QUARTER, fineness=0.25) < 1e-4
    assert equivariance_error(net, QUARTER, fineness=0.25, out_type=2) > 0.5


def test_the_assertion_reads_the_group_and_names_what_failed():
    layer = InvarLayer(2, 4, "scale")
    assert_equivariant(nn.Sequential(layer, nn.ReLU()))
    with pytest.raises(AssertionError, match=r"turn 30: 0\.\d+"):
        assert_equivariant(layer, "rotation")
    with pytest.raises(AssertionError, match="nan"):
        assert_equivariant(lambda x: x * math.nan, [OBLIQUE])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: equivariance_error(nn.Identity(), torch.eye(3)), "2 x 2"),
        (lambda: equivariance_error(nn.Identity(), torch.ones(2, 2)), "invertible"),
        (lambda: equivariance_error(torch.ones_like, OBLIQUE), "constant"),
        (lambda: equivariance_error(nn.Identity(), OBLIQUE, out_type="1 vector"), "2 channels"),
        (lambda: equivariance_error(nn.Identity(), OBLIQUE, shift=(500, 0)), "in view"),
        (lambda: equivariance_error(nn.Identity(), OBLIQUE, images=torch.ones(9, 9)), "B, C, H"),
        (lambda: equivariance_error(lambda x: (x, x), OBLIQUE), "returned tuple"),
        (lambda: assert_equivariant(nn.Identity()), "names no group"),
        (lambda: smooth_image(fineness=1000), "fineness"),
    ],
)
def test_bad_input_is_explained(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()

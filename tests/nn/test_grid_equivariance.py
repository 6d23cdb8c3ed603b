"""Oblique turns, zooms and shears on a pixel grid. benchmarks/equivariance.py has every pair."""

import pytest
import torch
from random_jets import STRETCHES

from affinet import GROUPS, EquivarLayer, InvarLayer
from affinet.invariants.jets import jet_of
from affinet.invariants.stencils import gaussian_stencil
from affinet.testing import equivariance_error, smooth_image, warp_matrix

TYPES = (
    "4 scalar",
    "2 covector",
    "2 vector",
    "2 density(2)",
    "1 tensor(0, 2, 0, 0)",
    "2 scalar + 1 vector",
)


def warp_in(group):
    if group == STRETCHES:
        return torch.tensor([[1.3, 0], [0, 0.85]])
    warp = warp_matrix(30 * group.rotates, 1.25 if group.scales else 1, 0.4 * group.shears)
    return warp * torch.tensor([1, -1]) if group.reflections else warp


@pytest.mark.parametrize(
    "warp", [warp_matrix(angle=30), warp_matrix(shear=0.4)], ids=["turn", "shear"]
)
def test_an_invar_layer_is_within_five_percent(warp):
    torch.manual_seed(0)
    assert equivariance_error(InvarLayer(4, 8), warp) < 0.05


@pytest.mark.parametrize(("index", "group"), list(enumerate([*GROUPS, STRETCHES])), ids=str)
def test_one_layer_is_within_eight_percent_and_two_within_twenty(index, group):
    torch.manual_seed(index)
    a, b, c = (TYPES[(index + step * (1 + index // 6)) % 6] for step in range(3))
    first, second = EquivarLayer(a, b, group), EquivarLayer(b, c, group)
    assert equivariance_error(first, warp_in(group)) < 0.08
    assert equivariance_error(torch.nn.Sequential(first, second), warp_in(group)) < 0.2


def test_the_error_falls_on_a_finer_grid_and_a_zero_sum_convolutions_does_not():
    torch.manual_seed(0)
    layer, convolution = EquivarLayer(TYPES[-1], TYPES[-1]), torch.nn.Conv2d(4, 4, 3)
    convolution.weight.data -= convolution.weight.data.mean((2, 3), keepdim=True)
    coarse, fine, coarse_control, fine_control = (
        equivariance_error(module, warp_in(GROUPS[0]), fineness=fineness)
        for module in (layer, convolution)
        for fineness in (0.5, 1)
    )
    assert fine < coarse / 2
    assert fine_control > max(0.8 * coarse_control, 10 * fine)


class OfDerivatives(torch.nn.Module):
    """Feeds a layer the gradient or the Hessian of one scalar. Neither has any curl."""

    def __init__(self, layer, parts):
        super().__init__()
        self.in_type, self.out_type, self.layer, self.parts = 1, layer.out_type, layer, parts

    def forward(self, x):
        jet = jet_of(x, gaussian_stencil(0.25))
        return self.layer(torch.cat([getattr(jet, part) for part in self.parts.split()], 1))


@pytest.mark.parametrize(
    ("in_type", "parts"), [("1 covector", "ux uy"), ("1 tensor(0, 2, 0, 0)", "uxx uxy uxy uyy")]
)
def test_the_noise_in_a_vanishing_curl_is_not_amplified(in_type, parts):
    torch.manual_seed(0)
    module = OfDerivatives(EquivarLayer(in_type, TYPES[-1]), parts)
    assert equivariance_error(module, warp_in(GROUPS[0])) < 0.08


def test_an_output_depends_on_derivatives_and_not_only_on_values():
    torch.manual_seed(0)
    layer, x = EquivarLayer(4, 4), smooth_image()
    order = torch.randperm(x[0, 0].numel())
    shuffled = layer(x.flatten(2)[..., order].view_as(x)).flatten(2)
    expected = layer(x).flatten(2)[..., order]
    assert (shuffled - expected).norm() > 0.05 * expected.norm()

from statistics import median

import pytest
import torch
from torch import nn

from affinet import EquivarLayer, InvarLayer
from affinet.nn import AdaptedStack, GlobalPool, smoothing
from affinet.testing import equivariance_error, smooth_image, warp_matrix


def layers(count, **options):
    return [InvarLayer(4, 4, **options) for _ in range(count)]


def test_eight_layers_stay_equivariant_under_shear_and_a_plain_stack_does_not():
    def error(container, seed):
        torch.manual_seed(seed)
        return equivariance_error(container(*layers(8)), warp_matrix(shear=0.4), seed=seed)

    adapted, plain = (median(error(c, s) for s in range(3)) for c in (AdaptedStack, nn.Sequential))
    assert adapted < 0.15
    assert plain > 1


def test_the_covariance_moves_with_the_image():
    warp = warp_matrix(30, 1.2, 0.4).float()
    before, after = (smoothing.detail_covariance(smooth_image(4, m)) for m in (None, warp))
    assert (after - warp @ before @ warp.T).norm() < 0.01 * after.norm()
    assert (after - before).norm() > 0.2 * after.norm()


@pytest.mark.parametrize("size", [(9, 12), (16, 7), (1, 5)])
@pytest.mark.parametrize("margins", [(0, 0), (2, 1)])
def test_both_ways_to_blur_agree(size, margins):
    covariance = torch.tensor([[[2, 1], [1, 1]], [[0.1, -0.1], [-0.1, 0.3]]], dtype=torch.float64)
    x = torch.rand(2, 3, *size, dtype=torch.float64)
    ways = smoothing._by_products, smoothing._by_fft
    torch.testing.assert_close(*(way(covariance, size, margins)(x) for way in ways))


def test_a_point_spreads_with_the_given_covariance():
    covariance, point = torch.tensor([[[4.0, 2], [2, 3]]]), torch.zeros(1, 1, 31, 31)
    point[..., 15, 15] = 1
    spread = smoothing._by_products(covariance, (31, 31), (2, 2))(point).flatten()
    offsets = torch.cartesian_prod(*[torch.arange(31.0) - 15] * 2).flip(1)
    torch.testing.assert_close(offsets.T * spread @ offsets, covariance[0], atol=0.01, rtol=0)


@pytest.mark.parametrize("size", [(12, 12), (9, 14)])
def test_quarter_turns_and_mirrors_stay_exact_through_a_stride(size):
    stack = AdaptedStack(*layers(1, stride=2, reflections=True), *layers(2, reflections=True))
    x = torch.rand(2, 4, *size, dtype=torch.float64)
    for move in (lambda x: x.rot90(1, (2, 3)), lambda x: x.flip(3)):
        torch.testing.assert_close(stack.double()(move(x)), move(stack(x)))


def test_gradients_include_the_blurs_dependence_on_the_input():
    stack = AdaptedStack(*(InvarLayer(1, 1, hidden=3, activation="silu") for _ in range(2)))
    x = torch.rand(1, 1, 5, 6, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(stack.double(), x)


def test_it_learns_digits(digits, digit_labels):
    def unit(before):
        return nn.Sequential(InvarLayer(before, 16, "similarity"), nn.BatchNorm2d(16), nn.ReLU())

    net = AdaptedStack(unit(1), unit(16), unit(16), GlobalPool(16), nn.Linear(16, 2))
    chosen = digit_labels < 2
    images, labels = nn.functional.avg_pool2d(digits[chosen], 2), digit_labels[chosen]
    # The rate falls to zero, so that the batch statistics catch up with the weights.
    optimiser = torch.optim.Adam(net.parameters(), 0.01)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, 60)
    for batch in torch.randint(70, (60, 16)):
        optimiser.zero_grad()
        nn.functional.cross_entropy(net(images[batch]), labels[batch]).backward()
        optimiser.step()
        schedule.step()
    # Over ten seeds it scores 0.92 to 1.0, and with untrained weights 0.38 to 0.67.
    assert (net.eval()(images[70:]).argmax(1) == labels[70:]).float().mean() > 0.75


@pytest.mark.parametrize(
    "x",
    [torch.zeros(1, 4, 8, 8), torch.arange(8.0).expand(1, 4, 8, 8), torch.rand(1, 4, 1, 1)],
    ids=["blank", "stripes", "one pixel"],
)
def test_images_with_no_metric_stay_finite(x):
    x = x.clone().requires_grad_()
    out = AdaptedStack(*layers(2))(x)
    out.sum().backward()
    assert out.isfinite().all()
    assert x.grad.isfinite().all()


def test_a_slice_keeps_the_strength_and_weights_fit_a_plain_stack():
    stack = AdaptedStack(*layers(3), strength=0.2)
    assert stack[1:].strength == 0.2
    assert not nn.Sequential(*layers(3)).load_state_dict(stack.state_dict()).missing_keys


def test_bad_arguments_are_named():
    with pytest.raises(ValueError, match="holds none"):
        AdaptedStack(EquivarLayer("1 vector", "2 scalar"))
    with pytest.raises(ValueError, match="strength"):
        AdaptedStack(*layers(1), strength=0)
    with pytest.raises(ValueError, match="expects 4 channels"):
        AdaptedStack(*layers(1))(torch.rand(1, 3, 8, 8))

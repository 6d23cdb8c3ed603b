"""The fused PDE step against its own modules in float64, on every build that can run here."""

import copy

import pytest
import torch
from fused_steps import assert_as_in_float64, is_fused, results, trained
from torch import nn

from affinet.kernels.cpu import engine as cpu
from affinet.kernels.step import pde_steps
from affinet.models import InvarPDENet, InvarPDEsNet
from affinet.nn.pde_step import PDEStep


@pytest.fixture(params=cpu.runnable_builds())
def build(request, monkeypatch):
    library = cpu.open_build(request.param)
    monkeypatch.setattr(cpu, "library", lambda: library)


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def two_steps(channels, **options):
    return InvarPDENet(channels, steps=2, **options)


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("kind", [PDEStep, two_steps])
@pytest.mark.parametrize(("channels", "hidden"), [(1, 1), (3, 16), (18, 7), (45, 45), (5, 70)])
def test_outputs_gradients_and_statistics(build, channels, hidden, kind, training):
    step = trained(kind(channels, hidden=hidden, step=0.4)).train(training)
    assert_as_in_float64(step, torch.randn(3, channels, 7, 6))


@pytest.mark.parametrize(
    "options", [{"group": "scale"}, {"group": "similarity", "stencils": "published"}], ids=str
)
def test_other_layers_and_no_gradient_by_the_input(build, options):
    step, x = trained(two_steps(4, **options)), torch.randn(2, 4, 9, 8)
    assert is_fused(step, x)
    assert_as_in_float64(step, x, input_grad=False)


@pytest.mark.parametrize("shape", [(1, 8, 50, 60), (7, 8, 24, 24)])
def test_several_threads(build, shape):
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        assert_as_in_float64(trained(two_steps(8, group="scale")), torch.randn(shape))
    finally:
        torch.set_num_threads(before)


def test_a_small_variance_beside_a_large_mean_keeps_its_digits():
    step = PDEStep(3, "scale")
    nn.init.constant_(step.layer.first.bias, 30)
    nn.init.constant_(step.layer.activation.norm.bias, 100)
    x = torch.randn(2, 3, 20, 20)
    found, expected = (results(step, x, dtype) for dtype in (torch.float32, torch.float64))
    torch.testing.assert_close(found["out"], expected["out"].float(), atol=5e-4, rtol=0)


def test_a_blank_batch():
    step, x = trained(PDEStep(3)), torch.zeros(2, 3, 5, 5)
    found, expected = (results(step, x, dtype) for dtype in (torch.float32, torch.float64))
    torch.testing.assert_close(found["out"], expected["out"].float(), atol=1e-4, rtol=0)
    assert all(value.isfinite().all() for value in found.values())


@pytest.mark.parametrize("training", [True, False])
def test_double_backward(training):
    step = trained(two_steps(3, hidden=4)).train(training)
    assert_as_in_float64(step, torch.randn(2, 3, 6, 5), penalty=True)


@pytest.mark.parametrize("penalty", [True, False])
def test_one_step_taken_twice(penalty):
    net = trained(two_steps(3))
    net.steps[1] = net.steps[0]
    assert_as_in_float64(net, torch.randn(2, 3, 6, 5), penalty=penalty)


def test_steps_that_differ_and_steps_without_gradients():
    net, x = trained(two_steps(3)), torch.randn(2, 3, 6, 5)
    with torch.no_grad():
        alone = net(x)
    assert torch.equal(alone, net(x))
    net.steps[1] = trained(PDEStep(3, hidden=9, sigma=0.714, padding="zeros"))
    assert_as_in_float64(net, x)
    net.steps[0].eval()
    assert_as_in_float64(net, x)


def test_a_second_backward_pass_finds_everything_unchanged():
    x, seed = (torch.randn(2, 3, 6, 5).to(memory_format=torch.channels_last) for _ in "ab")
    out = two_steps(3)(x.requires_grad_())
    assert torch.equal(*(torch.autograd.grad(out, x, seed, retain_graph=True)[0] for _ in "ab"))


def test_a_whole_network():
    net = trained(InvarPDEsNet(group="similarity", steps=[2, 1], width=4, hidden=5))
    assert is_fused(net, torch.rand(3, 1, 8, 8))
    assert_as_in_float64(net, torch.rand(3, 1, 8, 8), tolerance=1e-3)


def test_a_cumulative_average_and_another_epsilon():
    step = trained(PDEStep(3))
    step.norm.momentum, step.layer.activation.norm.eps = None, 0.1
    step(torch.randn(2, 3, 5, 5))
    assert_as_in_float64(step, torch.randn(2, 3, 5, 5))


def test_what_the_kernel_cannot_do_is_left_to_the_modules():
    x = torch.randn(2, 3, 5, 5)
    half_frozen = PDEStep(3)
    half_frozen.norm.eval()
    others = [PDEStep(3, activation="silu"), PDEStep(3, batch_norm=False), half_frozen]
    others += [PDEStep(3, backend="reference"), nn.SyncBatchNorm.convert_sync_batchnorm(PDEStep(3))]
    assert not any(is_fused(step, x) for step in others)
    with torch.autocast("cpu"):
        assert not is_fused(PDEStep(3), x)
    with pytest.raises(ValueError, match="more than 1 value per channel"):
        PDEStep(3)(x[:1, :, :1, :1])
    assert PDEStep(3)(x[:0]).shape == (0, 3, 5, 5)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_the_output_keeps_the_layout_and_can_be_changed_in_place(layout):
    step, x = PDEStep(3), torch.randn(2, 3, 5, 5).to(memory_format=layout).requires_grad_()
    assert step(x).is_contiguous(memory_format=layout)
    outputs = step(x).relu_(), step(x).relu()
    torch.testing.assert_close(*(torch.autograd.grad(out.sum(), x) for out in outputs))


@pytest.mark.parametrize("training", [True, False])
def test_opcheck(training):
    shapes = [(4, 15), (4,), (4,), (4,), (3, 4), (3,), (3,), (3,), ()]
    weights = [torch.randn(shape, requires_grad=True) for shape in shapes]
    x, running = torch.randn(2, 3, 5, 6, requires_grad=True), (torch.rand(2, 4), torch.rand(2, 3))
    settings = ([1e-5] * 4, training, training, "affine", 0.85, "zeros")
    arguments = (x, weights * 2, [*running] * 2, *settings)
    torch.library.opcheck(pde_steps.default, arguments)


def test_compiles_to_one_graph():
    net = trained(InvarPDEsNet(steps=[2], width=3, hidden=4))
    twin = copy.deepcopy(net)
    compiled = torch.compile(twin, fullgraph=True, backend="aot_eager")
    for x in (torch.rand(2, 1, 6, 6), torch.rand(3, 1, 7, 5)):
        for module in (net, compiled):
            module(x).square().sum().backward()
    torch.testing.assert_close(twin.state_dict(), net.state_dict())
    # A bias before a batch norm has a gradient of 0, but for rounding.
    gradients = ([p.grad for p in module.parameters()] for module in (twin, net))
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-5)

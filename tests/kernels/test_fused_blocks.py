"""A ResNet's blocks in one kernel call, against the same modules called one by one."""

import copy

import pytest
import torch

from affinet.models import ResNet


def twins(**options):
    fused = ResNet(depth=14, width=5, **options)
    for norm in fused.modules():
        if isinstance(norm, torch.nn.BatchNorm2d):
            norm.weight.data.uniform_(0.5, 1.5), norm.bias.data.normal_(0, 0.3)
    twin = copy.deepcopy(fused).double()
    return fused.layer1, twin.layer1


def assert_near(found, expected):
    for one, other in zip(found, expected, strict=True):
        scale = max(other.abs().max().item(), 1)
        torch.testing.assert_close(one.double(), other.double(), rtol=0, atol=1e-3 * scale)


def calls(module, x):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        module(x)
    return {event.name for event in profile.events()}


@pytest.mark.parametrize("input_grad", [True, False])
@pytest.mark.parametrize("training", [True, False])
def test_outputs_gradients_and_statistics(training, input_grad):
    x, seed, results = torch.randn(3, 5, 7, 6), torch.randn(3, 5, 7, 6), []
    for stage, dtype in zip(twins(), (torch.float32, torch.float64), strict=True):
        given = x.to(dtype, copy=True).requires_grad_(input_grad)
        out = stage.train(training)(given)
        leaves = [given] * input_grad + list(stage.parameters())
        results.append((out, *torch.autograd.grad(out, leaves, seed.to(dtype)), *stage.buffers()))
    assert_near(*results)


def test_double_backward():
    x, results = torch.randn(2, 5, 5, 4), []
    for stage, dtype in zip(twins(), (torch.float32, torch.float64), strict=True):
        given = x.to(dtype, copy=True).requires_grad_()
        (slope,) = torch.autograd.grad(stage(given).square().mean(), given, create_graph=True)
        results.append(torch.autograd.grad(slope.square().sum(), [given, stage[0].bn2.weight]))
    assert_near(*results)


def test_a_block_with_a_hook_is_called_and_those_after_it_are_still_fused():
    (stage, _), x, seen = twins(), torch.randn(2, 5, 4, 4), []
    assert "aten::batch_norm" not in calls(stage, x)
    stage[0].bn2.register_forward_hook(lambda *_: seen.append(True))
    assert {"aten::batch_norm", "affinet::pde_steps"} <= calls(stage, x)
    assert seen


def test_it_compiles_to_one_graph():
    (stage, twin), x = twins(), torch.randn(2, 5, 4, 4)
    out = torch.compile(stage, fullgraph=True, backend="aot_eager")(x)
    assert_near([out], [twin(x.double())])
    out.sum().backward()
    assert stage[0].conv1.first.weight.grad.any()

"""Backward passes that get a batch of gradients at once, or gradients with tangents."""

from functools import partial

import pytest
import torch
from torch.autograd import forward_ad
from torch.autograd.functional import hessian, jacobian

import affinet as an
from affinet.models import InvarPDENet, ResNet

MODULES = {
    "InvarLayer": partial(an.InvarLayer, 2, 3),
    "strided": partial(an.InvarLayer, 2, 3, stride=2),
    "published stencils": partial(an.InvarLayer, 2, 3, stencils="published"),
    "circular": partial(an.InvarLayer, 2, 3, padding="circular"),
    "EquivarLayer": partial(an.EquivarLayer, 2, "1 scalar + 1 vector"),
    "similarity": partial(an.EquivarLayer, 2, "1 covector", "similarity"),
    "from fields": partial(an.EquivarLayer, "1 vector", "1 covector"),
    "PDEStep": partial(an.nn.PDEStep, 2),
    "InvarPDENet": lambda **options: InvarPDENet(2, steps=2, **options).eval(),
    "ResNet": partial(ResNet, 2, 3, depth=8, width=2),
}


@pytest.fixture(params=["auto", "reference"])
def backend(request):
    return request.param


@pytest.fixture(params=MODULES)
def module(request, backend):
    torch.manual_seed(0)
    return MODULES[request.param](backend=backend)


@pytest.fixture
def x():
    return torch.randn(2, 2, 5, 6, generator=torch.Generator().manual_seed(1)).requires_grad_()


def assert_near(found, expected):
    scale = max(part.abs().max().item() for part in expected)
    assert scale > 0
    torch.testing.assert_close(list(found), list(expected), atol=1e-3 * scale, rtol=0)


def test_a_vectorized_jacobian_equals_the_loop(module, x):
    def some(x):
        return module(x).reshape(3, -1).sum(1)

    found = jacobian(some, x, vectorize=True)
    assert_near(found, jacobian(some, x))
    assert not found.requires_grad


def test_vmap_of_autograd_grad_equals_the_loop(module, x):
    out = module(x)
    seeds = torch.randn(3, *out.shape)

    def gradients(seed):
        return torch.autograd.grad(out, [x, *module.parameters()], seed, retain_graph=True)

    expected = [torch.stack(parts) for parts in zip(*map(gradients, seeds), strict=True)]
    assert_near(torch.vmap(gradients)(seeds), expected)


@pytest.mark.filterwarnings("ignore:`torch.jit.script`")
@pytest.mark.parametrize("name", ["InvarLayer", "EquivarLayer", "PDEStep"])
def test_a_gradient_keeps_its_tangent(name, backend, x):
    torch.manual_seed(0)
    # PyTorch has no forward-mode rule for the gradient of SiLU.
    out = MODULES[name](backend=backend, activation="relu")(x)
    seed, direction = torch.randn(2, *out.shape)
    expected = torch.autograd.grad(out, x, direction, retain_graph=True)
    with forward_ad.dual_level():
        (found,) = torch.autograd.grad(out, x, forward_ad.make_dual(seed, direction))
        assert_near([forward_ad.unpack_dual(found).tangent], expected)


@pytest.mark.parametrize("name", ["InvarLayer", "EquivarLayer", "PDEStep"])
def test_a_vectorized_hessian_equals_the_loop(name, backend, x):
    torch.manual_seed(0)
    module = MODULES[name](backend=backend)

    def loss(offsets):
        return module(x.detach() + offsets).square().sum()

    offsets = torch.zeros(6)
    assert_near(hessian(loss, offsets, vectorize=True), hessian(loss, offsets))

"""The reference's own backward pass, against autograd on the definition."""

import pytest
import torch

import affinet as an
from affinet.invariants.stencils import gaussian_stencil, published_stencil
from affinet.invariants.tables import TABLES
from affinet.kernels import recomputing, reference


def assert_as_written(x, table="affine", stencil=None, padding="replicate"):
    x, table = x.double().requires_grad_(), TABLES[table]
    shapes = (4, table.count(x.shape[1])), (4,)
    w1, b1 = (torch.randn(shape, dtype=x.dtype, requires_grad=True) for shape in shapes)
    seed, results = torch.randn(len(x), 4, *x.shape[2:], dtype=x.dtype), []
    for mix in recomputing.mix, reference.mix:
        out = mix(x, w1, b1, None, None, table, stencil or gaussian_stencil(0.85), padding)
        results.append((out, *torch.autograd.grad(out, (x, w1, b1), seed)))
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("table", TABLES)
def test_every_table(table, channels):
    assert_as_written(torch.randn(2, channels, 5, 6), table)


@pytest.mark.parametrize("padding", ["zeros", "circular"])
def test_other_paddings_and_the_published_stencils(padding):
    assert_as_written(torch.randn(2, 2, 5, 6), padding=padding)
    assert_as_written(torch.randn(2, 2, 5, 6), stencil=published_stencil(), padding=padding)


def test_ties_blank_samples_and_a_batch_in_parts(monkeypatch):
    monkeypatch.setattr(recomputing, "_FLOATS_ON_A_CPU", 150)
    x = torch.randn(5, 2, 5, 6).clamp(-1, 1)
    x[1], x[2], x[3, 1] = 0, 0.7, 0.5 * x[3, 0] + 1e-3 * x[3, 1]
    assert_as_written(x)


def test_a_layer_keeps_a_few_times_its_input_for_the_backward_pass():
    x, kept = torch.randn(8, 4, 16, 16, requires_grad=True), {}

    def note(tensor):
        kept[tensor.data_ptr()] = tensor
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        an.InvarLayer(4, 4, backend="reference")(x)
    assert sum(tensor.numel() for tensor in kept.values()) < 2.1 * x.numel()

import pytest
import torch
from torch.nn.functional import batch_norm, conv2d

from affinet.invariants.features import image_invariants
from affinet.nn.pde_step import PDEStep
from affinet.testing import equivariance_error, warp_matrix


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.mark.parametrize("normed", [True, False])
def test_a_step_is_the_published_formula(normed):
    step, u = PDEStep(3, hidden=5, step=0.3, batch_norm=normed), torch.rand(4, 3, 9, 8)
    layer = step.layer

    def norm(x):
        return batch_norm(x, None, None, training=True) if normed else x

    features = image_invariants(u, layer.table, layer.derivatives.stencil, "replicate")
    hidden = norm(conv2d(features, layer.first.weight, layer.first.bias)).relu()
    change = norm(conv2d(hidden, layer.second.weight, layer.second.bias))
    out = step(u)
    torch.testing.assert_close(out, u + 0.3 * change, atol=1e-4, rtol=1e-4)
    out.sum().backward()
    assert step.step.grad.item() == pytest.approx(change.sum().item(), abs=1e-2)


def test_a_step_commutes_with_its_group_and_not_with_a_larger_one():
    warp = warp_matrix(angle=30, shear=0.4)
    assert equivariance_error(PDEStep(4, "affine", step=10), warp) < 0.04
    assert equivariance_error(PDEStep(4, "scale", step=10), warp) > 0.2


def test_a_step_that_is_not_finite_is_refused():
    with pytest.raises(ValueError, match="step must be a finite number"):
        PDEStep(4, step=float("nan"))

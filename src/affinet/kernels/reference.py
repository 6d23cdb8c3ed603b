"""What every kernel computes, in plain PyTorch."""

from typing import NamedTuple

from torch import Tensor
from torch.nn.functional import batch_norm, conv2d

from affinet.invariants.features import image_invariants
from affinet.invariants.stencils import Stencil
from affinet.invariants.tables import Table


def mix(
    x: Tensor,
    w1: Tensor,
    b1: Tensor,
    w2: Tensor | None,
    b2: Tensor | None,
    table: Table,
    stencil: Stencil,
    padding: str,
) -> Tensor:
    """``w1 I(x) + b1``, then ``w2 relu(.) + b2`` if ``w2`` is given. Weights are ``(out, in)``."""
    features = image_invariants(x, table, stencil, padding).to(w1.dtype)
    hidden = conv2d(features, w1[:, :, None, None], b1)
    return hidden if w2 is None else conv2d(hidden.relu(), w2[:, :, None, None], b2)


class StepWeights(NamedTuple):
    """A PDE step's two 1 x 1s, each with the gain and shift of its batch norm, and its length."""

    w1: Tensor
    b1: Tensor
    gain1: Tensor
    shift1: Tensor
    w2: Tensor
    b2: Tensor
    gain2: Tensor
    shift2: Tensor
    step: Tensor


def pde_step(
    x: Tensor,
    weights: StepWeights,
    running: tuple[Tensor, Tensor] | None,
    epsilons: tuple[float, float],
    table: Table,
    stencil: Stencil,
    padding: str,
) -> Tensor:
    """``x + step * norm(w2 relu(norm(w1 I(x) + b1)) + b2)``.

    Args:
        running: Each norm's mean and variance, as two rows, or ``None`` for the batch's own.
    """

    def norm(values: Tensor, which: int, gain: Tensor, shift: Tensor) -> Tensor:
        mean, variance = (None, None) if running is None else running[which]
        return batch_norm(values, mean, variance, gain, shift, running is None, eps=epsilons[which])

    hidden = mix(x, weights.w1, weights.b1, None, None, table, stencil, padding)
    active = norm(hidden, 0, weights.gain1, weights.shift1).relu()
    change = conv2d(active, weights.w2[:, :, None, None], weights.b2)
    return x + weights.step * norm(change, 1, weights.gain2, weights.shift2)

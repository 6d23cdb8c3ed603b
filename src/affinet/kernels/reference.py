"""What every kernel computes, in plain PyTorch."""

from torch import Tensor
from torch.nn.functional import conv2d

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

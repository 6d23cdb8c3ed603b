"""What every kernel computes, in plain PyTorch."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import batch_norm, conv2d, pad, silu

from affinet.invariants.features import image_invariants
from affinet.invariants.local_tables import KERNEL_TABLES
from affinet.invariants.stencils import Stencil, stencil_of
from affinet.invariants.tables import TABLES, Table


def is_transformed() -> bool:
    """Whether ``torch.func`` or forward-mode differentiation is at work, which no kernel sees."""
    # A kernel would silently drop forward-mode tangents.
    dual = torch.autograd.forward_ad._current_level >= 0
    return dual or torch._C._are_functorch_transforms_active()


def needs_autograd(*grads: Tensor | None) -> bool:
    """Whether a backward pass must use :func:`gradients` in place of its hand-written code.

    Kernels and in-place code can neither record a double backward, for which grad mode is on, nor
    take the batched gradients of ``vmap`` and ``is_grads_batched=True``.
    """
    is_batched = torch._C._functorch.is_legacy_batchedtensor
    batched = any(grad is not None and is_batched(grad) for grad in grads)
    return batched or torch.is_grad_enabled() or is_transformed()


def gradients(
    function: Callable[..., Any], inputs: Sequence[Tensor | None], grads: Any
) -> list[Tensor | None]:
    """Run ``function`` again, and return the gradients that autograd finds for its inputs."""
    record = torch.is_grad_enabled()
    with torch.enable_grad():
        # Views, so that an input which is given twice does not get its whole gradient twice.
        views = [None if given is None else given.view_as(given) for given in inputs]
        outputs = function(*views)
    wanted = [view for view in views if view is not None and view.requires_grad]
    found = iter(
        torch.autograd.grad(outputs, wanted, grads, create_graph=record, allow_unused=True)
    )
    return [next(found) if view is not None and view.requires_grad else None for view in views]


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


class Layer(NamedTuple):
    """A layer's settings, as kernels take them.

    Attributes:
        sigma: ``None`` for the published stencils.
        smooth: The activation between the two 1 x 1 convolutions is SiLU, not ReLU.
    """

    table: str
    sigma: float | None
    padding: str
    smooth: bool = False


def frame_weights(frame: Tensor, table: Table) -> Tensor:
    """A ``w1`` that mixes each of the table's last four members over the channels by ``frame``."""
    picks = torch.eye(4, dtype=frame.dtype, device=frame.device)[:, :, None] * frame
    return pad(picks.flatten(1), [table.count(len(frame)) - 4 * len(frame), 0])


def mix_and_frame(
    x: Tensor,
    w1: Tensor,
    b1: Tensor,
    w2: Tensor | None,
    b2: Tensor | None,
    frame: Tensor | None,
    layer: Layer,
) -> list[Tensor]:
    """:func:`mix`; and with ``frame``, the four columns of the affine frame too."""
    derivatives = stencil_of(layer.sigma), layer.padding
    out = mix(x, w1, b1, None, None, KERNEL_TABLES[layer.table], *derivatives)
    if w2 is not None:
        out = conv2d(silu(out) if layer.smooth else out.relu(), w2[:, :, None, None], b2)
    if frame is None:
        return [out]
    weights = frame_weights(frame, table := TABLES["affine_frame"])
    return [out, mix(x, weights, weights.new_zeros(4), None, None, table, *derivatives)]


def steer(coefficients: Tensor, matrices: Tensor, spans: Sequence[int]) -> Tensor:
    """Pairs of channels times a matrix at each pixel. Other channels pass through.

    Args:
        matrices: Four channels for each block of pairs: one column, and then the other.
        spans: For each block in turn, its first channel and how many pairs it has.
    """
    parts: list[Tensor] = []
    done = 0
    for start, count, matrix in zip(spans[::2], spans[1::2], matrices.split(4, 1), strict=True):
        pairs = coefficients[:, start : start + 2 * count].unflatten(1, (count, 2, 1))
        turned = (pairs * matrix.unflatten(1, (1, 2, 2))).sum(2).flatten(1, 2)
        parts, done = [*parts, coefficients[:, done:start], turned], start + 2 * count
    return torch.cat([*parts, coefficients[:, done:]], 1)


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


def normed_layer(
    x: Tensor,
    weights: StepWeights,
    running: Tensor | None,
    epsilon: float,
    table: Table,
    stencil: Stencil,
    padding: str,
) -> Tensor:
    """``norm(w2 relu(w1 I(x) + b1) + b2)``: half of a ResNet's block. Its first norm is unused."""
    out = mix(x, weights.w1, weights.b1, weights.w2, weights.b2, table, stencil, padding)
    mean, variance = (None, None) if running is None else running
    return batch_norm(
        out, mean, variance, weights.gain2, weights.shift2, running is None, eps=epsilon
    )

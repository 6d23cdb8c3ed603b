"""The fused kernels as PyTorch operators, so that autograd and ``torch.compile`` see them.

An engine is a module with ``forward`` and ``backward``, which take the operators' arguments
(less ``engine``) and fill the tensors that are allocated here. Images are channels-last, in the
input's dtype; weights, their gradients and ``norms`` are contiguous float32. A ``sigma`` of
``None`` stands for the published stencils.
"""

from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from affinet.invariants.stencils import stencil_of
from affinet.invariants.tables import TABLES
from affinet.kernels import reference

_SETTINGS = "str table, float? sigma, str padding, str engine"
_library = torch.library.Library("affinet", "DEF")
_library.define(
    f"mix(Tensor x, Tensor w1, Tensor b1, Tensor? w2, Tensor? b2, {_SETTINGS})"
    " -> (Tensor, Tensor, Tensor)"
)
_library.define(
    "mix_backward(Tensor grad, Tensor x, Tensor w1, Tensor? w2, Tensor hidden, Tensor norms,"
    f" bool input_grad, {_SETTINGS}) -> (Tensor, Tensor, Tensor, Tensor, Tensor)"
)


def image_like(x: Tensor, channels: int) -> Tensor:
    shape = (x.shape[0], channels, *x.shape[2:])
    return torch.empty(shape, dtype=x.dtype, device=x.device, memory_format=torch.channels_last)


def packed(image: Tensor) -> Tensor:
    return image.contiguous(memory_format=torch.channels_last)


def _dense(weight: Tensor | None) -> Tensor | None:
    return None if weight is None else weight.contiguous()


def _results(
    x: Tensor, w1: Tensor, b1: Tensor, w2: Tensor | None, b2: Tensor | None, table: str, *_: Any
) -> tuple[Tensor, Tensor, Tensor]:
    """The output; the activations that feed ``w2``; each sample's peak and its pools' norms."""
    out = image_like(x, (w1 if w2 is None else w2).shape[0])
    hidden = x.new_empty(0) if w2 is None else image_like(x, w1.shape[0])
    return out, hidden, w1.new_empty(x.shape[0], 1 + len(TABLES[table].pools))


def _gradients(
    grad: Tensor,
    x: Tensor,
    w1: Tensor,
    w2: Tensor | None,
    hidden: Tensor,
    norms: Tensor,
    input_grad: bool,
    *_: Any,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Gradients by x, w1, b1, w2 and b2; empty where there is none to give."""
    second = (0, 0) if w2 is None else w2.shape
    dx = image_like(x, x.shape[1]) if input_grad else x.new_empty(0)
    empty = w1.new_empty
    return dx, empty(w1.shape), empty(w1.shape[0]), empty(second), empty(second[0])


def _run_forward(*arguments: Any) -> tuple[Tensor, ...]:
    x, *weights, table, sigma, padding, engine = arguments
    results = _results(*arguments)
    run = import_module(f"affinet.kernels.{engine}").forward
    run(results, packed(x), *map(_dense, weights), table, sigma, padding)
    return results


def _run_backward(*arguments: Any) -> tuple[Tensor, ...]:
    grad, x, w1, w2, hidden, norms, *settings, engine = arguments
    gradients = _gradients(*arguments)
    run = import_module(f"affinet.kernels.{engine}").backward
    run(gradients, packed(grad), packed(x), _dense(w1), _dense(w2), hidden, norms, *settings)
    return gradients


def _save(ctx: Any, inputs: tuple, output: tuple) -> None:
    ctx.save_for_backward(*inputs[:5], *output[1:])
    ctx.settings = inputs[5:]
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, grad: Tensor | None, *_: Any) -> tuple[Tensor | None, ...]:
    x, w1, b1, w2, b2, hidden, norms = ctx.saved_tensors
    inputs = (x, w1, b1, w2, b2)
    needed = [given is not None and given.requires_grad for given in inputs]
    if grad is None:
        return (None,) * 9
    # Grad mode is on only for a double backward, which the kernels cannot record.
    if torch.is_grad_enabled():
        table, sigma, padding, _engine = ctx.settings
        out = reference.mix(*inputs, TABLES[table], stencil_of(sigma), padding)
        wanted = [given for given, need in zip(inputs, needed, strict=True) if need]
        found = iter(torch.autograd.grad(out, wanted, grad, create_graph=True))
        return *(next(found) if need else None for need in needed), None, None, None, None
    gradients = torch.ops.affinet.mix_backward(
        grad, x, w1, w2, hidden, norms, needed[0], *ctx.settings
    )
    kept = (g if need else None for g, need in zip(gradients, needed, strict=True))
    return *kept, None, None, None, None


_library.impl("mix", _run_forward, "CompositeExplicitAutograd")
_library.impl("mix_backward", _run_backward, "CompositeExplicitAutograd")
torch.library.register_fake("affinet::mix", _results, lib=_library)
torch.library.register_fake("affinet::mix_backward", _gradients, lib=_library)
torch.library.register_autograd("affinet::mix", _differentiate, setup_context=_save, lib=_library)

mix = torch.ops.affinet.mix

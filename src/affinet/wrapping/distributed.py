"""Fine-tuning under DistributedDataParallel, which waits for a gradient for every parameter."""

from typing import Any

import torch
from torch import Tensor, nn


def _drop_zero_gradients(parameters: list[Tensor]) -> None:
    """Those that another process did use keep theirs."""
    given = [(x, x.grad.any()) for x in parameters if x.grad is not None]
    used = torch.stack([flag for _, flag in given]).tolist() if given else []
    for (parameter, _), is_used in zip(given, used, strict=True):
        if not is_used:
            parameter.grad = None


class _Visit(torch.autograd.Function):
    """Leads the backward pass to some parameters, and gives them no gradient."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, *parameters: Tensor) -> Tensor:
        ctx.parameters = parameters
        return x.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        parameters = ctx.parameters
        at_the_end = torch.autograd.Variable._execution_engine.queue_callback

        # DDP's own callback, queued between these two, turns no gradient into zeros. Weight decay
        # would then wear away what is not being trained.
        def note_the_unused() -> None:
            unused = [parameter for parameter in parameters if parameter.grad is None]
            at_the_end(lambda: _drop_zero_gradients(unused))

        at_the_end(note_the_unused)
        return gradient, *[None] * len(parameters)


def visiting(x: Tensor, canon: nn.Module) -> Tensor:
    """``x``, such that DDP hears of all the canonicalizer's parameters, a judge's included."""
    distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
    if not distributed or torch.compiler.is_exporting() or torch.jit.is_tracing():
        return x
    trainable = [parameter for parameter in canon.parameters() if parameter.requires_grad]
    return _Visit.apply(x, *trainable) if trainable and torch.is_grad_enabled() else x

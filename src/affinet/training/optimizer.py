"""Muon (Jordan et al., 2024) for weight matrices, and AdamW for the rest.

Normalised invariants differ widely in typical size, and an orthogonalised update learns from the
small ones as fast as from the large. ``torch.optim.Muon`` takes no convolution weights, and works
in bfloat16, which is slow on most processors.
"""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor

_MOMENTUM = 0.9
_NARROWEST = 12


def _orthogonalised(matrix: Tensor) -> Tensor:
    """Push all singular values towards 1, by five Newton-Schulz steps."""
    if matrix.shape[0] > matrix.shape[1]:
        return _orthogonalised(matrix.T).T
    matrix = matrix / (matrix.norm() + 1e-12)
    for _ in range(5):
        gram = matrix @ matrix.T
        polynomial = torch.addmm(gram, gram, gram, beta=-4.775, alpha=2.0315)
        matrix = torch.addmm(matrix, polynomial, matrix, beta=3.4445)
    return matrix


class MuonAdamW(torch.optim.AdamW):
    def __init__(self, parameters: Iterable[Tensor], weight_decay: float) -> None:
        parameters = list(parameters)
        super().__init__(parameters, weight_decay=weight_decay, fused=not parameters[0].is_meta)

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        (group,) = self.param_groups
        for weight in group["params"]:
            if weight.grad is None or weight.ndim < 2 or min(weight.flatten(1).shape) < _NARROWEST:
                continue
            state = self.state[weight]
            if not state:
                # AdamW looks for a step count in every state that it loads.
                state.update(step=weight.new_zeros(()), momentum=torch.zeros_like(weight))
            state["momentum"].lerp_(weight.grad, 1 - _MOMENTUM)
            update = _orthogonalised(weight.grad.lerp(state["momentum"], _MOMENTUM).flatten(1))
            # Scaled to the typical size of an AdamW update, so that one learning rate serves both.
            rate = group["lr"] * 0.2 * max(update.shape) ** 0.5
            weight.mul_(1 - group["lr"] * group["weight_decay"])
            weight.sub_(update.reshape(weight.shape), alpha=rate)
            weight.grad = None
        return super().step(closure)


OPTIMIZERS: dict[str, Callable[..., torch.optim.Optimizer]] = {
    "muon": MuonAdamW,
    "adamw": torch.optim.AdamW,
    "sgd": partial(torch.optim.SGD, momentum=0.9),
}

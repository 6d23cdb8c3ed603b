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
from torch.optim.optimizer import ParamsT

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
    """The optimizer that suits these layers: Muon for weight matrices, and AdamW for the rest.

    One learning rate serves both. A step clears the gradients of the matrices.
    """

    def __init__(
        self, parameters: ParamsT, lr: float = 0.02, *, weight_decay: float = 0.05
    ) -> None:
        given: list[Any] = list(parameters)
        is_meta = any(isinstance(one, Tensor) and one.is_meta for one in given)
        super().__init__(given, lr, weight_decay=weight_decay, fused=not is_meta)

    def step(self, closure: Any = None) -> Any:
        loss = None if closure is None else torch.enable_grad()(closure)()
        for group in self.param_groups:
            self._step_matrices(group)
        super().step()
        return loss

    @torch.no_grad()
    def _step_matrices(self, group: dict[str, Any]) -> None:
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


def _adamw(parameters: Iterable[Tensor], *, weight_decay: float) -> torch.optim.AdamW:
    given = list(parameters)
    return torch.optim.AdamW(given, weight_decay=weight_decay, fused=given[0].is_cuda or None)


OPTIMIZERS: dict[str, Callable[..., torch.optim.Optimizer]] = {
    "muon": MuonAdamW,
    "adamw": _adamw,
    "sgd": partial(torch.optim.SGD, momentum=0.9),
}

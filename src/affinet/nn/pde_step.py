"""One Euler step of a learned PDE whose right-hand side is a function of invariants."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from affinet.geometry.groups import Group
from affinet.nn._arguments import Activation, make_activation, positive_int
from affinet.nn.invar_layer import InvarLayer


class _NormedActivation(nn.Module):
    def __init__(self, channels: int, activation: Activation) -> None:
        super().__init__()
        self.norm = nn.BatchNorm2d(channels)
        self.function = make_activation(activation)

    def forward(self, x: Tensor) -> Tensor:
        return self.function(self.norm(x))


class PDEStep(nn.Module):
    """``u + step * f(I(u))``, with ``f`` a two-layer pointwise network (Li et al., CVPR 2024).

    It is equivariant as :class:`InvarLayer` is. With batch norm that holds in eval mode, since a
    zoom changes a batch's statistics.

    Args:
        channels: Scalar channels, in and out.
        group: As for :class:`InvarLayer`.
        hidden: Width inside ``f``; ``channels`` if ``None``.
        step: The starting value of the learned time step.
        batch_norm: Normalise after each of the two 1 x 1 convolutions.
        options: For :class:`InvarLayer`, such as ``sigma``, ``stencils`` or ``backend``.

    Example:
        >>> PDEStep(4, "similarity", step=0.1)(torch.rand(2, 4, 9, 9)).shape
        torch.Size([2, 4, 9, 9])
    """

    def __init__(
        self,
        channels: int,
        group: str | Group = "affine",
        *,
        hidden: int | None = None,
        step: float = 1.0,
        batch_norm: bool = True,
        activation: Activation = "relu",
        **options: Any,
    ) -> None:
        super().__init__()
        if not math.isfinite(step):
            raise ValueError(f"step must be a finite number, got {step}")
        self.in_channels = self.out_channels = channels = positive_int("channels", channels)
        hidden = channels if hidden is None else positive_int("hidden", hidden)
        inner = _NormedActivation(hidden, activation) if batch_norm else activation
        self.layer = InvarLayer(
            channels, channels, group, stride=1, hidden=hidden, activation=inner, **options
        )
        self.group = self.layer.group
        self.norm = nn.BatchNorm2d(channels) if batch_norm else nn.Identity()
        self.step = nn.Parameter(torch.tensor(float(step)))

    def forward(self, x: Tensor) -> Tensor:
        change = self.norm(self.layer(x))
        return x + self.step * change

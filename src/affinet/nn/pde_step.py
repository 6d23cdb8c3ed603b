"""One Euler step of a learned PDE whose right-hand side is a function of invariants."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from affinet.geometry.groups import Group
from affinet.kernels.dispatch import can_fuse_step, fused_steps
from affinet.nn._arguments import Activation, channel_count, make_activation
from affinet.nn._fusing import is_plain, is_plain_1x1, is_plain_norm, track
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

    It is equivariant as :class:`InvarLayer` is. With batch norm that holds in eval mode, since
    scaling changes a batch's statistics. With batch norm and ReLU, a kernel runs the whole step.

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
        self.in_channels = self.out_channels = channels = channel_count("channels", channels)
        hidden = channels if hidden is None else channel_count("hidden", hidden)
        inner = _NormedActivation(hidden, activation) if batch_norm else activation
        self.layer = InvarLayer(
            channels, channels, group, stride=1, hidden=hidden, activation=inner, **options
        )
        self.group = self.layer.group
        self.norm = nn.BatchNorm2d(channels) if batch_norm else nn.Identity()
        self.step = nn.Parameter(torch.tensor(float(step)))

    def forward(self, x: Tensor) -> Tensor:
        if _fuses(self, x):
            return _run_fused([self], x, rectify=False)
        change = self.norm(self.layer(x))
        return x + self.step * change


def evolve(x: Tensor, steps: Sequence[Any], activation: Callable[[Tensor], Tensor]) -> Tensor:
    """Take the steps, each followed by the activation; on a kernel, all in one call."""
    fused = is_plain(activation, nn.ReLU) and all(
        is_plain(step, PDEStep) and _fuses(step, x) and _settings(step) == _settings(steps[0])
        for step in steps
    )
    # One call keeps every step's output until it ends, which only a backward pass needs.
    if fused and steps and torch.is_grad_enabled():
        return _run_fused(steps, x, rectify=True)
    for step in steps:
        x = _run_fused([step], x, rectify=True) if fused else activation(step(x))
    return x


def _settings(step: Any) -> tuple:
    derivatives = step.layer.derivatives
    return step.layer.table.name, derivatives.kernel_sigma, derivatives.padding, step.norm.training


def _fuses(step: Any, x: Tensor) -> bool:
    layer = step.layer
    if not is_plain(layer, InvarLayer) or not is_plain(layer.activation, _NormedActivation):
        return False
    layer._check(x, step.in_channels, "InvarLayer")
    return (
        is_plain_1x1(layer.first)
        and is_plain_1x1(layer.second)
        and is_plain(layer.activation.function, nn.ReLU)
        and is_plain_norm(layer.activation.norm)
        and is_plain_norm(step.norm)
        and layer.activation.norm.training == step.norm.training
        and can_fuse_step(x, layer.table, layer.derivatives)
        and x.numel() > step.in_channels
    )


def _run_fused(steps: Sequence[Any], x: Tensor, rectify: bool) -> Tensor:
    weights, norms = [], []
    for step in steps:
        layer = step.layer
        for conv, norm in ((layer.first, layer.activation.norm), (layer.second, step.norm)):
            weight, bias = conv.weight.flatten(1), conv.bias
            bias = weight.new_zeros(weight.shape[0]) if bias is None else bias
            weights += [weight, bias, norm.weight, norm.bias]
            norms.append(norm)
        weights.append(step.step)
    running = [torch.stack([norm.running_mean, norm.running_var]) for norm in norms]
    epsilons, training = [norm.eps for norm in norms], norms[0].training
    out, used = fused_steps(
        x, layer.table, layer.derivatives, weights, running, epsilons, training, rectify
    )
    if training:
        for norm, statistics in zip(norms, used, strict=True):
            track(norm, statistics, x.numel() // x.shape[1])
    return out

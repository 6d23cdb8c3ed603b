"""A ResNet's basic blocks on the CPU kernel, with their batch norms, skips and ReLUs."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from affinet.kernels.dispatch import can_fuse_step, fused_steps
from affinet.nn._fusing import is_plain, is_plain_1x1, is_plain_norm, track
from affinet.nn.invar_layer import InvarLayer


def _halves(blocks: Sequence[Any]) -> list[tuple[Any, Any]]:
    return [half for one in blocks for half in ((one.conv1, one.bn1), (one.conv2, one.bn2))]


def _settings(layer: InvarLayer, norm: nn.Module) -> tuple:
    sizes = layer.stride, layer.in_channels, layer.out_channels
    return layer.table.name, layer.derivatives, norm.training, sizes


def can_fuse(blocks: Sequence[Any], x: Tensor) -> bool:
    """Whether these blocks are alike, keep the input's shape, and hold nothing but plain parts."""
    halves = _halves(blocks)
    plain = all(is_plain(block.activation, nn.ReLU) for block in blocks) and all(
        is_plain(layer, InvarLayer)
        and is_plain(layer.activation, nn.ReLU)
        and is_plain_1x1(layer.first)
        and is_plain_1x1(layer.second)
        and is_plain_norm(norm)
        for layer, norm in halves
    )
    if not halves or not plain or x.numel() <= x.shape[1]:
        return False
    layer, norm = halves[0]
    wanted = (*_settings(layer, norm)[:-1], (1, x.shape[1], x.shape[1]))
    alike = all(_settings(*half) == wanted for half in halves)
    return alike and can_fuse_step(x, layer.table, layer.derivatives)


def run_fused(blocks: Sequence[Any], x: Tensor) -> Tensor:
    weights, running, epsilons = [], [], []
    halves, one = _halves(blocks), x.new_ones(())
    for layer, norm in halves:
        w1, w2 = layer.first.weight.flatten(1), layer.second.weight.flatten(1)
        zeros, ones = x.new_zeros(w1.shape[0]), x.new_ones(w1.shape[0])
        b1 = zeros if layer.first.bias is None else layer.first.bias
        b2 = x.new_zeros(w2.shape[0]) if layer.second.bias is None else layer.second.bias
        weights += [w1, b1, ones, zeros, w2, b2, norm.weight, norm.bias, one]
        running += [torch.stack([zeros, ones]), torch.stack([norm.running_mean, norm.running_var])]
        epsilons += [0.0, norm.eps]
    settings = epsilons, norm.training, True, True
    out, used = fused_steps(x, layer.table, layer.derivatives, weights, running, *settings)
    if norm.training:
        for (_, norm), statistics in zip(halves, used[1::2], strict=True):
            track(norm, statistics, x.numel() // x.shape[1])
    return out

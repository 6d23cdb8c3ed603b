"""Local normalisation: every divisor comes from the channels of one pixel."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from affinet.invariants.local_tables import LocalTable

Norm = Callable[[Tensor], Tensor]
"""The size of ``(B, C, H, W)`` values: one for each sample, or one for each pixel."""


def inverse_root(table: LocalTable, symbols: Mapping[str, Tensor]) -> Tensor:
    """The table's measure to the power -1/4, ``(B, 1, H, W)``."""
    terms = zip(table.terms.evaluate(symbols), table.paired_terms, strict=True)
    sums = [(term[:, :-1] if paired else term).sum(1, keepdim=True) for term, paired in terms]
    measure = sum(sums[1:], sums[0]) / symbols["u"].shape[1] + table.measure.floor
    return measure.sqrt().rsqrt()


def root_mean_square(values: Tensor, floor: float = 1e-6) -> Tensor:
    """Over each pixel's channels. The floor is what a vanishing field is divided by."""
    return (values.square().mean(1, keepdim=True) + floor**2).sqrt()


def unit_norm(values: Tensor) -> Tensor:
    """The norm for values that have no weight to cancel."""
    return torch.ones_like(values[:, :1])

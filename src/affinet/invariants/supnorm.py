"""SupNorm: dividing relative invariants by their largest magnitude makes them invariant."""

from collections.abc import Mapping

import torch
from torch import Tensor

from affinet.invariants.tables import NEGLIGIBLE, Pool


def sup_norm(values: Tensor) -> Tensor:
    """Each sample's largest magnitude, ``(B, 1, 1, 1)``. Tied maxima share the gradient."""
    if values.shape[1] == 0:
        return values.new_zeros(values.shape[0], 1, 1, 1)
    return values.abs().amax((1, 2, 3), keepdim=True)


def norm_power(norm: Tensor, exponent: float) -> Tensor:
    """``norm ** exponent``, and 0 with a zero gradient where the norm is zero."""
    vanishes = norm <= NEGLIGIBLE
    return torch.where(vanishes, 0.0, torch.where(vanishes, 1.0, norm) ** exponent)


def divide(values: Tensor, norm: Tensor) -> Tensor:
    """``values / norm``, and 0 where the norm is zero. An added epsilon is not equivariant."""
    return values / torch.where(norm <= NEGLIGIBLE, torch.inf, norm)


def divisor(pool: Pool, norms: Mapping[str, Tensor]) -> Tensor:
    """The pool's norm, floored so that rounding noise in a vanishing pool is not blown up to 1."""
    if not pool.reference:
        return norms[pool.name]
    floor = pool.floor * norm_power(norms[pool.reference[0][0]], pool.reference[0][1])
    for name, exponent in pool.reference[1:]:
        floor = floor * norm_power(norms[name], exponent)
    return (
        torch.where(floor > norms[pool.name], floor, norms[pool.name]) if pool.measured else floor
    )


def unit_peak(images: Tensor) -> Tensor:
    """Scale each sample to a peak of 1, so that cubes neither overflow nor vanish.

    Only for results of degree 0: they ignore the factor, so it needs no gradient.
    """
    peak = sup_norm(images.detach())
    return images / torch.where(peak < torch.finfo(peak.dtype).tiny, torch.inf, peak)

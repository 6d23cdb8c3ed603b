"""Moving frames (Li et al., ICLR 2025, Theorems 9 and 10).

Fix as many coordinates of a jet as the group has parameters. The one element ``alpha`` that takes
the jet there obeys ``alpha(g . jet) = alpha(jet) @ inverse(g)``.
"""

import torch
from torch import Tensor

from affinet.geometry.groups import GeneratedGroup, Group
from affinet.geometry.matrices import eye_like, matrix2
from affinet.invariants.jets import Jet


def _cross_section(jet: Jet, group: Group) -> tuple[Tensor, Tensor]:
    """``alpha``, and where the group acts freely. Elsewhere it is finite but meaningless."""
    _, x, y, xx, xy, yy = jet
    ht_x, ht_y = y * xx - x * xy, y * xy - x * yy
    one, zero = torch.ones_like(x), torch.zeros_like(x)
    pivot = x if group.name == "shear" else y * ht_x - x * ht_y if group.shears else x * x + y * y
    free = pivot.abs() > torch.finfo(pivot.dtype).tiny
    pivot = torch.where(free, pivot, one)
    side = one
    if group.reflections:
        side = (ht_x if group.name == "shear" else x * ht_x + y * ht_y).sign()
        free = free & (side != 0)
    if group.name == "shear":
        return matrix2(one, y / pivot, zero, side), free
    if group.name == "scale":
        return matrix2(pivot.sqrt(), zero, zero, pivot.sqrt()), free
    if group.shears:
        size = pivot.sign() * pivot.abs().sqrt() if group.scales else pivot
        return matrix2(ht_x / size, ht_y / size, x, y), free
    if not group.scales:
        x, y = x / pivot.sqrt(), y / pivot.sqrt()
    return matrix2(side * y, -side * x, x, y), free


def moving_frame_of(jet: Jet, group: Group) -> tuple[Tensor, Tensor]:
    """``alpha`` as ``(..., 2, 2)``, the identity where there is none; and where there is one."""
    if isinstance(group, GeneratedGroup):
        raise ValueError(
            f"no cross-section is known for the group {group}; symbolic_frame gives its "
            "equivariant matrix directly"
        )
    if group.reflections and group.shears and group.rotates:
        raise ValueError(
            f"the group {group} has no moving frame of second order: some reflection fixes each "
            "jet of one channel, so it does not act freely"
        )
    alpha, free = _cross_section(jet, group)
    return torch.where(free[..., None, None], alpha, eye_like(alpha)), free

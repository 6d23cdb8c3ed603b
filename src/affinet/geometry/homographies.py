"""Batched algebra of 3 x 3 matrices that may have perspective.

A matrix takes (x, y, 1) to (u, v, w), which stands for the point (u / w, v / w). The line where
``w`` is 0 is its horizon. Every function gives the affine result, to the bit, where ``w`` is 1.
"""

import torch
from torch import Tensor

from affinet.geometry.devices import is_eager_cpu
from affinet.geometry.matrices import apply

_LEAST_DIVISOR = 1e-12


def is_surely_affine(m: Tensor) -> bool:
    """Whether the division may be skipped. Values are read only where that costs no wait."""
    if not is_eager_cpu(m) or (m.requires_grad and torch.is_grad_enabled()):
        return False
    return bool((m[..., 2, :] == m.new_tensor([0, 0, 1])).all())


def check_not_transposed(m: Tensor) -> None:
    """Refuse an affine matrix whose shift lies in its last row. No camera gives such a map."""
    if is_eager_cpu(m):
        m = m.detach().reshape(-1, 3, 3)
        wrong = (m[:, :, 2] == m.new_tensor([0, 0, 1])).all(1) & (m[:, 2, :2].abs() > 0.5).any(1)
        if wrong.any():
            raise ValueError(
                f"a matrix has its shift in the last column, but this one ends in the row "
                f"{m[wrong][0, 2].tolist()}; is it transposed?"
            )


def _cofactors(m: Tensor) -> Tensor:
    rows, others = m.roll(2, -2), m.roll(1, -2)
    return rows.roll(2, -1) * others.roll(1, -1) - rows.roll(1, -1) * others.roll(2, -1)


def det3(m: Tensor) -> Tensor:
    return (m[..., 2, :] * _cofactors(m)[..., 2, :]).sum(-1)


def invert(m: Tensor) -> Tensor:
    cofactors = _cofactors(m)
    determinant = (m[..., 2, :] * cofactors[..., 2, :]).sum(-1)
    return cofactors.transpose(-2, -1) / determinant[..., None, None]


def nonzero(w: Tensor) -> Tensor:
    """A point on the horizon lands very far away, and not at NaN."""
    return torch.where(w.abs() < _LEAST_DIVISOR, _LEAST_DIVISOR, w)


def homogeneous(m: Tensor, points: Tensor) -> Tensor:
    """``(..., 3, 3)`` times ``(..., 2)`` points, before the division: ``(..., 3)``."""
    return apply(m[..., :2], points) + m[..., 2]


def map_point(m: Tensor, points: Tensor) -> Tensor:
    """Map ``(..., 2)`` points, each through its own ``(..., 3, 3)`` matrix."""
    mapped = homogeneous(m, points)
    return mapped[..., :2] / nonzero(mapped[..., 2:])


def jacobian(m: Tensor, points: Tensor) -> Tensor:
    """The ``(..., 2, 2)`` linear maps that the matrices apply around ``(..., 2)`` points."""
    mapped = homogeneous(m, points)
    w = nonzero(mapped[..., 2:])
    return (m[..., :2, :2] - (mapped[..., :2] / w)[..., None] * m[..., 2:, :2]) / w[..., None]


def project_near_side(m: Tensor, points: Tensor, inside: Tensor, least: float) -> Tensor:
    """Map the ``(..., N, 2)`` corners of a convex region, which may reach past the horizon.

    Args:
        inside: ``(..., 2)``, a point of the region on the side that counts.
        least: A corner is first moved towards that point, until its ``w`` is at least this share
            of the point's.
    """
    m, inside = m.unsqueeze(-3), inside.unsqueeze(-2)
    share = homogeneous(m, points)[..., 2:] / nonzero(homogeneous(m, inside)[..., 2:])
    pull = (least - share).clamp_min(0) / (1 - share).clamp_min(1 - least)
    return map_point(m, points + pull * (inside - points))

"""Batched 2 x 2 and affine 3 x 3 algebra, written out.

ONNX has no inverse or SVD, and autocast or TF32 would run ``@`` with 10 bits of mantissa or fewer,
which rounds a coordinate of 1,000 to half a pixel.
"""

import torch
from torch import Tensor

from affinet.geometry.devices import is_eager_cpu


def matrix2(a: Tensor, b: Tensor, c: Tensor, d: Tensor) -> Tensor:
    """Stack entries of shape ``(...)`` into ``[[a, b], [c, d]]``, ``(..., 2, 2)``."""
    return torch.stack([torch.stack([a, b], -1), torch.stack([c, d], -1)], -2)


def entries(m: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The upper left 2 x 2 block, row by row."""
    return m[..., 0, 0], m[..., 0, 1], m[..., 1, 0], m[..., 1, 1]


def check_affine(m: Tensor) -> None:
    """Refuse 3 x 3 matrices that are not affine, where looking costs no wait for a device."""
    if m.shape[-2] == 3 and is_eager_cpu(m):
        last_rows = m.detach()[..., 2, :].reshape(-1, 3)
        wrong = ((last_rows - last_rows.new_tensor([0, 0, 1])).abs() > 1e-5).any(-1)
        if wrong.any():
            raise ValueError(
                f"an affine matrix ends in the row (0, 0, 1), got {last_rows[wrong][0].tolist()}; "
                "is it transposed, or a perspective map?"
            )


def linear_part(m: Tensor) -> Tensor:
    """The 2 x 2 block of a user's linear or affine matrices."""
    if m.shape[-2:] not in ((2, 2), (2, 3), (3, 3)):
        raise ValueError(f"expected (..., 2, 2) or (..., 3, 3) matrices, got {tuple(m.shape)}")
    check_affine(m)
    return m[..., :2, :2]


def eye_like(m: Tensor) -> Tensor:
    return torch.eye(m.shape[-1], dtype=m.dtype, device=m.device).expand_as(m)


def det2(m: Tensor) -> Tensor:
    a, b, c, d = entries(m)
    return a * d - b * c


def adjugate2(m: Tensor) -> Tensor:
    a, b, c, d = entries(m)
    return matrix2(d, -b, -c, a)


def inverse2(m: Tensor) -> Tensor:
    return adjugate2(m) / det2(m)[..., None, None]


def inverse_root2(covariance: Tensor) -> Tensor:
    """The symmetric matrix that takes a ``(B, 2, 2)`` covariance to the identity."""
    area = det2(covariance).clamp_min(1e-4).sqrt()[:, None, None]
    trace = (covariance[:, 0, 0] + covariance[:, 1, 1])[:, None, None]
    root = covariance + area * eye_like(covariance)
    return adjugate2(root) / (area * (trace + 2 * area).sqrt())


def multiply(left: Tensor, right: Tensor) -> Tensor:
    """``left @ right`` at full precision, whatever autocast and TF32 say."""
    return (left.unsqueeze(-1) * right.unsqueeze(-3)).sum(-2)


def apply(m: Tensor, vectors: Tensor) -> Tensor:
    """``(..., 2, 2)`` times ``(..., 2)``."""
    return (m * vectors.unsqueeze(-2)).sum(-1)


def distances(points: Tensor, others: Tensor) -> Tensor:
    """``torch.cdist`` for a few points, without the matrix product that it may use."""
    return (points.unsqueeze(-2) - others.unsqueeze(-3)).square().sum(-1).sqrt()


def affine(linear: Tensor, shift: Tensor) -> Tensor:
    """The ``(..., 3, 3)`` matrix of ``x -> linear @ x + shift``."""
    top = torch.cat([linear, shift.unsqueeze(-1)], -1)
    zero = torch.zeros_like(top[..., :1, :])
    return torch.cat([top, torch.cat([zero[..., :2], zero[..., 2:] + 1], -1)], -2)


def invert_affine(m: Tensor) -> Tensor:
    linear = inverse2(m)
    return affine(linear, -apply(linear, m[..., :2, 2]))


def rotation(radians: Tensor) -> Tensor:
    """Rotate x towards y: clockwise on screen, since y points down."""
    cos, sin = radians.cos(), radians.sin()
    return matrix2(cos, -sin, sin, cos)


def polar_angle(m: Tensor) -> Tensor:
    """Radians of the :func:`rotation` nearest to a matrix of positive determinant."""
    a, b, c, d = entries(m)
    return torch.atan2(c - b, a + d)

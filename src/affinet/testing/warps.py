"""The warps that equivariance is measured under."""

from collections.abc import Sequence

import torch
from torch import Tensor

from affinet.geometry.groups import NAMES, Group, as_group
from affinet.geometry.matrices import det2, matrix2, rotation

Matrix = Tensor | Sequence[Sequence[float]]


def as_matrix(matrix: Matrix) -> Tensor:
    """An invertible 2 x 2 matrix, in float64 on the CPU."""
    linear = torch.as_tensor(matrix, dtype=torch.float64, device="cpu").detach()
    if linear.shape != (2, 2):
        raise ValueError(
            f"matrix must be 2 x 2, a warp about the image's centre, but has shape "
            f"{tuple(linear.shape)}; give a translation as shift=(x, y)"
        )
    if not (linear.isfinite().all() and det2(linear) != 0):
        raise ValueError(f"matrix must be finite and invertible, got {linear.tolist()}")
    return linear


def warp_matrix(angle: float = 0.0, scale: float = 1.0, shear: float = 0.0) -> Tensor:
    """Shear by ``x += shear * y``, rotate by ``angle`` degrees clockwise on screen, then scale.

    Example:
        >>> warp_matrix(scale=2, shear=0.5).tolist()
        [[2.0, 1.0], [0.0, 2.0]]
    """
    one, zero, slant, turn = torch.tensor([1, 0, shear, angle], dtype=torch.float64)
    return scale * rotation(turn.deg2rad()) @ matrix2(one, slant, zero, one)


def probe_warps(group: str | Group) -> dict[str, Tensor]:
    """One warp for each way the group moves an image. None of them maps the grid to itself.

    A group made from generators gets four seeded samples.
    """
    group = as_group(group)
    if group.name not in NAMES:
        drawn = group.sample(4, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
        return {f"sample {index}": matrix for index, matrix in enumerate(drawn)}
    warps = {}
    if group.rotates:
        warps["turn 30"] = warp_matrix(angle=30)
    if group.scales:
        warps["zoom 1.25"] = warp_matrix(scale=1.25)
    if group.shears:
        warps["shear 0.4"] = warp_matrix(shear=0.4)
    if group.reflections:
        slanted = warp_matrix(angle=50) if group.rotates else warp_matrix(shear=-0.3)
        warps["mirror"] = slanted * torch.tensor([1.0, -1.0])
    return warps

"""Random poses, drawn as torchvision's RandomAffine draws them."""

import math
from dataclasses import dataclass
from numbers import Integral

import torch
from torch import Tensor

from affinet.geometry.groups import Group
from affinet.geometry.matrices import det2, entries, matrix2, multiply, polar_angle, rotation


def pose_matrix(angle: Tensor, scale: Tensor, shear_x: Tensor, shear_y: Tensor) -> Tensor:
    """Shear along x, then along y, then rotate clockwise and scale. Angles are in degrees."""
    p, q = shear_x.deg2rad().tan(), shear_y.deg2rad().tan()
    sheared = matrix2(torch.ones_like(p), -p, -q, 1 + p * q)
    return scale[..., None, None] * multiply(rotation(angle.deg2rad()), sheared)


def rotation_degrees(poses: Tensor) -> Tensor:
    """Return each map's clockwise rotation on screen, after undoing any left-right reflection."""
    a, b, c, d = entries(poses)
    mirror = torch.where(det2(poses) < 0, -1.0, 1.0)
    return polar_angle(matrix2(mirror * a, mirror * b, c, d)) * (180 / math.pi)


def check_symmetry(symmetry: int, group: Group) -> int:
    if isinstance(symmetry, bool) or not isinstance(symmetry, Integral) or not 1 <= symmetry <= 360:
        raise ValueError(f"symmetry must be a whole number from 1 to 360, got {symmetry!r}")
    if symmetry > 1 and not group.rotates:
        raise ValueError(f"symmetry above 1 needs rotations, but the group {group} has none")
    return int(symmetry)


def symmetry_correction(poses: Tensor, symmetry: int) -> Tensor:
    """Return the rotation by a multiple of ``360 / symmetry`` that minimises each map's angle."""
    step, poses = 360 / symmetry, poses.detach()
    excess = (rotation_degrees(poses) / step).round() * math.radians(step)
    return rotation(torch.where(det2(poses) < 0, excess, -excess))


def reduce_by_symmetry(poses: Tensor, symmetry: int) -> Tensor:
    return poses if symmetry == 1 else multiply(symmetry_correction(poses, symmetry), poses)


@dataclass(frozen=True)
class PoseRanges:
    """Independent uniform ranges of pose. The defaults are the GL+(2) ranges of Li et al., 2025.

    Args:
        angle: Largest rotation either way, in degrees.
        scale: Smallest and largest scale factor.
        shear: Largest shear angle either way, on each axis, in degrees.
        shift: Largest shift either way, on each axis, as a share of the image's shorter side.
    """

    angle: float = 180.0
    scale: tuple[float, float] = (0.8, 1.2)
    shear: float = 10.0
    shift: float = 0.0

    def __post_init__(self) -> None:
        object.__setattr__(self, "scale", tuple(self.scale))
        if not 0 <= self.angle <= 180:
            raise ValueError(f"angle must be from 0 to 180 degrees, got {self.angle}")
        if len(self.scale) != 2 or not 0 < self.scale[0] <= self.scale[1] < math.inf:
            raise ValueError(f"scale must be (smallest, largest), both above 0, got {self.scale}")
        if not 0 <= self.shear <= 60:
            raise ValueError(f"shear must be from 0 to 60 degrees, got {self.shear}")
        if not 0 <= self.shift < 0.5:
            raise ValueError(f"shift must be a share of the side below 0.5, got {self.shift}")

    def sample(
        self,
        count: int,
        group: Group | None = None,
        generator: torch.Generator | None = None,
        device: torch.device | None = None,
    ) -> Tensor:
        """Draw ``(count, 2, 2)`` linear maps, leaving out whatever ``group`` lacks."""
        group = group or Group("affine")
        draws = torch.rand(5, count, generator=generator, device=device)
        angle, scaling, shear_x, shear_y, mirror = 2 * draws - 1
        low, high = self.scale if group.scales else (1.0, 1.0)
        poses = pose_matrix(
            angle * self.angle * group.rotates,
            low + (high - low) * (scaling + 1) / 2,
            shear_x * self.shear * group.shears,
            shear_y * self.shear * (group.shears and group.rotates),
        )
        if group.reflections:
            poses[:, :, 1] *= torch.where(mirror < 0, -1.0, 1.0)[:, None]
        return poses

    def stretch_limits(self, group: Group | None = None) -> tuple[float, float]:
        """Return the smallest and largest factor by which any of these poses scales a length."""
        group = group or Group("affine")
        p = math.tan(math.radians(self.shear)) * group.shears
        q = p * group.rotates
        # For a determinant of 1, the squared entries add up to most ** 2 + most ** -2.
        most = math.exp(math.acosh((1 + p * p + q * q + (1 + p * q) ** 2) / 2) / 2)
        low, high = self.scale if group.scales else (1.0, 1.0)
        return low / most, high * most

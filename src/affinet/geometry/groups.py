"""The groups of linear maps that layers commute with. Each includes all translations."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from affinet.geometry.matrices import det2, entries, matrix2, rotation

NAMES = ("affine", "equiaffine", "similarity", "rotation", "scale", "shear")
_ALIASES = {"rotation-scale": "similarity"}


@dataclass(frozen=True)
class Group:
    """A named subgroup of the affine group.

    Args:
        name: ``affine`` (det > 0), ``equiaffine`` (det = 1), ``similarity`` (also called
            ``rotation-scale``), ``rotation``, ``scale`` or ``shear`` (x += k y).
        reflections: Add the mirror y -> -y, and so every mirror if the group can rotate.
    """

    name: str
    reflections: bool = False

    def __post_init__(self) -> None:
        if self.name not in (*NAMES, *_ALIASES):
            raise ValueError(f"unknown group {self.name!r}; expected one of {', '.join(NAMES)}")
        object.__setattr__(self, "name", _ALIASES.get(self.name, self.name))
        if self.name == "scale" and self.reflections:
            raise ValueError(
                "the scale group has no reflections, since it singles out no mirror line; "
                'for zooms and mirrors use group="similarity" with reflections=True'
            )

    def __str__(self) -> str:
        return f"{self.name} with reflections" if self.reflections else self.name

    @property
    def rotates(self) -> bool:
        return self.name in ("affine", "equiaffine", "similarity", "rotation")

    @property
    def scales(self) -> bool:
        return self.name in ("affine", "similarity", "scale")

    @property
    def shears(self) -> bool:
        return self.name in ("affine", "equiaffine", "shear")

    def sample(
        self,
        *shape: int,
        generator: torch.Generator | None = None,
        dtype: torch.dtype = torch.float32,
    ) -> Tensor:
        """Draw well-conditioned elements, ``(*shape, 2, 2)``; half are mirrored if they may be."""
        angle, zoom, stretch, shear, mirror = (
            2 * torch.rand(5, *shape, generator=generator, dtype=dtype) - 1
        )
        size = (0.5 * zoom * self.scales).exp()
        stretch = (0.4 * stretch * (self.shears and self.rotates)).exp()
        height = (mirror.sign() if self.reflections else 1) / stretch
        upper = matrix2(stretch, 0.7 * shear * self.shears, torch.zeros_like(shear), height)
        return size[..., None, None] * rotation(math.pi * angle * self.rotates) @ upper

    def project(self, poses: Tensor) -> Tensor:
        """Move ``(..., 2, 2)`` poses, whose rows are covectors, into the group.

        The map commutes with the group: ``project(P @ A) == project(P) @ A`` for ``A`` in it.
        Polar projection and clamping do not. A singular pose may come back non-finite.
        """
        a, b, c, d = entries(poses)
        det = det2(poses)
        one, zero = torch.ones_like(det), torch.zeros_like(det)
        sign = torch.where(det < 0, -one, one)
        handedness = sign if self.reflections else one
        if self.name == "scale":
            size = ((a * a + b * b + c * c + d * d) / 2).sqrt()
            return matrix2(size, zero, zero, size)
        if self.name == "shear":
            return matrix2(one, b / a, zero, handedness)
        if self.shears:
            flip = sign * handedness
            poses = matrix2(flip * a, flip * b, c, d)
        else:
            # The mean of what each row says, so a pose near the group stays near itself.
            cos, sin = (handedness * a + d) / 2, (c - handedness * b) / 2
            poses = matrix2(handedness * cos, -handedness * sin, sin, cos)
        return poses if self.scales else poses / det2(poses).abs().sqrt()[..., None, None]


def as_group(group: str | Group, reflections: bool = False) -> Group:
    """Read the ``group`` and ``reflections`` arguments that layers and tasks take."""
    if isinstance(group, Group):
        return Group(group.name, True) if reflections and not group.reflections else group
    return Group(group, reflections)


GROUPS = (
    *(Group(name) for name in NAMES),
    *(Group(name, reflections=True) for name in NAMES if name != "scale"),
)

"""Limits on the correction that a canonicalizer makes."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from affinet.canonical.options import LIMITS
from affinet.geometry.matrices import det2, linear_part
from affinet.geometry.poses import rotation_degrees


@dataclass(frozen=True)
class Limits:
    """An image whose pose lies beyond any of these is left alone. ``None`` is no limit.

    Args:
        angle: Largest rotation either way, in degrees.
        zoom: Largest change of scale, up or down, as a factor.
        shear: Largest distortion, as the angle in degrees of a shear that distorts as much.

    Example:
        >>> quarter_turn = torch.tensor([[0.0, -3.0], [3.0, 0.0]])
        >>> [limits.allow(quarter_turn).item() for limits in (Limits(angle=100), Limits(zoom=2))]
        [True, False]
    """

    angle: float | None = None
    zoom: float | None = None
    shear: float | None = None

    def __post_init__(self) -> None:
        for name, option in LIMITS.items():
            if (value := getattr(self, name)) is not None:
                option.checked(f"the limit on {name}", value)

    def allow(self, poses: Tensor) -> Tensor:
        """Whether each of the ``(..., 2, 2)`` maps lies within the limits."""
        poses = linear_part(poses)
        area, slack = det2(poses).abs(), 1e-4
        allowed = area > 0
        if self.angle is not None:
            allowed = allowed & (rotation_degrees(poses).abs() <= self.angle + slack)
        if self.zoom is not None:
            allowed = allowed & (area.log().abs() <= 2 * math.log(self.zoom) + slack)
        if self.shear is not None:
            # A shear by k has squared entries that add up to 2 + k^2, at any rotation.
            most = 2 + math.tan(math.radians(self.shear)) ** 2 + slack
            allowed = allowed & (torch.square(poses).sum((-2, -1)) <= most * area)
        return allowed


class LimitsOrNone:
    """The declaration of the ``limits`` option."""

    def checked(self, name: str, value: Any) -> Limits | None:
        if not isinstance(value, Limits | None):
            raise TypeError(f"{name} must be a Limits, as affinet.Limits(angle=30), got {value!r}")
        return value

"""The moment frame: an equivariant coordinate system that normalises an object's moments."""

import warnings
from typing import NamedTuple

import torch
from torch import Tensor

from affinet.geometry.devices import is_traced
from affinet.geometry.foreground import Foreground, are_isolated, foreground_moments, third_moment
from affinet.geometry.groups import NAMES, Group
from affinet.geometry.matrices import det2, entries, eye_like, inverse_root2, matrix2, multiply
from affinet.geometry.warp import between, centre_of
from affinet.kernels.reference import is_transformed
from affinet.nn._arguments import positive_int

SPREAD = 0.2
"""The foreground's default standard deviation, as a share of the side. A digit just fits."""
_LARGEST_SIDE = 2048


class Frame(NamedTuple):
    matrix: Tensor
    """``(B, 3, 3)``, from the image's pixels to the frame's."""
    log_size: Tensor
    """``(B,)``: the logarithm of the object's size, which only scaling changes."""

    def with_size(self, maps: Tensor) -> Tensor:
        """Append a constant map of the object's size, which the frame has normalised away."""
        size = self.log_size.to(maps.dtype)[:, None, None, None]
        return torch.cat([maps, size.expand(-1, 1, *maps.shape[2:])], 1)


def check_frame(group: Group, side: int, spread: float) -> None:
    if group.name not in NAMES:
        raise ValueError(
            f"moments set a frame for the groups {', '.join(NAMES)}, but none for one made from "
            "generators; use a named group that contains it"
        )
    if not 4 <= positive_int("side", side) <= _LARGEST_SIDE:
        raise ValueError(f"side must be from 4 to {_LARGEST_SIDE:,} pixels, got {side}")
    if not 0 < spread < side:
        raise ValueError(f"spread must be above 0 and under side, {side}, got {spread}")


class ClutterCheck:
    """Warns once if a network's moment frame is applied to images that are not of one object."""

    # Each look costs a wait on a GPU, so after the first calls it looks at one in so many.
    _INTERVAL = 16

    def __init__(self, advice: str) -> None:
        self.advice, self.calls, self.warned = advice, 0, False

    def __call__(self, scalars: Tensor) -> None:
        if is_traced() or is_transformed() or scalars.is_meta or self.warned:
            return
        self.calls += 1
        if self.calls > self._INTERVAL and self.calls % self._INTERVAL:
            return
        sample = scalars.detach()[:8]
        if sample.isfinite().all() and not are_isolated(list(sample.cpu())):
            self.warned = True
            warnings.warn(
                "these images do not show one object on a plain background, so the moment frame "
                f"squeezes each whole scene into a few pixels and loses its detail. {self.advice}",
                stacklevel=2,
            )


def group_in_frame(group: Group) -> Group:
    """Return the layers' group. If moments fix the whole pose, it is the most expressive one."""
    if group.rotates:
        return Group("rotation", group.reflections)
    return group if group.reflections else Group("scale")


def _whitening(covariance: Tensor, group: Group) -> Tensor:
    """Return the shear and scaling that bring the covariance nearest to the identity."""
    if group.shears and group.rotates:
        return inverse_root2(covariance)
    xx, xy, _, yy = entries(covariance)
    linear = eye_like(covariance)
    if group.shears:
        one = torch.ones_like(xx)
        linear, xx = matrix2(one, -xy / yy, torch.zeros_like(xx), one), xx - xy * xy / yy
    return linear * (2 / (xx + yy)).sqrt()[:, None, None]


def moment_frame(
    ink: Foreground, group: Group, side: int, spread: float, turn: bool = True
) -> Frame:
    """Centre the foreground in a square of ``side`` pixels, with standard deviation ``spread``.

    With ``turn``, if the group rotates, the foreground's third moment is aligned with the x axis.
    That direction is often unstable, which costs equivariant layers nothing. Where it is stable,
    the layers meet every pose of an object on the same grid, and cannot learn the grid's
    directions.
    """
    centroid, covariance = foreground_moments(ink.mass)
    linear = _whitening(covariance, group)
    if group.rotates and turn:
        x, y = third_moment(ink.mass, centroid, linear).unbind(1)
        squared = x * x + y * y
        symmetric, length = squared < 1e-10, squared.clamp_min(1e-10).sqrt()
        cos, sin = torch.where(symmetric, 1, x / length), torch.where(symmetric, 0, y / length)
        linear = multiply(matrix2(cos, sin, -sin, cos), linear)
    linear = spread * linear
    matrix = between(linear, centroid, centre_of((side, side), centroid))
    return Frame(matrix, -det2(linear).log() / 2)


def position_channels(group: Group) -> int:
    return 1 if group.rotates else 3


def position_maps(like: Tensor, group: Group) -> Tensor:
    """Return maps of each pixel's position, in the coordinates that the group preserves."""
    side = like.shape[2]
    steps = (torch.arange(side, device=like.device).to(like.dtype) - (side - 1) / 2) / (side / 2)
    x, y = steps.expand(side, side), steps[:, None].expand(side, side)
    maps = [(-2 * (x * x + y * y)).exp()]
    if not group.rotates:
        maps += [x, y * y if group.reflections else y]
    return torch.stack(maps, -1).expand(like.shape[0], -1, -1, -1).permute(0, 3, 1, 2)

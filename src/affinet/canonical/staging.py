"""Warping upright images so that nothing but their content tells the pose."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from affinet.geometry.foreground import are_isolated, background_of, border_contrast
from affinet.geometry.groups import Group
from affinet.geometry.matrices import rotation
from affinet.geometry.poses import PoseRanges
from affinet.geometry.warp import between, centre_of, warp

_JITTER = 0.05  # Of the shorter side. A data set's own centring would otherwise rotate with it.


class Scenes(NamedTuple):
    """Images under test, and the ``(B, 2, 2)`` warps they had."""

    images: Tensor
    poses: Tensor


def corrected_by(group: Group) -> list[str]:
    """The fields of a :class:`PoseRanges` that apply under a group."""
    moves = {"angle": group.rotates, "scale": group.scales, "shear": group.shears}
    return [name for name, moved in moves.items() if moved]


def within(ranges: PoseRanges, group: Group) -> PoseRanges:
    """The ranges as they are applied: without whatever the group lacks."""
    still = PoseRanges(0.0, (1.0, 1.0), 0.0, ranges.shift)
    return replace(still, **{name: getattr(ranges, name) for name in corrected_by(group)})


def _centroid(images: Tensor, fill: Tensor) -> Tensor:
    mass = (images - fill[..., None, None]).abs().mean(1) + 1e-12
    profiles = mass.sum(-2), mass.sum(-1)
    return torch.stack([(p * torch.arange(p.shape[-1])).sum(-1) / p.sum(-1) for p in profiles], -1)


class Staging:
    """Makes upright and warped scenes of a subject on a plain background.

    With ``mask``, every scene is seen through one disc that lies inside the image under every warp.
    Without it, the canvas grows so that none of the subject is lost.
    """

    def __init__(self, group: Group, ranges: PoseRanges, mask: bool, seed: int) -> None:
        self.ranges, self.group, self.mask = ranges, group, mask
        self.generator = torch.Generator().manual_seed(seed)
        self.least, self.most = ranges.stretch_limits(self.group)

    def needs_mask(self, images: Sequence[Tensor]) -> bool:
        """Whether the model would see a seam where a plain canvas extends these images."""
        return not are_isolated(images)

    def _fill(self, images: Tensor) -> Tensor:
        return background_of(images)

    def _keeps_frame(self) -> bool:
        return self.mask

    def _zoom(self, down: float, across: float) -> float:
        return min(down, across)

    def _through_disc(self, images: Tensor, fill: Tensor) -> Tensor:
        height, width = images.shape[-2:]
        side = min(height, width)
        radius = (side - 1) / 2 * min(1, self.least) - math.sqrt(2) * self.ranges.shift * side
        if radius < 0.05 * side:
            raise ValueError(
                f"{self.ranges} leaves almost no pixel of a {width} x {height} image inside every "
                "warp; narrow the ranges, or turn the mask off"
            )
        ys, xs = (torch.arange(n) - (n - 1) / 2 for n in (height, width))
        inside = (radius - torch.hypot(ys[:, None], xs)).clamp(0, 1)
        return torch.lerp(fill[..., None, None], images, inside)

    def upright(self, images: Tensor) -> Scenes:
        fill = self._fill(images)
        shown = self._through_disc(images, fill) if self.mask else images
        return Scenes(shown, torch.eye(2).expand(len(images), 2, 2))

    def warped(self, images: Tensor) -> Scenes:
        fill, size = self._fill(images), images.shape[-2:]
        poses = self.ranges.sample(len(images), self.group, self.generator)
        keep_frame = self._keeps_frame()
        reach = min(size) * max(self.ranges.shift, 0 if keep_frame else _JITTER)
        shifts = reach * (2 * torch.rand(len(images), 2, generator=self.generator) - 1)
        middle = centre_of(size, images)
        if keep_frame:
            moved = warp(images, between(poses, middle, middle + shifts), size, fill=fill)
            return Scenes(self._through_disc(moved, fill) if self.mask else moved, poses)
        centres = _centroid(images, fill)
        radius = (middle + 1 + (centres - middle).abs()).norm(dim=-1).max() * self.most + reach
        canvas = (2 * math.ceil(radius),) * 2
        matrix = between(poses, centres, centre_of(canvas, images) + shifts)
        return Scenes(warp(images, matrix, canvas, fill=fill), poses)

    def framed(
        self, scenes: Scenes, original: torch.Size, size: Sequence[int], degrees: float = 0.0
    ) -> Tensor:
        """What a model alone is shown: the middle, zoomed as its upright image would be."""
        zoom = self._zoom(size[0] / original[0], size[1] / original[1])
        images = scenes.images
        linear = zoom * rotation(torch.full((len(images),), math.radians(degrees)))
        matrix = between(linear, centre_of(images.shape[-2:], images), centre_of(size, images))
        return warp(images, matrix, size, fill="edge")


class FullFrameStaging(Staging):
    """For a family that looks at the middle of a picture, which its subject fills."""

    def needs_mask(self, images: Sequence[Tensor]) -> bool:
        return sum(border_contrast(image, 0.8) > 0.02 for image in images) > 0.1 * len(images)

    def _fill(self, images: Tensor) -> Tensor:
        return images.mean((-2, -1)) if self.mask else background_of(images)

    def _keeps_frame(self) -> bool:
        return True

    def _zoom(self, down: float, across: float) -> float:
        return max(down, across)

"""Small made-up frames that hold the part, with other backgrounds, shadows and things beside it."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import interpolate

from affinet.geometry.devices import sample_border
from affinet.geometry.matrices import apply, inverse2
from affinet.geometry.poses import PoseRanges
from affinet.geometry.warp import between, centre_of, warp
from affinet.parts.canonicalizer import ReferenceCanonicalizer
from affinet.parts.votes import WORKING_RADIUS, blurred

SIDE = 44
_FINE = 2  # The stored part has so many pixels for each of the network's.
_WHITE = 0.8  # The reference is scaled to this, whatever its exposure.
_REACH = 2.5  # Radii of the reference that are stored.


class Copy(NamedTuple):
    """One copy of the part in each scene. Lengths are pixels, and centres are from the middle."""

    linear: Tensor
    centre: Tensor
    cover: Tensor


class Stage:
    """Draws scenes at the pose network's scale, with torch's global generator."""

    def __init__(self, canon: ReferenceCanonicalizer) -> None:
        template, mask = canon.finder.template, canon.window.cut(canon.mask) / 255
        grey = canon.reference * (_WHITE / canon.reference.max())
        side = round(2 * _REACH * WORKING_RADIUS * _FINE)
        zoom = torch.eye(2, device=grey.device) * (_FINE * WORKING_RADIUS / template.radius)
        matrix = between(zoom, grey.new_tensor(template.centre), centre_of((side, side), grey))[
            None
        ]
        planes = torch.stack([grey * mask, mask])[None]
        planes = torch.cat(
            [
                warp(planes, matrix, (side, side)),
                warp(grey[None, None], matrix, (side, side), fill="edge"),
            ],
            1,
        )
        self.planes = blurred(planes.transpose(0, 1), 0.4 * _FINE).transpose(0, 1)
        self.group, self.plain, self.device = canon.group, canon.plain, grey.device
        self.background = grey[mask < 0.5].median() if (mask < 0.5).any() else grey.mean()
        low, high = canon.ranges.scale
        scale = (
            (0.95 * low, 1.05 * high)
            if 0.67 < low < high < 1.5 or low == high == 1
            else (0.68, 1.47)
        )
        self.ranges = PoseRanges(scale=scale, shear=canon.ranges.shear)
        offsets = torch.arange(SIDE, device=grey.device) - (SIDE - 1) / 2
        self.places = torch.stack(torch.meshgrid(offsets, offsets, indexing="xy"), -1)

    def _uniform(self, low: float, high: float, *shape: int) -> Tensor:
        return low + (high - low) * torch.rand(shape, device=self.device)

    def _each(self, count: int, low: float, high: float, chance: float = 1.0) -> Tensor:
        """A number for each scene, which is 0 in all but a share of them."""
        return self._uniform(low, high, count, 1, 1, 1) * (
            self._uniform(0, 1, count, 1, 1, 1) < chance
        )

    def _read(self, planes: Tensor, linear: Tensor, centre: Tensor) -> Tensor:
        back = inverse2(linear)[:, None, None] * (2 * _FINE / planes.shape[-1])
        grid = apply(back, self.places - centre[:, None, None])
        return sample_border(planes.expand(len(grid), -1, -1, -1), grid)

    def _band(self, count: int, nearest: float) -> Tensor:
        """1 on a straight strip of any width and sharpness, at least so far from the middle."""
        angle = self._each(count, 0, math.tau)
        across = self.places[..., 0] * angle.cos() + self.places[..., 1] * angle.sin()
        width, sharpness = self._each(count, 0, 3.5).exp(), self._each(count, -1, 1.5).exp()
        inside = width / 2 - (across - self._each(count, nearest, SIDE / 2) - width / 2).abs()
        return (inside * sharpness + 0.5).clamp(0, 1)

    def _blotches(self, count: int, cells: int) -> Tensor:
        return interpolate(self._uniform(-1, 1, count, 1, cells, cells), SIDE, mode="bilinear")

    def _belt(self, count: int) -> Tensor:
        belt = torch.lerp(
            self.background.expand(count, 1, 1, 1),
            self._each(count, 0.03, 1),
            self._each(count, 1, 1, 0.4),
        )
        for cells in 7, 20:
            belt = belt * (
                1
                + self._each(count, 0, 0.25, 0.3 if self.plain else 0.8)
                * self._blotches(count, cells)
            )
        if self.plain:
            return belt
        # The reference's own surroundings, mirrored so that they hold no true copy of the part.
        linear = self.ranges.sample(count, self.group, device=self.device).flip(1)
        around = self._read(self.planes[:, 2:], linear, self._uniform(-15, 15, count, 2))
        return torch.lerp(belt, around, self._each(count, 1, 1, 0.6))

    def __call__(self, count: int) -> tuple[Tensor, list[Copy]]:
        """``(count, 1, SIDE, SIDE)`` scenes, and their copies from the bottom to the top."""
        scenes = self._belt(count)
        for _ in range(2):
            scenes = torch.lerp(
                scenes, self._each(count, 0, 1), self._band(count, 8) * self._each(count, 1, 1, 0.3)
            )
        centre = self._uniform(-7, 7, count, 2)
        away = torch.nn.functional.normalize(torch.randn(count, 2, device=self.device), dim=1)
        copies = []
        for middle in centre + away * self._uniform(2, 4, count, 1) * WORKING_RADIUS, centre:
            linear = self.ranges.sample(count, self.group, device=self.device)
            shadow = self._read(
                self.planes[:, 1:2], linear, middle + self._uniform(-2.5, 2.5, count, 2)
            )
            part, cover = self._read(self.planes[:, :2], linear, middle).chunk(2, 1)
            scenes = scenes * (1 - shadow * self._each(count, 0.1, 0.6, 0.3)) * (1 - cover) + part
            copies.append(Copy(linear, middle, cover))
        light = (1 - self._band(count, -20) * self._each(count, 0.1, 0.6, 0.3)) * self._each(
            count, 0.4, 1.3
        )
        light = light * (1 + self._each(count, 0, 0.4) * self._blotches(count, 3))
        return scenes * light + self._each(count, 0, 0.008) * torch.randn_like(scenes), copies

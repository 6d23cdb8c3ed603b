"""Cutting training tiles from upright sheets, in random poses."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import affine_grid, avg_pool2d, grid_sample

from affinet.canonical.pages.judge import NEITHER, UPRIGHT, UPSIDE_DOWN
from affinet.canonical.pages.tiling import standardised
from affinet.data.text.sheets import SIDE, TEXT_SIZE, Sheet
from affinet.geometry.matrices import inverse2, matrix2, multiply
from affinet.geometry.poses import pose_matrix

# Text of this size in a tile has the identity for its pose.
_UNIT_SIZE = 10.5
# More than an octave in all, so that some level of a pyramid always lies inside.
_OCTAVES = 0.65
_MOST_SHEAR = 22.0


def _spread(like: Tensor, *shape: int) -> Tensor:
    """Uniform from -1 to 1, for each row of ``like``."""
    return 2 * torch.rand(len(like), *shape, device=like.device) - 1


def _shears(like: Tensor) -> Tensor:
    return _MOST_SHEAR * _spread(like) * (_spread(like) > 0)


def _coarsened(tiles: Tensor, jagged: Tensor) -> Tensor:
    """Now and then as a coarse scan shows them: aliased, in 1 bit, or noisy."""
    draw = partial(_spread, tiles, 1, 1, 1)
    tiles = standardised(torch.where(draw() > 0.8, jagged, tiles))
    tiles = torch.where(draw() > 0.85, standardised((tiles > 0.6 + 0.3 * draw()).float()), tiles)
    return standardised(tiles + 0.2 * draw().clamp_min(0) ** 2 * torch.randn_like(tiles))


class SheetStack:
    """Sheets, held on a device."""

    def __init__(self, sheets: Sequence[Sheet], device: torch.device) -> None:
        self.images, self.places, self.is_text = (
            torch.from_numpy(np.stack(part)).to(device) for part in zip(*sheets, strict=True)
        )

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, indices: Tensor) -> "SheetBatch":
        indices = indices.to(self.images.device)
        images = self.images[indices, None].float()
        return SheetBatch(images, self.places[indices], self.is_text[indices])


class SheetBatch:
    def __init__(self, images: Tensor, places: Tensor, is_text: Tensor) -> None:
        self.images, self.places, self.is_text = images, places, is_text

    def posed(self, side: int) -> tuple[Tensor, Tensor]:
        """For the pose network: a tile of each sheet in any pose, and that pose."""
        spread, shear = partial(_spread, self.images), _shears(self.images)
        truth = pose_matrix(180 * spread(), 2 ** (_OCTAVES * spread()), shear, 0 * shear)
        return self._cut(truth, (side, side)), truth

    def levelled(self, size: tuple[int, int], zoom: float) -> tuple[Tensor, Tensor]:
        """For the judge: a tile of each sheet that is roughly level, and its class.

        Some text is shown mirrored, as through the paper, or on its side. That is "neither".
        """
        spread, shear = partial(_spread, self.images), _shears(self.images)
        flipped, kind = spread() > 0, spread()
        sideways = torch.where(self.is_text, kind > 0.88, kind > 0)
        mirrored = kind < -0.84
        angle = 180 * flipped + 4 * (spread() + spread()) + sideways * (90 + 60 * spread() ** 3)
        truth = pose_matrix(angle, zoom * 2 ** (0.2 * (spread() + spread())), shear, 0 * shear)
        truth[:, :, 0] *= 1 - 2 * mirrored[:, None].float()
        way_up = torch.where(flipped, UPSIDE_DOWN, UPRIGHT)
        return self._cut(truth, size), way_up.where(self.is_text & ~sideways & ~mirrored, NEITHER)

    def _cut(self, truth: Tensor, size: tuple[int, int]) -> Tensor:
        count, (height, width) = len(truth), size
        # Condensed and wide letters are upright too, so this stretch is no part of the pose.
        narrowing = 2 ** (0.3 * _spread(truth) + 0.05)
        stretch = matrix2(narrowing, 0 * narrowing, 0 * narrowing, torch.ones_like(narrowing))
        reach = truth.new_tensor([width, height]) * (TEXT_SIZE / _UNIT_SIZE / SIDE)
        linear = multiply(stretch, inverse2(truth)) * reach
        choice = torch.randint(self.places.shape[1], (count,), device=truth.device)
        centre = self.places[torch.arange(count), choice] * (2 / SIDE) - 1
        theta = torch.cat([linear, centre[..., None] + 0.5 * linear @ _spread(truth, 2, 1)], 2)
        grid = affine_grid(theta, [count, 1, 2 * height, 2 * width], align_corners=False)
        fine = grid_sample(self.images, grid, "bilinear", "border", False)
        tiles = avg_pool2d(fine, 2)
        # Only large print is read from the scan's own pixels; the rest has been averaged.
        large = (truth[:, :, 0].norm(dim=1) > 1.1)[:, None, None, None]
        return torch.where(large, _coarsened(tiles, fine[..., ::2, ::2]), standardised(tiles))

"""The first step for a large image: find the tiles, at any scale, that a pose network can read."""

import math
from collections.abc import Callable
from typing import NamedTuple

import cv2
import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from affinet.models.pose_field import PoseField
from affinet.pages.pyramid import as_float, brightness_of, cell_means, halved, white_of
from affinet.store.architecture import Configured

_SURVEY_PIXELS = 2**19  # Larger levels are subsampled when their detail is measured.
_PROBES = 8
_BLOCKS = 10  # Along the longer side, in spreading tiles evenly.


def standardised(tiles: Tensor) -> Tensor:
    """Scale to mean 0 and deviation 1 with the rarer tone positive, whatever the colours."""
    centred = tiles - tiles.mean((1, 2, 3), keepdim=True)
    unit = centred / centred.square().mean((1, 2, 3), keepdim=True).sqrt().clamp_min(1e-6)
    return torch.where(unit.pow(3).mean((1, 2, 3), keepdim=True) < 0, -unit, unit)


def readability(field: PoseField) -> Tensor:
    """``(B,)`` log odds that a tile shows what the network knows, at a size that it can read."""
    if field.logits is None:
        return torch.full_like(field.poses[:, 0, 0, 0], 10.0)
    return field.logits.logsumexp(1) - math.log(field.logits.shape[1])


class Tiles(NamedTuple):
    """The tiles that were read in one image.

    Attributes:
        field: Their votes.
        level: ``(N,)``; each was cut from the image halved this many times.
        centre: ``(N, 2)``, in the (x, y) pixels of the image itself.
        weight: ``(N,)`` in [0, 1], the chance that each was readable.
    """

    field: PoseField
    level: Tensor
    centre: Tensor
    weight: Tensor


def _joined(parts: list[Tiles]) -> Tiles:
    fields, *rest = zip(*parts, strict=True)
    poses = torch.cat([field.poses for field in fields])
    logits = None if fields[0].logits is None else torch.cat([field.logits for field in fields])
    return Tiles(PoseField(poses, logits), *map(torch.cat, rest))


def _detail(image: Tensor, cell: int) -> Tensor:
    """For tiles of 2 x 2 cells: the RMS slope in their flattest direction.

    Paper, shadows, rules and the edges of a page are all flat along some direction.
    """
    step = 1 if image.numel() <= _SURVEY_PIXELS else 2 if image.numel() <= 4 * _SURVEY_PIXELS else 4
    ends = (slice(None, -1, step), slice(1, None, step))
    corners = [image[rows, columns].cpu().numpy() for rows in ends for columns in ends]

    def products(rows: slice) -> list[np.ndarray]:
        a, b, c, d = (corner[rows].astype(np.float32) for corner in corners)
        # Differences along the diagonals of 2 x 2 pixels: two perpendicular slopes at one point.
        p, q = d - a, c - b
        return [p * p, q * q, p * q]

    cells = cell_means(products, len(corners[0]), cell // step)
    pairs = cells[:, :-1] + cells[:, 1:]
    pp, qq, pq = (pairs[..., :-1] + pairs[..., 1:]) / (4 * white_of(image) ** 2)
    return ((pp + qq) / 2 - torch.hypot((pp - qq) / 2, pq)).clamp_min(0).sqrt()


class Tiling(Configured):
    """For a large image that shows its pose all over: search its scales and places.

    A few tiles are read at each level of a pyramid, and the rest of the budget is spent on the
    levels where they were readable. So the network's work does not grow with the image.

    Args:
        side: Of the network's input, in pixels; a multiple of 8.
        tiles: How many are read after the first look. Up to three times as many follow if little
            has been found.
        min_contrast: Detail that is fainter than this share of the image's brightness is blank.
    """

    def __init__(self, side: int = 32, tiles: int = 48, min_contrast: float = 0.1) -> None:
        super().__init__()
        if side < 8 or side % 8 or tiles < 1:
            raise ValueError(f"need a side of 8, 16, 24... and tiles >= 1, got {side} and {tiles}")
        self.side, self.tiles, self.min_contrast = side, tiles, min_contrast

    def pyramid(self, grey: Tensor) -> list[Tensor]:
        """An ``(H, W)`` image, and halvings of it until one tile covers most of it."""
        levels = [grey]
        while max(levels[-1].shape) > 2 * self.side and min(levels[-1].shape) >= 8:
            levels.append(halved(levels[-1]))
        return levels

    def forward(
        self, pyramid: list[Tensor], network: Callable[[Tensor], PoseField], effort: int = 1
    ) -> Tiles | None:
        """``None`` if the image is blank.

        Args:
            effort: Multiplies the number of tiles. Above 1 they are also spread evenly over the
                image, so that lone labels are read too.
        """
        budget = effort * self.tiles
        brightness = brightness_of(pyramid[min(2, len(pyramid) - 1)])
        levels = [self._padded(image) for image in pyramid]
        contrast, most = self.min_contrast * brightness, _PROBES + 4 * budget
        queues = [self._candidates(image, contrast, effort > 1, most) for image, _ in levels]
        parts: list[Tiles] = []

        def read(counts: list[int]) -> None:
            images, numbers, centres = [], [], []
            for level, ((image, margin), count) in enumerate(zip(levels, counts, strict=True)):
                corners, queues[level] = queues[level][:count], queues[level][count:]
                for y, x in corners.tolist():
                    images.append(as_float(image[y : y + self.side, x : x + self.side]))
                    numbers.append(level)
                    middle = (x - margin[0] + self.side / 2, y - margin[1] + self.side / 2)
                    centres.append([place * 2**level - 0.5 for place in middle])
            if images:
                field = network(standardised(torch.stack(images)[:, None]))
                level_of = torch.tensor(numbers, device=field.poses.device)
                weight = readability(field).sigmoid()
                parts.append(Tiles(field, level_of, weight.new_tensor(centres), weight))

        read([effort * _PROBES] * len(levels))
        if not parts:
            return None
        for turn in range(4):
            found = _joined(parts)
            if turn and found.weight.sum() > budget / 2:
                break
            read(self._allot(found, [len(queue) for queue in queues], budget))
        return _joined(parts)

    def _allot(self, found: Tiles, left: list[int], budget: int) -> list[int]:
        """Share a round's tiles among the levels, by their share of readable tiles and size."""
        shares = []
        for level, remaining in enumerate(left):
            weights = found.weight[found.level == level]
            rate = (float(weights.sum()) + 0.2) / (len(weights) + 1)
            shares.append(rate**2 * math.sqrt(remaining))
        return [round(budget * share / max(sum(shares), 1e-12)) for share in shares]

    def _padded(self, image: Tensor) -> tuple[Tensor, tuple[int, int]]:
        """At least a tile each way, and the (x, y) margin that this took."""
        y, x = ((max(self.side - side, 0) + 1) // 2 for side in image.shape)
        if x or y:
            image = as_float(image)
            rim = torch.cat([image[0], image[-1], image[:, 0], image[:, -1]])
            image = pad(image, [x, x, y, y], value=float(rim.median()))
        return image, (x, y)

    def _candidates(self, image: Tensor, contrast: float, evenly: bool, most: int) -> Tensor:
        """The (y, x) corners of tiles with detail, shuffled to favour the richest or the lone."""
        cell = self.side // 2
        detail = _detail(image.detach(), cell)
        # A tile that only clips a mark has far less detail than its neighbour, which holds it.
        best_near = torch.from_numpy(cv2.dilate(detail.numpy(), np.ones((3, 3), np.uint8)))
        keep = (detail > contrast / 10) & (detail > 0.6 * best_near)
        detail, corners = detail[keep], keep.nonzero() * cell
        luck = torch.empty(len(detail)).exponential_(generator=torch.Generator().manual_seed(0))
        rates = detail.square()
        if evenly:
            ys, xs = (corners * _BLOCKS // max(image.shape)).T
            blocks = ys * _BLOCKS + xs
            rates = rates / torch.zeros(_BLOCKS**2).index_add_(0, blocks, rates)[blocks]
        order = (luck / rates).topk(min(most, len(luck)), largest=False).indices
        return torch.minimum(corners[order], torch.tensor(image.shape) - self.side)

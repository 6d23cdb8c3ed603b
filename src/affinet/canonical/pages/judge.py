"""A second opinion on tiles that have been made level: which way up they are."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import avg_pool2d, grid_sample, max_pool2d

from affinet.canonical.pages.tiling import standardised
from affinet.models.pose_net import PoseNet

UPRIGHT, UPSIDE_DOWN, NEITHER = range(3)


class TileJudge(nn.Module):
    """Maps level ``(N, 1, h, w)`` tiles to logits of: upright, upside down, neither.

    Layers that commute with rotation find the direction of lines quickly, but are slow to learn
    the shapes that tell up from down. These commute only with scale. They see tiles in a frame
    that turns with the image, so the canonicalizer stays equivariant.

    Args:
        size: (height, width) of a tile.
        zoom: How much larger than the pose network's scale the tiles are shown.
        widths: Channels of each stage; ``depths`` gives the layers of each.
    """

    def __init__(
        self,
        size: Sequence[int] = (24, 40),
        zoom: float = 1.15,
        widths: Sequence[int] = (16, 32, 64),
        depths: Sequence[int] = (1, 2, 2),
    ) -> None:
        super().__init__()
        self.size, self.zoom = (size[0], size[1]), zoom
        self.config = {"size": self.size, "zoom": zoom, "widths": widths, "depths": depths}
        self.stages = PoseNet(1, "scale", widths, depths, sigma=0.7, invariants="paper").stages
        self.classifier = nn.Linear(widths[-1], 3)

    def forward(self, tiles: Tensor) -> Tensor:
        x = tiles.to(self.classifier.weight.dtype, memory_format=torch.channels_last)
        for index, stage in enumerate(self.stages):
            x = stage(max_pool2d(x, 2) if index else x)
        return self.classifier(x.mean((2, 3))).float()

    def cut(self, pyramid: list[Tensor], places: Tensor, zooms: Tensor, turn: float) -> Tensor:
        """Tiles about ``(N, 2)`` places, each at its zoom, turned ``turn`` degrees clockwise."""
        cos, sin = math.cos(math.radians(turn)), math.sin(math.radians(turn))
        # Sampled twice as finely and then averaged, against aliasing.
        vs, us = (torch.arange(2 * n, device=places.device) - (n - 0.5) for n in self.size)
        offsets = torch.stack([cos * us + sin * vs[:, None], cos * vs[:, None] - sin * us], -1)
        pitches = 1 / (2 * self.zoom * zooms)
        levels = (pitches.log2() + 0.3).floor().clamp(0, len(pyramid) - 1).long()
        tiles = places.new_empty(len(places), *offsets.shape[:2])
        for level in levels.unique().tolist():
            image, here = pyramid[level], levels == level
            points = places[here, None, None] + 0.5 + pitches[here, None, None, None] * offsets
            grid = points * (2 / 2**level / points.new_tensor(image.shape[::-1])) - 1
            read = grid_sample(
                image[None, None], grid.flatten(0, 1)[None], "bilinear", "border", False
            )
            tiles[here] = read.reshape(-1, *offsets.shape[:2])
        return standardised(avg_pool2d(tiles[:, None], 2))

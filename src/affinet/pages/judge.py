"""A classifier for the script and the orientation of deskewed tiles."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import max_pool2d

from affinet.models.pose_net import PoseNet
from affinet.pages.pyramid import as_float, halved, sampled
from affinet.pages.remembering import Remembering
from affinet.pages.tiling import standardised

UPRIGHT, UPSIDE_DOWN, NEITHER, UNKNOWN = range(4)
UNKNOWN_SCRIPT = "unknown"
VERTICAL = "-vertical"


class Beliefs(NamedTuple):
    """What a judge makes of ``N`` tiles. The chances of a tile add up to 1.

    Attributes:
        ways: ``(N, scripts, 2)``: a script that it knows, upright or upside down.
        unknown: ``(N,)``: level lines of something else.
        neither: ``(N,)``: no level lines, or mirrored ones.
    """

    ways: Tensor
    unknown: Tensor
    neither: Tensor


def ways_among(classes: Tensor) -> Tensor:
    """From ``(N, classes)`` to ``(N, scripts, 2)``: each script's two ways up."""
    return torch.cat([classes[:, :NEITHER], classes[:, UNKNOWN + 1 :]], 1).unflatten(1, (-1, 2))


class TileJudge(nn.Module):
    """Maps deskewed ``(N, 1, h, w)`` tiles to logits of: upright, upside down, neither.

    Layers that commute with rotation find the direction of lines quickly, but are slow to learn
    the shapes that tell up from down. These commute only with scale. They see tiles in a frame
    that turns with the image, so the canonicalizer stays equivariant.

    Args:
        size: (height, width) of a tile.
        zoom: How much larger than the pose network's scale the tiles are shown.
        widths: Channels of each stage; ``depths`` gives the layers of each.
        scripts: The ISO 15924 codes of those that it tells apart, from each other and from ones
            that it does not know. One that ends in ``-vertical`` is upright when its columns
            have been turned a quarter counter-clockwise. With none, all text is of one kind.
    """

    def __init__(
        self,
        size: Sequence[int] = (24, 40),
        zoom: float = 1.15,
        widths: Sequence[int] = (16, 32, 64),
        depths: Sequence[int] = (1, 2, 2),
        scripts: Sequence[str] = (),
    ) -> None:
        super().__init__()
        self.size, self.zoom = (size[0], size[1]), zoom
        self.config = {"size": self.size, "zoom": zoom, "widths": widths, "depths": depths}
        self.config["scripts"] = list(scripts)
        # The first has no name. It is for whatever script the judge is taught later.
        self.scripts = ("", *scripts)
        self.stages = PoseNet(1, "scale", widths, depths, sigma=0.7, invariants="paper").stages
        self.classifier = nn.Linear(widths[-1], 2 * len(self.scripts) + 1 + bool(scripts))

    def forward(self, tiles: Tensor) -> Tensor:
        if len(self.scripts) == 1:
            return self.logits(tiles)
        ways, unknown, neither = self.beliefs(tiles)
        in_columns = self.in_columns(ways.device)
        level = ways[:, ~in_columns].sum(1) + unknown[:, None] / 2
        rest = neither + ways[:, in_columns].sum((1, 2))
        return torch.cat([level, rest[:, None]], 1).clamp_min(1e-30).log()

    def in_columns(self, device: torch.device) -> Tensor:
        return torch.tensor([name.endswith(VERTICAL) for name in self.scripts], device=device)

    def quarter_turns(self, ways: Tensor) -> Tensor:
        """From ``(..., scripts, 2)`` to the support for each of four further quarter turns."""
        in_columns = self.in_columns(ways.device)[:, None]
        return torch.stack([ways * ~in_columns, ways * in_columns], -1).flatten(-2)

    def class_of(self, script: str) -> int:
        """Of a script's upright tiles; those that are upside down have the next."""
        return 2 * self.scripts.index(script) + 2 if script in self.scripts[1:] else UPRIGHT

    def beliefs(self, tiles: Tensor) -> Beliefs:
        chances = self.logits(tiles).softmax(1)
        unknown = chances[:, UNKNOWN : UNKNOWN + 1].sum(1)
        return Beliefs(ways_among(chances), unknown, chances[:, NEITHER])

    def logits(self, tiles: Tensor) -> Tensor:
        """Of all classes: the four that have names, and then two for each script."""
        x = tiles.to(self.classifier.weight.dtype, memory_format=torch.channels_last)
        for index, stage in enumerate(self.stages):
            x = stage(max_pool2d(x, 2) if index else x)
        return self.classifier(x.mean((2, 3))).float()

    def cut(self, pyramid: list[Tensor], places: Tensor, zooms: Tensor, turn: float) -> Tensor:
        """Tiles about ``(N, 2)`` places, each at its zoom, turned ``turn`` degrees clockwise."""
        cos, sin = math.cos(math.radians(turn)), math.sin(math.radians(turn))
        # Sampled twice as finely and then averaged, against aliasing.
        height, width = (2 * side for side in self.size)
        axes, middle = np.array([[cos, sin], [-sin, cos]]), np.array([width - 1, height - 1]) / 2
        pitches = 1 / (2 * self.zoom * zooms)
        levels = (pitches.log2() + 0.3).floor().clamp(0, len(pyramid) - 1).long()
        scales = 0.5 ** levels.cpu().numpy()[:, None]
        centres = (places.cpu().numpy() + 0.5) * scales - 0.5
        steps = pitches.cpu().numpy()[:, None] * scales
        # Only the window that a tile reads is converted to floats.
        reach = steps * (abs(axes) @ middle)
        lasts = np.array([level.shape[::-1] for level in pyramid])[levels.tolist()] - 1
        lows, highs = (x.clip(0, lasts).astype(int) for x in (centres - reach, centres + reach + 1))
        origins = centres - lows - steps * (axes @ middle)
        matrices = np.dstack([steps[..., None] * axes, origins])
        tiles = np.empty((len(places), height, width), np.float32)
        for tile, level, (x0, y0), (x1, y1), matrix in zip(
            tiles, levels.tolist(), lows.tolist(), highs.tolist(), matrices, strict=True
        ):
            window = as_float(pyramid[level][y0 : y1 + 1, x0 : x1 + 1]).cpu().numpy()
            tile[:] = sampled(window, matrix, (height, width))
        means = halved(torch.from_numpy(tiles).flatten(0, 1)).view(len(tiles), 1, *self.size)
        return standardised(means.to(places))


class PageJudge:
    """A judge at work on one page. It looks at no tile twice."""

    def __init__(self, model: TileJudge, pyramid: list[Tensor]) -> None:
        self.model, self.pyramid, self.beliefs = model, pyramid, Remembering(model.beliefs)

    def cut(self, places: Tensor, zooms: Tensor, turn: float) -> Tensor:
        return self.model.cut(self.pyramid, places, zooms, turn)

    def both_ways(self, tiles: Tensor) -> Beliefs:
        """Judging the tiles upside down too cancels any bias towards one orientation."""
        plain, turned = self.beliefs(tiles), self.beliefs(tiles.flip(2, 3))
        pairs = zip(plain, turned._replace(ways=turned.ways.flip(2)), strict=True)
        return Beliefs._make((one + other) / 2 for one, other in pairs)

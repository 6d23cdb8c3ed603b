"""Cutting training tiles from upright sheets, in random poses."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import avg_pool2d

from affinet.geometry.devices import sample_border
from affinet.geometry.matrices import apply, inverse2, matrix2, multiply
from affinet.geometry.poses import pose_matrix
from affinet.pages.judge import (
    NEITHER,
    UNKNOWN,
    UNKNOWN_SCRIPT,
    UPRIGHT,
    VERTICAL,
    TileJudge,
)
from affinet.pages.rendering.sheets import SIDE, TEXT_SIZE, Sheet
from affinet.pages.tiling import standardised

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


def _answers(judge: TileJudge, script: str, is_text: bool) -> Tensor:
    """``(5, classes)``: which are right after 0 to 3 quarter turns, and when mirrored."""
    answers = torch.zeros(5, judge.classifier.out_features, dtype=torch.bool)
    crosswise = script.removesuffix(VERTICAL) if script.endswith(VERTICAL) else script + VERTICAL
    if script == UNKNOWN_SCRIPT:
        answers[[0, 2, 4], UNKNOWN] = True
    elif is_text:
        # Text of no given script may be in any that runs in level lines.
        level = [name for name in judge.scripts if not name.endswith(VERTICAL)]
        for name in [script] if script in judge.scripts[1:] else level:
            answers[0, judge.class_of(name)] = answers[2, judge.class_of(name) + 1] = True
        if (first := judge.class_of(crosswise)) != UPRIGHT:
            # Square characters have a way up whether or not their lines are level.
            turns = (3, 1) if script.endswith(VERTICAL) else (1, 3)
            answers[turns[0], first] = answers[turns[1], first + 1] = True
    answers[:, NEITHER] = ~answers.any(1)
    return answers


class SheetStack:
    """Sheets, held on a device, with a judge's right answers to them."""

    def __init__(self, sheets: Sequence[Sheet], judge: TileJudge, device: torch.device) -> None:
        images, places, is_text, scripts, is_graphic = zip(*sheets, strict=True)
        kinds = list(zip(scripts, is_text, strict=True))
        answers = {kind: _answers(judge, *kind) for kind in set(kinds)}
        columns = images, places, is_text, is_graphic
        self.parts = [torch.from_numpy(np.stack(column)).to(device) for column in columns]
        self.parts.append(torch.stack([answers[kind] for kind in kinds]).to(device))

    def __len__(self) -> int:
        return len(self.parts[0])

    def __getitem__(self, indices: Tensor) -> "SheetBatch":
        images, *rest = (part[indices.to(part.device)] for part in self.parts)
        return SheetBatch(images[:, None].float(), *rest)


class SheetBatch(NamedTuple):
    images: Tensor
    places: Tensor
    is_text: Tensor
    is_graphic: Tensor
    answers: Tensor

    def first(self, count: int) -> "SheetBatch":
        return SheetBatch._make(part[:count] for part in self)

    def posed(self, side: int) -> tuple[Tensor, Tensor]:
        """For the pose network: a tile of each sheet in any pose, and that pose."""
        spread, shear = partial(_spread, self.images), _shears(self.images)
        truth = pose_matrix(180 * spread(), 2 ** (_OCTAVES * spread()), shear, 0 * shear)
        return self._cut(truth, (side, side)), truth

    def levelled(self, size: tuple[int, int], zoom: float) -> tuple[Tensor, Tensor]:
        """For the judge: a tile of each sheet that is roughly level, and its right classes.

        Some text is shown mirrored, as through the paper, or on its side. A graphic often is on its
        side, because the pose network cannot tell its rows from its columns.
        """
        spread, shear = partial(_spread, self.images), _shears(self.images) * ~self.is_graphic
        kind, is_square = spread(), ~self.answers[:, 1, NEITHER]
        sideways = kind > torch.where(self.is_text, 0.9 - 0.7 * self.is_graphic, 0)
        mirrored = kind < -0.88
        quarters = 2 * (spread() > 0) + sideways
        angle = 90 * quarters + 4 * (spread() + spread())
        angle = angle + (sideways & ~is_square & ~self.is_graphic) * 60 * spread() ** 3
        truth = pose_matrix(angle, zoom * 2 ** (0.25 * (spread() + spread())), shear, 0 * shear)
        truth[:, :, 0] *= 1 - 2 * mirrored[:, None].float()
        answers = self.answers[torch.arange(len(kind)), quarters.masked_fill(mirrored, 4)]
        return self._cut(truth, size), answers

    def _cut(self, truth: Tensor, size: tuple[int, int]) -> Tensor:
        count, (height, width) = len(truth), size
        # Condensed and wide letters are upright too, so this stretch is no part of the pose.
        narrowing = 2 ** (0.3 * _spread(truth) + 0.05)
        stretch = matrix2(narrowing, 0 * narrowing, 0 * narrowing, torch.ones_like(narrowing))
        reach = truth.new_tensor([width, height]) * (TEXT_SIZE / _UNIT_SIZE / SIDE)
        linear = multiply(stretch, inverse2(truth)) * reach
        choice = torch.randint(self.places.shape[1], (count,), device=truth.device)
        centre = self.places[torch.arange(count), choice] * (2 / SIDE) - 1
        centre = centre + 0.5 * apply(linear, _spread(truth, 2))
        ys, xs = ((torch.arange(2 * n, device=truth.device) + 0.5) / n - 1 for n in size)
        across, down = linear[:, None, None].unbind(-1)
        grid = (centre[:, None, None] + across * xs[:, None]) + down * ys[:, None, None]
        fine = sample_border(self.images, grid)
        tiles = avg_pool2d(fine, 2)
        # Only large print is read from the scan's own pixels; the rest has been averaged.
        large = (truth[:, :, 0].norm(dim=1) > 1.1)[:, None, None, None]
        return torch.where(large, _coarsened(tiles, fine[..., ::2, ::2]), standardised(tiles))

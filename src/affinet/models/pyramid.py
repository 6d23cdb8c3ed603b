"""Image pyramids, over whose levels a network shares its weights (Jansson and Lindeberg, 2021).

A stencil has a fixed width, so no layer holds under a large change of scale. An object that is
twice as large looks the same one level down, where the same weights see it.
"""

import math
from collections.abc import Sequence
from fractions import Fraction
from numbers import Real

import torch
from torch import Tensor, nn

from affinet.geometry.fields import FieldType
from affinet.geometry.groups import Group
from affinet.nn.pooling import FieldPool
from affinet.nn.resizing import FieldUpsample

SCALES = (1.0, 1.5, 2.0)
"""The default for a group that scales."""
_SMALLEST, _LARGEST, _MOST_LEVELS = 0.25, 16, 16

Levels = list[Tensor]


def without_scaling(group: Group) -> Group:
    """Return the layers' group on one level, since the pyramid deals with scale."""
    name = {"similarity": "rotation", "affine": "equiaffine"}.get(group.name)
    return group if name is None else Group(name, group.reflections)


class Pyramid:
    """Shrinks fields by each of ``scales``, and brings results back. Quarter turns stay exact.

    A scale is rounded to a fraction whose denominator is at most 4. Each level's grid then repeats
    after a few pixels, so that a tile of an image has the same levels as the whole.
    """

    def __init__(self, scales: Sequence[float]) -> None:
        listed = isinstance(scales, Sequence) and 0 < len(scales) <= _MOST_LEVELS
        if not listed or not all(
            isinstance(scale, Real) and _SMALLEST <= scale <= _LARGEST for scale in scales
        ):
            raise ValueError(
                f"scales must list 1 to {_MOST_LEVELS} numbers from {_SMALLEST} to {_LARGEST}, "
                f"got {scales!r}"
            )
        exact = [Fraction(float(scale)).limit_denominator(4) for scale in scales]
        self.ratios = [(scale.numerator, scale.denominator) for scale in exact]
        self.scales = [float(scale) for scale in exact]
        self.period = math.lcm(*(scale.numerator for scale in exact))

    def __len__(self) -> int:
        return len(self.ratios)

    def shrink(self, inputs: Sequence[Tensor], field_type: FieldType) -> Levels:
        """Take each input to its own level."""
        pairs = zip(inputs, self.ratios, strict=True)
        return [_resized(x, field_type, up, down) for x, (down, up) in pairs]

    def restore(self, levels: Levels, field_type: FieldType, size: Sequence[int]) -> Levels:
        return [
            _resized(x, field_type, up, down, [down * side for side in size])
            for x, (up, down) in zip(levels, self.ratios, strict=True)
        ]


def _resized(
    x: Tensor, field_type: FieldType, up: int, down: int, size: Sequence[int] | None = None
) -> Tensor:
    x = x if up == 1 else FieldUpsample(field_type, up)(x, size)
    x = x if down == 1 else FieldPool(field_type, down)(x)
    return x.contiguous(memory_format=torch.channels_last)


class Multilevel(nn.Module):
    """A module that takes one tensor, or a list of the levels of a pyramid."""

    def on_levels(self, levels: Levels) -> Levels:
        raise NotImplementedError

    def forward(self, x: Tensor | Levels) -> Tensor | Levels:
        return self.on_levels(x) if isinstance(x, list) else self.on_levels([x])[0]


def on_levels(module: nn.Module, levels: Levels) -> Levels:
    """Apply a module to each level.

    A batch norm takes its statistics from all levels together. With those of each level alone,
    training would hide the differences between levels, and evaluation would not.
    """
    if len(levels) == 1:
        return [module(levels[0])]
    if isinstance(module, Multilevel):
        return module(levels)
    if isinstance(module, nn.Sequential):
        for part in module:
            levels = on_levels(part, levels)
        return levels
    if not (isinstance(module, nn.BatchNorm2d | nn.SyncBatchNorm) and module.training):
        return [module(x) for x in levels]
    pixels = [x.permute(0, 2, 3, 1) for x in levels]
    rows = [part.flatten(0, 2) for part in pixels]
    normed = module(torch.cat(rows)[None, :, None].permute(0, 3, 1, 2))
    parts = normed.permute(0, 2, 3, 1).flatten(0, 2).split([len(row) for row in rows])
    # Copies, since a ReLU may follow in place.
    return [
        part.view(x.shape).permute(0, 3, 1, 2).clone()
        for part, x in zip(parts, pixels, strict=True)
    ]

"""A U-Net from fields to fields."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from affinet.geometry.fields import SCALAR, FieldType, as_field_type
from affinet.geometry.foreground import background_of, find_foreground
from affinet.geometry.groups import NAMES, Group, as_group
from affinet.geometry.matrices import invert_affine
from affinet.geometry.warp import warp
from affinet.models._blocks import Block
from affinet.models._network import positive_ints
from affinet.models.moment_frame import (
    SPREAD,
    check_frame,
    group_in_frame,
    moment_frame,
    position_channels,
    position_maps,
)
from affinet.nn._arguments import any_parameter, at_least_float32, check_depth, positive_int
from affinet.nn._typed import TypedModule, scalars_of
from affinet.nn.equivar_layer import EquivarLayer
from affinet.nn.joining import FieldConcat, KeepAmplitude
from affinet.nn.pointwise import FieldLinear
from affinet.nn.pooling import FieldPool
from affinet.nn.resizing import FieldUpsample


class _Level(nn.Module):
    """One step down the U, all that lies below it, and the step back up."""

    def __init__(self, width: int, lower: int, below: nn.Module, merge: Block, pad: str) -> None:
        super().__init__()
        self.pool, self.below = FieldPool(width), below
        self.narrow = nn.Conv2d(lower, width, 1)
        self.enlarge = FieldUpsample(
            width, padding="circular" if pad == "circular" else "replicate"
        )
        self.join, self.merge = FieldConcat(width, width), merge

    def forward(self, x: Tensor) -> Tensor:
        coarse = self.enlarge(self.narrow(self.below(self.pool(x))), x.shape[2:])
        return self.merge(self.join(x, coarse))


class EquivariantUNet(TypedModule):
    """Maps fields to fields on the same pixels: masks, heat maps, flows. Train it upright.

    With ``resample`` it works in the frame that the input's moments set, where only a rotation is
    left for its layers, and warps the answer back. That suits one object on a plain background.
    Without, its layers are the group's own and it commutes with shifts, which suits clutter and
    periodic fields; but at this depth it is then equivariant only to rotations and reflections, not
    to scaling or shear.

    Args:
        in_type: A :class:`affinet.FieldType`, its text, or a number of scalars.
        out_type: Likewise. For a mask, one scalar for each class gives logits.
        widths: Scalars at each level. The image is halved between levels.
        depth: Layers at each level on the way down. There is one on the way up.
        resample: It is on by default if the group scales or shears, the input holds scalars and the
            padding is not ``circular``.
        side: The side of the frame, in pixels. The output has no finer detail.
        spread: The object's standard deviation in the frame; ``0.2 * side`` if ``None``.
        amplitude: About the largest value of the input's scalars, if their strength matters. If
            ``None``, the layers ignore the input's contrast.
        convolutions: Plain 3 x 3 convolutions in place of the layers, as a baseline.
        options: For every layer, such as ``reflections``, ``sigma`` or ``padding="circular"``.

    Example:
        >>> net = EquivariantUNet("1 scalar", "3 scalar + 1 vector", group="affine")
        >>> net(torch.rand(2, 1, 45, 60)).shape
        torch.Size([2, 5, 45, 60])
    """

    def __init__(
        self,
        in_type: FieldType | str | int = 1,
        out_type: FieldType | str | int = 1,
        group: str | Group = "affine",
        widths: Sequence[int] = (16, 32, 64),
        depth: int = 2,
        *,
        resample: bool | None = None,
        side: int = 32,
        spread: float | None = None,
        amplitude: float | None = None,
        convolutions: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(as_field_type(in_type), as_field_type(out_type))
        widths = positive_ints("widths", widths)
        check_depth("depth", len(widths) * (positive_int("depth", depth) + 1))
        self.group = as_group(group, options.pop("reflections", False))
        padding = options.get("padding", "replicate")
        self.resample = self._resamples(resample, padding)
        self.side, self.spread = side, SPREAD * side if spread is None else spread
        self.config = {
            "in_type": str(self.in_type),
            "out_type": str(self.out_type),
            "group": self.group.name if self.group.name in NAMES else self.group,
            "reflections": self.group.reflections,
            "widths": widths,
            "depth": depth,
            "resample": self.resample,
            "side": side,
            "spread": self.spread,
            "amplitude": amplitude,
            "convolutions": convolutions,
            **options,
        }

        self.layer_group, given = self.group, self.in_type
        self.keep = None if amplitude is None else KeepAmplitude(given, amplitude)
        given = given if self.keep is None else self.keep.out_type
        self.locate = None
        if self.resample:
            check_frame(self.group, side, self.spread)
            self.layer_group = group_in_frame(self.group)
            added = position_channels(self.layer_group) + self.group.keeps_areas
            self.locate = FieldConcat(given, added)
            given = self.locate.out_type
        options = {"invariants": "extended", **options, "group": self.layer_group}

        def end(before: FieldType, after: FieldType) -> nn.Module:
            if convolutions:
                return nn.Conv2d(before.channels, after.channels, 3, padding=1)
            return EquivarLayer(before, after, hidden=max(widths[0], after.channels), **options)

        def block(before: int, after: int) -> Block:
            return Block(before, after, None if convolutions else options)

        def stage(before: int, width: int, count: int) -> list[nn.Module]:
            return [block(width if i else before, width) for i in range(count)]

        top = FieldType(widths[0])
        self.stem = nn.Sequential(end(given, top), nn.BatchNorm2d(widths[0]), nn.ReLU())
        levels: list[nn.Module] = []
        for width, lower in reversed(list(pairwise(widths))):
            below = nn.Sequential(*stage(width, lower, depth), *levels)
            levels = [_Level(width, lower, below, block(2 * width, width), padding)]
        self.body = nn.Sequential(*stage(widths[0], widths[0], depth - 1), *levels)
        pointwise = self.out_type.is_scalar
        self.head = FieldLinear(top, self.out_type) if pointwise else end(top, self.out_type)
        # Hidden maps are scalars, which cannot hold a uniform flow, so such fields get a skip.
        kinds = {kind for _, kind in self.in_type.blocks} - {SCALAR}
        self.skips = nn.ModuleDict(
            {
                str(place): FieldLinear(self.in_type, f"{count} {kind}")
                for place, (count, kind) in enumerate(self.out_type.blocks)
                if kind in kinds
            }
        )

    def _resamples(self, asked: bool | None, padding: str) -> bool:
        has_scalars = any(kind == SCALAR for _, kind in self.in_type.blocks)
        if asked is None:
            deforms = self.group.scales or self.group.shears
            return deforms and has_scalars and padding != "circular" and self.group.name in NAMES
        if asked and not has_scalars:
            raise ValueError(
                f'resample finds the object in the scalars, and "{self.in_type}" holds none'
            )
        if asked and padding == "circular":
            raise ValueError(
                "a periodic image has no centre to resample about; pass resample=False"
            )
        return bool(asked)

    def _unet(self, x: Tensor) -> Tensor:
        return self.head(self.body(self.stem(x.to(memory_format=torch.channels_last))))

    def _in_frame(self, x: Tensor) -> Tensor:
        assert self.locate is not None
        scalars = at_least_float32(scalars_of(self.in_type, x))
        ink = find_foreground(scalars, background_of(scalars))
        frame = moment_frame(ink, self.group, self.side, self.spread)
        size = (self.side, self.side)
        seen = warp(x, frame.matrix, size, mode="bicubic", fill=background_of(x))
        seen = self.in_type.act(frame.matrix, seen)
        # The position maps share a SupNorm with the input, so they would reveal its contrast.
        seen = (
            seen / ink.contrast.to(x.dtype)
            if self.keep is None
            else self.keep(seen) / self.keep.unit
        )
        added = position_maps(seen, self.layer_group)
        out = self._unet(
            self.locate(seen, frame.with_size(added) if self.group.keeps_areas else added)
        )
        back = invert_affine(frame.matrix)
        out = warp(out, back, x.shape[2:], fill=background_of(out), antialias=False)
        return self.out_type.act(back, out)

    def forward(self, x: Tensor) -> Tensor:
        self._check(x, any_parameter(self.stem))
        if self.resample:
            out = self._in_frame(x)
        else:
            out = self._unet(x if self.keep is None else self.keep(x))
        blocks = [part.flatten(1, 2) for part in self.out_type.split(out)]
        for place, skip in self.skips.items():
            blocks[int(place)] = blocks[int(place)] + skip(x)
        return torch.cat(blocks, 1)

"""A U-Net from fields to fields."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, cast

import torch
from torch import Tensor, nn

from affinet._modes import evaluating
from affinet.geometry.fields import SCALAR, FieldType, as_field_type
from affinet.geometry.foreground import background_of, find_foreground
from affinet.geometry.groups import NAMES, Group, as_group
from affinet.geometry.matrices import invert_affine
from affinet.geometry.warp import warp
from affinet.invariants.selection import needs_supnorm
from affinet.models._blocks import Block
from affinet.models._network import group_config, positive_ints
from affinet.models._saving import Savable
from affinet.models.moment_frame import (
    SPREAD,
    ClutterCheck,
    check_frame,
    group_in_frame,
    moment_frame,
    position_channels,
    position_maps,
)
from affinet.models.pyramid import SCALES, Levels, Multilevel, Pyramid, on_levels, without_scaling
from affinet.models.tiling import in_tiles
from affinet.nn._arguments import any_parameter, at_least_float32, check_depth, positive_int
from affinet.nn._typed import TypedModule, scalars_of
from affinet.nn.equivar_layer import EquivarLayer
from affinet.nn.joining import FieldConcat, KeepAmplitude
from affinet.nn.pointwise import FieldLinear
from affinet.nn.pooling import FieldPool
from affinet.nn.resizing import FieldUpsample


class _Level(Multilevel):
    """One step down the U, all that lies below it, and the step back up."""

    def __init__(self, width: int, lower: int, below: nn.Module, merge: Block, pad: str) -> None:
        super().__init__()
        self.pool, self.below = FieldPool(width), below
        self.narrow = nn.Conv2d(lower, width, 1)
        self.enlarge = FieldUpsample(
            width, padding="circular" if pad == "circular" else "replicate"
        )
        self.join, self.merge = FieldConcat(width, width), merge

    def on_levels(self, levels: Levels) -> Levels:
        lower = on_levels(self.below, on_levels(self.pool, levels))
        joined = [
            self.join(x, self.enlarge(self.narrow(coarse), x.shape[2:]))
            for x, coarse in zip(levels, lower, strict=True)
        ]
        return on_levels(self.merge, joined)


class EquivariantUNet(TypedModule, Savable):
    """Maps fields to fields on the same pixels: masks, heat maps, flows. Train it upright.

    With ``resample`` it works in the frame that the input's moments set, where only a rotation is
    left for its layers, and warps the answer back. That suits one object on a plain background.
    Without, each output depends only on the pixels within ``reach``, which suits clutter, large
    images and periodic fields. It is then equivariant to rotations and reflections, and deals with
    scale by sharing its weights over an image pyramid. At this depth it does not hold under shear.

    Args:
        in_type: A :class:`affinet.FieldType`, its text, or a number of scalars.
        out_type: Likewise. For a mask, one scalar for each class gives logits.
        widths: Scalars at each level. The image is halved between levels.
        depth: Layers at each level on the way down. There is one on the way up.
        resample: It is on by default if the group is ``affine``, ``equiaffine``, ``scale`` or
            ``shear``, the input holds scalars and the padding is not ``circular``. With
            ``norm="sup"`` that holds for ``similarity`` too. Clutter then gives a warning.
        norm: That of the layers. By default it is ``local``, or ``sup`` with ``resample``.
        scales: The pyramid shrinks the image by each of these, and each pixel's output is a learned
            mix of the levels'. If the group scales and the layers are local, the default is
            ``(1, 1.5, 2)``, for objects from half to twice their trained size.
        side: The side of the frame, in pixels. The output has no finer detail.
        spread: The object's standard deviation in the frame; ``0.2 * side`` if ``None``.
        amplitude: About the largest value of the input's scalars. If ``None``, local layers expect
            values of order 1, and SupNorm ignores the input's contrast.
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
        norm: str | None = None,
        scales: Sequence[float] | None = None,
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
        obstacle = needs_supnorm(self.group, options.get("invariants"), options.get("supnorm"))
        if norm is None and (convolutions or obstacle):
            norm = "sup"
        self.resample = self._resamples(resample, padding, norm)
        self.norm = norm or ("sup" if self.resample else "local")
        self.pyramid = self._pyramid(scales, padding)
        self.side, self.spread = side, SPREAD * side if spread is None else spread
        self.config = {
            "in_type": str(self.in_type),
            "out_type": str(self.out_type),
            **group_config(self.group),
            "widths": widths,
            "depth": depth,
            "resample": self.resample,
            "norm": self.norm,
            "scales": self.pyramid.scales,
            "side": side,
            "spread": self.spread,
            "amplitude": amplitude,
            "convolutions": convolutions,
            **options,
        }

        self.layer_group = without_scaling(self.group) if len(self.pyramid) > 1 else self.group
        given = self.in_type
        self.keep = None if amplitude is None else KeepAmplitude(given, amplitude)
        given = given if self.keep is None else self.keep.out_type
        self.locate = None
        if self.resample:
            check_frame(self.group, side, self.spread)
            self.layer_group = group_in_frame(self.group)
            added = position_channels(self.layer_group) + self.group.keeps_areas
            self.locate = FieldConcat(given, added)
            given = self.locate.out_type
        self._check_clutter = ClutterCheck("For cluttered images, pass resample=False.")
        options = {
            "invariants": "extended",
            **options,
            "group": self.layer_group,
            "norm": self.norm,
        }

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
        self.level_score = nn.Conv2d(widths[0], 1, 1, bias=False) if len(self.pyramid) > 1 else None
        # Hidden maps are scalars, which cannot hold a uniform flow, so such fields get a skip.
        kinds = {kind for _, kind in self.in_type.blocks} - {SCALAR}
        self.skips = nn.ModuleDict(
            {
                str(place): FieldLinear(self.in_type, f"{count} {kind}")
                for place, (count, kind) in enumerate(self.out_type.blocks)
                if kind in kinds
            }
        )

    def _resamples(self, asked: bool | None, padding: str, norm: str | None) -> bool:
        has_scalars = any(kind == SCALAR for _, kind in self.in_type.blocks)
        if asked is None:
            by_pyramid = self.group.name == "similarity" and norm != "sup"
            deforms = (self.group.scales or self.group.shears) and not by_pyramid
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

    def _pyramid(self, scales: Sequence[float] | None, padding: str) -> Pyramid:
        fits = not self.resample and padding != "circular"
        if scales is None:
            return Pyramid(SCALES if fits and self.group.scales and self.norm == "local" else [1])
        if (pyramid := Pyramid(scales)).scales != [1] and not fits:
            cause = "a moment frame sets the scale" if self.resample else "levels are not periodic"
            raise ValueError(f"scales={scales!r} cannot be used here, because {cause}")
        return pyramid

    def _unet(self, x: Tensor) -> Tensor:
        given = self.in_type if self.keep is None else self.keep.out_type
        levels = self.pyramid.shrink([x] * len(self.pyramid), given)
        features = on_levels(self.body, on_levels(self.stem, levels))
        outs = self.pyramid.restore(on_levels(self.head, features), self.out_type, x.shape[2:])
        if self.level_score is None:
            return outs[0]
        scores = self.pyramid.restore(
            on_levels(self.level_score, features), FieldType(1), x.shape[2:]
        )
        return (torch.stack(scores).softmax(0) * torch.stack(outs)).sum(0)

    def _in_frame(self, x: Tensor) -> Tensor:
        assert self.locate is not None
        scalars = at_least_float32(scalars_of(self.in_type, x))
        self._check_clutter(scalars)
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
        elif self.keep is None:
            out = self._unet(x)
        else:
            out = self._unet(self.keep(x) / (self.keep.unit if self.norm == "local" else 1))
        blocks = [part.flatten(1, 2) for part in self.out_type.split(out)]
        for place, skip in self.skips.items():
            blocks[int(place)] = blocks[int(place)] + skip(x)
        return torch.cat(blocks, 1)

    @property
    def reach(self) -> int | None:
        """In eval mode, an output depends on no pixel further away than this along an axis.

        It is ``None`` if it can depend on the whole image.
        """
        if self.resample or self.config.get("padding") == "circular":
            return None
        if self.config["convolutions"]:
            radius = 1
        elif self.norm == "local":
            stencil = cast(EquivarLayer, self.stem[0]).derivatives.stencil
            radius = len(stencil.smooth) * (1 + stencil.chained)
        else:
            return None
        depth, rank = self.config["depth"], max(kind.rank for _, kind in self.in_type.blocks)
        # A step down the U pools, has `depth` layers on pixels twice as wide, enlarges and merges.
        step = 1 + 2 * depth * radius + 3 + radius
        reach = radius * (depth + max(rank - 1, 1)) + step * (self._stride - 1)
        return (
            reach
            if self.pyramid.scales == [1]
            else math.ceil((reach + 6) * max(1, *self.pyramid.scales))
        )

    @property
    def _stride(self) -> int:
        return 2 ** (len(self.config["widths"]) - 1)

    def predict(self, x: Tensor, tile: int = 1024, *, quiet: bool = False) -> Tensor:
        """Return the output in eval mode, computed in overlapping tiles to bound the memory.

        The result equals that of one pass to rounding error. ``x`` and the result may be on the
        CPU while the network is on a GPU.

        Args:
            tile: The side of the part that each pass keeps. It reads ``reach`` more on every side.
            quiet: Show no progress.
        """
        if self.reach is None:
            raise ValueError(
                "this network's outputs depend on the whole image, so tiles would change them. "
                'Tiles need norm="local" and resample=False, and no circular padding'
            )
        self._check(x)
        device = next(self.parameters()).device
        sizes = positive_int("tile", tile), self.reach, self._stride * self.pyramid.period
        with evaluating(self):
            return in_tiles(lambda part: self(part.to(device)), x, *sizes, quiet)

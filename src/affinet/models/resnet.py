"""ResNets for small images, made of InvarLayers or, as a baseline, of plain convolutions."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from affinet.geometry.groups import Group, as_group
from affinet.models._fused_blocks import can_fuse, run_fused
from affinet.models._network import (
    CVPR_PADDING,
    ICLR_PADDING,
    Details,
    Network,
    Smooth,
    choose_details,
    layer_options,
    unsmoothed,
)
from affinet.nn._arguments import channel_count, check_depth, make_activation, positive_int
from affinet.nn._fusing import is_plain
from affinet.nn.downsampling import centred_avg_pool
from affinet.nn.invar_layer import InvarLayer

SHORTCUT = ("subsample", "average")
_BOTTLENECKS = (3, 4, 6, 3)
_EXPANSION = 4


@dataclass(frozen=True)
class Parts:
    """How a ResNet's spatial layers and shortcuts are made."""

    options: dict[str, Any]
    shortcut: str

    def __post_init__(self) -> None:
        if self.shortcut not in ("subsample", "average"):
            raise ValueError(f'shortcut must be "subsample" or "average", got {self.shortcut!r}')

    def layer(self, before: int, after: int, stride: int = 1) -> nn.Module:
        if self.options["group"] is None:
            return nn.Conv2d(before, after, 3, stride, 1, bias=False)
        return InvarLayer(before, after, stride=stride, **self.options)

    def activation(self) -> Any:
        return make_activation(self.options["activation"])


def _shrink(x: Tensor, stride: int, shortcut: str) -> Tensor:
    if shortcut == "average" or stride == 1:
        return centred_avg_pool(x, stride)
    return x[:, :, ::stride, ::stride]


class _BasicBlock(nn.Module):
    def __init__(self, before: int, width: int, stride: int, parts: Parts) -> None:
        super().__init__()
        self.stride, self.shortcut, self.added = stride, parts.shortcut, width - before
        self.conv1, self.bn1 = parts.layer(before, width, stride), nn.BatchNorm2d(width)
        self.conv2, self.bn2 = parts.layer(width, width), nn.BatchNorm2d(width)
        self.activation = parts.activation()

    def forward(self, x: Tensor, smooth: Smooth = unsmoothed) -> Tensor:
        out = self.bn2(self.conv2(smooth(self.activation(self.bn1(self.conv1(x))))))
        x = _shrink(x, self.stride, self.shortcut)
        if self.added:
            x = pad(x, [0, 0, 0, 0, self.added // 2, self.added - self.added // 2])
        return smooth(self.activation(out + x))


class _Stage(nn.Sequential):
    def forward(self, x: Tensor) -> Tensor:
        blocks = list(self)
        # One call keeps every block's output until it ends, which only a backward pass needs.
        while blocks and not (torch.is_grad_enabled() and _fuse(blocks, x)):
            x = blocks.pop(0)(x)
        return run_fused(blocks, x) if blocks else x


def _fuse(blocks: list[nn.Module], x: Tensor) -> bool:
    return all(is_plain(block, _BasicBlock) for block in blocks) and can_fuse(blocks, x)


class _Bottleneck(nn.Module):
    def __init__(self, before: int, width: int, stride: int, parts: Parts) -> None:
        super().__init__()
        after = _EXPANSION * width
        self.stride, self.shortcut = stride, parts.shortcut
        self.conv1, self.bn1 = nn.Conv2d(before, width, 1, bias=False), nn.BatchNorm2d(width)
        self.conv2, self.bn2 = parts.layer(width, width, stride), nn.BatchNorm2d(width)
        self.conv3, self.bn3 = nn.Conv2d(width, after, 1, bias=False), nn.BatchNorm2d(after)
        self.activation = parts.activation()
        self.downsample = nn.Sequential()
        if before != after:
            self.downsample.extend([nn.Conv2d(before, after, 1, bias=False), nn.BatchNorm2d(after)])

    def forward(self, x: Tensor, smooth: Smooth = unsmoothed) -> Tensor:
        out = self.activation(self.bn1(self.conv1(x)))
        out = self.bn3(self.conv3(self.activation(self.bn2(self.conv2(out)))))
        x = self.downsample(_shrink(x, self.stride, self.shortcut))
        return smooth(self.activation(out + x))


class ResNetTrunk(Network):
    """The stem and stages, under torchvision's names. ``options`` must be resolved already."""

    def __init__(
        self, depth: int, width: int, details: Details, options: dict[str, Any], **config: Any
    ) -> None:
        if positive_int("depth", depth) < 8 or depth % 6 != 2:
            raise ValueError(f"depth must be 50, or 6 n + 2 as in 8, 14, 20 or 32; got {depth}")
        check_depth("depth", depth)
        width = channel_count("width", width)
        super().__init__(details, **config, depth=depth, width=width, **options)
        parts = Parts(options, details.values["shortcut"])
        self.conv1, self.bn1 = parts.layer(self.in_channels, width), nn.BatchNorm2d(width)
        self.activation = parts.activation()
        block, expansion = (_Bottleneck, _EXPANSION) if depth == 50 else (_BasicBlock, 1)
        counts = _BOTTLENECKS if depth == 50 else (depth // 6,) * 3
        self.stage_names = [f"layer{index + 1}" for index in range(len(counts))]
        self.trunk_channels, self.trunk_stride = width, 2 ** (len(counts) - 1)
        for index, count in enumerate(counts):
            stage = _Stage()
            for stride in [2 if index else 1] + [1] * (count - 1):
                stage.append(block(self.trunk_channels, width * 2**index, stride, parts))
                self.trunk_channels = expansion * width * 2**index
            self.add_module(self.stage_names[index], stage)

    def features(self, images: Tensor) -> Tensor:
        """The last stage's scalar feature maps."""
        x = self.prepared(images)
        smooth = self.smoothing(x)
        x = smooth(self.activation(self.bn1(self.conv1(x))))
        for name in self.stage_names:
            if not self.adapted:
                x = getattr(self, name)(x)
                continue
            for block in getattr(self, name):
                x = block(x, smooth)
        return x


class ResNet(ResNetTrunk):
    """A ResNet classifier with a stride-1 stem, whose 3 x 3 convolutions are InvarLayers.

    It is exactly invariant to quarter turns, if the group has them. With ``published=True`` it is
    the ResNet-32 of Li et al., CVPR 2024, which is not.

    Args:
        group: As for :class:`affinet.InvarLayer`, or ``None`` for plain convolutions.
        depth: ``6 n + 2`` for three stages of ``n`` basic blocks with parameter-free shortcuts,
            or 50 for the ResNet-50 layout of Li et al., ICLR 2025. At most 4,096.
        width: Channels of the stem; 16 if ``None``, or 64 at depth 50.
        shortcut: At stride 2, ``average`` (the default) pools about the centre. ``subsample``
            keeps every second pixel, which is off centre on an even side.
        pooling: The global ``max`` or ``mean``. A mean grows with the object's area, so it is the
            default only for groups that preserve areas.
        published: Use the papers' padding, ``subsample`` and ``mean``. Weights from releases
            without this argument need it. ``stencils="published"`` and ``group=None`` imply it.
        adapted: Smooth between the layers, as :class:`affinet.nn.AdaptedStack` does.
        options: For every ``InvarLayer``. ``sigma`` defaults to the papers'.

    Example:
        >>> sum(weight.numel() for weight in ResNet(group="affine").parameters())
        363098
    """

    def __init__(
        self,
        in_channels: int = 1,
        classes: int = 10,
        group: str | Group | None = "affine",
        *,
        depth: int = 32,
        width: int | None = None,
        shortcut: str | None = None,
        pooling: str | None = None,
        published: bool | None = None,
        adapted: bool = False,
        **options: Any,
    ) -> None:
        if pooling not in (None, "mean", "max"):
            raise ValueError(f'pooling must be "mean" or "max", got {pooling!r}')
        given = {**options, "shortcut": shortcut, "pooling": pooling}
        if group is not None:
            details = choose_details(
                published,
                given,
                padding=ICLR_PADDING if depth == 50 else CVPR_PADDING,
                shortcut=SHORTCUT,
                pooling=("mean", "mean" if as_group(group).keeps_areas else "max"),
            )
            options = layer_options(group, details, options)
        elif unused := sorted(set(options) - {"activation"}) + ["adapted"] * adapted:
            raise ValueError(f"group=None means plain convolutions, which take no {unused[0]}")
        else:
            shortcut = "subsample" if shortcut is None else shortcut
            details = Details({"shortcut": shortcut, "pooling": pooling or "mean"})
            options = {"group": None, "activation": "relu", **options}
        width = (64 if depth == 50 else 16) if width is None else width
        own = {"in_channels": in_channels, "classes": classes}
        super().__init__(depth, width, details, options, adapted=adapted, **own)
        self.pooling = details.values["pooling"]
        self.fc = nn.Linear(self.trunk_channels, positive_int("classes", classes))

    def forward(self, images: Tensor) -> Tensor:
        x = self.features(images)
        return self.fc(x.mean((2, 3)) if self.pooling == "mean" else x.amax((2, 3)))

"""A classifier for cluttered images."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from affinet.geometry.fields import FieldType
from affinet.geometry.groups import Group, as_group
from affinet.models._blocks import with_skip
from affinet.models._network import group_config, positive_ints
from affinet.models._saving import Savable
from affinet.models.pyramid import SCALES, Levels, Multilevel, Pyramid, on_levels, without_scaling
from affinet.nn._arguments import any_parameter, check_depth, check_features, positive_int
from affinet.nn.downsampling import centred_blur_pool
from affinet.nn.invar_layer import InvarLayer


class _Residual(Multilevel):
    """A layer and batch norm, added to the input. The layer holds the only ReLU."""

    def __init__(self, before: int, after: int, halves: bool, options: dict[str, Any]) -> None:
        super().__init__()
        self.layer, self.norm = InvarLayer(before, after, **options), nn.BatchNorm2d(after)
        self.halves = halves

    def on_levels(self, levels: Levels) -> Levels:
        updates = on_levels(self.layer, levels)
        if self.halves:  # Pooling first leaves batch norm a quarter of the pixels.
            updates, levels = ([*map(centred_blur_pool, xs)] for xs in (updates, levels))
        pairs = zip(on_levels(self.norm, updates), levels, strict=True)
        return [with_skip(update, x) for update, x in pairs]


class LocalResNet(Savable):
    """An invariant classifier for cluttered images and textures of any size. Train it upright.

    Residual blocks of local layers work on the image's own pixels, and their last maps are
    averaged. If the group scales, the same weights see each level of an image pyramid, and each
    class takes its highest logit. In training, each image of a batch goes to one random level.

    Args:
        in_channels: Channels of the images, whose values should be of order 1.
        classes: The number of logits.
        group: A named group. ``rotation`` and ``similarity`` learn best, since the invariants of
            the groups with shear say less about an image.
        widths: Channels of each stage. The image is halved between stages.
        depths: Layers in each stage.
        norm: That of the layers.
        scales: The pyramid shrinks the image by each of these. If the group scales, the default is
            ``(1, 1.5, 2)``, for objects up to twice their trained size. Smaller ones fare worse.
        options: For every layer, such as ``reflections`` or ``sigma``.

    Example:
        >>> LocalResNet(3, 10, group="rotation")(torch.rand(2, 3, 45, 60)).shape
        torch.Size([2, 10])
    """

    def __init__(
        self,
        in_channels: int = 3,
        classes: int = 10,
        group: str | Group = "rotation",
        widths: Sequence[int] = (16, 48, 96, 160),
        depths: Sequence[int] = (1, 2, 2, 1),
        *,
        norm: str = "local",
        scales: Sequence[float] | None = None,
        **options: Any,
    ) -> None:
        super().__init__()
        widths = positive_ints("widths", widths)
        depths = positive_ints("depths", depths, len(widths))
        check_depth("depths", sum(depths))
        self.in_type = FieldType(positive_int("in_channels", in_channels))
        self.group = as_group(group, options.pop("reflections", False))
        self.pyramid = Pyramid((SCALES if self.group.scales else [1]) if scales is None else scales)
        options = {"invariants": "extended", **options, "norm": norm}
        self.config = {
            "in_channels": in_channels,
            "classes": positive_int("classes", classes),
            **group_config(self.group),
            "widths": widths,
            "depths": depths,
            "scales": self.pyramid.scales,
            **options,
        }
        options["group"] = without_scaling(self.group) if len(self.pyramid) > 1 else self.group

        blocks, before = [], in_channels
        for stage, (width, depth) in enumerate(zip(widths, depths, strict=True), 1):
            for place in range(1, depth + 1):
                halves = place == depth and stage < len(widths)
                blocks.append(_Residual(before, width, halves, options))
                before = width
        widen = nn.Conv2d(before, 2 * before, 1, bias=False)
        self.body = nn.Sequential(*blocks, widen, nn.BatchNorm2d(2 * before), nn.ReLU(inplace=True))
        self.classify = nn.Linear(2 * before, classes)

    def _logits(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        levels = on_levels(self.body, self.pyramid.shrink(inputs, self.in_type))
        # In this order the gradient stays channels-last.
        return [self.classify(x.permute(0, 2, 3, 1).mean((1, 2))) for x in levels]

    def forward(self, images: Tensor) -> Tensor:
        check_features(images, self.in_type.channels, "LocalResNet", any_parameter(self.classify))
        count = len(self.pyramid)
        if self.training and 1 < count <= len(images):
            # Levels that are trained together lean on each other, and fail when the scale changes.
            order = torch.randperm(len(images), device=images.device)
            return torch.cat(self._logits(images[order].tensor_split(count)))[order.argsort()]
        # In a mean, the levels at sizes that were never trained would outvote the one that fits.
        return torch.stack(self._logits([images] * count)).amax(0)

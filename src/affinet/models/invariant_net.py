"""A classifier that trains on upright images and works in any pose."""

from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor, nn

from affinet.geometry.foreground import background_of, find_foreground
from affinet.geometry.groups import Group, as_group
from affinet.geometry.warp import warp
from affinet.models._blocks import Block
from affinet.models._network import positive_ints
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
from affinet.nn._arguments import (
    at_least_float32,
    channel_count,
    check_depth,
    check_features,
    positive_int,
)
from affinet.nn.pooling import FieldPool


class _Member(nn.Module):
    """One member of the ensemble, which maps the normalised view to logits."""

    def __init__(
        self,
        before: int,
        classes: int,
        widths: Sequence[int],
        depths: Sequence[int],
        layer: dict[str, Any] | None,
    ) -> None:
        super().__init__()
        self.trunk = nn.Sequential()
        for width, depth in zip(widths, depths, strict=True):
            if self.trunk:
                self.trunk.append(FieldPool(before))
            for _ in range(depth):
                self.trunk.append(Block(before, width, layer))
                before = width
        wide = 4 * before
        self.trunk.extend([nn.Conv2d(before, wide, 1, bias=False), nn.BatchNorm2d(wide), nn.ReLU()])
        self.classify = nn.Linear(wide, classes)

    def forward(self, view: Tensor) -> Tensor:
        return self.classify(self.trunk(view).mean((2, 3)))


class InvariantNet(Savable):
    """Classifies one object on a plain background, in any pose of a group, without augmentation.

    The object's moments remove its translation, scale and shear exactly. That leaves a rotation,
    under which deep stacks of InvarLayers stay nearly equivariant. The network takes
    ``(B, in_channels, H, W)`` of any size, float or uint8, and ignores the background's level and
    the contrast. With one channel it also treats dark on light as light on dark. The whole object
    must be in view, and clutter gives a warning.

    Args:
        group: A named group. Give no more than the data needs: under ``affine`` a circle and an
            ellipse are one shape.
        widths: Channels of each stage. The image is halved between stages.
        depths: Layers of each stage.
        side: The side of the frame that the object is resampled into, in pixels.
        spread: The object's standard deviation there; ``0.2 * side`` if ``None``.
        any_turn: ``False`` for objects that are rotated by at most about 20 degrees. The network
            then sees their orientation and can tell a 6 from a 9, but is not rotation-invariant.
        convolutions: Plain 3 x 3 convolutions behind the same frame, as a baseline.
        members: The size of an ensemble that shares the frame and averages its logits. That helps
            most if each was trained alone; they are in ``net.members``.
        options: For every ``InvarLayer``, such as ``reflections`` or ``sigma``.

    Example:
        >>> InvariantNet(1, 10, group="affine")(torch.rand(2, 1, 40, 56)).shape
        torch.Size([2, 10])
    """

    def __init__(
        self,
        in_channels: int = 1,
        classes: int = 10,
        group: str | Group = "affine",
        widths: Sequence[int] = (24, 32, 64),
        depths: Sequence[int] = (1, 3, 2),
        *,
        side: int = 20,
        spread: float | None = None,
        any_turn: bool = True,
        convolutions: bool = False,
        members: int = 1,
        **options: Any,
    ) -> None:
        super().__init__()
        widths = positive_ints("widths", widths)
        depths = positive_ints("depths", depths, len(widths))
        check_depth("depths", sum(depths))
        check_depth("members x depths", positive_int("members", members) * sum(depths))
        self.in_channels = channel_count("in_channels", in_channels)
        self.group = as_group(group, options.pop("reflections", False))
        self.side, self.spread = side, SPREAD * side if spread is None else spread
        check_frame(self.group, side, self.spread)
        self.config = {
            "in_channels": in_channels,
            "classes": classes,
            "group": self.group.name,
            "reflections": self.group.reflections,
            "widths": widths,
            "depths": depths,
            "side": side,
            "spread": self.spread,
            "any_turn": any_turn,
            "convolutions": convolutions,
            "members": members,
            **options,
        }
        if self.group.reflections and not any_turn:
            raise ValueError("any_turn=False excludes reflections, since two make a rotation")
        self.any_turn = any_turn
        self._check_clutter = ClutterCheck("For cluttered images, use LocalResNet.")
        self.layer_group = group_in_frame(self.group) if any_turn else Group("scale")
        options = {"invariants": "extended", **options, "group": self.layer_group}
        layer = None if convolutions else options

        before = in_channels + position_channels(self.layer_group) + self.group.keeps_areas
        shape = (before, positive_int("classes", classes), widths, depths, layer)
        self.members = nn.ModuleList(_Member(*shape) for _ in range(members))

    def view(self, images: Tensor) -> Tensor:
        """Return the layers' input: the object in its moment frame, then the position maps."""
        weight = cast(_Member, self.members[0]).classify.weight
        if isinstance(images, Tensor) and images.dtype == torch.uint8:
            images = images.to(weight.dtype) / 255
        check_features(images, self.in_channels, "InvariantNet", weight)
        exact = at_least_float32(images)
        self._check_clutter(exact)
        background = background_of(exact)
        ink = find_foreground(exact, background)
        frame = moment_frame(ink, self.group, self.side, self.spread, self.any_turn)
        detail = (exact - background[..., None, None]) / ink.contrast
        if self.in_channels == 1:
            detail = detail * (detail * ink.mass).sum((2, 3), keepdim=True).sign()
        seen = warp(detail, frame.matrix, (self.side, self.side), mode="bicubic")
        seen = torch.cat([seen, position_maps(seen, self.layer_group)], 1)
        return (frame.with_size(seen) if self.group.keeps_areas else seen).to(images.dtype)

    def forward(self, images: Tensor) -> Tensor:
        view = self.view(images).to(memory_format=torch.channels_last)
        return torch.stack([member(view) for member in self.members]).mean(0)

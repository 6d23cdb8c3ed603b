"""A classifier for centred objects that scores twelve rotations in one pass."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import grid_sample

from affinet.models._saving import Savable
from affinet.nn._arguments import check_features

_ANGLES, _RADII = 48, 16


class _Ring(nn.Module):
    """A convolution that wraps around in angle, with batch norm and ReLU.

    Angles run along the rows: a convolution trains much faster on long rows than on short ones.
    """

    def __init__(self, before: int, after: int, kernel: int = 3, stride: tuple[int, int] = (1, 1)):
        super().__init__()
        self.reach = kernel // 2
        self.conv = nn.Conv2d(before, after, kernel, stride, (self.reach, 0), bias=False)
        self.norm = nn.BatchNorm2d(after)

    def forward(self, x: Tensor) -> Tensor:
        # Sliced with channels last, so that the gradient keeps that layout too.
        x = x.permute(0, 2, 3, 1)
        wrapped = torch.cat([x[:, :, -self.reach :], x, x[:, :, : self.reach]], 2)
        return self.norm(self.conv(wrapped.permute(0, 3, 1, 2))).relu_()


class PolarCNN(Savable):
    """Plain convolutions on a polar grid about the image's centre, where a rotation is a shift.

    Unlike this library's layers it samples the rotations: it commutes with multiples of 30 degrees,
    and learns the rest. It sees the disc inside a square image of any size.

    Args:
        widths: Channels of three stages, and of the hidden linear layer.
        invariant: Return ``(B, classes)`` logits summed over all rotations. The default gives those
            of the unrotated image, which a :class:`affinet.canonical.Judge` needs.

    Example:
        >>> import torch
        >>> PolarCNN().turns(torch.rand(2, 1, 28, 28)).shape
        torch.Size([2, 12, 10])
    """

    TURNS = 12
    grid: Tensor
    radius: Tensor

    def __init__(
        self,
        in_channels: int = 1,
        classes: int = 10,
        *,
        widths: Sequence[int] = (32, 64, 48, 96),
        invariant: bool = False,
    ) -> None:
        super().__init__()
        if len(widths) != 4:
            raise ValueError(f"widths must list four numbers, got {widths}")
        self.config = {
            "in_channels": in_channels,
            "classes": classes,
            "widths": list(widths),
            "invariant": invariant,
        }
        self.in_channels, self.invariant = in_channels, invariant
        angles = torch.arange(_ANGLES) * (2 * math.pi / _ANGLES)
        radii = (torch.arange(_RADII)[:, None] + 0.5) / _RADII
        grid = torch.stack([angles.cos() * radii, angles.sin() * radii], -1)
        self.register_buffer("grid", grid, persistent=False)
        self.register_buffer("radius", radii, persistent=False)

        first, second, third, hidden = widths
        self.features = nn.Sequential(
            _Ring(2 * in_channels, first, 5, (2, 2)),
            _Ring(first, first),
            _Ring(first, second, 3, (2, 2)),
            _Ring(second, second),
            _Ring(second, third, 3, (2, 1)),
        )
        self.classify = nn.Sequential(
            nn.Linear(self.TURNS * (_RADII // 8) * third, hidden),
            nn.ReLU(inplace=True),
            nn.Linear(hidden, classes),
        )

    def _sectors(self, images: Tensor) -> Tensor:
        check_features(images, self.in_channels, "PolarCNN")
        polar = grid_sample(
            images, self.grid.expand(images.shape[0], -1, -1, -1), align_corners=False
        )
        # Shapes stretch with the radius, so the convolutions get it as an input.
        polar = torch.cat([polar, (2 * polar - 1) * self.radius], 1)
        return self.features(polar.to(memory_format=torch.channels_last)).permute(0, 3, 2, 1)

    def turns(self, images: Tensor) -> Tensor:
        """``(B, 12, classes)`` logits; row ``k`` takes the object as ``30 k`` degrees clockwise."""
        sectors = self._sectors(images).flatten(2)
        rolled = torch.stack([sectors.roll(-turn, 1) for turn in range(self.TURNS)], 1)
        return self.classify(rolled.flatten(2))

    def forward(self, images: Tensor) -> Tensor:
        if self.invariant:
            return self.turns(images).logsumexp(1)
        return self.classify(self._sectors(images).flatten(1))

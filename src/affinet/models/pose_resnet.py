"""The pose network of the canonicalizer of Li et al., ICLR 2025."""

from typing import Any

from torch import Tensor, nn

from affinet.geometry.groups import Group
from affinet.models._network import ICLR_PADDING, choose_details, layer_options
from affinet.models.pose_field import PoseField, traceable
from affinet.models.resnet import SHORTCUT, ResNetTrunk
from affinet.nn.equivar_layer import EquivarLayer

# Any constant is equivariant. Without this one, an untrained affine pose has a scale near 1/30.
_GAIN = 4.0


class PoseResNet(ResNetTrunk):
    """A ResNet-32 of InvarLayers, then two covectors at each pixel: the rows of a pose.

    It returns a :class:`PoseField` with no scores, which suits
    :class:`affinet.canonical.DetPooling`.

    Args:
        depth: As for :class:`ResNet`, and so are ``width`` and ``shortcut``.
        published: Use the paper's subsampling shortcuts, which are not equivariant. Weights from
            releases without this argument need it. ``stencils="published"`` implies it.
        adapted: Smooth between the layers, as :class:`affinet.nn.AdaptedStack` does.
        options: For every layer. ``sigma`` and ``padding`` default to the paper's.

    Example:
        >>> import torch
        >>> PoseResNet(depth=8)(torch.rand(2, 1, 28, 28)).poses.shape
        torch.Size([2, 49, 2, 2])
    """

    def __init__(
        self,
        in_channels: int = 1,
        group: str | Group = "affine",
        *,
        depth: int = 32,
        width: int = 16,
        shortcut: str | None = None,
        published: bool | None = None,
        adapted: bool = False,
        **options: Any,
    ) -> None:
        given = {**options, "shortcut": shortcut}
        details = choose_details(published, given, padding=ICLR_PADDING, shortcut=SHORTCUT)
        options = layer_options(group, details, options)
        super().__init__(depth, width, details, options, in_channels=in_channels, adapted=adapted)
        for part in self.modules():
            if isinstance(part, nn.Conv2d):
                nn.init.kaiming_normal_(part.weight)
        channels = self.trunk_channels
        self.head = EquivarLayer(channels, "2 covector", **{"hidden": channels, **options})

    def forward(self, images: Tensor) -> PoseField:
        covectors = _GAIN * self.head(self.features(images))
        return traceable(PoseField(covectors.flatten(2).transpose(1, 2).unflatten(2, (2, 2))))

"""An ordinary classifier, with no equivariance beyond shifts."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from affinet.models._saving import Savable
from affinet.nn._arguments import check_depth, check_features


class PlainCNN(Savable):
    """Two 3 x 3 convolutions at each width, with max pooling between; a mean; a linear map.

    Takes ``(B, in_channels, H, W)``, float in [0, 1] or uint8, and returns ``(B, classes)`` logits.
    """

    def __init__(
        self, in_channels: int = 1, classes: int = 10, widths: Sequence[int] = (24, 48, 96)
    ) -> None:
        super().__init__()
        check_depth("widths", 2 * len(widths))
        self.config = {"in_channels": in_channels, "classes": classes, "widths": list(widths)}
        self.in_channels = in_channels
        layers: list[nn.Module] = []
        for before, width in zip((in_channels, *widths), widths, strict=False):
            layers += [nn.MaxPool2d(2, ceil_mode=True)] if layers else []
            for source in (before, width):
                convolution = nn.Conv2d(source, width, 3, padding=1, bias=False)
                layers += [convolution, nn.BatchNorm2d(width), nn.ReLU(inplace=True)]
        self.features = nn.Sequential(*layers)
        self.classify = nn.Linear(widths[-1], classes)

    def forward(self, images: Tensor) -> Tensor:
        if isinstance(images, Tensor) and images.dtype == torch.uint8:
            images = images / 255
        check_features(images, self.in_channels, "PlainCNN")
        images = images.to(self.classify.weight.dtype, memory_format=torch.channels_last)
        return self.classify(self.features(images).mean((2, 3)))

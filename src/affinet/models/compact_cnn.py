"""An ordinary classifier for images that are already centred, built to train quickly."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from affinet.models._saving import Savable
from affinet.nn._arguments import check_features


def _block(before: int, after: int, kernel: int = 3, stride: int = 1) -> list[nn.Module]:
    convolution = nn.Conv2d(before, after, kernel, stride, (kernel - 1) // 2, bias=False)
    return [convolution, nn.BatchNorm2d(after), nn.ReLU(inplace=True)]


class CompactCNN(Savable):
    """Three stages that each halve the image, then two position-dependent linear layers.

    Maps ``(B, in_channels, side, side)`` to ``(B, classes)`` logits. It is not equivariant, and
    does almost no work at full resolution.
    """

    def __init__(
        self,
        in_channels: int = 1,
        classes: int = 10,
        *,
        side: int = 28,
        widths: Sequence[int] = (32, 64, 96, 128),
    ) -> None:
        super().__init__()
        if len(widths) != 4 or side < 8:
            raise ValueError(f"give four widths and a side of 8 or more, got {widths} and {side}")
        self.config = {
            "in_channels": in_channels,
            "classes": classes,
            "side": side,
            "widths": list(widths),
        }
        self.in_channels, self.side = in_channels, side
        first, second, third, hidden = widths
        cells = (-(-(side // 2) // 4)) ** 2
        self.features = nn.Sequential(
            *_block(in_channels, first, 6, 2),
            *_block(first, first),
            *_block(first, second, 3, 2),
            *_block(second, second),
            *_block(second, third, 3, 2),
        )
        self.classify = nn.Sequential(
            nn.Linear(cells * third, hidden), nn.ReLU(inplace=True), nn.Linear(hidden, classes)
        )

    def forward(self, images: Tensor) -> Tensor:
        check_features(images, self.in_channels, "CompactCNN")
        if images.shape[-2:] != (self.side, self.side):
            raise ValueError(
                f"this CompactCNN takes {self.side} x {self.side} images, got {tuple(images.shape)}"
            )
        features = self.features(images.to(memory_format=torch.channels_last))
        return self.classify(features.permute(0, 2, 3, 1).flatten(1))

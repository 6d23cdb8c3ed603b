"""The classifiers that LocalResNet is compared with."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import avg_pool2d, conv2d, max_pool2d


class _Residual(nn.Sequential):
    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x) + x


class _Pool(nn.Module):
    """Halves by ``average``, ``max``, or ``blur``, a 4 x 4 binomial filter that aliases less."""

    def __init__(self, kind: str) -> None:
        super().__init__()
        self.kind = kind

    def forward(self, x: Tensor) -> Tensor:
        if self.kind != "blur":
            return (max_pool2d if self.kind == "max" else avg_pool2d)(x, 2)
        taps = x.new_tensor([1, 3, 3, 1]) / 8
        kernel = taps.outer(taps).expand(x.shape[1], 1, 4, 4)
        return conv2d(x, kernel, stride=2, padding=1, groups=x.shape[1])


class _Mean(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        # In this order the gradient stays channels-last.
        return x.permute(0, 2, 3, 1).mean((1, 2))


def lean_cnn(
    channels: int,
    classes: int,
    widths: Sequence[int],
    depths: Sequence[int],
    pool: str = "max",
    pool_late: bool = False,
    head: bool = False,
) -> nn.Module:
    """3 x 3 convolutions with batch norm, ReLU and skips, and nothing that costs an extra copy.

    Args:
        pool_late: A stage's first convolution comes before its pooling, as in ResNet-9.
        head: End with LocalResNet's wide 1 x 1 convolution.
    """
    layers: list[nn.Module] = []
    for stage, (width, depth) in enumerate(zip(widths, depths, strict=True)):
        for place in range(depth):
            unit = [nn.Conv2d(channels, width, 3, padding=1, bias=False)]
            unit += [nn.BatchNorm2d(width), nn.ReLU(inplace=True)]
            if stage and not place:
                unit.insert(pool_late, _Pool(pool))
            layers += [_Residual(*unit)] if place else unit
            channels = width
    if head:
        layers += [nn.Conv2d(channels, 2 * channels, 1, bias=False), nn.BatchNorm2d(2 * channels)]
        layers, channels = [*layers, nn.ReLU(inplace=True)], 2 * channels
    layers += [_Mean(), nn.Linear(channels, classes)]
    return nn.Sequential(*layers).to(memory_format=torch.channels_last)


class SteerableCNN(nn.Module):
    """e2cnn's regular fields of C8 (Weiler and Cesa, 2019), with 5 x 5 kernels and skips.

    Args:
        widths: Fields of each stage. A field has eight channels.
        filters: For the 5 x 5 ``R2Conv`` layers, such as ``frequencies_cutoff`` or ``sigma``.
    """

    def __init__(
        self,
        channels: int,
        classes: int,
        widths: Sequence[int],
        depths: Sequence[int],
        pool: str,
        **filters: float,
    ) -> None:
        from e2cnn import gspaces
        from e2cnn import nn as enn

        super().__init__()
        space, self.pool, self.typed = gspaces.Rot2dOnR2(8), _Pool(pool), enn.GeometricTensor
        given = enn.FieldType(space, [space.trivial_repr] * channels)

        def unit(width: int, kernel: int, **options: float) -> nn.Module:
            nonlocal given
            before, given = given, enn.FieldType(space, [space.regular_repr] * width)
            convolution = enn.R2Conv(before, given, kernel, kernel // 2, bias=False, **options)
            return enn.SequentialModule(
                convolution, enn.InnerBatchNorm(given), enn.ReLU(given, True)
            )

        self.stages = nn.ModuleList(
            nn.ModuleList(unit(width, 5, **filters) for _ in range(depth))
            for width, depth in zip(widths, depths, strict=True)
        )
        # The mean over the rotations leaves an eighth of the channels, so they are widened first.
        self.stages[-1].append(unit(4 * widths[-1], 1))
        self.classify = nn.Linear(4 * widths[-1], classes)

    def forward(self, x: Tensor) -> Tensor:
        x = x.contiguous()  # e2cnn's batch norm needs that layout.
        for number, stage in enumerate(self.stages):
            x = self.pool(x) if number else x
            for unit in stage:
                update = unit(self.typed(x, unit.in_type)).tensor
                x = update + x if update.shape == x.shape else update
        return self.classify(x.unflatten(1, (-1, 8)).mean((2, 3, 4)))

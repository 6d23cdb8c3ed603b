"""The PDE networks of Li et al., CVPR 2024."""

from collections.abc import Sequence
from typing import Any, cast

from torch import Tensor, nn

from affinet.geometry.groups import Group
from affinet.models._network import (
    CVPR_PADDING,
    Network,
    Smooth,
    choose_details,
    layer_options,
    positive_ints,
    published_group,
)
from affinet.nn._arguments import MOST_CHANNELS, check_depth, make_activation, positive_int
from affinet.nn.downsampling import centred_max_pool
from affinet.nn.pde_step import PDEStep, evolve

# Steps per stage, the first stage's width, the hidden width, the stride between stages.
_PUBLISHED = {
    "scale": ((16,), 65, 65, 1),
    "similarity": ((4, 4, 4, 4), 25, 43, 2),
    "affine": ((7, 8), 45, 45, 1),
}
_HEAD_WIDTH = 64


class InvarPDENet(Network):
    """InvarPDE-Net: an image evolves under one learned PDE, and keeps its shape.

    Each step is a :class:`affinet.nn.PDEStep` and then the activation. For a classifier on top,
    use :class:`InvarPDEsNet` with one stage.

    Args:
        in_channels: Scalar channels, in and out.
        group: As for :class:`affinet.InvarLayer`.
        steps: How many steps, each with weights of its own. At most 4,096.
        step: Where each learned time step starts; ``1 / steps`` if ``None``.
        published: Use the paper's zero padding, which is not equivariant. Weights from
            releases without this argument need it. ``stencils="published"`` implies it.
        adapted: Smooth between the layers, as :class:`affinet.nn.AdaptedStack` does.
        options: For every ``PDEStep``. ``sigma`` defaults to the paper's.
    """

    def __init__(
        self,
        in_channels: int = 1,
        group: str | Group = "affine",
        *,
        steps: int = 8,
        step: float | None = None,
        published: bool | None = None,
        adapted: bool = False,
        **options: Any,
    ) -> None:
        details = choose_details(published, options, padding=CVPR_PADDING)
        options = layer_options(group, details, options)
        steps = positive_int("steps", steps)
        check_depth("steps", steps)
        step = 1 / steps if step is None else step
        super().__init__(
            details, adapted, in_channels=in_channels, steps=steps, step=step, **options
        )
        self.steps = nn.ModuleList(PDEStep(in_channels, step=step, **options) for _ in range(steps))
        self.activation = make_activation(options["activation"])

    def forward(self, images: Tensor) -> Tensor:
        x = self.prepared(images)
        if self.adapted:
            return self._smoothly(x, self.smoothing(x))
        return evolve(x, list(self.steps), self.activation)

    def _smoothly(self, x: Tensor, smooth: Smooth) -> Tensor:
        for step in self.steps:
            x = smooth(evolve(x, [step], self.activation))
        return x


class InvarPDEsNet(Network):
    """InvarPDEs-Net: a classifier of several :class:`InvarPDENet` stages and a global maximum.

    The image is repeated to the first stage's width, which doubles from stage to stage. Shapes
    left as ``None`` are those published for the group.

    Args:
        steps: How many steps each stage takes; at most 4,096 in all.
        width: Channels of the first stage.
        hidden: Width inside every step.
        stride: Max pooling between stages.
        published: Use the paper's zero padding, which is not equivariant. Weights from
            releases without this argument need it. ``stencils="published"`` implies it.
        adapted: Smooth between the layers, as :class:`affinet.nn.AdaptedStack` does.
        options: For every ``PDEStep``. ``sigma`` defaults to the paper's.

    Example:
        >>> sum(weight.numel() for weight in InvarPDEsNet(group="affine").parameters())
        339939
    """

    def __init__(
        self,
        in_channels: int = 1,
        classes: int = 10,
        group: str | Group = "affine",
        *,
        steps: Sequence[int] | None = None,
        width: int | None = None,
        hidden: int | None = None,
        stride: int | None = None,
        published: bool | None = None,
        adapted: bool = False,
        **options: Any,
    ) -> None:
        paper = _PUBLISHED[published_group(group)]
        steps = positive_ints("steps", paper[0] if steps is None else steps)
        width = positive_int("width", paper[1] if width is None else width)
        check_depth("steps", sum(steps))
        if width * 2 ** (len(steps) - 1) > MOST_CHANNELS:
            raise ValueError(
                f"width {width} doubles over {len(steps)} stages, past the limit of "
                f"{MOST_CHANNELS:,} channels"
            )
        hidden = paper[2] if hidden is None else hidden
        stride = positive_int("stride", paper[3] if stride is None else stride)
        options = {"step": len(steps) / sum(steps), "hidden": hidden, **options}
        details = choose_details(published, options, padding=CVPR_PADDING)
        options = layer_options(group, details, options)
        shape = {"steps": steps, "width": width, "stride": stride}
        super().__init__(
            details, adapted, in_channels=in_channels, classes=classes, **shape, **options
        )
        if width < in_channels:
            raise ValueError(f"width {width} has no room for {in_channels} input channels")

        self.width, self.stride_between = width, stride
        widths = [width * 2**index for index in range(len(steps))]
        self.stages = nn.ModuleList(
            InvarPDENet(channels, steps=count, **options)
            for channels, count in zip(widths, steps, strict=True)
        )
        self.joins = nn.ModuleList(
            nn.Sequential(nn.Conv2d(channels, 2 * channels, 1), nn.BatchNorm2d(2 * channels))
            for channels in widths[:-1]
        )
        self.activation = make_activation(options["activation"])
        self.hidden = nn.Linear(widths[-1], _HEAD_WIDTH)
        self.classifier = nn.Linear(_HEAD_WIDTH, positive_int("classes", classes))

    def forward(self, images: Tensor) -> Tensor:
        copies = -(-self.width // self.in_channels)
        # With the channels last, neither the copies nor the maximum's gradient need transposing.
        pixels = self.prepared(images).permute(0, 2, 3, 1)
        x = pixels.repeat(1, 1, 1, copies)[..., : self.width].permute(0, 3, 1, 2)
        smooth = self.smoothing(images)
        for index, stage in enumerate(self.stages):
            if index:
                x = self.activation(self.joins[index - 1](x))
                x = centred_max_pool(x, self.stride_between)
            x = cast(InvarPDENet, stage)._smoothly(x, smooth) if self.adapted else stage(x)
        peaks = x.permute(0, 2, 3, 1).amax((1, 2))
        return self.classifier(self.activation(self.hidden(peaks)))

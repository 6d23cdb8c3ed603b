"""The three-layer InvarLayer classifier of Li et al., CVPR 2024."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from torch import Tensor, nn
from torch.nn.functional import adaptive_max_pool2d, batch_norm

from affinet.geometry.groups import Group
from affinet.models._network import (
    CVPR_PADDING,
    Network,
    choose_details,
    layer_options,
    positive_ints,
    published_group,
)
from affinet.nn._arguments import make_activation, positive_int
from affinet.nn.downsampling import centred_max_pool
from affinet.nn.invar_layer import InvarLayer

# Widths and grid. The paper has no affine CNN, so that one borrows widths and stays invariant.
_PUBLISHED = {
    "scale": ((83, 163, 247), 1),
    "similarity": ((67, 132, 199), 2),
    "affine": ((67, 132, 199), 1),
}
_HEAD_WIDTH = 256


class _BatchNorm(nn.BatchNorm2d):
    """Uses its running statistics on a lone value, since an epoch may end in a batch of one."""

    def forward(self, input: Tensor) -> Tensor:
        if self.training and input.numel() == self.num_features:
            return batch_norm(input, self.running_mean, self.running_var, self.weight, self.bias)
        return super().forward(input)


class InvarCNN(Network):
    """Blocks of InvarLayer, activation, max pooling and batch norm, then two linear layers.

    The default widths are those published for the group.

    Args:
        widths: Channels of each block.
        grid: The last block pools to ``grid`` x ``grid`` cells, which are flattened. Only the
            default of 1 is invariant; the published similarity network has 2.
        dropout: Before the last linear layer.
        published: Use the paper's zero padding and ``grid``, which are not equivariant. Weights
            from releases without this argument need it. ``stencils="published"`` implies it.
        adapted: Smooth between the layers, as :class:`affinet.nn.AdaptedStack` does.
        options: For every ``InvarLayer``. ``sigma`` defaults to the paper's.

    Example:
        >>> import torch
        >>> InvarCNN(3, 5, "similarity", widths=[8, 16])(torch.rand(2, 3, 20, 30)).shape
        torch.Size([2, 5])
    """

    def __init__(
        self,
        in_channels: int = 1,
        classes: int = 10,
        group: str | Group = "affine",
        *,
        widths: Sequence[int] | None = None,
        grid: int | None = None,
        dropout: float = 0.5,
        published: bool | None = None,
        adapted: bool = False,
        **options: Any,
    ) -> None:
        paper_widths, paper_grid = _PUBLISHED[published_group(group)]
        widths = positive_ints("widths", paper_widths if widths is None else widths)
        given = {**options, "grid": None if grid is None else positive_int("grid", grid)}
        details = choose_details(published, given, padding=CVPR_PADDING, grid=(paper_grid, 1))
        options = layer_options(group, details, options)
        shape = {"widths": widths, "dropout": dropout}
        super().__init__(
            details, adapted, in_channels=in_channels, classes=classes, **shape, **options
        )
        self.grid: int = details.values["grid"]
        self.layers = nn.ModuleList(
            InvarLayer(before, after, **options)
            for before, after in pairwise([in_channels, *widths])
        )
        self.norms = nn.ModuleList(_BatchNorm(width) for width in widths)
        self.activation = make_activation(options["activation"])
        self.hidden = nn.Linear(widths[-1] * self.grid**2, _HEAD_WIDTH, bias=False)
        self.hidden_norm = _BatchNorm(_HEAD_WIDTH)
        self.dropout = nn.Dropout(dropout)
        self.classifier = nn.Linear(_HEAD_WIDTH, positive_int("classes", classes))

    def forward(self, images: Tensor) -> Tensor:
        x = self.prepared(images)
        smooth = self.smoothing(x)
        # ReLU commutes with a maximum, and costs a quarter as much after it.
        pool_first = isinstance(self.activation, nn.ReLU) and not self.adapted
        for number, (layer, norm) in enumerate(zip(self.layers, self.norms, strict=True), 1):
            x = smooth(layer(x) if pool_first else self.activation(layer(x)))
            last = number == len(self.layers)
            x = adaptive_max_pool2d(x, self.grid) if last else centred_max_pool(x, 2)
            x = norm(self.activation(x) if pool_first else x)
        x = self.hidden_norm(self.hidden(x.flatten(1))[..., None, None]).flatten(1)
        return self.classifier(self.dropout(self.activation(x)))

"""Small classifiers with covector hidden maps, after Table 8 of Li et al., ICLR 2025."""

import re
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from affinet.geometry.groups import Group
from affinet.models._network import (
    ICLR_PADDING,
    Network,
    choose_details,
    layer_options,
    positive_ints,
)
from affinet.nn._arguments import make_activation, positive_int
from affinet.nn.equivar_layer import EquivarLayer
from affinet.nn.pooling import FieldPool


class EquivarCNN(Network):
    """EquivarLayers with average pooling between them, a global maximum and a linear map.

    Scalar maps get batch norm and the activation. Covector maps need neither, since the next
    layer is nonlinear and ignores their size. The paper gives no widths; these are ours.

    Args:
        types: One digit for the input and for each layer's output: 0 for scalars, 1 for
            covectors. The paper has ``0000``, ``0100``, ``0010`` and ``0110``.
        widths: Channels of each layer's output. A covector takes two.
        published: Changes nothing here, since the paper's settings are equivariant.
        adapted: Smooth between the layers, as :class:`affinet.nn.AdaptedStack` does.
        options: For every ``EquivarLayer``. ``sigma`` and ``padding`` default to the paper's.

    Example:
        >>> [str(layer.out_type) for layer in EquivarCNN(types="0100").layers]
        ['8 covector', '32 scalar', '64 scalar']
    """

    def __init__(
        self,
        in_channels: int = 1,
        classes: int = 10,
        group: str | Group = "affine",
        *,
        types: str = "0110",
        widths: Sequence[int] = (16, 32, 64),
        published: bool | None = None,
        adapted: bool = False,
        **options: Any,
    ) -> None:
        if not (isinstance(types, str) and re.fullmatch("0[01]*0", types)):
            raise ValueError(
                f'types must be 0s and 1s that start and end with 0, as in "0110"; got {types!r}'
            )
        widths = positive_ints("widths", widths, len(types) - 1)
        details = choose_details(published, options, padding=ICLR_PADDING)
        options = layer_options(group, details, options)
        own = {"types": types, "widths": widths}
        super().__init__(
            details, adapted, in_channels=in_channels, classes=classes, **own, **options
        )
        self.layers, self.norms, self.pools = nn.ModuleList(), nn.ModuleList(), nn.ModuleList()
        before = f"{in_channels} scalar"
        for digit, width in zip(types[1:], widths, strict=True):
            if digit == "1" and width % 2:
                raise ValueError(f"a map of covectors needs an even width, got {width}")
            after = f"{width // 2} covector" if digit == "1" else f"{width} scalar"
            self.pools.append(FieldPool(before) if self.layers else nn.Identity())
            self.layers.append(EquivarLayer(before, after, **options))
            self.norms.append(nn.Identity() if digit == "1" else nn.BatchNorm2d(width))
            before = after
        self.activation = make_activation(options["activation"])
        self.classifier = nn.Linear(widths[-1], positive_int("classes", classes))

    def forward(self, images: Tensor) -> Tensor:
        x = self.prepared(images)
        smooth = self.smoothing(x)
        for pool, layer, norm in zip(self.pools, self.layers, self.norms, strict=True):
            x = layer(pool(x))
            if isinstance(norm, nn.BatchNorm2d):
                x = self.activation(norm(x))
            x = smooth(x)
        return self.classifier(x.amax((2, 3)))

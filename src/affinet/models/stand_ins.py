"""InvarLayers that give the output shape of the convolution they replace, on every input size."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate

from affinet.invariants.stencils import SIGMA_RANGE
from affinet.nn.invar_layer import InvarLayer
from affinet.nn.resizing import to_size

Convolution = nn.Conv2d | nn.ConvTranspose2d


class _StandIn(nn.Module):
    def __init__(self, layer: InvarLayer, stride: Sequence[int], growth: Sequence[int]) -> None:
        super().__init__()
        self.layer, self.stride, self.growth = layer, tuple(stride), tuple(growth)
        self.in_channels, self.out_channels = layer.in_channels, layer.out_channels

    def extra_repr(self) -> str:
        return f"stride={self.stride}, growth={self.growth}"


class ResizedLayer(_StandIn):
    """For a convolution that takes a side of ``n`` to ``ceil((n + growth) / stride)``."""

    def forward(self, x: Tensor) -> Tensor:
        out = self.layer(x)
        sides = zip(x.shape[2:], self.growth, self.stride, strict=True)
        size = [(side + growth + stride - 1) // stride for side, growth, stride in sides]
        if min(size) < 1:
            raise ValueError(
                f"an input of {tuple(x.shape[2:])} pixels is smaller than the kernel that this "
                "layer stands in for"
            )
        if self.stride[0] == self.stride[1]:
            return to_size(out, size)
        blocks = to_size(out, [side * by for side, by in zip(size, self.stride, strict=True)])
        return nn.functional.max_pool2d(blocks, self.stride)


class UpsampledLayer(_StandIn):
    """For a transposed convolution, which takes a side of ``n`` to ``n * stride + growth``."""

    def forward(self, x: Tensor, output_size: Sequence[int] | None = None) -> Tensor:
        out = interpolate(self.layer(x), scale_factor=self.stride, mode="bilinear")
        size = [side + growth for side, growth in zip(out.shape[2:], self.growth, strict=True)]
        return to_size(out, size if output_size is None else output_size[-2:])


def is_spatial(module: nn.Module) -> bool:
    """Whether this is a convolution that mixes pixels, or spreads them apart."""
    if isinstance(module, nn.ConvTranspose2d):
        return max(*module.kernel_size, *module.stride) > 1
    return isinstance(module, nn.Conv2d) and max(module.kernel_size) > 1


def _growth(conv: Convolution) -> list[int] | None:
    """Return the ``growth`` of the two layers above, or ``None`` if it cannot be determined."""
    spans = [d * (k - 1) for k, d in zip(conv.kernel_size, conv.dilation, strict=True)]
    if type(conv).forward is nn.ConvTranspose2d.forward:
        borders = map(int, conv.padding)
        axes = zip(spans, borders, conv.output_padding, conv.stride, strict=True)
        return [span - 2 * border + extra + 1 - by for span, border, extra, by in axes]
    if type(conv).forward is nn.Conv2d.forward:
        if isinstance(conv.padding, str):
            return [0 if conv.padding == "same" else -span for span in spans]
        return [2 * border - span for border, span in zip(conv.padding, spans, strict=True)]
    if conv.transposed or any(conv.children()):
        return None
    # A subclass may pad by itself. Over `stride` sides in a row, from n on, the values of
    # ceil((side + growth) / stride) add up to n + growth + stride - 1.
    start = max(spans) + 1
    try:
        with torch.no_grad():
            shapes = [
                conv(conv.weight.new_zeros(1, conv.in_channels, side, side)).shape[2:]
                for side in range(start, start + max(conv.stride))
            ]
    except (RuntimeError, TypeError, AttributeError):
        return None
    return [
        sum(shape[axis] for shape in shapes[:by]) - start - by + 1
        for axis, by in enumerate(conv.stride)
    ]


def stand_in(conv: Convolution, options: dict[str, Any]) -> nn.Module | None:
    """A fresh equivariant layer with the convolution's shapes, device, dtype and mode."""
    growth = _growth(conv)
    if growth is None:
        return None
    sigma = options.get("sigma") or 0.85
    sigma = max(sigma, min(sigma * max(conv.dilation), SIGMA_RANGE[1]))
    even = conv.stride[0] == conv.stride[1]
    stride = conv.stride[0] if even and not conv.transposed else 1
    if options.get("stencils") != "published":
        options = {**options, "sigma": sigma}
    layer = InvarLayer(conv.in_channels, conv.out_channels, stride=stride, **options)
    module: nn.Module = layer
    if conv.transposed:
        module = UpsampledLayer(layer, conv.stride, growth)
    elif any(growth) or not even:
        module = ResizedLayer(layer, conv.stride, growth)
    return module.to(conv.weight.device, conv.weight.dtype).train(conv.training)

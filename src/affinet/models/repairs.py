"""Centred modules that give the output shape of the off-centre ones that they replace."""

import copy
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn
from torch.nn.functional import avg_pool2d, max_pool2d

from affinet.geometry.groups import Group
from affinet.models.breaks import pair
from affinet.nn.resizing import to_size

_PADS = (nn.ZeroPad2d, nn.ConstantPad2d, nn.ReflectionPad2d, nn.ReplicationPad2d)


class CentredPool(nn.Module):
    """As many windows as the module ``like`` has, placed evenly about the centre.

    Windows of one pixel would skip the others, so they become the mean of a whole stride.
    """

    def __init__(self, like: Any) -> None:
        super().__init__()
        self.stride, self.ceil = pair(like.stride)[0], getattr(like, "ceil_mode", False)
        self.window, self.padding = tuple(pair(like.kernel_size)), tuple(pair(like.padding))
        self.dilation = tuple(pair(getattr(like, "dilation", 1)))
        self.takes_maximum = isinstance(like, nn.MaxPool2d) and max(self.window) > 1

    def _span(self, side: int, axis: int) -> int:
        """How many pixels the windows cover along one axis."""
        window = self.dilation[axis] * (self.window[axis] - 1) + 1
        room = side + 2 * self.padding[axis] - window
        steps = -(-room // self.stride) if self.ceil else room // self.stride
        if self.ceil and steps * self.stride >= side + self.padding[axis]:
            steps -= 1  # As in torch, no window starts in the far padding.
        if steps < 0:
            raise ValueError(f"a side of {side} pixels is smaller than this pool's window")
        return steps * self.stride + (window if max(self.window) > 1 else self.stride)

    def forward(self, x: Tensor) -> Tensor:
        x = to_size(x, [self._span(side, axis) for axis, side in enumerate(x.shape[2:])])
        if self.takes_maximum:
            return max_pool2d(x, self.window, self.stride, 0, self.dilation)
        return avg_pool2d(x, self.window if max(self.window) > 1 else self.stride, self.stride)

    def extra_repr(self) -> str:
        mode = "max" if self.takes_maximum else "average"
        return f"{mode}, window={self.window}, stride={self.stride}"


class AveragedShortcut(nn.Module):
    """A strided 1 x 1 convolution that reads the mean of the pixels that it skipped."""

    def __init__(self, conv: nn.Conv2d) -> None:
        super().__init__()
        self.pool, self.conv = CentredPool(conv), copy.copy(conv)
        self.conv.stride, self.conv.padding, self.conv.padding_mode = (1, 1), (0, 0), "zeros"
        self.in_channels, self.out_channels = conv.in_channels, conv.out_channels

    def forward(self, x: Tensor) -> Tensor:
        return self.conv(self.pool(x))


class CentredPad(nn.Module):
    """Grows the image as a padding does, but by as much on each side, with its edge's values."""

    def __init__(self, padding: Sequence[int]) -> None:
        super().__init__()
        self.growth = (sum(padding[2:]), sum(padding[:2]))

    def forward(self, x: Tensor) -> Tensor:
        return to_size(x, [side + by for side, by in zip(x.shape[2:], self.growth, strict=True)])


def _has_forward_of(module: nn.Module, *kinds: type[nn.Module]) -> bool:
    return any(isinstance(module, kind) and type(module).forward is kind.forward for kind in kinds)


def _replacement(module: Any, group: Group) -> nn.Module | None:
    if _has_forward_of(module, nn.AdaptiveAvgPool2d):
        is_global = tuple(pair(module.output_size)) == (1, 1)
        return nn.AdaptiveMaxPool2d(1) if is_global and not group.keeps_areas else None
    if _has_forward_of(module, *_PADS):
        return CentredPad(module.padding) if module.padding[::2] != module.padding[1::2] else None
    if not _has_forward_of(module, nn.Conv2d, nn.MaxPool2d, nn.AvgPool2d):
        return None
    down, across = pair(module.stride)
    if down != across or down == 1 or isinstance(module.padding, str):
        return None
    if isinstance(module, nn.Conv2d):
        return AveragedShortcut(module) if max(module.kernel_size) == 1 else None
    special = getattr(module, "return_indices", False) or getattr(module, "divisor_override", None)
    return None if special else CentredPool(module)


def repaired(module: nn.Module, group: Group) -> nn.Module | None:
    """Return a replacement for the module, if it can break equivariance at some input size."""
    replacement = _replacement(module, group)
    return None if replacement is None else replacement.train(module.training)

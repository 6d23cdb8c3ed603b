"""Enlarging, cropping and extending about the image's centre, so that quarter turns stay exact."""

from collections.abc import Sequence
from fractions import Fraction

import torch
from torch import Tensor
from torch.nn.functional import interpolate, pad

from affinet.geometry.fields import FieldType
from affinet.nn._arguments import positive_int
from affinet.nn._typed import TypedModule


def to_size(x: Tensor, size: Sequence[int]) -> Tensor:
    """Crop or extend evenly. An odd difference averages neighbours, so that the centre stays."""
    for axis, side in zip((2, 3), size, strict=True):
        if (x.shape[axis] - side) % 2:
            x = _extend(x, axis, 1)
            length = x.shape[axis] - 1
            x = (x.narrow(axis, 0, length) + x.narrow(axis, 1, length)) / 2
        spare = (x.shape[axis] - side) // 2
        x = x.narrow(axis, spare, side) if spare >= 0 else _extend(x, axis, -spare)
    return x


def _extend(x: Tensor, axis: int, by: int) -> Tensor:
    return pad(x, [0, 0, by, by] if axis == 2 else [by, by, 0, 0], mode="replicate")


class FieldUpsample(TypedModule):
    """Enlarges fields bilinearly, onto the grid that :class:`FieldPool` or a stride shrank.

    Lengths come out in the new pixels: at factor 2 a vector doubles and a covector halves. Call it
    as ``up(x)``, or as ``up(x, size)`` to get back a side that was no multiple of the factor.

    Args:
        padding: ``replicate``, or ``circular`` for a periodic field.

    Example:
        >>> FieldUpsample("1 scalar + 1 vector")(torch.ones(1, 3, 4, 4), (7, 8))[0, :, 0, 0]
        tensor([1., 2., 2.])
    """

    def __init__(
        self, field_type: FieldType | str | int, factor: int = 2, padding: str = "replicate"
    ) -> None:
        super().__init__(field_type)
        if padding not in ("replicate", "circular"):
            raise ValueError(f'padding must be "replicate" or "circular", got {padding!r}')
        self.factor, self.padding = positive_int("factor", factor), padding
        self.stride = Fraction(1, self.factor)

    def forward(self, x: Tensor, size: Sequence[int] | None = None) -> Tensor:
        self._check(x)
        if size is None:
            size = [side * self.factor for side in x.shape[2:]]
        if [-(-side // self.factor) for side in size] != list(x.shape[2:]):
            raise ValueError(
                f"a stride of {self.factor} does not take {tuple(size)} pixels to "
                f"{tuple(x.shape[2:])}; size must be the (height, width) before the pooling"
            )
        if self.padding == "circular":
            x = pad(x, [1] * 4, mode="circular")
        out = to_size(interpolate(x, scale_factor=self.factor, mode="bilinear"), size)
        return self.in_type.act(self.factor * torch.eye(2, device=x.device), out)

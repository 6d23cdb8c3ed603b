"""Concatenation of fields, and of a constant reference channel."""

from functools import reduce
from operator import add

import torch
from torch import Tensor

from affinet.geometry.fields import SCALAR, FieldType, as_field_type
from affinet.nn._arguments import check_features
from affinet.nn._scripting import Unscriptable
from affinet.nn._typed import TypedModule


class FieldConcat(Unscriptable):
    """Joins maps of one size, and gathers the fields of each kind into one block.

    Layers compare and normalise within a block, so they make more of ``12 scalar + 3 vector`` than
    of the four blocks that ``torch.cat`` would leave.

    Example:
        >>> join = FieldConcat("4 scalar + 1 vector", "8 scalar + 2 vector")
        >>> join.out_type, join(torch.rand(1, 6, 5, 5), torch.rand(1, 12, 5, 5)).shape[1]
        (FieldType('12 scalar + 3 vector'), 18)
    """

    def __init__(self, *field_types: FieldType | str | int) -> None:
        super().__init__()
        if not field_types:
            raise ValueError("FieldConcat needs the field type of each map that it joins")
        self.in_types = [as_field_type(one) for one in field_types]
        blocks = [block for one in self.in_types for block in one.blocks]
        kinds = [kind for _, kind in blocks]
        self._order = sorted(range(len(blocks)), key=lambda place: kinds.index(kinds[place]))
        self.out_type = reduce(add, (FieldType("{} {}".format(*blocks[i])) for i in self._order))

    def forward(self, *maps: Tensor) -> Tensor:
        if len(maps) != len(self.in_types):
            raise TypeError(f"this FieldConcat joins {len(self.in_types)} maps, got {len(maps)}")
        blocks = []
        for x, field_type in zip(maps, self.in_types, strict=True):
            check_features(x, field_type.channels, f'FieldConcat, for its "{field_type}",')
            if x.shape[2:] != maps[0].shape[2:]:
                raise ValueError(
                    f"FieldConcat joins maps of one size, got {tuple(maps[0].shape[2:])} and "
                    f"{tuple(x.shape[2:])}; give FieldUpsample the size to restore"
                )
            blocks += x.split([count * kind.components for count, kind in field_type.blocks], 1)
        return torch.cat([blocks[place] for place in self._order], 1)

    def extra_repr(self) -> str:
        return ", ".join(f'"{one}"' for one in self.in_types)


class KeepAmplitude(TypedModule):
    """Preserves the scalars' amplitude, which the next layer's SupNorm would remove.

    It adds one constant scalar after the first block of them. The layer divides both by the same
    peak, so their ratio survives. No warp changes a constant.

    Args:
        unit: The constant. Choose about the largest value that the input takes.

    Example:
        >>> KeepAmplitude("2 scalar + 1 vector").out_type
        FieldType('3 scalar + 1 vector')
    """

    def __init__(self, field_type: FieldType | str | int, unit: float = 1.0) -> None:
        given = as_field_type(field_type)
        kinds = [kind for _, kind in given.blocks]
        if SCALAR not in kinds:
            raise ValueError(
                f'KeepAmplitude is for scalars, and "{given}" holds none. Other fields keep theirs '
                "along a skip: Residual(body, FieldLinear(...))"
            )
        if not 0 < unit < float("inf"):
            raise ValueError(f"unit must be a finite number above 0, got {unit}")
        terms = [f"{count} {kind}" for count, kind in given.blocks]
        before = terms[: kinds.index(SCALAR) + 1]
        super().__init__(given, " + ".join([*before, "1 scalar", *terms[len(before) :]]))
        self.unit, self._place = float(unit), FieldType(" + ".join(before)).channels

    def forward(self, x: Tensor) -> Tensor:
        self._check(x)
        constant = torch.full_like(x[:, :1], self.unit)
        return torch.cat([x[:, : self._place], constant, x[:, self._place :]], 1)

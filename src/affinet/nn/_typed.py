"""The base class and helpers of the operations on fields."""

import torch
from torch import Tensor

from affinet.geometry.fields import SCALAR, FieldType, Kind, as_field_type
from affinet.nn._arguments import check_features
from affinet.nn._scripting import Unscriptable


def fields_of(field_type: FieldType, x: Tensor, kind: Kind) -> Tensor:
    """All the fields of one kind, ``(B, count, components, H, W)``."""
    parts = zip(field_type.split(x), field_type.blocks, strict=True)
    return torch.cat([part for part, (_, other) in parts if other == kind], 1)


def scalars_of(field_type: FieldType, x: Tensor) -> Tensor:
    return fields_of(field_type, x, SCALAR).flatten(1, 2)


class TypedModule(Unscriptable):
    """A module that states its ``in_type`` and ``out_type``, equal unless both are given."""

    def __init__(
        self, in_type: FieldType | str | int, out_type: FieldType | str | int | None = None
    ) -> None:
        super().__init__()
        self.in_type = as_field_type(in_type)
        self.out_type = self.in_type if out_type is None else as_field_type(out_type)
        self._title = f'{type(self).__name__} with in_type "{self.in_type}"'

    def _check(self, x: Tensor, weight: Tensor | None = None) -> None:
        check_features(x, self.in_type.channels, self._title, weight)

    def extra_repr(self) -> str:
        same = self.in_type == self.out_type
        return f'"{self.in_type}"' if same else f'"{self.in_type}", "{self.out_type}"'

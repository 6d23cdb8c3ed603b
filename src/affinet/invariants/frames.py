"""Frames: two covectors at each pixel, which turn tensors into invariants and back."""

from typing import NamedTuple

import torch
from torch import Tensor

from affinet.geometry.fields import Kind
from affinet.geometry.groups import Group
from affinet.invariants.features import symbols_of
from affinet.invariants.jets import Jet
from affinet.invariants.local_norm import Norm, inverse_root
from affinet.invariants.local_tables import LocalTable
from affinet.invariants.supnorm import divide, norm_power, sup_norm
from affinet.invariants.tensors import Components, Pair, multiplied, rank_of, turned

# A determinant this far below the product of its columns' sizes is rounding noise.
_SINGULAR = 1e-6

Parities = tuple[int, int]


class Frame(NamedTuple):
    columns: Tensor
    """``(B, 4, H, W)``: x and y of one covector, then of the other."""
    density: Tensor | None
    """An inverse area, for each sample or each pixel; ``None`` if the group keeps areas."""

    def covectors(self) -> tuple[Pair, Pair]:
        a, b, c, d = self.columns.split(1, 1)
        return (a, b), (c, d)

    def vectors(self) -> tuple[Pair, Pair]:
        first, second = self.covectors()
        return turned(first), turned(second)

    def matrix(self, kind: Kind) -> Tensor:
        """What :func:`build` multiplies a pair of coefficients by, column by column."""
        matrix = self.columns
        if kind.upper:
            first, second = self.vectors()
            matrix = torch.stack([*first, *second], -1).squeeze(1).movedim(-1, 1)
        power = kind.weight / 2 - kind.upper
        if self.density is None or power == 0:
            return matrix
        return matrix * norm_power(self.density, power)


def frame_of(columns: Tensor, keeps_areas: bool) -> Frame:
    if keeps_areas:
        return Frame(columns, None)
    a, b, c, d = columns.split(1, 1)
    density = sup_norm(a * d - b * c)
    return Frame(columns, torch.where(density > _SINGULAR * sup_norm(columns) ** 2, density, 0.0))


def complete(gradients: Tensor, group_name: str) -> Tensor:
    """The columns of a group's frame that needs only ``(B, 2, H, W)`` gradients.

    For the scale group they may be those of any number of channels.
    """
    if group_name == "scale":
        size = sup_norm(gradients).expand_as(gradients[:, :1])
        zero = torch.zeros_like(size)
        return torch.cat([size, zero, zero, size], 1)
    x, y = gradients.split(1, 1)
    if group_name == "shear":
        return torch.cat([torch.zeros_like(x), sup_norm(x).expand_as(x), x, y], 1)
    return torch.cat([y, -x, x, y], 1)


def local_frame(jet: Jet, table: LocalTable, group: Group) -> Frame:
    """The frame of one channel. Its sizes come from the table's measure, in place of SupNorms."""
    _, ux, uy, uxx, uxy, uyy = jet
    root = inverse_root(table, symbols_of(table, jet))
    zero = torch.zeros_like(ux)
    if group.name == "scale":
        columns = [1 / root, zero, zero, 1 / root]
    elif group.name == "shear":
        columns = [zero, zero + 1, ux, uy]
    elif group.shears:
        columns = [root * (uy * uxx - ux * uxy), root * (uy * uxy - ux * uyy), ux, uy]
    else:
        columns = [uy, -ux, ux, uy]
    density = None if group.keeps_areas else root ** (-8 / table.measure.order)
    return Frame(torch.cat(columns, 1), density)


def needs_only_gradients(group: Group) -> bool:
    return group.name in ("similarity", "rotation", "scale", "shear")


def constant_columns(group: Group) -> tuple[bool, bool]:
    """Which columns stay nonzero where the image is flat."""
    return group.name in ("scale", "shear"), group.name == "scale"


def column_choices(rank: int) -> list[list[int]]:
    """For each coefficient of a tensor, the column that it takes on each index."""
    return [[c >> place & 1 for place in reversed(range(rank))] for c in range(2**rank)]


def odd_coefficients(kind: Kind, parities: Parities) -> list[bool]:
    """Which coefficients must change sign under reflections, for :func:`build` to give ``kind``."""
    base = kind.parity + kind.upper
    return [(base + sum(parities[k] for k in ks)) % 2 == 1 for ks in column_choices(kind.rank)]


def odd_contractions(rank: int, parity: int, parities: Parities) -> list[bool]:
    """Which results of :func:`contract` change sign under reflections."""
    return odd_coefficients(Kind(lower=rank, parity=parity + rank), parities)


def build(coefficients: Tensor, kind: Kind, frame: Frame) -> Tensor:
    """Fields of ``kind`` from ``(B, count, components, H, W)`` invariants; nothing is divided
    pointwise."""
    matrices = [frame.vectors()] * kind.upper + [frame.covectors()] * kind.lower
    fields = torch.stack(multiplied(list(coefficients.unbind(2)), matrices), 2)
    power = kind.weight / 2 - kind.upper
    if frame.density is None or power == 0:
        return fields
    return fields * norm_power(frame.density, power).unsqueeze(2)


def contract(tensor: Components, frame: Frame, norm: Norm = sup_norm) -> Tensor:
    """A lowered tensor's components in the frame, normalised as one pool, one after another."""
    (a, b), (c, d) = frame.vectors()
    values = torch.cat(multiplied(tensor, [((a, c), (b, d))] * rank_of(tensor)), 1)
    return divide(values, norm(values))

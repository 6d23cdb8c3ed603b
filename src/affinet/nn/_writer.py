"""How an EquivarLayer writes its output: invariant coefficients times equivariant fields."""

from math import prod
from typing import NamedTuple

import torch
from torch import Tensor, nn

from affinet.geometry.fields import FieldType, Kind
from affinet.geometry.groups import Group
from affinet.invariants.frames import (
    Frame,
    Parities,
    build,
    column_choices,
    constant_columns,
    needs_only_gradients,
    odd_coefficients,
)
from affinet.kernels.operator import steer
from affinet.nn._readers import SHARP_SHARE, Reading
from affinet.nn.downsampling import centred_avg_pool


def needs_frame(kind: Kind, group: Group) -> bool:
    return kind.rank > 0 or (kind.weight != 0 and not group.keeps_areas)


class _Term(NamedTuple):
    """One summand of an output block."""

    block: int
    odd: list[bool]
    """For each coefficient of a field, whether the orientation multiplies it."""
    frame: int | None = None
    carried: int | None = None
    """An input block of the same kind, which is mixed and gated."""


class FieldWriter(nn.Module):
    """Each output block is a sum over the input's frames.

    A higher tensor also carries over those of its kind in the input. That is smoother than
    rebuilding them, and works where their frame is singular.
    """

    def __init__(
        self, in_type: FieldType, out_type: FieldType, group: Group, frames: list[Parities]
    ) -> None:
        super().__init__()
        self.out_type, self.group = out_type, group
        self.terms: list[_Term] = []
        self.mixes = nn.ParameterDict()
        for block, (count, kind) in enumerate(out_type.blocks):
            framed = needs_frame(kind, group)
            for index, parities in enumerate(frames if framed else frames[:1]):
                odd = [flag and group.reflections for flag in odd_coefficients(kind, parities)]
                self.terms.append(_Term(block, odd, index if framed else None))
            for index, (inputs, other) in enumerate(in_type.blocks):
                if other == kind and kind.rank > 1:
                    mix = _away_from_zero(torch.empty(count, inputs)) / inputs**0.5
                    self.mixes[str(len(self.terms))] = nn.Parameter(mix)
                    self.terms.append(_Term(block, [False], carried=index))
        self.widths = [out_type.blocks[term.block][0] * len(term.odd) for term in self.terms]
        self.needs_orientation = any(any(term.odd) for term in self.terms)

    def starts(self, like: Tensor) -> Tensor:
        """Draw each coefficient's value on a blank image: 0 unless its term fades there.

        The gradient's own coefficient is always positive, so that the fields do not cancel when
        the next layer mixes them into a frame.
        """
        constant = constant_columns(self.group)
        shares = (1.0 if needs_only_gradients(self.group) else SHARP_SHARE, 1.0)
        carrying = {term.block for term in self.terms if term.carried is not None}
        starts: list[float] = []
        positive: list[bool] = []
        for term in self.terms:
            count, kind = self.out_type.blocks[term.block]
            positive += count * ([False] * (len(term.odd) - 1) + [True])
            if term.carried is not None:
                starts += [1.0] * count
                continue
            field = []
            for columns, odd in zip(column_choices(kind.rank), term.odd, strict=True):
                fades = odd or not all(constant[k] for k in columns)
                share = SHARP_SHARE ** (odd + (term.block in carrying))
                field.append(fades * share * prod(shares[k] for k in columns))
            starts += count * field
        draws = _away_from_zero(like) * like.new_tensor(starts)
        return torch.where(like.new_tensor(positive) > 0, draws.abs(), draws)

    def forward(
        self, coefficients: Tensor, reading: Reading, stride: int, engine: str | None = None
    ) -> Tensor:
        """Multiply the coefficients by the frames, on ``engine`` if the input was scalars."""
        orientation = reading.orientation
        if orientation is not None:
            orientation = centred_avg_pool(orientation, stride)
        frames = [Frame(centred_avg_pool(f.columns, stride), f.density) for f in reading.frames]
        if engine and frames and all(map(self._is_steered, self.terms)):
            return self._steered(coefficients, frames[0], orientation, stride, engine)
        blocks: list[Tensor] = []
        for index, part in enumerate(coefficients.split(self.widths, 1)):
            term = self.terms[index]
            count, kind = self.out_type.blocks[term.block]
            fields = part.unflatten(1, (count, len(term.odd)))
            if orientation is not None and any(term.odd):
                signed = zip(fields.unbind(2), term.odd, strict=True)
                fields = torch.stack([h * orientation if odd else h for h, odd in signed], 2)
            if term.carried is not None:
                fields = fields * _mixed(
                    reading.tensors[term.carried], self.mixes[str(index)], stride
                )
            if term.frame is None:
                part = fields.flatten(1, 2)
            else:
                part = build(fields, kind, frames[term.frame]).flatten(1, 2)
                part = part * reading.trusts[term.frame]
            if kind.zoom_power and stride > 1:
                part = part * stride**kind.zoom_power
            blocks.append(blocks.pop() + part if len(blocks) > term.block else part)
        return torch.cat(blocks, 1)

    def _is_steered(self, term: _Term) -> bool:
        """Whether the steering kernel can compute this term, which holds scalars or rank 1."""
        kind = self.out_type.blocks[term.block][1]
        as_it_is = term.frame is None and not any(term.odd) and not kind.zoom_power
        return kind.rank == 1 or as_it_is

    def _steered(
        self, coefficients: Tensor, frame: Frame, sign: Tensor | None, stride: int, engine: str
    ) -> Tensor:
        matrices, spans = [], []
        for index, term in enumerate(self.terms):
            count, kind = self.out_type.blocks[term.block]
            if kind.rank == 1:
                matrix = frame.matrix(kind)
                if sign is not None and any(term.odd):
                    columns = zip(matrix.split(2, 1), term.odd, strict=True)
                    matrix = torch.cat([one * sign if odd else one for one, odd in columns], 1)
                matrices.append(matrix * stride**kind.zoom_power if stride > 1 else matrix)
                spans += [sum(self.widths[:index]), count]
        joined = torch.cat(matrices, 1) if matrices[1:] else matrices[0]
        return steer(coefficients, joined, spans, engine)


def _mixed(fields: Tensor, weight: Tensor, stride: int) -> Tensor:
    pooled = centred_avg_pool(fields.flatten(1, 2), stride).unflatten(1, fields.shape[1:3])
    return torch.einsum("oi,bichw->bochw", weight.to(fields.dtype), pooled)


def _away_from_zero(like: Tensor) -> Tensor:
    """Random numbers of either sign, from 0.5 to 1 in size."""
    draws = torch.empty_like(like).uniform_(-0.5, 0.5)
    return draws + draws.sign() / 2

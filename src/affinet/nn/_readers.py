"""How an EquivarLayer reads its input: as invariants, frames and an orientation.

Under reflections a frame's columns may change sign. The orientation is a learned mix of the
invariants that also change sign, and it corrects the outputs that need it.
"""

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from affinet.geometry.fields import FieldType, Kind
from affinet.geometry.groups import Group
from affinet.invariants.features import normalised_invariants
from affinet.invariants.frames import (
    Frame,
    Parities,
    complete,
    contract,
    frame_of,
    local_frame,
    needs_only_gradients,
    odd_contractions,
)
from affinet.invariants.jets import Jet, jet_of
from affinet.invariants.local_norm import Norm, root_mean_square, unit_norm
from affinet.invariants.local_tables import LocalTable, local_table
from affinet.invariants.selection import frame_table, invariant_table, odd_features
from affinet.invariants.sources import magnitude, read_block, source_parities, trace
from affinet.invariants.supnorm import divide, sup_norm, unit_peak
from affinet.invariants.tables import Table
from affinet.kernels.dispatch import Derivatives, mix_invariants
from affinet.kernels.reference import frame_weights
from affinet.nn._arguments import at_least_float32
from affinet.nn._fusing import is_plain

SHARP_SHARE = 0.2
"""The initial weight of a term of higher degree, relative to a smoother one."""


def starting_gains(features: int, values: list[int]) -> Tensor:
    """1 for the features that are values; the rest share ``SHARP_SHARE`` of that among them."""
    gains = torch.full([features], SHARP_SHARE * (len(values) / features) ** 0.5)
    gains[values] = 1
    return gains


def _mix(channels: Tensor, weight: Tensor) -> Tensor:
    """One weighted sum of channels, which autocast leaves at full precision."""
    return (channels * weight[:, None, None]).sum(1, keepdim=True)


def _mixing_weight(count: int) -> nn.Parameter:
    # One sign, so that similar channels reinforce each other and the frame stays well conditioned.
    return nn.Parameter(torch.empty(count).uniform_(0.5, 1.5) / count**0.5)


class FrameReader(nn.Module):
    """The group's frame, mixed over channels with one learned weight each."""

    def __init__(self, channels: int, group: Group, local: bool, parity: int = 0) -> None:
        super().__init__()
        self.channels, self.group, self.keeps_areas = channels, group, group.keeps_areas
        self.local_table = local_table(group.name) if local else None
        self.linear = needs_only_gradients(group)
        self.table = frame_table(group)
        self.weight = None if group.name == "scale" and not local else _mixing_weight(channels)
        if self.linear:
            first = 1 if group.name == "shear" else 1 - parity
        else:
            first = self._first_parity(parity)
        self.parities: Parities = (first, parity)

    def _first_parity(self, parity: int) -> int:
        # One component may be identically 0, and y flips under the mirror by itself.
        x_odd, y_odd = odd_features(self.table, [(parity, parity)])[-4:-2]
        x_vanishes = self.table.members[-4].symbols() == {"u"}
        return int(not y_odd if x_vanishes else x_odd)

    def forward(self, source: Tensor | Jet, derivatives: Derivatives) -> Frame:
        if self.local_table is not None:
            return local_frame(self._mixed_jet(source, derivatives), self.local_table, self.group)
        if isinstance(source, Jet):
            return self._of_jet(source)
        return self._of_scalars(source, derivatives)

    def _mixed_jet(self, source: Tensor | Jet, derivatives: Derivatives) -> Jet:
        assert self.weight is not None
        if isinstance(source, Jet):
            return Jet(*(_mix(part, self.weight) for part in source))
        mixed = _mix(at_least_float32(source), self.weight)
        return jet_of(mixed, derivatives.stencil, derivatives.padding)

    def _of_scalars(self, x: Tensor, derivatives: Derivatives) -> Frame:
        x = at_least_float32(x)
        if self.linear and self.weight is not None:
            x = _mix(x, self.weight)
        if self.linear or self.weight is None:
            picks = torch.eye(2 * x.shape[1], dtype=x.dtype, device=x.device)
            weight = pad(picks, [self.table.count(x.shape[1]) - len(picks), 0])
        else:
            weight = frame_weights(self.weight.to(x.dtype), self.table)
        columns = at_least_float32(mix_invariants(x, self.table, derivatives, weight))
        return frame_of(
            complete(columns, self.group.name) if self.linear else columns, self.keeps_areas
        )

    def _of_jet(self, jet: Jet) -> Frame:
        if self.linear:
            parts = [jet.ux, jet.uy]
        else:
            features = normalised_invariants(self.table, jet, unit=True)
            parts = list(features[:, -4 * self.channels :].chunk(4, 1))
        if self.weight is not None:
            parts = [_mix(part, self.weight) for part in parts]
        columns = torch.cat(parts, 1)
        return frame_of(
            complete(columns, self.group.name) if self.linear else columns, self.keeps_areas
        )


class Orientation(nn.Module):
    """A pseudoscalar: a learned mix of the features that reflections negate."""

    def __init__(self, odd: list[bool], values: list[int]) -> None:
        super().__init__()
        self.places, self.features = [place for place, flag in enumerate(odd) if flag], len(odd)
        self.weight = _mixing_weight(len(self.places))
        gains = starting_gains(self.features, values)[self.places]
        self.weight.data *= gains / gains.square().mean().sqrt()

    def forward(self) -> Tensor:
        """The mix as weights on all the features."""
        places = torch.tensor(self.places, device=self.weight.device)
        return self.weight.new_zeros(self.features).index_copy(0, places, self.weight)


class Reading(NamedTuple):
    frames: list[Frame]
    trusts: list[Tensor | float]
    orientation: Tensor | None
    tensors: dict[int, Tensor]
    """The input's blocks of rank 2 and more, by position, each over its invariant size."""


class ScalarReader(nn.Module):
    """Frame and orientation of scalar channels, through the fused kernel."""

    def __init__(
        self, channels: int, group: Group, derivatives: Derivatives, framed: bool, norm: str
    ) -> None:
        super().__init__()
        self.derivatives = derivatives
        self.values = list(range(channels))
        self.frame = FrameReader(channels, group, norm == "local") if framed else None
        self.parities = [(0, 0) if self.frame is None else self.frame.parities]
        self.table = invariant_table(group, norm=norm, signed=True)
        self.odd = odd_features(self.table, [(0, 0)] * channels) if group.reflections else []
        self.orientation: Orientation | None = None

    def affine_weights(self) -> Tensor | None:
        """Return the frame's weights, if the layer's kernel can compute that frame in its pass."""
        frame = self.frame
        if frame is None or frame.linear or frame.local_table or not is_plain(frame, FrameReader):
            return None
        return frame.weight if frame.table.name == "affine_frame" else None

    def forward(self, x: Tensor, columns: Tensor | None = None) -> Reading:
        """Pass the frame's ``columns`` if they have already been computed."""
        orientation = None
        if self.orientation is not None:
            row = self.orientation()[None]
            orientation = at_least_float32(mix_invariants(x, self.table, self.derivatives, row))
        if self.frame is None:
            return Reading([], [1.0], orientation, {})
        if columns is None:
            return Reading([self.frame(x, self.derivatives)], [1.0], orientation, {})
        return Reading([frame_of(columns, self.frame.keeps_areas)], [1.0], orientation, {})


class FieldReader(nn.Module):
    """Invariants of any fields, with a frame from each block's sources, in plain PyTorch."""

    def __init__(
        self, in_type: FieldType, group: Group, table: Table, derivatives: Derivatives, framed: bool
    ) -> None:
        super().__init__()
        self.in_type, self.table, self.derivatives = in_type, table, derivatives
        self.conformal, self.keeps_areas = group.keeps_angles, group.keeps_areas
        self.framed, self.local = framed, isinstance(table, LocalTable)
        self.frames = nn.ModuleList()
        self.parities: list[Parities] = []
        self.values: list[int] = []
        chain: list[Parities] = []
        contractions, traces = [], []
        for count, kind in in_type.blocks:
            for parities in source_parities(kind):
                chain += [parities] * count
                if framed or kind.rank > 1:
                    reader = FrameReader(count, group, self.local, parities[1])
                    self.frames.append(reader)
                    self.parities.append(reader.parities)
                for rank in (kind.rank, kind.rank + 1) if kind.rank > 1 else ():
                    odd = odd_contractions(rank, kind.parity + kind.upper, reader.parities)
                    contractions += [flag for flag in odd for _ in range(count)]
            self.values += range(len(chain) - count, len(chain))
            if kind.rank == 2:
                traces += [(kind.parity + kind.upper) % 2 == 0] * count
        if not framed:
            self.parities = [(0, 0)]
        self.features = table.count(len(chain)) + len(contractions) + len(traces)
        self.values += range(self.features - len(traces), self.features)
        self.odd = odd_features(table, chain) + contractions + traces if group.reflections else []
        self.orientation: Orientation | None = None

    def _differentiate(self, x: Tensor) -> Jet:
        return jet_of(x, self.derivatives.stencil, self.derivatives.padding)

    def _norms(self, kind: Kind) -> tuple[Norm, Norm]:
        """What measures the amplitudes of a block, and what measures its contractions."""
        if not self.local:
            return sup_norm, sup_norm
        if self.keeps_areas:  # Any floor is equivariant here, and a high one is smooth.
            return unit_norm, partial(root_mean_square, floor=1.0)
        # A contraction is a product of several small derivatives, so its floor is lower.
        amplitude = root_mean_square if kind.rank or kind.weight else unit_norm
        return amplitude, partial(root_mean_square, floor=1e-10)

    def forward(self, x: Tensor) -> tuple[Tensor, Reading]:
        jets, contractions, traces = [], [], []
        frames: list[Frame] = []
        trusts, tensors = [], {}
        parts = self.in_type.split(at_least_float32(x))
        for place, (count, kind) in enumerate(self.in_type.blocks):
            fields, (norm, joint_norm) = parts[place], self._norms(kind)
            if not self.local:
                fields = unit_peak(fields.flatten(1, 2)).unflatten(1, (count, kind.components))
            block = read_block(fields, kind, self._differentiate, self.conformal, norm)
            if block.tensors:
                size = magnitude(block, kind, self.conformal, self.keeps_areas)
                tensors[place] = divide(fields, size.unsqueeze(2))
            if kind.rank == 2:
                traces.append(trace(block))
            for source in block.sources:
                jets.append([source.jet.u] + [source.trust * entry for entry in source.jet[1:]])
                if self.framed or block.tensors:
                    frames.append(self.frames[len(frames)](source.jet, self.derivatives))
                    trusts.append(source.trust)
                contractions += [
                    source.trust * contract(t, frames[-1], joint_norm) for t in block.tensors
                ]
        chain = Jet(*[torch.cat(entries, 1) for entries in zip(*jets, strict=True)])
        features = torch.cat(
            [normalised_invariants(self.table, chain, unit=True), *contractions, *traces], 1
        )
        orientation = None if self.orientation is None else _mix(features, self.orientation())
        if any(self.odd):
            odd = torch.tensor(self.odd, device=x.device)[:, None, None]
            features = torch.where(odd, features * features, features)
        return features, Reading(frames if self.framed else [], trusts, orientation, tensors)

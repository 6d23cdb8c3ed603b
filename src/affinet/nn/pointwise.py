"""Equivariant pointwise operations on fields: mixing, gating, normalisation and dropout."""

import torch
from torch import Tensor, nn
from torch.nn.functional import conv2d, dropout

from affinet.geometry.fields import SCALAR, FieldType, Kind
from affinet.geometry.groups import Group, as_group
from affinet.invariants.jets import Jet, jet_of
from affinet.invariants.sources import magnitude, read_block
from affinet.invariants.supnorm import divide, unit_peak
from affinet.kernels.dispatch import Derivatives
from affinet.nn._arguments import Activation, any_parameter, at_least_float32, make_activation
from affinet.nn._made_for import MadeFor
from affinet.nn._typed import TypedModule, fields_of, scalars_of


def _count(field_type: FieldType, kind: Kind) -> int:
    return sum(count for count, other in field_type.blocks if other == kind)


class FieldLinear(TypedModule):
    """A 1 x 1 convolution for fields: it mixes those of one kind, the same for every component.

    Only scalars get a bias. It commutes with every affine map.

    Example:
        >>> FieldLinear("3 scalar + 2 vector", "1 vector")(torch.rand(1, 7, 4, 4)).shape
        torch.Size([1, 2, 4, 4])
    """

    def __init__(
        self, in_type: FieldType | str | int, out_type: FieldType | str | int, bias: bool = True
    ) -> None:
        super().__init__(in_type, out_type)
        self.weights = nn.ParameterList()
        for count, kind in self.out_type.blocks:
            inputs = _count(self.in_type, kind)
            if not inputs:
                raise ValueError(
                    f'FieldLinear only mixes fields of one kind, and "{self.in_type}" holds no '
                    f"{kind}; an EquivarLayer changes kinds"
                )
            self.weights.append(torch.empty(count, inputs).uniform_(-1, 1) / inputs**0.5)
        scalars = _count(self.out_type, SCALAR)
        self.bias = nn.Parameter(torch.zeros(scalars)) if bias and scalars else None

    def forward(self, x: Tensor) -> Tensor:
        self._check(x, self.weights[0])
        blocks, used = [], 0
        for weight, (count, kind) in zip(self.weights, self.out_type.blocks, strict=True):
            bias = None
            if self.bias is not None and kind == SCALAR:
                bias, used = self.bias[used : used + count], used + count
            # Components are stacked along the height, so that one kernel serves them all.
            tall = fields_of(self.in_type, x, kind).flatten(2, 3)
            mixed = conv2d(tall, weight[:, :, None, None], bias)
            blocks.append(mixed.unflatten(2, (kind.components, x.shape[2])).flatten(1, 2))
        return torch.cat(blocks, 1)


class Gate(TypedModule):
    """The nonlinearity for fields: scalars pass through ``activation``, and every other field is
    multiplied by the sigmoid of a learned mix of the scalars.

    Example:
        >>> Gate("4 scalar + 2 vector")(torch.rand(1, 8, 4, 4)).shape
        torch.Size([1, 8, 4, 4])
    """

    def __init__(self, field_type: FieldType | str | int, activation: Activation = "silu") -> None:
        super().__init__(field_type)
        scalars = _count(self.in_type, SCALAR)
        if not scalars:
            raise ValueError(
                f'a Gate is driven by scalars, and "{self.in_type}" holds none; add some, as in '
                f'"4 scalar + {self.in_type}"'
            )
        self._gated = [count for count, kind in self.in_type.blocks if kind != SCALAR]
        self.gates = nn.Conv2d(scalars, sum(self._gated), 1) if self._gated else None
        self.activation = make_activation(activation)

    def forward(self, x: Tensor) -> Tensor:
        self._check(x, None if self.gates is None else any_parameter(self.gates))
        if self.gates is None:
            return self.activation(x)
        scalars = scalars_of(self.in_type, x)
        gates = list(self.gates(scalars).sigmoid().unsqueeze(2).split(self._gated, 1))
        blocks = []
        for part, (_, kind) in zip(self.in_type.split(x), self.in_type.blocks, strict=True):
            if kind == SCALAR:
                # A copy, since the activation may work in place.
                blocks.append(self.activation(part.flatten(1, 2).clone()))
            else:
                blocks.append((part * gates.pop(0)).flatten(1, 2))
        return torch.cat(blocks, 1)


class FieldNorm(TypedModule, MadeFor):
    """Divides each block of each sample by an invariant magnitude, then applies one learned
    gain per field, and a bias to scalars.

    The size is the peak for scalars, and comes from SupNorms of the derivatives for other kinds.
    It is the same in training and in eval mode. A non-scalar block with no such size, such as a
    uniform flow, comes out as 0. Batch norm is legal only on scalars, with frozen statistics.

    Args:
        group: The default serves every group. One that preserves angles can also normalise stripes.
    """

    def __init__(
        self, field_type: FieldType | str | int, group: str | Group = "affine", sigma: float = 0.85
    ) -> None:
        super().__init__(field_type)
        self.group = as_group(group)
        self.conformal, self.keeps_areas = self.group.keeps_angles, self.group.keeps_areas
        self.derivatives = Derivatives(sigma)
        self._counts = [count for count, _ in self.in_type.blocks]
        self.weight = nn.Parameter(torch.ones(sum(self._counts)))
        scalars = _count(self.in_type, SCALAR)
        self.bias = nn.Parameter(torch.zeros(scalars)) if scalars else None
        if not self.in_type.is_scalar:
            self._made_for(self.group)

    def _differentiate(self, x: Tensor) -> Jet:
        return jet_of(x, self.derivatives.stencil)

    def forward(self, x: Tensor) -> Tensor:
        self._check(x, self.weight)
        parts, gains = self.in_type.split(at_least_float32(x)), self.weight.split(self._counts)
        blocks, used = [], 0
        for part, gain, (count, kind) in zip(parts, gains, self.in_type.blocks, strict=True):
            flat = unit_peak(part.flatten(1, 2))
            if kind.rank == 0 and kind.weight == 0:
                size = flat.abs().amax((1, 2, 3), keepdim=True)
            else:
                block = read_block(flat.view_as(part), kind, self._differentiate, self.conformal)
                size = magnitude(block, kind, self.conformal, self.keeps_areas)
            flat = divide(flat, size) * gain.repeat_interleave(kind.components)[:, None, None]
            if self.bias is not None and kind == SCALAR:
                flat, used = flat + self.bias[used : used + count, None, None], used + count
            blocks.append(flat)
        return torch.cat(blocks, 1).to(x.dtype)


class FieldDropout(TypedModule):
    """``Dropout2d`` for fields: drops a field, with all its components, with chance ``p``."""

    def __init__(self, field_type: FieldType | str | int, p: float = 0.5) -> None:
        super().__init__(field_type)
        if not 0 <= p <= 1:
            raise ValueError(f"p must be a probability from 0 to 1, got {p}")
        self.p = p

    def forward(self, x: Tensor) -> Tensor:
        self._check(x)
        if not self.training:
            return x
        parts = self.in_type.split(x)
        kept = [part * dropout(torch.ones_like(part[:, :, :1, :1, :1]), self.p) for part in parts]
        return torch.cat([part.flatten(1, 2) for part in kept], 1)

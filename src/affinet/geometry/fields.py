"""Field types: what a tensor's channels mean, and so how a warp mixes and rescales them."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass
from numbers import Integral
from typing import NamedTuple

import torch
from torch import Tensor

from affinet.geometry.devices import on_device
from affinet.geometry.matrices import det2, inverse2, linear_part

MAX_RANK = 6


class Kind(NamedTuple):
    """The transformation law of one field.

    Its components are multiplied by ``s ** -weight * sign(det A) ** parity``, with
    ``s = sqrt|det A|``, then by ``upper`` copies of ``A`` and ``lower`` copies of its inverse
    transpose.
    """

    upper: int = 0
    lower: int = 0
    weight: float = 0.0
    parity: int = 0

    @property
    def rank(self) -> int:
        return self.upper + self.lower

    @property
    def components(self) -> int:
        return 2**self.rank

    @property
    def zoom_power(self) -> float:
        """Shrinking the image ``r`` times multiplies the components by ``r ** zoom_power``."""
        return self.weight + self.lower - self.upper

    def rho(self, matrix: Tensor) -> Tensor:
        det = det2(matrix)[..., None, None]
        rho = det.abs() ** (-self.weight / 2) * det.sign() ** self.parity
        for factor in [matrix] * self.upper + [inverse2(matrix).mT] * self.lower:
            outer = rho[..., :, None, :, None] * factor[..., None, :, None, :]
            rho = outer.flatten(-4, -3).flatten(-2, -1)
        return rho

    def __str__(self) -> str:
        for name, kind in _NAMED.items():
            if kind == self:
                return name
        weight = repr(float(self.weight)).removesuffix(".0")
        if self.rank == self.parity == 0:
            return f"density({weight})"
        return f"tensor({self.upper}, {self.lower}, {weight}, {self.parity})"


SCALAR = Kind()
_NAMED = {
    "scalar": SCALAR,
    "pseudoscalar": Kind(parity=1),
    "vector": Kind(upper=1),
    "covector": Kind(lower=1),
}
_TERM = re.compile(r"(?P<count>\d+)?\s*(?P<name>[a-z]+)\s*(?:\((?P<numbers>[^()]*)\))?")
_GRAMMAR = (
    "a sum of N scalar, N pseudoscalar, N vector, N covector, N density(w) and "
    'N tensor(m, n, w, e), such as "8 scalar + 2 vector"'
)


def _parse_kind(name: str, numbers: str | None) -> Kind:
    if numbers is None and name in _NAMED:
        return _NAMED[name]
    values = [float(number) for number in (numbers or "").split(",") if number.strip()]
    if not all(map(math.isfinite, values)):
        raise ValueError("numbers must be finite")
    if name == "density" and len(values) == 1:
        return Kind(weight=values[0] + 0.0)
    if name != "tensor" or len(values) != 4:
        raise ValueError(f"expected {_GRAMMAR}")
    upper, lower, weight, parity = values
    if min(upper, lower) < 0 or upper % 1 or lower % 1 or upper + lower > MAX_RANK:
        raise ValueError(f"m and n count indices: whole numbers, at most {MAX_RANK} together")
    if parity not in (0, 1):
        raise ValueError("the parity e must be 0 (even) or 1 (odd)")
    return Kind(int(upper), int(lower), weight + 0.0, int(parity))


def _parse(text: str) -> Iterable[tuple[int, Kind]]:
    for term in re.split(r"\+(?![^()]*\))", text):
        match = _TERM.fullmatch(term.strip())
        try:
            if match is None:
                raise ValueError(f"expected {_GRAMMAR}")
            yield int(match["count"] or 1), _parse_kind(match["name"], match["numbers"])
        except ValueError as error:
            raise ValueError(
                f"cannot read {term.strip()!r} in the field type {text!r}: {error}"
            ) from None


@dataclass(frozen=True, init=False, repr=False)
class FieldType:
    """What a tensor's channels mean: a sum of scalars, densities, vectors and other tensors.

    Channels lie in the order written, one field after another, with components (x, y) and the
    last index running fastest. Under ``x -> A x``, with ``s = sqrt|det A|``:

    - ``scalar`` keeps its value, and ``pseudoscalar`` gains ``sign(det A)``;
    - ``vector`` (a velocity) gains ``A``, and ``covector`` (a gradient) ``inverse(A).T``;
    - ``density(w)`` gains ``s ** -w``, so mass per pixel is ``density(2)``;
    - ``tensor(m, n, w, e)`` has ``m`` vector indices, then ``n`` covector indices, and also
      gains ``s ** -w * sign(det A) ** e``.

    Args:
        fields: Text as below, a number of scalars, or another ``FieldType``.

    Example:
        >>> hidden = FieldType("16 scalar") + "4 vector"
        >>> hidden, hidden.channels
        (FieldType('16 scalar + 4 vector'), 24)
    """

    blocks: tuple[tuple[int, Kind], ...]
    """Runs of fields of the same kind, as ``(count, kind)``."""

    def __init__(self, fields: str | int | FieldType) -> None:
        if isinstance(fields, bool) or not isinstance(fields, str | Integral | FieldType):
            raise TypeError(f"a field type is a number of scalars or {_GRAMMAR}; got {fields!r}")
        text = f"{fields} scalar" if isinstance(fields, Integral) else str(fields)
        blocks: list[tuple[int, Kind]] = []
        for count, kind in _parse(text):
            if blocks and blocks[-1][1] == kind:
                count += blocks.pop()[0]
            if count:
                blocks.append((count, kind))
        if not blocks:
            raise ValueError(f"a field type needs at least 1 field, got {fields!r}")
        object.__setattr__(self, "blocks", tuple(blocks))

    def __str__(self) -> str:
        return " + ".join(f"{count} {kind}" for count, kind in self.blocks)

    def __repr__(self) -> str:
        return f"FieldType({str(self)!r})"

    def __add__(self, other: str | FieldType) -> FieldType:
        return FieldType(f"{self} + {FieldType(other)}")

    def __radd__(self, other: str) -> FieldType:
        return FieldType(other) + self

    @property
    def channels(self) -> int:
        return sum(count * kind.components for count, kind in self.blocks)

    @property
    def is_scalar(self) -> bool:
        """Whether every channel is a plain scalar, on which any pointwise function is legal."""
        return len(self.blocks) == 1 and self.blocks[0][1] == SCALAR

    def split(self, features: Tensor) -> list[Tensor]:
        """View ``(B, C, ...)`` as one ``(B, count, components, ...)`` tensor for each block."""
        if features.ndim < 2 or features.shape[1] != self.channels:
            raise ValueError(
                f'the field type "{self}" needs shape (B, {self.channels}, ...), '
                f"but the input has shape {tuple(features.shape)}"
            )
        parts = features.split([count * kind.components for count, kind in self.blocks], 1)
        return [
            part.unflatten(1, (count, kind.components))
            for part, (count, kind) in zip(parts, self.blocks, strict=True)
        ]

    def rho(self, matrix: Tensor) -> Tensor:
        """The block-diagonal ``(..., C, C)`` matrix by which ``(..., 2, 2)`` maps mix channels."""
        matrix = _linear_part(matrix)
        rho = matrix.new_zeros(*matrix.shape[:-2], self.channels, self.channels)
        start = 0
        for count, kind in self.blocks:
            block = kind.rho(matrix)
            for _ in range(count):
                rho[..., start : start + kind.components, start : start + kind.components] = block
                start += kind.components
        return rho

    def act(self, matrix: Tensor, features: Tensor) -> Tensor:
        """Apply :meth:`rho` at each pixel of ``(B, C, ...)``. No pixel is moved.

        Args:
            matrix: ``(2, 2)`` or ``(B, 2, 2)``; of a 3 x 3 affine matrix, the linear part counts.

        Example:
            >>> scaling = 2 * torch.eye(2)
            >>> FieldType("1 scalar + 1 covector").act(scaling, torch.ones(1, 3)).tolist()
            [[1.0, 0.5, 0.5]]
        """
        matrix = on_device(_linear_part(matrix), features.device)
        parts = self.split(features)
        if matrix.shape[:-2] not in ((), (1,), features.shape[:1]):
            raise ValueError(
                f"expected one matrix or one for each of {features.shape[0]} samples, "
                f"got shape {tuple(matrix.shape)}"
            )
        if self.is_scalar:
            return features
        if not features.is_floating_point():
            raise TypeError(f'fields of type "{self}" must be floating-point, got {features.dtype}')
        matrix = matrix.to(torch.promote_types(matrix.dtype, features.dtype))
        moved = []
        for part, (_, kind) in zip(parts, self.blocks, strict=True):
            size = kind.components
            rho = kind.rho(matrix).reshape(-1, 1, size, size, *[1] * (features.ndim - 2))
            moved.append((rho * part.unsqueeze(2)).sum(3).flatten(1, 2))
        return torch.cat(moved, 1).to(features.dtype)


def _linear_part(matrix: Tensor) -> Tensor:
    return linear_part(matrix).to(torch.promote_types(matrix.dtype, torch.float32))


def as_field_type(fields: str | int | FieldType) -> FieldType:
    """Convert a layer's type argument to a ``FieldType``. An integer is a number of scalars."""
    return fields if isinstance(fields, FieldType) else FieldType(fields)

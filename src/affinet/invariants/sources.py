"""Fields of any type, turned into jets that transform like those of scalars.

A covector ``q`` with Jacobian ``N`` stands in for a scalar through (curl, q, sym N). A vector is
lowered to a covector, and a higher tensor gives its curl and its determinant. Each such jet
carries a weight, which goes once it is divided by an amplitude of that same weight. One table
then serves every type, and all that is left to track is a sign under reflections.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from affinet.geometry.fields import Kind
from affinet.invariants.features import scaled
from affinet.invariants.jets import Jet
from affinet.invariants.local_norm import Norm
from affinet.invariants.supnorm import divide, norm_power, sup_norm
from affinet.invariants.tensors import Components, curl, lowered, paired

Differentiate = Callable[[Tensor], Jet]

# A tensor's source counts in full down to this share of the other's amplitude.
_TRUSTED = 0.1


class Source(NamedTuple):
    """A jet of amplitude 1, with one channel for each field of a block."""

    jet: Jet
    amplitude: Tensor
    """What was divided out, as a relative invariant of degree 1."""
    trust: Tensor | float = 1.0
    """How much the derivatives count: near 0 if they are noise, as for a Hessian's curl."""


class Block(NamedTuple):
    sources: list[Source]
    tensors: list[Components]
    """What the sources do not determine: a higher tensor and its derivative, indices lowered."""
    norm: Norm


def source_parities(kind: Kind) -> list[tuple[int, int]]:
    """For each source of this kind, the parity of its value and that of its derivatives."""
    if kind.rank == 0:
        return [(kind.parity, kind.parity)]
    parity = (kind.parity + kind.upper + kind.rank - 1) % 2
    return [(1 - parity, parity)] + [(0, 0)] * (kind.rank % 2 == 0)


def _covector_source(
    q: Components, dx: Components, dy: Components, conformal: bool, norm: Norm
) -> Source:
    spin, mixed = dx[1] - dy[0], (dx[1] + dy[0]) / 2
    if conformal:
        square = norm(dx[0] ** 2 + dy[1] ** 2 + 2 * mixed**2 + spin**2 / 2)
        slope = norm_power(square, 0.5)
        amplitude = divide(norm(q[0] ** 2 + q[1] ** 2), slope)
    else:
        square = norm(dx[0] * dy[1] - mixed**2)
        slope = norm_power(square, 0.5)
        cubic = q[1] ** 2 * dx[0] - 2 * q[0] * q[1] * mixed + q[0] ** 2 * dy[1]
        amplitude = divide(norm(cubic), square)
    # The floor keeps the curl of a gradient field small.
    value = divide(spin, torch.maximum(norm(spin), slope))
    rest = [divide(part, amplitude) for part in (q[0], q[1], dx[0], mixed, dy[1])]
    return Source(Jet(value, *rest), amplitude)


def _determinant_source(jet: list[Components], norm: Norm) -> Source:
    """The density <T, T>. The product rule keeps the stencils off a sharper image."""
    t, x, y, xx, xy, yy = jet
    square = Jet(
        paired(t, t) / 2,
        paired(t, x),
        paired(t, y),
        paired(x, x) + paired(t, xx),
        paired(x, y) + paired(t, xy),
        paired(y, y) + paired(t, yy),
    )
    peak = norm(square.u)
    return Source(scaled(square, peak), norm_power(peak, 0.5))


def _jets(tensor: Components, differentiate: Differentiate) -> list[Components]:
    return [list(part.chunk(len(tensor), 1)) for part in differentiate(torch.cat(tensor, 1))]


def read_block(
    fields: Tensor, kind: Kind, differentiate: Differentiate, conformal: bool, norm: Norm = sup_norm
) -> Block:
    """Read ``(B, count, components, H, W)`` fields of one kind, which are of order 1.

    Args:
        conformal: The group keeps angles, so Euclidean lengths are relative invariants.
        norm: What measures every amplitude.
    """
    jet = _jets(lowered(list(fields.unbind(2)), kind.upper), differentiate)
    if kind.rank == 0:
        peak = norm(jet[0][0])
        return Block([Source(scaled(Jet(*[part[0] for part in jet]), peak), peak)], [], norm)
    if kind.rank == 1:
        return Block([_covector_source(jet[0], jet[1], jet[2], conformal, norm)], [], norm)

    reduced = jet
    for _ in range(kind.rank - 2):
        reduced = _jets(curl(reduced[1], reduced[2]), differentiate)
    _, x, y, xx, xy, yy = reduced
    sources = [_covector_source(curl(x, y), curl(xx, xy), curl(xy, yy), conformal, norm)]
    if kind.rank % 2 == 0:
        sources = _with_fallback(sources[0], _determinant_source(jet, norm), kind, conformal, norm)
    return Block(sources, [jet[0], jet[1] + jet[2]], norm)


def _with_fallback(
    spin: Source, square: Source, kind: Kind, conformal: bool, norm: Norm
) -> list[Source]:
    """The determinant is the sharper image, so its derivatives count only if the curl vanishes."""
    sizes = [spin.amplitude, square.amplitude]
    if kind.rank > 2:  # The amplitudes then differ in weight.
        sizes = [
            _magnitude(s, index, kind, conformal, norm) for index, s in enumerate((spin, square))
        ]
    enough = _TRUSTED * torch.maximum(sizes[0], sizes[1])
    first, second = (divide(size, enough).clamp_max(1) for size in sizes)
    return [
        Source(Jet(first * spin.jet.u, *spin.jet[1:]), spin.amplitude, first),
        Source(Jet(second * square.jet.u, *square.jet[1:]), square.amplitude, 1 - first),
    ]


def _magnitude(source: Source, index: int, kind: Kind, conformal: bool, norm: Norm) -> Tensor:
    weight = kind.weight - 2 * kind.upper + (kind.rank if index else 2 * max(kind.rank - 1, 0))
    if weight == 0:
        return source.amplitude
    _, ux, uy, uxx, uxy, uyy = source.jet
    if conformal:
        return source.amplitude * norm_power(norm(ux**2 + uy**2), -weight / 2)
    return source.amplitude * norm_power(norm(uxx * uyy - uxy**2), -weight / 4)


def _steady_amplitude(block: Block) -> Tensor:
    """Measure a second-rank tensor by its determinant, which needs no derivatives."""
    spin, square = block.sources
    return torch.maximum(square.amplitude, _TRUSTED / 2 * spin.amplitude)


def trace(block: Block) -> Tensor:
    """A second-rank tensor's one linear invariant, normalised: its lowered form's skew part."""
    skew = block.tensors[0][1] - block.tensors[0][2]
    return divide(skew, torch.maximum(block.norm(skew), _steady_amplitude(block)))


def magnitude(block: Block, kind: Kind, conformal: bool, keeps_areas: bool) -> Tensor:
    """How large a block's fields are: of degree 1, and unchanged by warps."""
    sources = block.sources
    if kind.rank == 2:
        steady = _steady_amplitude(block)
        sources = [Source(source.jet, steady, source.trust) for source in sources]
    sizes = [
        source.trust
        * (source.amplitude if keeps_areas else _magnitude(source, i, kind, conformal, block.norm))
        for i, source in enumerate(sources)
    ]
    return torch.stack(sizes).sum(0)

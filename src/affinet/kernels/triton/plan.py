"""What the Triton kernels know at compile time: a layer's constants, tiles and generated code.

All code that depends on the group is generated here. The kernels call it on tuples of tiles.
"""

import hashlib
import linecache
from collections.abc import Iterable, Sequence
from functools import cache
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from affinet.invariants.polynomials import Polynomial, Program, pull_back, symbol
from affinet.invariants.stencils import Stencil, stencil_of
from affinet.invariants.tables import JET, NEGLIGIBLE, NEXT_JET, TABLES, WITH_FRAME, Pool, Table
from affinet.kernels.triton.tiles import jit, tl

Taps = tuple[tuple[float, ...], ...]
"""For each offset, the taps that smooth and that take the first and the second derivative."""

_OVERLAP = 4
"""Channels that neighbouring blocks share. Two would do, but four keeps loads aligned."""


class Plan(NamedTuple):
    """One kernel's constants."""

    channels: int
    hidden: int
    features: int
    precision: str
    warps: int
    # A tile is pixels x lanes. Channel blocks start `step` apart; hidden blocks are `units` wide.
    pixels: int
    lanes: int
    step: int
    blocks: int
    units: int
    # The table. Each member has `counts` features, from column `starts` of the weights.
    pools: int
    measured: tuple[bool, ...]
    members: int
    pool_of: tuple[int, ...]
    counts: tuple[int, ...]
    starts: tuple[int, ...]
    reads_next: tuple[bool, ...]
    # The stencil at offsets 1 to `radius`, then its transpose at offsets `-radius` to `radius`.
    zeros: bool
    radius: int
    taps: Taps
    plain: Taps
    at_start: Taps
    at_end: Taps
    # As in `Stencil`. A chained uxy is a derivative of the jet's part `inner`: ux or uy.
    leak: float
    chained: bool
    inner: int

    def tiles(self, height: int, width: int) -> int:
        return ceil_div(height, self.pixels // 8) * ceil_div(width, 8)

    @property
    def unit_blocks(self) -> int:
        return ceil_div(self.hidden, self.units)


class Plans(NamedTuple):
    """A plan for each kernel of a layer."""

    measure: Plan
    mix: Plan
    weight_gradient: Plan
    jet_gradient: Plan
    image_gradient: Plan
    derivative: Plan


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def _transposed(stencil: Stencil) -> tuple[Taps, Taps, Taps]:
    """By a reader's offset: its taps on a pixel, and the sum of its taps before and after it."""
    plain = np.array(stencil.rows).T[::-1]
    before = np.array([plain[at + 1 :].sum(0) for at in range(len(plain))])
    after = np.array([plain[:at].sum(0) for at in range(len(plain))])
    return _taps(plain), _taps(before), _taps(after)


def _taps(rows: np.ndarray) -> Taps:
    return tuple(map(tuple, rows.tolist()))


def _blocks(channels: int, lanes: int) -> int:
    return 1 + max(0, ceil_div(channels - lanes, lanes - _OVERLAP))


def covering(count: int, most: int) -> int:
    """The power of two that covers ``count``, from 16, the least that ``tl.dot`` takes."""
    return min(most, max(16, 1 << (count - 1).bit_length()))


@cache
def plans(
    name: str, channels: int, hidden: int, sigma: float | None, padding: str, precision: str
) -> Plans:
    """Tile a layer. The sizes were chosen from timings on an H100, at 16, 32 and 64 channels.

    A thread mostly takes four elements, which is one 128-bit load. Larger tiles spill registers.
    """
    table, stencil = (TABLES | WITH_FRAME)[name], stencil_of(sigma)
    counts = tuple(channels - paired for paired in table.paired)
    read = frozenset().union(*(member.symbols() for member in table.members))
    lanes = min((64, 32, 16), key=lambda lanes: lanes * _blocks(channels, lanes))
    plain, at_start, at_end = _transposed(stencil)
    plan = Plan(
        channels=channels,
        hidden=hidden,
        features=sum(counts),
        precision=precision,
        warps=8 if lanes == 64 else 4,
        pixels=32 if lanes == 16 else 16,
        lanes=lanes,
        step=lanes - _OVERLAP,
        blocks=_blocks(channels, lanes),
        units=covering(hidden, 64),
        pools=len(table.pools),
        measured=tuple(pool.measured for pool in table.pools),
        members=len(counts),
        pool_of=tuple(at for at, pool in enumerate(table.pools) for _ in pool.members),
        counts=counts,
        starts=tuple(accumulate(counts[:-1], initial=0)),
        reads_next=tuple(part in read for part in NEXT_JET),
        zeros=padding == "zeros",
        radius=len(stencil.smooth),
        taps=tuple(zip(*stencil.taps, strict=True)),
        plain=plain,
        at_start=at_start,
        at_end=at_end,
        leak=stencil.leak,
        chained=stencil.chained,
        inner=1 if padding == "zeros" else 2,
    )
    mix = plan._replace(units=covering(hidden, 128), pixels=32)
    # This one holds a units x lanes sum for each member.
    units = covering(hidden, min(128, 4096 // lanes))
    by_weights = plan._replace(units=units, warps=8 if units * lanes > 2048 else 4)
    by_jets = plan._replace(warps=4, pixels=64 if lanes == 16 else 16)
    # The last kernel reads five planes, so it wants a squarer patch, which has less halo.
    apart = min(lanes, 32)
    square = plan._replace(
        warps=4, pixels=32, lanes=apart, step=apart, blocks=ceil_div(channels, apart)
    )
    alone = square._replace(chained=False, reads_next=(False,) * len(NEXT_JET))
    return Plans(plan, mix, by_weights, by_jets, square, alone)


class Pointwise(NamedTuple):
    """A table's Triton functions.

    Attributes:
        members: ``(jet, next_jet)`` to the members' values.
        pull_back: ``(jet, next_jet, seeds)`` to the gradients by both jets.
        gains: A pointer to a sample's norms, to the reciprocal of each pool's divisor.
        shares: That pointer, and one to each pool's ``sum(feature * its gradient)``, to the
            gradient by each pool's norm.
    """

    members: Any
    pull_back: Any
    gains: Any
    shares: Any


def _tuple(items: Iterable[str]) -> str:
    return f"({', '.join(items)},)"


def _function(signature: str, body: Iterable[str]) -> str:
    return "\n    ".join([f"@jit\ndef {signature}:", *body]) + "\n"


def _evaluate(polynomials: Sequence[Polynomial]) -> tuple[list[str], list[str]]:
    steps, outputs = Program.of(polynomials).source()
    unpack = [f"{', '.join(JET)} = jet", f"{', '.join(NEXT_JET)} = next_jet"]
    return unpack + [f"{name} = {expression}" for name, expression in steps], outputs


def _members(table: Table) -> str:
    body, outputs = _evaluate(table.members)
    return _function("members(jet, next_jet)", [*body, f"return {_tuple(outputs)}"])


def _pull_back(table: Table) -> str:
    seeds = [f"seed{index}" for index in range(len(table.members))]
    gradients = pull_back(table.members, [symbol(seed) for seed in seeds])
    body, outputs = _evaluate([gradients.get(name, symbol("zero")) for name in JET + NEXT_JET])
    own, following = _tuple(outputs[: len(JET)]), _tuple(outputs[len(JET) :])
    start = [f"{_tuple(seeds)} = seeds", "zero = tl.full(seed0.shape, 0, tl.float32)"]
    return _function(
        "pull_back(jet, next_jet, seeds)", [*start, *body, f"return {own}, {following}"]
    )


def _unless_negligible(norm: str, expression: str) -> str:
    # Written so that a NaN norm takes the second branch and stays NaN.
    return f"tl.where({norm} <= {NEGLIGIBLE!r}, 0.0, {expression})"


def _floor(pool: Pool) -> str:
    factors = [repr(pool.floor)]
    for name, exponent in pool.reference:
        norm = f"norm_{name}"
        power = norm if exponent == 1 else f"tl.exp2({exponent!r} * tl.log2({norm}))"
        factors.append(_unless_negligible(norm, power))
    return " * ".join(factors)


def _divisors(table: Table) -> list[str]:
    """Lines that define each pool's ``norm_``, ``divisor_`` and, with a reference, ``floored_``."""
    lines = [f"norm_{pool.name} = tl.load(norms + {at})" for at, pool in enumerate(table.pools)]
    for pool in table.pools:
        name = pool.name
        if not pool.reference:
            lines.append(f"divisor_{name} = norm_{name}")
        elif not pool.measured:
            lines.append(f"divisor_{name} = {_floor(pool)}")
        else:
            lines += [
                f"floor_{name} = {_floor(pool)}",
                f"floored_{name} = floor_{name} > norm_{name}",
                f"divisor_{name} = tl.where(floored_{name}, floor_{name}, norm_{name})",
            ]
    return lines


def _gains(table: Table) -> str:
    divisors = [f"divisor_{pool.name}" for pool in table.pools]
    gains = _tuple(_unless_negligible(divisor, f"1.0 / {divisor}") for divisor in divisors)
    return _function("gains(norms)", [*_divisors(table), f"return {gains}"])


def _shares(table: Table) -> str:
    """The gradient of a divisor's logarithm is minus its pool's sum, scaled by each power."""
    lines = _divisors(table)
    terms: dict[str, list[str]] = {pool.name: [] for pool in table.pools}
    for at, pool in enumerate(table.pools):
        own = borrowed = f"by_log_{pool.name}"
        lines.append(f"{own} = -tl.load(sums + {at})")
        if pool.measured and pool.reference:
            borrowed = f"tl.where(floored_{pool.name}, {own}, 0.0)"
            own = f"tl.where(floored_{pool.name}, 0.0, {own})"
        terms[pool.name].append(own if pool.measured else "0.0")
        for name, exponent in pool.reference:
            terms[name].append(f"{exponent!r} * {borrowed}")
    shares = _tuple(
        _unless_negligible(f"norm_{name}", f"({' + '.join(parts)}) / norm_{name}")
        for name, parts in terms.items()
    )
    return _function("shares(norms, sums)", [*lines, f"return {shares}"])


def source(table: Table) -> str:
    """The text of the four functions of ``Pointwise``."""
    return "\n\n".join(part(table) for part in (_members, _pull_back, _gains, _shares))


@cache
def pointwise(table: str) -> Pointwise:
    """Define a table's functions without writing a file."""
    text = source((TABLES | WITH_FRAME)[table])
    # Triton's disk cache may know a function by name alone, so the name follows the text.
    module = f"affinet_{table}_{hashlib.sha256(text.encode()).hexdigest()[:16]}"
    filename = f"<{module}>"
    # Triton reads source through inspect. An entry with no time stamp is never evicted as stale.
    linecache.cache[filename] = (len(text), None, text.splitlines(keepends=True), filename)
    namespace = {"__name__": module, "jit": jit, "tl": tl}
    exec(compile(text, filename, "exec"), namespace)
    return Pointwise(*(namespace[name] for name in Pointwise._fields))

"""The tables of local normalisation, which divides each pixel by a mean over its own channels.

That mean, the *measure*, is of relative invariants that are never negative. Each pool is divided
by a power of it. If the group scales, the power cancels the pool's weight. Otherwise there is no
weight to cancel, and the power leaves the pool of degree one in the image, as in a ReLU network.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

from affinet.invariants.polynomials import Polynomial, Program
from affinet.invariants.tables import (
    TABLES,
    D,
    G,
    K,
    Pool,
    Q,
    Table,
    W,
    X,
    Y,
    reads_next,
    scalar_table,
    uxx,
    uxy,
    uyy,
)

GAIN = 2.0
"""Multiplies every pool but ``u``, since derivatives are typically smaller than values."""


class Measure(NamedTuple):
    """The sum of ``terms``, averaged over the channels, plus ``floor``.

    Attributes:
        order: The terms' weight if the group scales, and otherwise their lowest degree.
        floor: About the measure of an image of order 1 that changes over 30 to 100 px. Smoother
            places count as flat, and their features fade to 0.
    """

    terms: tuple[Polynomial, ...]
    order: int
    floor: float


# The terms bound every member, so no feature is singular where the measure vanishes.
_HESSIAN = uxx * uxx + (uxy + uxy) * uxy + uyy * uyy
_CONFORMAL = Measure((G * G + _HESSIAN,), 4, 1e-6)
_UNIMODULAR = (K * K + Q * Q, X * X + Y * Y)
MEASURES = {
    "affine": Measure((*_UNIMODULAR, (D * D) * (D * D)), 8, 1e-11),
    "equiaffine": Measure((*_UNIMODULAR, D * D), 4, 1e-8),
    "similarity": _CONFORMAL,
    "rotation": Measure((G + _HESSIAN,), 2, 1e-4),
    "scale": _CONFORMAL,
    "shear": Measure((W * W + K * K, D * D), 4, 1e-8),
}
_SCALING = ("affine", "similarity", "scale")


@dataclass(frozen=True, kw_only=True)
class LocalTable(Table):
    """A table whose pool ``p`` is multiplied by ``gains[p] * measure ** (-quarters[p] / 4)``."""

    measure: Measure
    quarters: tuple[int, ...]
    gains: tuple[float, ...]
    terms: Program = field(init=False, repr=False, compare=False)
    paired_terms: tuple[bool, ...] = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "terms", Program.of(self.measure.terms))
        object.__setattr__(self, "paired_terms", tuple(map(reads_next, self.measure.terms)))


def _quarters(pool: Pool, group: str) -> int:
    excess = pool.weight if group in _SCALING else pool.degree - 1
    quarters = 4 * excess / MEASURES[group].order
    assert quarters == int(quarters)
    return int(quarters)


def local_table(group: str, reflections: bool = False, invariants: str = "paper") -> LocalTable:
    """A named group's invariants, as :func:`scalar_table` lists them, with its measure."""
    table = scalar_table(group, reflections, invariants)
    return LocalTable(
        "_".join([group, *table.name.split("_")[1:], "local"]),
        table.pools,
        measure=MEASURES[group],
        quarters=tuple(_quarters(pool, group) for pool in table.pools),
        gains=tuple(1.0 if pool.name == "u" else GAIN for pool in table.pools),
    )


_ALL = (
    local_table(group, reflections, invariants)
    for group in MEASURES
    for reflections in (False, True)[: 1 + (group != "scale")]
    for invariants in ("paper", "extended")
)
LOCAL_TABLES = {table.name: table for table in _ALL}
KERNEL_TABLES: dict[str, Table] = {**TABLES, **LOCAL_TABLES}
"""Every table that the CPU kernel is generated for."""

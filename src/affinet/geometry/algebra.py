"""Lie algebras of 2 x 2 matrices, in exact arithmetic. A matrix is its entries (a, b, c, d)."""

import math
from collections.abc import Iterable, Sequence
from fractions import Fraction
from itertools import combinations
from typing import Any

Entries = tuple[Fraction, Fraction, Fraction, Fraction]
Basis = tuple[Entries, ...]


def _exact(generator: Any) -> Entries:
    rows = generator.tolist() if hasattr(generator, "tolist") else generator
    try:
        (a, b), (c, d) = ((float(entry) for entry in row) for row in rows)
    except (TypeError, ValueError):
        raise ValueError(
            f"generators must be a list of 2 x 2 matrices, such as [[[1, 0], [0, 0]]], but one "
            f"is {rows!r}"
        ) from None
    if not all(map(math.isfinite, (a, b, c, d))):
        raise ValueError(f"generators must be finite, but one is {rows!r}")
    # A generator's size is immaterial, and small fractions undo the rounding of 0.1 or 1 / 3.
    size = max(map(abs, (a, b, c, d))) or 1.0
    w, x, y, z = (Fraction(entry / size).limit_denominator(10_000) for entry in (a, b, c, d))
    return w, x, y, z


def _reduced(matrices: Iterable[Sequence[Fraction | int]]) -> Basis:
    """The span's reduced row echelon basis, so that equal algebras compare equal."""
    rest = [[Fraction(entry) for entry in matrix] for matrix in matrices]
    basis: list[list[Fraction]] = []
    for column in range(4):
        found = next((row for row in rest if row[column]), None)
        if found is not None:
            lead = [entry / found[column] for entry in found]
            for row in rest + basis:
                row[:] = [entry - row[column] * x for entry, x in zip(row, lead, strict=True)]
            basis.append(lead)
    return tuple((a, b, c, d) for a, b, c, d in basis)


def spans(basis: Basis, matrix: Sequence[Fraction | int]) -> bool:
    return len(_reduced([*basis, matrix])) == len(basis)


def commutators(basis: Basis) -> Basis:
    """A basis of the span of all ``X Y - Y X``."""
    return _reduced(
        (b * g - c * f, (a - d) * f - b * (e - h), c * (e - h) - (a - d) * g, c * f - b * g)
        for (a, b, c, d), (e, f, g, h) in combinations(basis, 2)
    )


def lie_algebra(generators: Iterable[Any]) -> Basis:
    """The smallest Lie algebra that holds the generators."""
    basis = _reduced(map(_exact, generators))
    if not basis:
        raise ValueError("generators must hold at least one 2 x 2 matrix that is not zero")
    while (larger := _reduced([*basis, *commutators(basis)])) != basis:
        basis = larger
    return basis

"""The invariants and frame of a group given by generators, derived with sympy.

A generator ``B`` moves a jet by ``dp = -B^T p`` and ``dH = -B^T H - H B``, which is a linear map
on the polynomials of each degree. Relative invariants are its real joint eigenvectors; the
eigenvalues, or character, say how fast each generator rescales them.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import lru_cache, reduce
from itertools import combinations, combinations_with_replacement, product
from operator import add, mul
from typing import Any, NamedTuple

import numpy as np

from affinet._extras import require
from affinet.geometry.groups import GeneratedGroup, commutators
from affinet.invariants.polynomials import Polynomial, number, symbol
from affinet.invariants.tables import FLOOR, JET, NEXT_JET, Pool, Table

NAMES = (*JET[1:], *NEXT_JET[1:])
# The affine group is complete by this degree, and its subgroups only gain invariants.
MAX_DEGREE = 3


class Derived(NamedTuple):
    invariants: Table
    signed: Table
    """The same, but with the members that reflections negate left unsquared."""
    frame: Table


class _Relative(NamedTuple):
    """A polynomial, or a covector of two, that the group only rescales."""

    parts: tuple[Any, ...]
    character: tuple[float, ...]
    degree: int
    weight: int
    odd: bool


class _Action:
    """The group acting on polynomials in the jets of two channels."""

    def __init__(self, group: GeneratedGroup) -> None:
        self.sympy = require("sympy", "symbolic")
        self.symbols = self.sympy.symbols(NAMES)
        self.generators = [self.sympy.Matrix(2, 2, b) for b in group.basis]
        self.commutators = [self.sympy.Matrix(2, 2, b) for b in commutators(group.basis)]
        self.reflections = group.reflections

    def _velocity(self, generator: Any) -> list[Any]:
        velocity = []
        for x, y, xx, xy, yy in (self.symbols[:5], self.symbols[5:]):
            half = -generator.T * self.sympy.Matrix([[xx, xy], [xy, yy]])
            velocity += [*(-generator.T * self.sympy.Matrix([x, y]))]
            velocity += [2 * half[0, 0], half[0, 1] + half[1, 0], 2 * half[1, 1]]
        return velocity

    def _operator(self, generator: Any, monomials: list[Any], covector: bool) -> Any:
        """The matrix of ``f -> df``, or of ``df + B^T f`` for a covector."""
        velocity = list(zip(self.symbols, self._velocity(generator), strict=True))
        columns = []
        for monomial in monomials:
            terms = (monomial.diff(s) * v for s, v in velocity if monomial.has(s))
            coefficients = self.sympy.Add(*terms).expand().as_coefficients_dict()
            columns.append([coefficients.get(other, 0) for other in monomials])
        matrix, eye = self.sympy.Matrix(columns).T, self.sympy.eye
        if not covector:
            return matrix
        spin = self.sympy.kronecker_product(generator.T, eye(len(monomials)))
        return self.sympy.diag(matrix, matrix) + spin

    def relatives(self, degrees: Sequence[int], covector: bool = False) -> Iterator[_Relative]:
        """Yield the relative invariants of these degrees in (p, H) of this and the next channel."""
        sympy = self.sympy
        factors = (self.symbols[a:b] for a, b in ((0, 2), (2, 5), (5, 7), (7, 10)))
        choices = map(combinations_with_replacement, factors, degrees)
        monomials = [sympy.Mul(*sum(choice, ())) for choice in product(*choices)]
        order = degrees[0] + 2 * degrees[1] + degrees[2] + 2 * degrees[3]
        copies, size = 1 + covector, len(monomials)

        # Each operator with the real eigenvalues that it can have.
        operators = [(self._operator(c, monomials, covector), [0]) for c in self.commutators]
        for generator in self.generators:
            half, gap = generator.trace() / 2, generator.trace() ** 2 / 4 - generator.det()
            steps = range(-order - covector, order + covector + 1, 2) if gap > 0 else [0]
            rates = [step * sympy.sqrt(gap) - (order - covector) * half for step in steps]
            operators.append((self._operator(generator, monomials, covector), rates))
        if self.reflections:
            mirror = {s: (-1) ** s.name.count("y") for s in self.symbols}
            flips = [(-1) ** axis * m.subs(mirror) for axis in range(copies) for m in monomials]
            operators.append((sympy.diag(*flips), [1, -1]))

        spaces: list[tuple[Any, tuple]] = [(sympy.eye(copies * size), ())]
        for matrix, rates in operators:
            spaces = [
                ((space * sympy.Matrix.hstack(*kernel)).expand(), (*found, rate))
                for space, found in spaces
                for rate in rates
                if (kernel := _null_space(matrix * space - rate * space))
            ]
        for space, found in spaces:
            character = tuple(map(float, found[len(self.commutators) :][: len(self.generators)]))
            for column in space.T.tolist():
                lead = next(entry for entry in column if entry != 0)
                terms = [
                    entry / lead * m for entry, m in zip(column, monomials * copies, strict=True)
                ]
                parts = tuple(sympy.Add(*terms[i * size : (i + 1) * size]) for i in range(copies))
                odd = self.reflections and found[-1] == -1
                yield _Relative(parts, character, sum(degrees), order - covector, odd)


def _null_space(matrix: Any) -> list[Any]:
    exact = matrix.expand().to_DM(extension=True).to_field()
    rows = exact.nullspace().to_Matrix()
    return [rows.row(index).T for index in range(rows.rows)]


def _degrees(paired: bool) -> list[tuple[int, ...]]:
    """Multi-degrees of one channel, or of both, simplest first."""
    every = product(range(MAX_DEGREE + 1), repeat=4)
    wanted = [d for d in every if sum(d) <= MAX_DEGREE and any(d[:2]) and any(d[2:]) == paired]
    return sorted(wanted, key=lambda d: (sum(d), d[1] + d[3], d[2] + d[3]))


def _independent(action: _Action) -> tuple[list[_Relative], list[_Relative]]:
    """Invariants of one channel, then of two, each raising the rank of the set's Jacobian."""
    values = np.random.default_rng(0).uniform(0.5, 1.5, 5), np.random.default_rng(1).normal(size=5)
    points = [
        dict(zip(action.symbols, np.concatenate(v), strict=True)) for v in (values, values[::-1])
    ]
    most = len(NAMES) - len(action.commutators)
    rows: list[list[float]] = []
    own: list[_Relative] = []
    pairs: list[_Relative] = []
    for paired, kept in ((False, own), (True, pairs)):
        for degrees in _degrees(paired):
            for relative in action.relatives(degrees) if len(rows) < most else ():
                slopes = [relative.parts[0].diff(s) for s in action.symbols]
                here, swapped = ([float(s.xreplace(point)) for s in slopes] for point in points)
                if np.linalg.matrix_rank(np.array([*rows, here]), tol=1e-8) > len(rows):
                    kept.append(relative)
                    rows += [here] if paired else [here, swapped[5:] + swapped[:5]]
    return own, pairs


def _polynomial(expression: Any, symbols: Sequence[Any]) -> Polynomial:
    terms = []
    for powers, coefficient in expression.as_poly(*symbols).terms():
        factors = [symbol(name) for name, n in zip(NAMES, powers, strict=True) for _ in range(n)]
        scale = [] if coefficient == 1 else [number(float(coefficient))]
        terms.append(reduce(mul, scale + (factors or [symbol("u")])))
    return reduce(add, terms)


def _reference(target: _Relative, known: dict[str, _Relative]) -> tuple[tuple[str, float], ...]:
    """Powers of the fewest norms whose product scales as ``target`` does.

    Matching the weight too keeps magnitudes alike, even in groups without scaling. It is always
    possible for the affine frame and invariants, and otherwise left empty if it is not.
    """
    goal = np.array([*target.character, target.weight])
    for names in (c for count in range(4) for c in combinations(known, count)):
        laws = np.array([[*known[n].character, known[n].weight] for n in names]).reshape(
            -1, len(goal)
        )
        powers = np.linalg.lstsq(laws.T, goal, rcond=None)[0]
        if np.allclose(powers @ laws, goal):
            rest = target.degree - sum(
                p * known[n].degree for n, p in zip(names, powers, strict=True)
            )
            return (("u", float(rest)), *zip(names, powers.tolist(), strict=True))
    return ()


def _pools(action: _Action) -> tuple[list[Pool], dict[str, _Relative], set[str]]:
    """Return the pools, a single-channel member of each, and the names of the odd pools."""
    own, pairs = _independent(action)
    alike: dict[tuple, list[_Relative]] = {}
    for relative in own + pairs:
        alike.setdefault(relative[1:], []).append(relative)
    pools, odd = [Pool("u", (symbol("u"),), 0, 1)], set()
    known: dict[str, _Relative] = {}
    for index, members in enumerate(alike.values(), 1):
        name, first = f"J{index}", members[0]
        polynomials = tuple(_polynomial(member.parts[0], action.symbols) for member in members)
        pools.append(Pool(name, polynomials, first.weight, first.degree, _reference(first, known)))
        if first in own:
            known[name] = first
        if first.odd:
            odd.add(name)
    return pools, known, odd


def _frame_pools(action: _Action, known: dict[str, _Relative]) -> list[Pool]:
    """The simplest covector that is independent of the gradient, then the gradient."""
    ux, uy = action.symbols[:2]
    for degrees in _degrees(paired=False):
        found = action.relatives(degrees, covector=True)
        for covector in sorted(found, key=lambda c: (any(c.character), c.odd)):
            x, y = covector.parts
            reference = _reference(covector, known)
            if reference and (x * uy - y * ux).expand() != 0:
                first = tuple(_polynomial(part, action.symbols) for part in (x, y))
                return [
                    Pool("f", first, covector.weight, covector.degree, reference, 1.0, False),
                    Pool("p", (symbol("ux"), symbol("uy")), 0, 1, (("u", 1.0),), 1.0, False),
                ]
    raise AssertionError("the affine frame serves every subgroup")


def _squared(pools: list[Pool], odd: set[str]) -> Iterator[Pool]:
    for pool in pools:
        twice = 2 if pool.name in odd else 1
        reference = tuple((n, twice * p / (2 if n in odd else 1)) for n, p in pool.reference)
        members = tuple(m * m for m in pool.members) if pool.name in odd else pool.members
        weight, degree = twice * pool.weight, twice * pool.degree
        yield Pool(pool.name, members, weight, degree, reference, FLOOR**twice)


@lru_cache
def derive(group: GeneratedGroup) -> Derived:
    """The group's tables. Their names are in no kernel's list, so they run on the reference."""
    action = _Action(group)
    pools, known, odd = _pools(action)
    norms = [replace(pool, reference=()) for pool in pools if pool.name in ("u", *known)]
    return Derived(
        Table("derived", tuple(_squared(pools, odd))),
        Table("derived_signed", tuple(pools)),
        Table("derived_frame", (*norms, *_frame_pools(action, known))),
    )

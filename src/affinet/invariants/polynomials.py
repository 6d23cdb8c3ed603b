"""Polynomials as data: evaluated by the reference, differentiated and printed for the kernels.

This module and ``tables`` run in the build, so they import nothing but the standard library.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

Step = tuple[str, Any, Any]
"""``("symbol", name, None)``, ``("number", value, None)``, or ``+``, ``-``, ``*`` and two steps."""


@dataclass(frozen=True)
class Polynomial:
    """An expression tree. It is never expanded, so its factors are computed as written."""

    op: str
    left: Any
    right: Any = None

    def __add__(self, other: Polynomial | float) -> Polynomial:
        return Polynomial("+", self, _wrap(other))

    def __sub__(self, other: Polynomial | float) -> Polynomial:
        return Polynomial("-", self, _wrap(other))

    def __mul__(self, other: Polynomial | float) -> Polynomial:
        return Polynomial("*", self, _wrap(other))

    def __rmul__(self, other: float) -> Polynomial:
        return Polynomial("*", _wrap(other), self)

    def __neg__(self) -> Polynomial:
        return -1.0 * self

    def symbols(self) -> frozenset[str]:
        if self.op in ("symbol", "number"):
            return frozenset([self.left] if self.op == "symbol" else [])
        return self.left.symbols() | self.right.symbols()


def symbol(name: str) -> Polynomial:
    return Polynomial("symbol", name)


def number(value: float) -> Polynomial:
    return Polynomial("number", float(value))


def _wrap(value: Polynomial | float) -> Polynomial:
    return value if isinstance(value, Polynomial) else number(value)


def _in_order(roots: Iterable[Polynomial]) -> dict[Polynomial, int]:
    """Number the distinct subexpressions, operands first."""
    places: dict[Polynomial, int] = {}

    def visit(node: Polynomial) -> None:
        if node not in places:
            if node.right is not None:
                visit(node.left)
                visit(node.right)
            places[node] = len(places)

    for root in roots:
        visit(root)
    return places


@dataclass(frozen=True)
class Program:
    """Straight-line code for several polynomials, with shared parts computed once."""

    steps: tuple[Step, ...]
    outputs: tuple[int, ...]

    @classmethod
    def of(cls, polynomials: Sequence[Polynomial]) -> Program:
        places = _in_order(polynomials)
        steps = tuple(
            (node.op, node.left, None)
            if node.right is None
            else (node.op, places[node.left], places[node.right])
            for node in places
        )
        return cls(steps, tuple(places[polynomial] for polynomial in polynomials))

    def evaluate(self, symbols: Mapping[str, Any]) -> list[Any]:
        """Run on anything with arithmetic: tensors, fractions, sympy expressions."""
        values: list[Any] = []
        for op, left, right in self.steps:
            if op == "symbol":
                values.append(symbols[left])
            elif op == "number":
                values.append(left)
            elif op == "+":
                values.append(values[left] + values[right])
            elif op == "-":
                values.append(values[left] - values[right])
            else:
                values.append(values[left] * values[right])
        return [values[place] for place in self.outputs]

    def source(self, number_suffix: str = "") -> tuple[list[tuple[str, str]], list[str]]:
        """Infix text for C++ or Python: ``(variable, expression)`` lines, and output names."""
        names: list[str] = []
        lines = []
        for place, (op, left, right) in enumerate(self.steps):
            if op == "symbol":
                names.append(left)
            elif op == "number":
                names.append(f"({left!r}{number_suffix})")
            else:
                names.append(f"t{place}")
                lines.append((f"t{place}", f"{names[left]} {op} {names[right]}"))
        return lines, [names[place] for place in self.outputs]


def pull_back(
    polynomials: Sequence[Polynomial], seeds: Sequence[Polynomial]
) -> dict[str, Polynomial]:
    """Reverse-mode derivative of ``sum(seed * polynomial)`` by each symbol that occurs."""
    terms: dict[Polynomial, list[tuple[int, Polynomial]]] = {}
    for polynomial, seed in zip(polynomials, seeds, strict=True):
        terms.setdefault(polynomial, []).append((1, seed))
    gradients = {}
    for node in reversed(_in_order(polynomials)):
        if node.op == "number":
            continue
        # Signs are carried apart from the terms, so that a minus costs no multiplication.
        (sign, total), *rest = terms[node]
        for other_sign, term in rest:
            total = total + term if other_sign == sign else total - term
        if node.op == "symbol":
            gradients[node.left] = total if sign > 0 else -total
        elif node.op == "*":
            terms.setdefault(node.left, []).append((sign, total * node.right))
            terms.setdefault(node.right, []).append((sign, total * node.left))
        else:
            terms.setdefault(node.left, []).append((sign, total))
            terms.setdefault(node.right, []).append((sign if node.op == "+" else -sign, total))
    return gradients

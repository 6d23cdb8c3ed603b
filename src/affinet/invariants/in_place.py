"""Running a program of polynomials on tensors, with few passes over memory and no gradients."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from affinet.invariants.polynomials import Program

_OPERATIONS: dict[str, Any] = {"+": torch.add, "-": torch.sub, "*": torch.mul}


class _Run:
    def __init__(self, program: Program, symbols: Mapping[str, Tensor]) -> None:
        self.steps, self.symbols = program.steps, symbols
        self.uses = Counter(at for op, *places in self.steps if op in _OPERATIONS for at in places)
        self.uses.update(program.outputs)
        self.made: dict[int, Tensor] = {}

    def is_lone_product(self, place: int) -> bool:
        op, *factors = self.steps[place]
        alone = op == "*" and self.uses[place] == 1 and place not in self.made
        return alone and all(self.steps[factor][0] != "number" for factor in factors)

    def take(self, *places: int) -> tuple[list[Any], Tensor | None]:
        """Return their values, and one whose memory can be reused."""
        values = [self.value(place) for place in places]
        self.uses.subtract(places)
        spent = [self.made.pop(at) for at in places if at in self.made and not self.uses[at]]
        return values, spent[0] if spent else None

    def value(self, place: int) -> Any:
        op, left, right = self.steps[place]
        if op not in _OPERATIONS:
            return self.symbols[left] if op == "symbol" else left
        if place not in self.made:
            if op == "+" and not self.is_lone_product(right):
                left, right = right, left
            if op != "*" and self.is_lone_product(right):
                terms, spent = self.take(left, *self.steps[right][1:])
                self.made[place] = torch.addcmul(*terms, value=1 if op == "+" else -1, out=spent)
            else:
                terms, spent = self.take(left, right)
                self.made[place] = _OPERATIONS[op](*terms, out=spent)
        return self.made[place]


def evaluate_in_place(program: Program, symbols: Mapping[str, Tensor]) -> list[Tensor]:
    """As ``program.evaluate``. Multiply-adds are fused, and temporary memory is reused."""
    return list(map(_Run(program, symbols).value, program.outputs))

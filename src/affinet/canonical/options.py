"""The kinds of option that a family can declare, and the ranges of the common ones.

The command reads these before it imports torch, so this module must not import it.
"""

import math
from dataclasses import dataclass
from numbers import Real
from typing import Any, Protocol

from affinet.errors import AffinetError


class OptionError(AffinetError, ValueError):
    """An option is out of range, or the model lacks it. The message starts with its name."""


class Option(Protocol):
    def checked(self, name: str, value: Any) -> Any:
        """Return the value to store, or raise an error that names the option."""


@dataclass(frozen=True)
class Between:
    """A number in a closed range."""

    least: float
    most: float = math.inf
    unit: str = ""

    def checked(self, name: str, value: Any) -> Any:
        # Arrays and tensors of one number are stored as plain numbers, which can be saved.
        number = value.item() if getattr(value, "ndim", None) == 0 else value
        if not isinstance(number, Real):
            raise TypeError(f"{name} must be a number, got {value!r}")
        if not self.least <= float(number) <= self.most:
            span = f"from {self.least} to {self.most} {self.unit}".rstrip()
            wanted = f"at least {self.least}" if self.most == math.inf else span
            raise OptionError(f"{name} must be {wanted}, got {number}")
        return number


@dataclass(frozen=True)
class OneOf:
    """One of a few values."""

    choices: tuple[Any, ...]

    def checked(self, name: str, value: Any) -> Any:
        if value not in self.choices:
            choices = ", ".join(map(str, self.choices))
            raise OptionError(f"{name} must be one of {choices}; got {value!r}")
        return self.choices[self.choices.index(value)]


CONFIDENCE = Between(0, 1)
TOLERANCE = Between(0, 45, "degrees")
CORRECT = OneOf(("all", "skew", "quarter-turns"))
FLAG = OneOf((False, True))
LIMITS = {
    "angle": Between(0, 180, "degrees"),
    "zoom": Between(1),
    "shear": Between(0, 90, "degrees"),
}
# The options of `straighten` that only some families have. No family may silently ignore one.
OPTIONAL = ("shear", "tolerance", "correct")

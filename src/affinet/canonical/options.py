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
    """Declares an option that is a number from ``least`` to ``most``, or one of ``also``."""

    least: float
    most: float = math.inf
    unit: str = ""
    also: tuple[float, ...] = ()

    def __str__(self) -> str:
        if self.most == math.inf:
            return f"at least {self.least}"
        return f"from {self.least} to {self.most} {self.unit}".rstrip()

    def checked(self, name: str, value: Any) -> Any:
        # Arrays and tensors of one number are stored as plain numbers, which can be saved.
        number = value.item() if getattr(value, "ndim", None) == 0 else value
        if not isinstance(number, Real):
            raise TypeError(f"{name} must be a number, got {value!r}")
        if not (self.least <= float(number) <= self.most or number in self.also):
            raise OptionError(f"{name} must be {self}, got {number}")
        return number


@dataclass(frozen=True)
class OneOf:
    """Declares an option that is one of a few values."""

    choices: tuple[Any, ...]

    def checked(self, name: str, value: Any) -> Any:
        if value not in self.choices:
            choices = ", ".join(map(str, self.choices))
            raise OptionError(f"{name} must be one of {choices}; got {value!r}")
        return self.choices[self.choices.index(value)]


@dataclass(frozen=True)
class OrNone:
    """Declares an option that may also be ``None``."""

    option: Option

    def checked(self, name: str, value: Any) -> Any:
        return None if value is None else self.option.checked(name, value)


CONFIDENCE = Between(0, 1, also=(math.inf,))  # Infinity leaves every image alone.
TOLERANCE = Between(0, 45, "degrees")
CORRECT = OneOf(("all", "skew", "quarter-turns"))
FOCAL_LENGTH = OrNone(Between(5, 2000, "mm"))  # The 35 mm equivalent.
FLAG = OneOf((False, True))
LIMITS = {
    "angle": Between(0, 180, "degrees"),
    "zoom": Between(1),
    "shear": Between(0, 90, "degrees"),
}
# The options of `straighten` that only some families have. No family may silently ignore one.
OPTIONAL = ("shear", "tolerance", "correct", "perspective", "max_overlap")

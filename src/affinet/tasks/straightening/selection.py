"""The pages that ``--pages`` selects."""

import re
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from numbers import Integral
from typing import Self

from affinet.canonical.options import OptionError

_PART = re.compile(r"\s*(\d{1,9})\s*(?:([-\u2013])\s*(\d{1,9})?\s*)?")


@dataclass(frozen=True)
class Selection:
    """Page numbers from 1, as ranges that include both ends. The default is all of them."""

    ranges: tuple[tuple[int, int], ...] = ((1, sys.maxsize),)

    @classmethod
    def of(cls, pages: str | int | Iterable[int]) -> Self:
        """From numbers, or from text as in a print dialog.

        Example:
            >>> Selection.of("7-, 1-3,2").among(8)
            [1, 2, 3, 7, 8]
        """
        if not isinstance(pages, str):
            pages = ",".join(map(str, [pages] if isinstance(pages, Integral | int) else pages))
        ranges = []
        for part in pages.split(","):
            first = last = 0
            if match := _PART.fullmatch(part):
                first, last = (
                    int(match[1]),
                    int(match[3] or (sys.maxsize if match[2] else match[1])),
                )
            if not 1 <= first <= last:
                raise OptionError(
                    f"pages must be numbers from 1 and rising ranges, as in 1-3,7,10-; got {part!r}"
                )
            ranges.append((first, last))
        return cls(tuple(sorted(ranges)))

    def __contains__(self, number: int) -> bool:
        return any(first <= number <= last for first, last in self.ranges)

    def among(self, count: int) -> list[int]:
        """Those that a file of so many pages has."""
        return [number for number in range(1, count + 1) if number in self]

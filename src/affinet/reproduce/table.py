"""What a table is: published figures, and the run and score that stand beside each."""

from dataclasses import dataclass

REAL_AFFNIST = "affnist"
BASELINE = "Baseline: "
"""Begins the name of every method that is a plain CNN."""
WARPS = " †"
"""Marks a system that trains on added warps, in a table whose other systems do not."""


@dataclass(frozen=True)
class Cell:
    """One figure. Without a ``run`` it is quoted, not rebuilt."""

    method: str
    column: str
    published: str | None = None
    run: str | None = None
    score: str = "test"
    form: str = ".2f"


@dataclass(frozen=True)
class Table:
    """``paper_seeds`` is how many seeds the paper budget runs by default."""

    title: str
    note: str
    cells: tuple[Cell, ...]
    paper_seeds: int = 5
    headings: tuple[str, str] = ("Method", "Test set")

    @property
    def runs(self) -> list[str]:
        return list(dict.fromkeys(cell.run for cell in self.cells if cell.run))

"""Tables and results as rows of text, for a terminal or a page."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from statistics import mean, stdev

from affinet.reproduce.published import WARPS, Cell, Table
from affinet.reproduce.results import Record, scores_of
from affinet.reproduce.tables import CELLS, HEADLINE, LONG_RUNS, TABLES

Rows = list[list[str]]
ByBudget = Mapping[str, Sequence[Record]]
_GUESSED = {"CVPR Table 5", *(f"ICLR Table {number}" for number in (4, 5, 6, 8))}
NOT_RUN, NO_RECIPE, NOTHING = "not run", "no recipe", "-"
BUDGETS = ("cpu", "long", "paper")
"""The budgets that are reported, from the smallest to the largest."""


def _counted_seeds(count: int) -> str:
    return f"{count} seed" + "s" * (count != 1)


def _ours(cell: Cell, records: Sequence[Record]) -> str:
    scores = scores_of(cell, records)
    if not scores:
        return NOT_RUN
    spread = f" ± {stdev(scores):{cell.form}}" if len(scores) > 1 else ""
    return f"{mean(scores):{cell.form}}{spread} ({_counted_seeds(len(scores))})"


def _at(budget: str, cell: Cell, records: Sequence[Record]) -> str:
    return NO_RECIPE if budget == "long" and cell.run not in LONG_RUNS else _ours(cell, records)


def best_budget(cell: Cell, results: ByBudget) -> str | None:
    return next((b for b in reversed(BUDGETS) if scores_of(cell, results.get(b, ()))), None)


def headline(results: ByBudget) -> Rows:
    """The papers' networks, each at the best budget that has a result."""
    rows = [["Table", "Test set", "Network", "Published", "Ours", "Budget"]]
    for source, cell in HEADLINE:
        budget = best_budget(cell, results)
        ours = _ours(cell, results[budget]) if budget else NOT_RUN
        shown = "cpu: a small network" if budget == "cpu" else budget or NOTHING
        source += " (recipe guessed)" * (source in _GUESSED)
        rows.append([source, cell.column, cell.method, str(cell.published), ours, shown])
    return rows


def _grid(cells: Iterable[Cell], headings: Sequence[str], text: Callable[[Cell], str]) -> Rows:
    """Methods against test sets, with the longer of the two running down."""
    texts = {(cell.method, cell.column): text(cell) for cell in cells}
    methods, columns = (list(dict.fromkeys(keys)) for keys in zip(*texts, strict=True))
    rows = [[m, *(texts.get((m, column), NOTHING) for column in columns)] for m in methods]
    if len(columns) > max(len(methods), 3):
        return [list(row) for row in zip([headings[1], *columns], *rows, strict=True)]
    return [[headings[0], *columns], *rows]


def blocks(table: Table, results: ByBudget) -> list[str | Rows]:
    """A table's captions and grids, in order."""
    rerun = [cell for cell in table.cells if cell.run]
    if len(results) > 1 and not set(table.runs) & set(LONG_RUNS):
        results = {budget: records for budget, records in results.items() if budget != "long"}
    parts: list[str | Rows] = []
    if any(cell.published for cell in rerun):
        header = [*table.headings[::-1], "Published", *(f"Here, {b} budget" for b in results)]
        rows = [
            [cell.column, cell.method, cell.published or NOTHING]
            + [_at(budget, cell, records) for budget, records in results.items()]
            for cell in rerun
        ]
        parts.append([header, *rows])
    else:
        for budget, records in results.items():
            if any(scores_of(cell, records) for cell in rerun):
                text = {cell: _ours(cell, records) for cell in rerun}.__getitem__
                parts += [f"At the {budget} budget:", _grid(rerun, table.headings, text)]
            else:
                parts.append(f"At the {budget} budget: {_at(budget, rerun[0], records)}.")
    if any(cell.method.endswith(WARPS) for cell in rerun):
        parts.append(f"{WARPS.strip()} Trains on added warps, which the CVPR paper's rows do not.")
    if quoted := [cell for cell in table.cells if not cell.run]:
        parts.append("Other authors' methods, as that table of Li et al. lists them; not rerun:")
        parts.append(_grid(quoted, table.headings, lambda cell: cell.published or NOTHING))
    return parts


def tables_named(names: Sequence[str], records: Sequence[Record]) -> list[Table]:
    """For the name of a single run, a table of its own cells and any other scores that it gave."""
    tables = []
    for name in dict.fromkeys(n for one in names for n in (TABLES if one == "all" else [one])):
        if name in TABLES:
            tables.append(TABLES[name])
            continue
        home = next((table for table in TABLES.values() if name in table.runs), TABLES["best"])
        own = [c for c in CELLS if c.run == name and (c.published or c in home.cells)]
        cells = {cell.score: cell for cell in own}
        method = next((cell.method for cell in cells.values()), name)
        for score in (score for r in records if r["run"] == name for score in r["scores"]):
            cells.setdefault(score, Cell(method, score, None, name, score))
        tables.append(replace(home, title=name, note="", cells=tuple(cells.values())))
    return tables


def as_lines(table: Table, results: ByBudget) -> list[str]:
    lines = [table.title]
    for block in blocks(table, results):
        if isinstance(block, str):
            lines.append(block)
            continue
        widths = [max(map(len, column)) for column in zip(*block, strict=True)]
        lines += ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in block]
    return lines

"""Lays out tables and results as rows of text, for a terminal or a Markdown page."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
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


def _with_scores(cells: Iterable[Cell], records: Sequence[Record]) -> list[Cell]:
    return [cell for cell in cells if scores_of(cell, records)]


def headline(results: ByBudget) -> Rows:
    """List the papers' networks that were run, each at its largest budget."""
    rows = [["Table", "Test set", "Network", "Published", "Ours", "Budget"]]
    for source, cell in HEADLINE:
        if not (budget := best_budget(cell, results)):
            continue
        ours = _ours(cell, results[budget])
        shown = "cpu: a small network" if budget == "cpu" else budget
        source += " (recipe guessed)" * (source in _GUESSED)
        rows.append([source, cell.column, cell.method, str(cell.published), ours, shown])
    return rows


def _grid(cells: Iterable[Cell], headings: Sequence[str], text: Callable[[Cell], str]) -> Rows:
    """Tabulate methods against test sets. The longer of the two lists gives the rows."""
    texts = {(cell.method, cell.column): text(cell) for cell in cells}
    methods, columns = (list(dict.fromkeys(keys)) for keys in zip(*texts, strict=True))
    rows = [[m, *(texts.get((m, column), NOTHING) for column in columns)] for m in methods]
    if len(columns) > max(len(methods), 3):
        return [list(row) for row in zip([headings[1], *columns], *rows, strict=True)]
    return [[headings[0], *columns], *rows]


def blocks(table: Table, results: ByBudget, *, only_run: bool = False) -> list[str | Rows]:
    """Return a table's captions and grids, in order.

    Args:
        only_run: Leave out the rows, columns and budgets that have no result.
    """
    rerun = [cell for cell in table.cells if cell.run]
    quoted = [cell for cell in table.cells if not cell.run]
    if only_run:
        missing = [cell for cell in rerun if not best_budget(cell, results)]
        rerun = [cell for cell in rerun if cell not in missing]
        results = {b: found for b, found in results.items() if _with_scores(rerun, found)}
        columns = {cell.column for cell in quoted}
        quoted += [cell for cell in missing if cell.published and cell.column in columns]

    def ours(budget: str, cell: Cell) -> str:
        text = _at(budget, cell, results[budget])
        return NOTHING if only_run and text in (NOT_RUN, NO_RECIPE) else text

    parts: list[str | Rows] = []
    if any(cell.published for cell in rerun):
        header = [*table.headings[::-1], "Published", *(f"Here, {b} budget" for b in results)]
        rows = [
            [cell.column, cell.method, cell.published or NOTHING, *(ours(b, cell) for b in results)]
            for cell in rerun
        ]
        parts.append([header, *rows])
    else:
        for budget, records in results.items():
            if scored := _with_scores(rerun, records):
                grid = _grid(scored if only_run else rerun, table.headings, partial(ours, budget))
                parts += [f"At the {budget} budget:", grid]
            else:
                parts.append(f"At the {budget} budget: {ours(budget, rerun[0])}.")
    if any(cell.method.endswith(WARPS) for cell in rerun):
        parts.append(
            f"{WARPS.strip()} This baseline trains on added warps; the paper's rows do not."
        )
    if quoted:
        parts.append("These figures are quoted from the same table of Li et al., not rerun:")
        parts.append(_grid(quoted, table.headings, lambda cell: cell.published or NOTHING))
    return parts


def tables_named(names: Sequence[str], records: Sequence[Record]) -> list[Table]:
    """Return the named tables. A single run gets a table of all the scores that it gave."""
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

"""The plots on the page of results."""

from collections.abc import Sequence
from itertools import cycle
from statistics import mean
from typing import Any

from affinet._extras import require
from affinet.reproduce.layout import BUDGETS, ByBudget, best_budget
from affinet.reproduce.published import BASELINE, Table
from affinet.reproduce.results import Record, scores_of
from affinet.reproduce.tables import HEADLINE, TABLES

PLOTTED = ("best", "leak-free", "invariant", "few-images", "ablation", "iclr-1")
_WIDTH, DPI = 8, 90
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#882255", "#555555")
_MARKERS = "osD^v<>p"
_PUBLISHED = "published"
_HERE = {budget: f"here, {budget} budget" for budget in BUDGETS}
_Points = dict[str, dict[str, list[float]]]
"""Each row's scores, by series."""


def _points(table: Table, results: ByBudget) -> _Points:
    """Collect the scores of the rows that were run."""
    methods, columns = {c.method for c in table.cells}, {c.column for c in table.cells}
    compared = any(cell.published for cell in table.cells)
    rows: _Points = {}
    for cell in table.cells:
        for budget, records in results.items():
            if not (scores := scores_of(cell, records)):
                continue
            if compared:
                row, series = f"{cell.column}, {cell.method}", _HERE[budget]
            elif len(methods) < len(columns):
                row, series = cell.column, f"{cell.method}, {budget} budget"
            else:
                row, series = cell.method, f"{cell.column}, {budget} budget"
            rows.setdefault(row, {})[series] = scores
            if cell.published:
                rows[row][_PUBLISHED] = [float(cell.published.split()[0])]
    return rows


def _figure(height: float) -> Any:
    # Not pyplot, which keeps figures alive and may open a window.
    return require("matplotlib.figure", "plot").Figure((_WIDTH, height), layout="constrained")


def _dots(rows: _Points, labels: dict[str, str]) -> Any:
    """Plot each mean error as a dot, with a line over its seeds' range. Baselines are grey."""
    figure = _figure(1.3 + 0.26 * len(rows))
    panel = figure.subplots()
    names = dict.fromkeys(name for row in rows.values() for name in row)
    # Beside published figures, a budget has the same look in every plot.
    ours = _HERE.values() if names.keys() & _HERE.values() else names
    styles: dict[str, dict[str, Any]] = {
        name: {"color": colour, "marker": marker, "ms": 5}
        for name, colour, marker in zip(ours, _COLOURS, _MARKERS, strict=False)
    }
    styles[_PUBLISHED] = {"color": "black", "marker": "|", "ms": 12, "mew": 2}
    for name in names:
        found = [(y, row[name]) for y, row in enumerate(rows.values()) if name in row]
        label = labels.get(name, name)
        ys, scores = zip(*found, strict=True)
        panel.hlines(ys, [*map(min, scores)], [*map(max, scores)], color=styles[name]["color"])
        panel.plot([*map(mean, scores)], ys, ls="none", label=label, **styles[name])
    panel.set_xscale("symlog", linthresh=0.1)
    limits = panel.get_xlim()
    ticks = (0, 0.1, 0.2, 0.3, 0.5, 1, 2, 3, 5, 10, 20, 30, 50, 100)
    panel.set_xticks(ticks, [f"{tick:g}" for tick in ticks])
    panel.set_yticks(range(len(rows)), list(rows), size=9)
    for text in panel.get_yticklabels():
        text.set_color("0.4" if BASELINE in text.get_text() else "black")
    panel.set(xlabel="Test error (%), on a logarithmic axis", ylim=(len(rows) - 0.5, -0.5))
    panel.set_xlim(limits[0] / 1.3, limits[1] * 1.3)
    panel.grid(alpha=0.25)
    panel.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper right", ncols=2, frameon=False, fontsize=9)
    return figure


def _against_images(table: Table, results: ByBudget) -> Any:
    """Plot a line for each method against the number of training images."""
    lines: dict[str, dict[int, float]] = {}
    for cell in table.cells:
        if budget := best_budget(cell, results):
            count = int(cell.column.replace(",", ""))
            lines.setdefault(cell.method, {})[count] = mean(scores_of(cell, results[budget]))
    figure = _figure(3.8)
    panel = figure.subplots()
    for (method, errors), colour, marker in zip(lines.items(), _COLOURS, _MARKERS, strict=False):
        panel.loglog(list(errors), list(errors.values()), color=colour, marker=marker, label=method)
    counts, ticks = sorted({n for line in lines.values() for n in line}), (1, 2, 3, 5, 10, 20, 50)
    limits = panel.get_ylim()
    panel.set_xticks(counts, [f"{count:,}" for count in counts])
    panel.set_yticks(ticks, map(str, ticks))
    panel.minorticks_off()
    panel.set(xlabel=table.headings[1], ylabel="Test error (%)", ylim=limits)
    panel.grid(alpha=0.25)
    panel.spines[["top", "right"]].set_visible(False)
    panel.legend(frameon=False, fontsize=9)
    return figure


def draw(table: Table, results: ByBudget) -> Any:
    if table is TABLES["few-images"]:
        return _against_images(table, results)
    labels = {_PUBLISHED: "the best published method"} if table is TABLES["best"] else {}
    return _dots(_points(table, results), labels)


def draw_headline(results: ByBudget) -> Any:
    rows: _Points = {}
    for _, cell in HEADLINE:
        if budget := best_budget(cell, results):
            rows[f"{cell.column}, {cell.method}"] = {
                _HERE[budget]: scores_of(cell, results[budget]),
                _PUBLISHED: [float(str(cell.published).split()[0])],
            }
    return _dots(rows, {_HERE["cpu"]: f"{_HERE['cpu']}: a small network"})


def draw_curves(records: Sequence[Record]) -> Any:
    """Plot the loss and the angle error against the step, in one colour for each seed."""
    figure = _figure(3.2)
    losses, angles = figure.subplots(1, 2)
    lines = (losses, "loss", "-"), (angles, "median_degrees", "-"), (angles, "mean_degrees", "--")
    for record, colour in zip(records, cycle(_COLOURS)):
        curve = record["curve"]
        for panel, key, dashes in lines:
            if key in curve:
                label = f"{key.removesuffix('_degrees')}, seed {record['seed']}"
                panel.plot(curve["step"], curve[key], dashes, color=colour, label=label)
    for panel, title in ((losses, "Training loss"), (angles, "Held-out angle error (°)")):
        panel.set(xlabel="Step", ylabel=title)
        panel.set_ylim(bottom=0)
        panel.grid(alpha=0.25)
        panel.spines[["top", "right"]].set_visible(False)
    angles.legend(frameon=False, fontsize=9)
    return figure

"""Every table by name: the papers', and our own."""

from dataclasses import replace

from affinet.experiments.published.cvpr import CVPR, LOOK_ALIKE
from affinet.experiments.published.iclr import COLUMNS, ICLR
from affinet.experiments.table import REAL_AFFNIST, Cell, Table

_PAPERS = CVPR | ICLR


def _beside_the_best(table: Table) -> list[Cell]:
    def best(column: str) -> str | None:
        figures = [cell.published for cell in table.cells if cell.column == column]
        return min(filter(None, figures), key=lambda text: float(text.split()[0]), default=None)

    return [
        replace(cell, published=best(cell.column))
        for cell in table.cells
        if cell.method.startswith("Ours") and cell.score != "upright"
    ]


_BEST = Table(
    "Our systems beside the published best",
    f"The published figure is the lowest error that either paper lists for that set. {LOOK_ALIKE}",
    tuple(
        cell
        for name in ("iclr-1", "iclr-2", "iclr-3", "cvpr-4", "cvpr-3", "cvpr-2")
        for cell in _beside_the_best(_PAPERS[name])
    ),
)
_LEAK = Table(
    "The centroid leak",
    "MNIST centres its ink on pixel 14.0, and the published warps turn about 13.5. So the ink's "
    "centroid swings round the middle like the hand of a clock, and a network can read the angle "
    "off it without looking at the digit. The guess here uses the centroid alone; chance is 50% "
    "and 90°. The leak-free protocol centres the ink, shifts it by up to 1.5 px on each axis, and "
    "then applies the same ranges, bilinearly, on a canvas that loses no ink.",
    tuple(
        Cell(method, column, None, "leak", f"{protocol}-{score}", ".1f")
        for method, protocol in (("MNIST-GL+(2)", "published"), ("leak-free", "leak-free"))
        for column, score in (("Angle within 90°, %", "within-90"), ("Median error, °", "median"))
    ),
    paper_seeds=1,
    headings=("Protocol", "Measure"),
)
_LEAK_FREE = Table(
    "Without the leak",
    "The wide protocol is the leak-free one with zooms of 0.7 to 2 and shears of up to 40°. The "
    "last three sets are the published ones, on which none of these systems was trained. Where the "
    "judge votes, its logits for the view are added to the classifier's.",
    tuple(
        Cell(method, column, None, f"leak-free.{run}", score)
        for method, run in (
            ("Judged canonicalizer", "judged"),
            ("Full augmentation, equal time", "full"),
            ("Shipped models", "shipped"),
            ("Shipped, and the judge votes", "voted"),
        )
        for score, column in COLUMNS.items()
    ),
)
_ABLATION = Table(
    "Ablation",
    "Each row changes one thing in the baseline canonicalizer.",
    tuple(
        Cell(method, score, None, f"ablation.{run}", score)
        for run, method in {
            "baseline": "Baseline",
            "published-stencils": "The published stencils",
            "affine-invariants": "Affine invariants",
            "paper-invariants": "The paper's invariant set",
            "det-pooling": "Det-pooling",
            "pooled-loss": "Loss on one pooled pose",
            "no-whitening": "No whitening",
            "plain-cnn": "A plain CNN as the trunk",
        }.items()
        for score in ("leak-free", "wide")
    ),
)

TABLES = {"best": _BEST, "leak": _LEAK, "leak-free": _LEAK_FREE, "ablation": _ABLATION, **_PAPERS}
CELLS = [cell for name, table in TABLES.items() if name != "best" for cell in table.cells]
AFFNIST_RUNS = {cell.run for cell in CELLS if cell.score == REAL_AFFNIST}
RUNS = {run: table.paper_seeds for table in TABLES.values() for run in table.runs}
"""Each run's name, and its number of seeds at the paper budget."""

"""Every table by name: the papers', and our own."""

from dataclasses import replace

from affinet.reproduce.published import (
    BASELINE,
    COLUMNS,
    CVPR,
    ICLR,
    LOOK_ALIKE,
    REAL_AFFNIST,
    Cell,
    Table,
)

_PAPERS = CVPR | ICLR


def _beside_the_best(table: Table) -> list[Cell]:
    def best(column: str) -> str | None:
        figures = [cell.published for cell in table.cells if cell.column == column]
        return min(filter(None, figures), key=lambda text: float(text.split()[0]), default=None)

    return [
        replace(cell, published=best(cell.column))
        for cell in table.cells
        if str(cell.run).endswith((".centred", ".augmented", ".polar")) and cell.score != "upright"
    ]


_BEST = Table(
    "Plain CNN baselines beside the published best",
    "These use none of the library's layers, and are in neither paper. The published figure is the "
    f"lowest error that either paper lists for that set. {LOOK_ALIKE}",
    tuple(
        cell
        for name in ("iclr-1", "iclr-2", "iclr-3", "cvpr-4", "cvpr-3", "cvpr-2")
        for cell in _beside_the_best(_PAPERS[name])
    ),
)
_LEAK = Table(
    "The centroid leak",
    "MNIST centres each digit on pixel 14.0, but the published warps rotate about 13.5. So the "
    "centroid's offset from the image centre rotates with the digit, and a network can read the "
    "angle from it without looking at the shape. The estimate here uses only the centroid; "
    "chance is 50% and 90°. The leak-free protocol centres the digit, shifts it by up to 1.5 px "
    "on each axis, and then applies the same ranges, bilinearly, on a canvas that clips nothing.",
    tuple(
        Cell(method, column, None, "leak", f"{protocol}-{score}", ".1f")
        for method, protocol in (("MNIST-GL+(2)", "published"), ("leak-free", "leak-free"))
        for column, score in (("Angle within 90°, %", "within-90"), ("Median error, °", "median"))
    ),
    paper_seeds=1,
    headings=("Protocol", "Measure"),
)
_ICLR_LEAK = Table(
    "The published canonicalizer without the leak",
    "All rows of a table use the same weights, trained on MNIST-GL+(2). Warping about the "
    "digit's centroid removes the leak and changes nothing else. The leak-free set also shifts "
    "and smooths the digits, and the network sees its central 28 px. The error with the true "
    "pose is the classifier's own. The cpu budget trains with another loss, and measures only "
    "the first figure.",
    tuple(
        Cell(method, column, None, "gl2.canonicalizer", name + suffix)
        for method, name in (
            ("MNIST-GL+(2)", "gl2"),
            ("The same, about the centroid", "gl2-about-ink"),
            ("leak-free", "leak-free"),
        )
        for column, suffix in (
            ("Error", ""),
            ("Error with the true pose", "-true-pose"),
            ("Poses over 90° off, %", "-over-90"),
        )
    ),
    headings=("Test set", "Measure"),
)
_LEAK_FREE = Table(
    "Without the leak",
    "The wide protocol is the leak-free one with scales of 0.7 to 2 and shears of up to 40°. The "
    "last three sets are the published ones, on which none of these systems was trained. Where "
    "the judge votes, its logits for the view are added to the classifier's. Where it is "
    "advised, the logits of digits-invariant are added to its own before it picks a pose.",
    tuple(
        Cell(method, column, None, f"leak-free.{run}", score)
        for method, run in (
            ("Judged canonicalizer", "judged"),
            (f"{BASELINE}full augmentation, equal time", "full"),
            ("Shipped models", "shipped"),
            ("Shipped, and the judge votes", "voted"),
            ("Shipped, and InvariantNet advises the judge", "advised"),
        )
        for score, column in COLUMNS.items()
    ),
)
_TRUNKS = {
    "invariant": "InvariantNet",
    "framed-cnn": f"{BASELINE}plain convolutions",
    "framed-cnn-augmented": f"{BASELINE}plain convolutions, augmented",
}
_INVARIANT = Table(
    "InvariantNet, with no added warps",
    "All three systems have the same moment frame, widths, depths and random shading, and train "
    "for about the same time. Only the augmented one sees added warps: its views are rotated, "
    "stretched and elastically distorted. The first four sets are MNIST's test digits, after "
    "training on the 60,000 upright ones. The others use the CVPR paper's training sets, and "
    f"each network has fewer parameters than that paper's smallest. {LOOK_ALIKE}",
    tuple(
        Cell(method, column, None, f"{data}.{trunk}", score)
        for trunk, method in _TRUNKS.items()
        for column, data, score in (
            ("upright", "wide", "upright"),
            ("leak-free", "wide", "leak-free"),
            ("wide", "wide", "wide"),
            ("wide, bicubic", "wide", "wide-bicubic"),
            ("RS-MNIST", "rs-mnist", "test"),
            ("RS-Fashion", "rs-fashion", "test"),
            ("Scale-MNIST", "scale-mnist", "test"),
            ("affNIST look-alike", "mnist-to-affnist", "look-alike"),
        )
    ),
)
_FEW = Table(
    "InvariantNet, with few training images",
    "The same systems are scored on the wide protocol, after training on different numbers of "
    "upright digits. Below 60,000 the networks are smaller, and are not ensembles.",
    tuple(
        Cell(method, f"{count:,}", None, f"{data}.{trunk}", "wide")
        for trunk, method in _TRUNKS.items()
        for count, data in (*((n, f"wide-{n}") for n in (100, 1_000, 10_000)), (60_000, "wide"))
    ),
    headings=("Method", "Training images"),
)
_ABLATION = Table(
    "Ablation",
    "Each row changes one thing in a short training of the digit canonicalizer.",
    tuple(
        Cell(method, score, None, f"ablation.{run}", score)
        for run, method in {
            "baseline": "Nothing changed",
            "published-stencils": "The published stencils",
            "narrow-stencils": "Corrected stencils of the published width",
            "affine-invariants": "Affine invariants",
            "paper-invariants": "The paper's invariant set",
            "det-pooling": "Det-pooling",
            "pooled-loss": "Loss on one pooled pose",
            "no-whitening": "No whitening",
            "plain-cnn": f"{BASELINE}a plain CNN as the trunk",
        }.items()
        for score in ("leak-free", "wide")
    ),
)

TABLES = {
    **_PAPERS,
    "best": _BEST,
    "leak": _LEAK,
    "iclr-leak": _ICLR_LEAK,
    "leak-free": _LEAK_FREE,
    "invariant": _INVARIANT,
    "few-images": _FEW,
    "ablation": _ABLATION,
}
CELLS = [cell for name, table in TABLES.items() if name != "best" for cell in table.cells]
HEADLINE = [
    (table.title.partition(":")[0], cell)
    for name, table in _PAPERS.items()
    for cell in table.cells
    if cell.run and cell.published and name != "iclr-7" and cell.score != "upright"
    if not cell.method.startswith(BASELINE)
]
"""Each published error of the papers' own networks on warped images, and its table."""
BASELINE_RUNS = {cell.run for cell in CELLS if cell.method.startswith(BASELINE)}
LONG_RUNS = ("mnist-to-affnist.invarlayer", "gl2.canonicalizer", "scale.canonicalizer")
"""The runs that have a recipe at the long budget."""
AFFNIST_RUNS = {cell.run for cell in CELLS if cell.score == REAL_AFFNIST}
RUNS = {run: table.paper_seeds for table in TABLES.values() for run in table.runs}
"""Each run's name, and its number of seeds at the paper budget."""

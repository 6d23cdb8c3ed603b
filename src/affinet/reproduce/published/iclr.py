"""The tables of Li et al., ICLR 2025."""

from affinet.reproduce.table import BASELINE, Cell, Table

COLUMNS = {
    "upright": "upright",
    "leak-free": "leak-free",
    "leak-free-bicubic": "leak-free, Pillow's bicubic",
    "leak-free-off-centre": "leak-free, off centre",
    "leak-free-surest": "leak-free, least sure tenth left out",
    "leak-free-swaps": "leak-free, swaps of 6 and 9 alone",
    "wide": "wide",
    "wide-bicubic": "wide, Pillow's bicubic",
    "wide-off-centre": "wide, off centre",
    "gl2": "MNIST-GL+(2)",
    "rs": "MNIST-RS",
    "scale": "MNIST-Scale",
}


def _digits(key: str, *rows: tuple[str, str, str | None, str | None]) -> tuple[Cell, ...]:
    """Rows of (method, run, published on upright digits, published on warped ones)."""
    return (
        *(Cell(method, COLUMNS[key], figure, run, key) for method, run, _, figure in rows),
        *(Cell(method, "upright", figure, run, "upright") for method, run, figure, _ in rows),
    )


def _canonicalization(
    number: int,
    key: str,
    vanilla: str,
    mild: str,
    full: tuple[str, str],
    canonicalizer: tuple[str, str],
) -> Table:
    ours = "centred" if key == "scale" else "polar"
    return Table(
        f"ICLR Table {number}: canonicalization on {COLUMNS[key]}",
        f"The {ours} CNN is not in the paper. Like the canonicalizer, it trains on these warps"
        + ("." if key == "scale" else " and can read the centroid leak."),
        _digits(
            key,
            (f"{BASELINE}no augmentation", "mnist.vanilla", "0.87 ± 0.07", vanilla),
            (f"{BASELINE}mild augmentation", "mnist.mild", "0.45 ± 0.03", mild),
            (f"{BASELINE}full augmentation", f"{key}.full", *full),
            ("Canonicalizer", f"{key}.canonicalizer", *canonicalizer),
            (f"{BASELINE}{ours} CNN", f"{key}.{ours}", None, None),
        ),
    )


def _invariant(number: int, key: str, upright: str, warped: str, *quoted: Cell) -> Table:
    return Table(
        f"ICLR Table {number}: an invariant classifier on {COLUMNS[key]}",
        "Trained with mild augmentation. The paper has no code for it, so the recipe is a guess.",
        (*_digits(key, ("InvarLayer", f"{key}.invarlayer", upright, warped)), *quoted),
    )


COST_SIDES = (32, 64, 128, 256, 512, 1024, 2048)
_COSTS = {
    ("Memory, MB", "mb", ".2f"): "0.03 0.12 0.5 2 8 32 128",
    ("FLOPs", "flops", ".2e"): "6.86e+04 2.74e+05 1.10e+06 4.39e+06 1.76e+07 7.02e+07 2.81e+08",
    ("Time, ms", "ms", ".1f"): "1.7 1.8 1.8 1.8 2.8 8.7 32.4",
}
_ICLR_7 = Table(
    "ICLR Table 7: the cost of one layer",
    "One affine layer from a scalar to two covectors, on one image. The paper used torchstat and "
    "an RTX 3090, and gives no width. Ours counts the peak of live tensors, and every convolution, "
    "product, pointwise step and reduction, on the reference back end; it is timed on the default "
    "one. So compare the growth with the side, not the sizes.",
    tuple(
        Cell(quantity, str(side), figure, "cost", f"{key}-{side}", form)
        for (quantity, key, form), figures in _COSTS.items()
        for side, figure in zip(COST_SIDES, figures.split(), strict=True)
    ),
    paper_seeds=1,
    headings=("Quantity", "Side"),
)
_ICLR_8 = Table(
    "ICLR Table 8: types of hidden fields",
    "Three-layer affine classifiers. The digits give the types of the input, two hidden maps and "
    "the output: 0 is scalar, 1 is vector. The paper has no code, widths or optimiser for them, "
    "so the recipe is a guess.",
    _digits(
        "gl2",
        ("Types 0000", "types.0000", "0.96 ± 0.07", "8.07 ± 0.28"),
        ("Types 0100", "types.0100", "1.06 ± 0.09", "6.56 ± 0.73"),
        ("Types 0010", "types.0010", "1.21 ± 0.05", "6.51 ± 0.42"),
        ("Types 0110", "types.0110", "1.44 ± 0.06", "6.43 ± 0.22"),
    ),
)
_SESN = Cell("SESN", "MNIST-Scale", "1.03 ± 1.20"), Cell("SESN", "upright", "0.34 ± 0.04")
ICLR = {
    "iclr-1": _canonicalization(
        1,
        "gl2",
        vanilla="54.22 ± 0.98",
        mild="47.28 ± 1.51",
        full=("1.19 ± 0.04", "1.52 ± 0.08"),
        canonicalizer=("0.81 ± 0.08", "1.32 ± 0.08"),
    ),
    "iclr-2": _canonicalization(
        2,
        "rs",
        vanilla="54.18 ± 0.93",
        mild="47.36 ± 1.39",
        full=("1.19 ± 0.07", "1.65 ± 0.06"),
        canonicalizer=("0.71 ± 0.08", "1.06 ± 0.07"),
    ),
    "iclr-3": _canonicalization(
        3,
        "scale",
        vanilla="8.72 ± 2.18",
        mild="1.62 ± 0.30",
        full=("0.49 ± 0.04", "0.67 ± 0.04"),
        canonicalizer=("0.44 ± 0.03", "0.64 ± 0.06"),
    ),
    "iclr-4": _invariant(4, "gl2", "0.47 ± 0.02", "36.71 ± 0.93"),
    "iclr-5": _invariant(5, "rs", "0.43 ± 0.03", "37.49 ± 0.85"),
    "iclr-6": _invariant(6, "scale", "0.37 ± 0.03", "1.53 ± 0.19", *_SESN),
    "iclr-7": _ICLR_7,
    "iclr-8": _ICLR_8,
}

"""The tables of Li et al., CVPR 2024 and ICLR 2025, and the run that reproduces each figure.

The CVPR figures are written here as accuracies, as they are in that paper.
"""

from dataclasses import dataclass, replace
from decimal import Decimal

REAL_AFFNIST = "affnist"
BASELINE = "Baseline: "
"""This prefix starts the name of every method that is a plain CNN."""
WARPS = " †"
"""This suffix marks a method that trains on added warps, where the table's others do not."""


@dataclass(frozen=True)
class Cell:
    """One figure of a table. If it has no ``run``, it is only quoted from the paper."""

    method: str
    column: str
    published: str | None = None
    run: str | None = None
    score: str = "test"
    form: str = ".2f"


@dataclass(frozen=True)
class Table:
    """A table of figures. The paper budget runs ``paper_seeds`` seeds by default."""

    title: str
    note: str
    cells: tuple[Cell, ...]
    paper_seeds: int = 5
    headings: tuple[str, str] = ("Method", "Test set")

    @property
    def runs(self) -> list[str]:
        return list(dict.fromkeys(cell.run for cell in self.cells if cell.run))


def _error(accuracy: str) -> str:
    mean, sign, spread = accuracy.partition(" ± ")
    return f"{100 - Decimal(mean)}{sign}{spread}"


def _quoted(columns: tuple[str, ...], accuracies: dict[str, tuple[str, ...]]) -> list[Cell]:
    return [
        Cell(method, column, _error(accuracy))
        for method, row in accuracies.items()
        for column, accuracy in zip(columns, row, strict=True)
    ]


_PDES, _LAYER = "InvarPDEs-Net", "InvarLayer"
_CENTRED, _AUGMENTED = f"{BASELINE}centred CNN", f"{BASELINE}augmented CNN{WARPS}"
_FROM_ACCURACY = "The paper gives accuracy; the error here is 100 minus that."
_SETS = {
    "scale-mnist": "Scale-MNIST",
    "scale-fashion": "Scale-Fashion, 0.3 to 1",
    "scale-fashion-0.7": "Scale-Fashion, 0.7 to 1",
    "rs-mnist": "RS-MNIST",
    "rs-fashion": "RS-Fashion",
    "rs-mnist-56": "RS-MNIST, warped at 56 px",
    "rs-fashion-56": "RS-Fashion, warped at 56 px",
}
_BOTH_RANGES = (
    "The paper says that Fashion is scaled by 0.3 to 1, but the generator that it points to uses "
    "0.7 to 1, so its figure is shown for both."
)
_BOTH_ORDERS = (
    "The paper gives the order of the steps: rotate and rescale, pad to the original size, then "
    "enlarge to 56 x 56. Only the interpolation is unstated. RS-MNIST and RS-Fashion follow that "
    "order, and our networks miss the published figures on them. The sets warped at 56 px "
    "enlarge first, which departs from the paper's text and makes them easier; our networks "
    "match the published figures only there. The authors normalise by a mean of 0.0607 and a "
    "deviation of 0.2161. RS-MNIST as published has 0.0610 and 0.2161, and the set warped at 56 "
    "px has 0.0605 and 0.2068."
)
LOOK_ALIKE = (
    "The look-alike is generated from MNIST by following affNIST's description. It is a "
    "different test set, and its scores are not affNIST scores."
)


def _networks(name: str, pdes: str, layer: str) -> list[Cell]:
    return [
        Cell(_PDES, _SETS[name], _error(pdes), f"{name}.pdes"),
        Cell(_LAYER, _SETS[name], _error(layer), f"{name}.invarlayer"),
    ]


def _scaled(name: str, pdes: str, layer: str) -> list[Cell]:
    column = _SETS[name]
    authors = Cell(
        f"{_LAYER}, published stencils", column, _error(layer), f"{name}.published-stencils"
    )
    return [
        *_networks(name, pdes, layer),
        *([authors] if name == "rs-mnist" else []),
        Cell(_CENTRED, column, None, f"{name}.centred"),
        *([Cell(_AUGMENTED, column, None, f"{name}.augmented")] if name.startswith("rs") else []),
    ]


def _affnist(prefix: str, *rows: tuple[str, str, str | None]) -> list[Cell]:
    real = [
        Cell(method, "affNIST", accuracy and _error(accuracy), f"{prefix}.{run}", REAL_AFFNIST)
        for method, run, accuracy in rows
    ]
    return real + [
        replace(c, column="look-alike", published=None, score="look-alike") for c in real
    ]


_CVPR_2 = Table(
    "CVPR Table 2: scaled images",
    f"{_FROM_ACCURACY} {_BOTH_RANGES}",
    (
        *_scaled("scale-mnist", "98.30 ± 0.06", "97.75 ± 0.05"),
        *_scaled("scale-fashion", "89.62 ± 0.26", "89.50 ± 0.15"),
        *_scaled("scale-fashion-0.7", "89.62 ± 0.26", "89.50 ± 0.15"),
        *_quoted(
            ("Scale-MNIST", "Scale-Fashion"),
            {
                "SiCNN": ("97.53 ± 0.12", "85.32 ± 0.22"),
                "SI-ConvNet": ("97.56 ± 0.13", "85.16 ± 0.14"),
                "DSS": ("97.34 ± 0.13", "84.50 ± 0.51"),
                "SS-CNN": ("97.68 ± 0.15", "85.39 ± 0.32"),
                "SE-CNN": ("97.16", "87.48"),
                "SEVF": ("97.28 ± 0.16", "84.73 ± 0.11"),
                "SESN": ("97.92 ± 0.09", "85.93 ± 0.28"),
                "ScDCFNet": ("97.91 ± 0.08", "86.19 ± 0.15"),
            },
        ),
    ),
    paper_seeds=6,
)
_CVPR_3 = Table(
    "CVPR Table 3: rotated and scaled images",
    f"{_FROM_ACCURACY} With tuning that it does not describe, the paper takes InvarLayer to "
    f"{_error('93.40')} and {_error('76.08')}. The two InvarLayer rows of RS-MNIST differ only in "
    f"their stencils: ours are corrected unless a row says otherwise. {_BOTH_ORDERS}",
    (
        *_scaled("rs-mnist", "95.80 ± 0.09", "93.15 ± 0.21"),
        *_networks("rs-mnist-56", "95.80 ± 0.09", "93.15 ± 0.21"),
        *_scaled("rs-fashion", "79.48 ± 0.31", "74.51 ± 0.71"),
        *_networks("rs-fashion-56", "79.48 ± 0.31", "74.51 ± 0.71"),
        *_quoted(
            ("RS-MNIST", "RS-Fashion"),
            {
                "SEVF": ("90.29 ± 0.37", "71.03 ± 0.31"),
                "SESN": ("90.19 ± 0.39", "72.19 ± 0.05"),
                "ScDCFNet": ("90.40 ± 0.09", "72.24 ± 0.23"),
                "SFCNN": ("89.69 ± 0.40", "75.80 ± 0.11"),
                "RDCF": ("90.46 ± 0.33", "73.96 ± 0.19"),
                "RST-CNN": ("93.19 ± 0.29", "78.64 ± 0.60"),
            },
        ),
    ),
    paper_seeds=6,
)
_CVPR_4 = Table(
    "CVPR Table 4: trained on MNIST, tested on affNIST",
    f"{_FROM_ACCURACY} {LOOK_ALIKE}",
    (
        *_affnist(
            "mnist-to-affnist",
            (_PDES, "pdes", "95.72 ± 0.12"),
            (_LAYER, "invarlayer", "98.45 ± 0.15"),
            (_CENTRED, "centred", None),
            (_AUGMENTED, "augmented", None),
        ),
        *_quoted(
            ("affNIST",),
            {
                "CapsNet (8.1M parameters)": ("79",),
                "GE CapsNet (235K)": ("89.10",),
                "Affine CapsNet": ("93.21",),
                "RU CapsNet (over 580K)": ("97.69",),
                "affConv (373K)": ("95.08 ± 0.31",),
            },
        ),
    ),
    paper_seeds=6,
)
_CVPR_5 = Table(
    "CVPR Table 5: trained and tested on affNIST",
    "This table is from the paper's review version, which gives no code or training set size. "
    f"{_FROM_ACCURACY} {LOOK_ALIKE}",
    (
        *_affnist(
            "affnist",
            (f"{BASELINE}plain ResNet-32", "resnet", "95.76"),
            (_PDES, "pdes", "97.13 ± 0.05"),
            (_LAYER, "invarlayer", "99.25 ± 0.08"),
        ),
        *_quoted(("affNIST",), {"ITN": ("98.91",), "DE-CNNs (over 2.5M parameters)": ("99.08",)}),
    ),
    paper_seeds=6,
)

CVPR = {"cvpr-2": _CVPR_2, "cvpr-3": _CVPR_3, "cvpr-4": _CVPR_4, "cvpr-5": _CVPR_5}


COLUMNS = {
    "upright": "upright",
    "leak-free": "leak-free",
    "leak-free-bicubic": "leak-free, Pillow's bicubic",
    "leak-free-off-centre": "leak-free, off centre",
    "leak-free-surest": "leak-free, least confident tenth left out",
    "leak-free-swaps": "leak-free, confusions of 6 and 9 only",
    "wide": "wide",
    "wide-bicubic": "wide, Pillow's bicubic",
    "wide-off-centre": "wide, off centre",
    "gl2": "MNIST-GL+(2)",
    "rs": "MNIST-RS",
    "scale": "MNIST-Scale",
}


def _digits(key: str, *rows: tuple[str, str, str | None, str | None]) -> tuple[Cell, ...]:
    """Make cells from rows of (method, run, published upright error, published warped error)."""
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
        + ("." if key == "scale" else " and can exploit the centroid leak."),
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
        "The network trains with mild augmentation. The paper has no code for it, so the recipe "
        "is a guess.",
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
    "This measures one affine layer from a scalar to two covectors, on one image. The paper used "
    "torchstat and an RTX 3090, and gives no width. We count the peak size of live tensors, and "
    "every convolution, product, pointwise step and reduction, on the reference back end. We "
    "time the default back end. So compare how the figures grow with the side, not their values.",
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
    "These are three-layer affine classifiers. The four digits give the types of the input, two "
    "hidden maps and the output: 0 is scalar, 1 is vector. The paper has no code, widths or "
    "optimiser for them, so the recipe is a guess. Its hidden maps have 16 and 32 channels, and "
    "a vector takes two. The narrow row is not in the paper. It halves those maps, and so has as "
    "many hidden scalars as 0110 has vectors.",
    _digits(
        "gl2",
        ("Types 0000", "types.0000", "0.96 ± 0.07", "8.07 ± 0.28"),
        ("Types 0100", "types.0100", "1.06 ± 0.09", "6.56 ± 0.73"),
        ("Types 0010", "types.0010", "1.21 ± 0.05", "6.51 ± 0.42"),
        ("Types 0110", "types.0110", "1.44 ± 0.06", "6.43 ± 0.22"),
        ("Types 0000, narrow", "types.0000-narrow", None, None),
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

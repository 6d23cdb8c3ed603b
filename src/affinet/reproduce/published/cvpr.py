"""The tables of Li et al., CVPR 2024. Figures are written here as accuracies, as they are there."""

from dataclasses import replace
from decimal import Decimal

from affinet.reproduce.table import BASELINE, REAL_AFFNIST, WARPS, Cell, Table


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
    "0.7 to 1, so its figure stands beside both."
)
_BOTH_ORDERS = (
    "The authors' files have 56 x 56 pixels, but the generator that they point to makes 28 x 28. "
    "We enlarge its images, or else warp enlarged ones, which is an easier set. Their figure "
    "stands beside both."
)
LOOK_ALIKE = (
    "The look-alike is made from MNIST after affNIST's description. It is another test set, and "
    "its scores are not affNIST scores."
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
    "CVPR Table 3: turned and scaled images",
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
    f"From the review version, which has no code and no training size. {_FROM_ACCURACY} "
    f"{LOOK_ALIKE}",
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

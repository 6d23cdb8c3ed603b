"""Telling the files of an earlier report from somebody's work of the same name."""

import json
import re
from pathlib import Path

from PIL import PngImagePlugin

from affinet.store.replacing import check_replaceable

PLOT_MARK = {"Source": "affinet evaluate"}
# A heading and tables, so that a report with notes added is kept.
_TABLES = re.compile(r"[\d,]+ images, [\d,]+ warps: .*\n(\n(\|.*\|\n)+)+")


def _is_table(path: Path) -> bool:
    with path.open(encoding="utf-8") as file:
        return _TABLES.fullmatch(file.read(2**16)) is not None


def _is_figures(path: Path) -> bool:
    return {"settings", "pose", "accuracy", "against", "worst"} <= set(
        json.loads(path.read_bytes())
    )


def _is_plot(path: Path) -> bool:
    with PngImagePlugin.PngImageFile(path) as picture:
        return PLOT_MARK.items() <= picture.info.items()


def check_destination(folder: Path, plots: bool) -> None:
    """Raise unless a report can be saved in ``folder`` with nothing lost but an earlier one."""
    tests = {"report.md": _is_table, "report.json": _is_figures}
    if plots:
        tests |= {"curves.png": _is_plot, "worst.png": _is_plot}
    for name, is_ours in tests.items():
        check_replaceable(
            folder / name, is_ours, "as an evaluation wrote it", "give another folder"
        )

"""The figures that an evaluation yields, as a table and as JSON."""

import json
import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import torch
from PIL import PngImagePlugin
from torch import Tensor

from affinet.evaluation.plots import confidence_label, draw_curves, draw_worst
from affinet.store.atomic import atomic_path
from affinet.store.replacing import check_replaceable

NEAR = 15.0  # Degrees within which a pose counts as found.
_BINS = {"angle": 12, "scale": 5, "shear": 5}
_ARMS = ("alone", "wrapped")
RIVALS = {"mean_over_turns": "mean over {} turns", "surest_turn": "surest of {} turns"}
_PLOT_MARK = {"Source": "affinet evaluate"}
# A heading and tables, so that a report with notes added is kept.
_TABLES = re.compile(r"[\d,]+ images, [\d,]+ warps: .*\n(\n(\|.*\|\n)+)+")


class Case(NamedTuple):
    """One trial, with small ``(C, h, w)`` pictures of it: upright, warped and straightened."""

    name: str
    angle_error: float
    confidence: float
    pictures: tuple[Tensor, ...]


def _mean(values: Tensor) -> float:
    return round(values.double().mean().item(), 4)


def _quantile(values: Tensor, share: float) -> float:
    return round(values.double().quantile(share).item(), 4)


def _angle_summary(errors: Tensor) -> dict[str, float]:
    return {
        "median_angle_error": _quantile(errors, 0.5),
        "mean_angle_error": _mean(errors),
        "within_15_degrees": _mean(errors <= NEAR),
    }


def _markdown(rows: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rule = ["-" * widths[0], *("-" * (width - 1) + ":" for width in widths[1:])]
    lines = [
        [row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]
        for row in (rows[0], rule, *rows[1:])
    ]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


@dataclass(frozen=True, eq=False, repr=False)
class Report:
    """What :func:`affinet.evaluate` measured. Printing it shows the table.

    Attributes:
        trials: Columns with one entry for each warped image.
        settings: The ranges, seed and other choices behind the figures.
        chance: The share of such warps that is within 15° when left alone.
        worst: The trials with the largest angle errors.
        broken: A message for each file that could not be read and was left out.
    """

    trials: dict[str, Tensor]
    settings: dict[str, Any]
    chance: float
    worst: list[Case] = field(default_factory=list)
    broken: list[str] = field(default_factory=list)

    @property
    def pose(self) -> dict[str, dict[str, float]]:
        """Pose errors on ``upright`` and ``warped`` images: angles in degrees, the rest shares."""
        warped = _angle_summary(self.trials["angle_error"])
        warped["chance_within_15_degrees"] = self.chance
        for name in ("scale_error", "stretch_error"):
            warped[f"median_{name}"] = _quantile(self.trials[name], 0.5)
        return {"upright": _angle_summary(self.trials["upright_angle_error"]), "warped": warped}

    @property
    def accuracy(self) -> dict[str, dict[str, float]] | None:
        """As ``accuracy["upright" or "warped"]["alone" or "wrapped"]``; None without a model."""
        if "warped_alone" not in self.trials:
            return None
        return {
            pose: {arm: _mean(self.trials[f"{pose}_{arm}"]) for arm in _ARMS}
            for pose in ("upright", "warped")
        }

    @property
    def rivals(self) -> dict[str, float] | None:
        """Accuracy on warped images with no canonicalizer: ``mean_over_turns``, ``surest_turn``."""
        tried = [name for name in RIVALS if f"warped_{name}" in self.trials]
        return {name: _mean(self.trials[f"warped_{name}"]) for name in tried} or None

    def _scores(self, chosen: Tensor) -> dict[str, float]:
        scores = {"count": len(chosen), **_angle_summary(self.trials["angle_error"][chosen])}
        if "warped_alone" in self.trials:
            scores |= {f"accuracy_{a}": _mean(self.trials[f"warped_{a}"][chosen]) for a in _ARMS}
        return scores

    def _against(self, name: str, edges: Tensor) -> list[dict[str, float]]:
        values = self.trials[name]
        bins = torch.bucketize(values, edges[1:-1].contiguous())
        groups = [(bins == number).nonzero()[:, 0] for number in bins.unique()]
        return [
            {
                "from": round(values[chosen].min().item(), 6),
                "to": round(values[chosen].max().item(), 6),
                "mean": _mean(values[chosen]),
                **self._scores(chosen),
            }
            for chosen in groups
        ]

    def _curves(self) -> dict[str, list[dict[str, float]]]:
        curves = {}
        for name, count in _BINS.items():
            low, high = (value.item() for value in self.trials[name].aminmax())
            if high - low > 1e-3:
                curves[name] = self._against(name, torch.linspace(low, high, count + 1))
        fifths = self.trials["confidence"].quantile(torch.linspace(0, 1, 6))
        return curves | {"confidence": self._against("confidence", fifths)}

    def to_dict(self) -> dict[str, Any]:
        """Every figure, as ``report.json`` holds them."""
        return {
            "settings": self.settings,
            "pose": self.pose,
            "accuracy": self.accuracy,
            "rivals": self.rivals,
            "against": self._curves(),
            "worst": [
                {"name": c.name, "angle_error": c.angle_error, "confidence": c.confidence}
                for c in self.worst
            ],
            "broken": self.broken,
        }

    def __repr__(self) -> str:
        pose, accuracy = self.pose, self.accuracy

        def row(title: str, key: str, style: str, figures: dict = pose) -> list[str]:
            return [title, *(style.format(f[key]) if key in f else "" for f in figures.values())]

        # What the canonicalizer does not correct is not warped, and has no error to show.
        corrects, summary = self.settings["corrects"], [["", "Upright", "Warped"]]
        columns, fifths = {}, [["Confidence", "Trials"]]
        if corrects != ["scale"]:  # A shear changes the angle too.
            summary += [
                row("Median angle error", "median_angle_error", "{:.1f}°"),
                row("Within 15°", "within_15_degrees", "{:.1%}"),
                row("Within 15° by chance", "chance_within_15_degrees", "{:.1%}"),
            ]
            columns = {"mean_angle_error": "{:.1f}°", "within_15_degrees": "{:.1%}"}
            fifths[0] += ["Mean angle error", "Within 15°"]
        if "scale" in corrects:
            summary.append(row("Median scale error", "median_scale_error", "{:.1%}"))
        if "shear" in corrects:
            summary.append(row("Median stretch error", "median_stretch_error", "{:.1%}"))
        if accuracy:
            summary += [row(f"Accuracy, model {arm}", arm, "{:.1%}", accuracy) for arm in _ARMS]
            for name, share in (self.rivals or {}).items():
                title = RIVALS[name].format(self.settings["turns"])
                summary.append([f"Accuracy, {title}", "", f"{share:.1%}"])
            columns["accuracy_wrapped"] = "{:.1%}"
            fifths[0].append("Accuracy, wrapped")
        for group in self._curves()["confidence"]:
            ends = " to ".join(confidence_label(group[end]) for end in ("from", "to"))
            span = [ends, str(group["count"])]
            fifths.append(span + [style.format(group[key]) for key, style in columns.items()])
        return "\n\n".join([self._heading(), _markdown(summary), _markdown(fifths)])

    def _heading(self) -> str:
        settings, ranges = self.settings, self.settings["ranges"]
        phrases = {
            "angle": f"angle up to {ranges['angle']:g}°",
            "scale": f"scale {ranges['scale'][0]:g} to {ranges['scale'][1]:g}",
            "shear": f"shear up to {ranges['shear']:g}°",
        }
        return (
            f"{settings['images']:,} images, {len(self.trials['angle']):,} warps: "
            f"{', '.join(phrases[name] for name in settings['corrects'])}."
            + " All are seen through one disc."
            * settings["mask"]
        )

    def save(self, folder: str | os.PathLike[str], *, plots: bool = True) -> list[Path]:
        """Write ``report.md``, ``report.json``, ``curves.png`` and ``worst.png``, and list them.

        An earlier report is replaced. Any other file of those names is a ``FileExistsError``.

        Args:
            plots: False leaves out the two pictures, which need matplotlib.
        """
        folder, figures = Path(folder), self.to_dict()
        check_destination(folder, plots)
        texts = {"report.md": repr(self), "report.json": json.dumps(figures, indent=2)}
        for name, text in texts.items():
            with atomic_path(folder / name) as temporary:
                temporary.write_text(text + "\n", encoding="utf-8")
        drawn = {}
        if plots:
            drawn = {"curves.png": draw_curves(figures["against"])}
            drawn["worst.png"] = draw_worst(self.worst)
        for name, figure in drawn.items():
            with atomic_path(folder / name) as temporary:
                figure.savefig(temporary, format="png", dpi=100, metadata=_PLOT_MARK)
        return [folder / name for name in (*texts, *drawn)]


def _is_table(path: Path) -> bool:
    with path.open(encoding="utf-8") as file:
        return _TABLES.fullmatch(file.read(2**16)) is not None


def _is_figures(path: Path) -> bool:
    return {"settings", "pose", "accuracy", "against", "worst"} <= set(
        json.loads(path.read_bytes())
    )


def _is_plot(path: Path) -> bool:
    with PngImagePlugin.PngImageFile(path) as picture:
        return _PLOT_MARK.items() <= picture.info.items()


def check_destination(folder: Path, plots: bool) -> None:
    """Raise unless a report can be saved in ``folder`` with nothing lost but an earlier one."""
    tests = {"report.md": _is_table, "report.json": _is_figures}
    if plots:
        tests |= {"curves.png": _is_plot, "worst.png": _is_plot}
    for name, is_ours in tests.items():
        check_replaceable(
            folder / name, is_ours, "as an evaluation wrote it", "give another folder"
        )

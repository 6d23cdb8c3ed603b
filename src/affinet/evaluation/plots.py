"""The pictures of an evaluation."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from affinet._extras import require

_AXIS_TITLES = {
    "angle": "Rotation (°, counter-clockwise)",
    "scale": "Scale",
    "shear": "Shear (°)",
    "confidence": "Confidence (fifths of the trials)",
}
_BLUE, _ORANGE = "#0072b2", "#d55e00"


def _figure(width: float, height: float) -> Any:
    # Not pyplot, which keeps figures alive and may open a window.
    return require("matplotlib.figure", "plot").Figure((width, height), layout="constrained")


def confidence_label(value: float) -> str:
    """With enough digits to tell 0.999 from 0.9999."""
    return next((text for n in range(2, 7) if float(text := f"{value:.{n}f}") < 1), "1")


def draw_curves(curves: dict[str, list[dict[str, float]]]) -> Any:
    """Angle error, and accuracy if it was measured, against each quantity."""
    rows = [[("mean_angle_error", "mean", _BLUE), ("median_angle_error", "median", "grey")]]
    if "accuracy_alone" in curves["confidence"][0]:
        rows.append([("accuracy_wrapped", "wrapped", _BLUE), ("accuracy_alone", "alone", _ORANGE)])
    figure = _figure(0.6 + 2.6 * len(curves), 0.4 + 2.3 * len(rows))
    grid = figure.subplots(len(rows), len(curves), squeeze=False, sharex="col", sharey="row")
    titles = [("Angle error (°)", 1), ("Accuracy (%)", 100)]
    for panels, lines, (title, unit) in zip(grid, rows, titles, strict=False):
        for panel, (name, groups) in zip(panels, curves.items(), strict=True):
            # Confidence crowds near 1, so its groups are spaced evenly.
            places = range(len(groups)) if name == "confidence" else [g["mean"] for g in groups]
            for key, label, colour in lines:
                values = [unit * group[key] for group in groups]
                panel.plot(places, values, "o-", color=colour, label=label, ms=3, clip_on=False)
            if name == "confidence":
                panel.set_xticks(places, [confidence_label(g["mean"]) for g in groups], size=8)
            panel.grid(alpha=0.25)
            panel.spines[["top", "right"]].set_visible(False)
        panels[0].set(ylabel=title, ylim=(0, 100 if unit == 100 else None))
        panels[-1].legend(frameon=False, fontsize=9)
    for panel, name in zip(grid[-1], curves, strict=True):
        panel.set_xlabel(_AXIS_TITLES[name])
    return figure


def draw_worst(cases: Sequence[tuple[str, float, float, tuple[Tensor, ...]]]) -> Any:
    """One column a case: the upright image, its warp, and what the canonicalizer made of that."""
    figure = _figure(0.4 + 1.1 * len(cases), 3.9)
    grid = figure.subplots(3, len(cases), squeeze=False)
    for panels, (name, error, confidence, pictures) in zip(grid.T, cases, strict=True):
        for panel, picture in zip(panels, pictures, strict=True):
            shown = picture[:3] if len(picture) >= 3 else picture[:1].expand(3, -1, -1)
            panel.imshow(shown.permute(1, 2, 0).nan_to_num().clamp(0, 1).numpy())
            panel.set(xticks=[], yticks=[])
        name = "".join(letter if letter.isprintable() else "?" for letter in name)
        panels[0].set_title(name if len(name) < 18 else "…" + name[-16:], size=7, parse_math=False)
        panels[-1].set_xlabel(f"{error:.0f}° off\nconfidence {confidence:.2f}", size=7)
    for panel, title in zip(grid[:, 0], ("upright", "warped", "straightened"), strict=True):
        panel.set_ylabel(title, size=9)
    return figure

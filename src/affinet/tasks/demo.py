"""The demo: warp the sample digits, and classify them with and without straightening."""

import os
from dataclasses import dataclass
from pathlib import Path

import torch
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor

from affinet.data.protocols import warp_digits
from affinet.data.sample import sample_digits
from affinet.store.atomic import atomic_path
from affinet.zoo.loading import load

_COLUMNS, _CELL, _GAP, _MARGIN, _LINE = 10, 84, 8, 120, 30
_RIGHT, _WRONG, _TEXT = "#15803d", "#c2410c", "#1f2937"


@dataclass(frozen=True)
class DemoResult:
    """Accuracies are shares of ``count`` digits."""

    count: int
    upright: float
    alone: float
    straightened: float
    picture: Path


def _draw(rows: list[tuple[str, Tensor, Tensor]], labels: Tensor) -> Image.Image:
    """A band for each row: its title, the first few images, and the verdict on each."""
    band = _CELL + _LINE + _GAP
    picture = Image.new(
        "RGB", (_MARGIN + _COLUMNS * (_CELL + _GAP), len(rows) * band + _GAP), "white"
    )
    pen, font = ImageDraw.Draw(picture), ImageFont.load_default(16)
    for row, (title, images, verdicts) in enumerate(rows):
        top = _GAP + row * band
        verdict_line = top + _CELL + _LINE // 2
        accuracy = (verdicts == labels).float().mean()
        pen.text((_GAP, top + _CELL // 2), title, _TEXT, font, anchor="lm")
        pen.text((_GAP, verdict_line), f"{accuracy:.1%} right", _TEXT, font, anchor="lm")
        for column in range(_COLUMNS):
            left = _MARGIN + column * (_CELL + _GAP)
            pixels = images[column, 0].clamp(0, 1).mul(255).byte().numpy()
            cell = Image.fromarray(pixels).resize((_CELL, _CELL), Image.Resampling.BICUBIC)
            picture.paste(cell, (left, top))
            verdict, label = int(verdicts[column]), int(labels[column])
            text, colour = (
                (f"{verdict}", _RIGHT) if verdict == label else (f"{verdict}, not {label}", _WRONG)
            )
            pen.text((left + _CELL // 2, verdict_line), text, colour, font, anchor="mm")
    return picture


@torch.no_grad()
def run_demo(folder: str | os.PathLike[str], seed: int = 0) -> DemoResult:
    canon, classifier = load("digits"), load("digits-classifier")
    digits, labels = sample_digits()
    warped, _ = warp_digits(digits, generator=torch.Generator().manual_seed(seed))
    straightened = torch.cat([canon(batch).image for batch in warped.split(100)])
    # The classifier alone gets the middle of the canvas, at the size it was trained on.
    middle = warped[..., 14:-14, 14:-14]
    upright, alone, behind = (
        torch.cat([classifier(batch).argmax(1) for batch in images.split(100)])
        for images in (digits, middle, straightened)
    )
    path = Path(folder) / "demo.png"
    with atomic_path(path) as partial:
        rows = [
            ("Input", warped[..., 10:-10, 10:-10], alone),
            ("Straightened", straightened, behind),
        ]
        _draw(rows, labels).save(partial)
    shares = [(verdicts == labels).float().mean().item() for verdicts in (upright, alone, behind)]
    return DemoResult(len(labels), shares[0], shares[1], shares[2], path)

"""The demo: rotate a page and warp the sample digits, and straighten both."""

import os
from dataclasses import dataclass
from pathlib import Path
from random import Random

import numpy as np
import torch
from PIL import Image

from affinet.data.protocols import warp_digits
from affinet.data.sample import sample_digits
from affinet.pages.rendering.pages import render_page
from affinet.store.replacing import check_replaceable
from affinet.tasks.demo_picture import Digits, Page, is_demo_picture, save_picture
from affinet.zoo.loading import load

_DESK = 200  # The grey around the sheet.


@dataclass(frozen=True)
class DemoResult:
    """Accuracies are shares of ``count`` digits. The page's angles are in degrees."""

    count: int
    upright: float
    alone: float
    straightened: float
    picture: Path
    page_turned: float
    page_found: float


def _straighten_page(seed: int) -> Page:
    sheet = render_page("prose", 150, seed=10, inches=(4.8, 3.7), worn=False).image
    angle = round(Random(seed).uniform(-180, 180), 1)
    turned = sheet.rotate(angle, Image.Resampling.BICUBIC, expand=True, fillcolor=_DESK)
    view = load("text")(torch.from_numpy(np.array(turned))[None, None])
    upright = Image.fromarray(view.image[0, 0].clamp(0, 1).mul(255).round().byte().numpy())
    # The view loses no pixel, so the desk's corners lie around the sheet. Show its middle.
    left, top = (upright.width - sheet.width) // 2, (upright.height - sheet.height) // 2
    upright = upright.crop((left, top, left + sheet.width, top + sheet.height))
    return Page(turned, upright, angle, float(view.angle), _DESK)


@torch.no_grad()
def run_demo(folder: str | os.PathLike[str], seed: int = 0) -> DemoResult:
    path = Path(folder) / "demo.png"
    check_replaceable(path, is_demo_picture, "an earlier demo's picture", "give another folder")
    page = _straighten_page(seed)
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
    before, after = Digits(warped[..., 10:-10, 10:-10], alone), Digits(straightened, behind)
    save_picture(path, page, before, after, labels)
    shares = [(verdicts == labels).float().mean().item() for verdicts in (upright, alone, behind)]
    return DemoResult(len(labels), shares[0], shares[1], shares[2], path, page.turned, page.found)

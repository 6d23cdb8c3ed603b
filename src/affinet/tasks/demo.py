"""The demo: photograph a page and warp the sample digits, and straighten both."""

import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from affinet.data.protocols import warp_digits
from affinet.data.sample import sample_digits
from affinet.geometry.canvas import project
from affinet.store.replacing import check_replaceable
from affinet.tasks.demo_photo import photograph_page
from affinet.tasks.demo_picture import Digits, Page, is_demo_picture, save_picture
from affinet.zoo.loading import load


@dataclass(frozen=True)
class DemoResult:
    """Accuracies are shares of ``count`` digits. The page's slant is in degrees.

    Its error is the distance in pixels from the worst of its corners to the true one.
    """

    count: int
    upright: float
    alone: float
    straightened: float
    picture: Path
    page_slant: float
    page_error: float


def _straighten_page(seed: int) -> Page:
    photo, canon = photograph_page(seed), load("text")
    canon.perspective = True
    view = canon(photo.image)
    upright = Image.fromarray(view.image[0, 0].clamp(0, 1).mul(255).round().byte().numpy())
    # The view shows the desk as well, so it is cropped to the paper.
    paper = project(view.transform.matrix, view.corners.float())[0] + 0.5
    upright = upright.crop((*paper[0].round().tolist(), *paper[2].round().tolist()))
    found = view.corners[0].numpy()
    error = float(np.hypot(*(found - photo.corners).T).max())
    return Page(Image.fromarray(photo.image), upright, found, photo.slant, error)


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
    return DemoResult(len(labels), shares[0], shares[1], shares[2], path, page.slant, page.error)

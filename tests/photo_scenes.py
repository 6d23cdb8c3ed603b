"""Drawn landscapes, and canonicalizers of photos to try on them."""

from functools import cache
from pathlib import Path

import pytest
import torch
from matplotlib.cbook import get_sample_data
from PIL import Image

import affinet as an
from affinet.photos.backbone import turned

TINY_BACKBONE = Path(__file__).parent / "zoo" / "formats" / "backbone"


def landscapes(count, seed=0, size=(96, 96)):
    """A sky that pales towards a level horizon, dark ground, and a few posts."""
    generator = torch.Generator().manual_seed(seed)

    def random(*shape):
        return torch.rand(count, *shape, generator=generator)

    ys, xs = torch.linspace(0, 1, size[0])[:, None], torch.linspace(0, 1, size[1])
    horizon = 0.45 + 0.15 * random(1, 1, 1)
    sky, ground = 0.6 + 0.1 * random(3, 1, 1) + 0.5 * ys, 0.4 + 0.1 * random(3, 1, 1) - 0.3 * ys
    scenes = torch.where(ys < horizon, sky, ground).expand(-1, -1, -1, size[1])
    for _ in range(2):
        post = ((xs - random(1, 1, 1)).abs() < 0.02) & (ys > horizon - 0.2) & (ys < horizon)
        scenes = torch.where(post, 0.2, scenes)
    return (scenes + 0.02 * random(1, *size)).clamp(0, 1)


def real_portrait():
    return Image.open(get_sample_data("grace_hopper.jpg", asfileobj=False))


def rolled(squares, degrees):
    return turned(squares, degrees, squares.shape[-1])


@cache
def fitted_on_landscapes():
    return an.fit(landscapes(100), backbone=TINY_BACKBONE, steps=300, resume=False, quiet=True)


def shipped_photos():
    try:
        return an.load("photos")
    except FileNotFoundError as error:
        pytest.skip(f"needs the backbone: {error}")

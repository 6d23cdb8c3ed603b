"""Simulates the degradation that printing, age and scanning cause."""

from random import Random

import numpy as np
import torch
from PIL import Image
from torch.nn.functional import grid_sample

from affinet.pages.rendering.pictures import (
    as_image,
    as_ink,
    blurred,
    numpy_rng,
    smooth_noise,
    specks,
)


def show_through(ink: np.ndarray, size: float, rng: Random) -> np.ndarray:
    """Return the reverse side of the sheet as it shows through, at full strength."""
    shift = (rng.randrange(int(size) + 1), rng.randrange(int(size) + 1))
    return blurred(np.roll(ink[:, ::-1], shift, (0, 1)), size * rng.uniform(0.06, 0.14))


def as_handwriting(ink: np.ndarray, size: float, rng: Random) -> np.ndarray:
    """Distort text to look handwritten, with irregular letters on wavy lines."""
    shape = (ink.shape[0], ink.shape[1])
    ys, xs = np.indices(shape, np.float32)
    shaky, wavy = size * rng.uniform(0.02, 0.075), size * rng.uniform(0, 0.15)
    xs = xs + shaky * smooth_noise(shape, size / 2, rng)
    ys = ys + shaky * smooth_noise(shape, size / 2, rng) + wavy * smooth_noise(shape, 3 * size, rng)
    grid = np.dstack([(xs + 0.5) / shape[1], (ys + 0.5) / shape[0]]) * 2 - 1
    planes = torch.from_numpy(ink)[None, None]
    return grid_sample(planes, torch.from_numpy(grid)[None], align_corners=False)[0, 0].numpy()


def printed(ink: np.ndarray, size: float, rng: Random) -> np.ndarray:
    """Simulate printing, in which ink spreads, thins, forms dots or fades unevenly."""
    height, width = ink.shape
    if rng.random() < 0.4:
        soft = blurred(ink, size * rng.uniform(0.02, 0.045))
        rough = rng.uniform(0, 0.12) * smooth_noise((height, width), size / 10, rng)
        ink = ((soft * (1 + 2 * rough) - rng.uniform(0.15, 0.4)) * 4 + 0.3).clip(0, 1)
    if rng.random() < 0.12 and (pitch := round(size / rng.uniform(8, 12))) > 1:
        ys, xs = np.arange(height), np.arange(width)
        dots = blurred(ink, pitch / 3)[ys // pitch * pitch][:, xs // pitch * pitch] > 0.3
        gaps = (ys % pitch == 0)[:, None] | (xs % pitch == 0) & (rng.random() < 0.5)
        ink = (dots * (1 - rng.uniform(0, 0.7) * gaps)).astype(np.float32)
    if rng.random() < 0.25:
        fading = smooth_noise((height, width), size * rng.uniform(0.1, 2), rng, rng.choice((1, 8)))
        ink = ink * (0.8 + 0.2 * fading).clip(0.2, 1)
    return ink


def scanned(ink: np.ndarray, size: float, rng: Random) -> np.ndarray:
    """Return a scan in [0, 1] with show-through, dirt, shadow, blur and noise, sometimes 1-bit."""
    shape = (ink.shape[0], ink.shape[1])
    if rng.random() < 0.25:
        ink = np.maximum(ink, rng.uniform(0.05, 0.3) * show_through(ink, size, rng))
    if rng.random() < 0.3:
        ink = np.maximum(ink, specks(shape, size, rng, int(ink.size / size**2 * rng.random() / 6)))
    sharp = ink
    ink = blurred(ink, size * rng.choice((0.01, 0.02, 0.03, 0.055)) * rng.uniform(0.7, 1.2))
    noise = numpy_rng(rng).standard_normal(shape, np.float32)
    if rng.random() < 0.3:
        ink = (ink + sharp) / 2
        level = max(float(ink.max()), 0.5) * rng.uniform(0.25, 0.5)
        return (ink + noise * rng.uniform(0, 0.08) < level).astype(np.float32)
    paper = rng.uniform(0.65, 1) + rng.choice((0, 0.01, 0.05)) * smooth_noise(shape, size * 9, rng)
    paper = paper + rng.choice((0, 0, 0.01, 0.025)) * smooth_noise(shape, size / 4, rng)
    brightness = paper * (1 - rng.uniform(0.45, 1) * ink)
    return (brightness + noise * rng.choice((0, 0.01, 0.02, 0.05))).clip(0, 1)


def coarsely_scanned(ink: np.ndarray, size: float, rng: Random) -> np.ndarray:
    """Simulate a fax or thumbnail with a text size of 4 to 10 pixels, and enlarge it again."""
    height, width = ink.shape
    zoom = rng.uniform(4, 10) / size
    grid = (round(width * zoom * rng.choice((1, 1, 1, 2))), round(height * zoom))
    small = as_ink(as_image(ink).resize(grid, Image.Resampling.BOX))
    small = small + rng.uniform(0, 0.05) * numpy_rng(rng).standard_normal(small.shape, np.float32)
    if rng.random() < 0.7:  # At a low threshold the letters run together.
        small = (small > max(float(small.max()), 0.5) * rng.uniform(0.08, 0.4)).astype(np.float32)
    resampler = rng.choice((Image.Resampling.NEAREST, *[Image.Resampling.BICUBIC] * 3))
    return as_ink(as_image(1 - small).resize((width, height), resampler))

"""Renders whole pages, for validation, benchmarks and the manual's pictures."""

from itertools import pairwise
from random import Random
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw, ImageOps

from affinet.pages.rendering.degradation import printed, scanned, show_through
from affinet.pages.rendering.fonts import Fonts
from affinet.pages.rendering.pictures import as_image, as_ink, photograph, picture, specks
from affinet.pages.rendering.typesetting import BLOCKS, Box, prose, setter_for, table

TEXT_KINDS = ("prose", "columns", "illustrated", "table", "form", "boxed", "receipt", "sparse")
EMPTY_KINDS = ("blank", "picture")
A4 = (11.69, 8.27)
_FINEST_GRID = 24  # Smaller text is rendered large and reduced, since glyphs sit on whole pixels.


class Page(NamedTuple):
    """An upright page, in mode ``L`` or ``RGB``, and the text on it."""

    image: Image.Image
    text: str


def _compose(kind: str, ink: np.ndarray, size: float, fonts: Fonts, rng: Random) -> str:
    height, width = ink.shape
    margin = width * rng.uniform(0.06, 0.14)
    box = Box(margin, margin, width - margin, height - margin)
    setter = setter_for(ink, fonts, size, rng)
    heading = setter_for(ink, fonts, round(size * 1.7), rng)
    if kind in ("prose", "columns", "illustrated", "table", "form", "boxed"):
        heading.write(heading.fitted(heading.label(4), width - 2 * margin), margin, margin + size)
        box = box._replace(top=margin + 2.5 * size)
    if kind == "illustrated":
        top, left = round(box.top), round(margin)
        area = ink[top : top + round((box.bottom - top) * rng.uniform(0.3, 0.8)), left:-left]
        area[:] = 255 * photograph((area.shape[0], area.shape[1]), size, rng)
        box = box._replace(top=top + len(area) + size)
    if kind == "columns":
        gutter = size * rng.uniform(1, 2)
        edges = np.linspace(box.left, box.right + gutter, rng.choice((3, 4))).tolist()
        for left_edge, right_edge in pairwise(edges):
            # The lines of adjacent columns are not aligned.
            start = box.top + rng.uniform(0, setter.leading)
            prose(setter, Box(left_edge, start, right_edge - gutter, box.bottom), english=True)
    elif kind in ("prose", "illustrated"):
        prose(setter, box, english=True)
    else:
        BLOCKS.get(kind, table)(setter, box)
    return "\n".join(heading.lines + setter.lines)


def _empty(kind: str, shape: tuple[int, int], size: float, fonts: Fonts, rng: Random) -> np.ndarray:
    height, width = shape
    if kind == "picture":
        ink = np.zeros(shape, np.float32)
        area = ink[height // 8 : -height // rng.randint(3, 8), width // 8 : -width // 8]
        area[:] = picture((area.shape[0], area.shape[1]), size * rng.choice((1, 2, 4)), rng)
        return ink
    back = np.zeros(shape, np.uint8)
    _compose("prose", back, size, fonts, rng)
    ink = rng.choice((0, 0.05, 0.1, 0.2)) * show_through(back / np.float32(255), size, rng)
    holes = Image.new("L", (width, height))
    for share in (0.36, 0.64) if rng.random() < 0.5 else ():
        ImageDraw.Draw(holes).circle((width / 18, share * height), width / 70, 255)
    return np.maximum(ink, np.maximum(as_ink(holes), specks(shape, size, rng, rng.randrange(200))))


def render_page(
    kind: str = "prose",
    dpi: float = 150,
    fonts: Fonts | None = None,
    seed: int = 0,
    *,
    inches: tuple[float, float] | None = None,
    worn: bool = True,
) -> Page:
    """Render an upright page in 8 to 13 point type, and return its PIL ``image`` and ``text``.

    Args:
        kind: ``prose``, ``columns``, ``illustrated``, ``table``, ``form``, ``boxed``, ``receipt``
            or ``sparse``; or, with no text, ``blank`` or ``picture``.
        inches: (height, width); by default A4, or a till roll for a receipt.
        worn: Simulate printing and scanning, which may add a dark edge, binarise or tint the page.
    """
    if kind not in TEXT_KINDS + EMPTY_KINDS:
        raise ValueError(f"kind must be one of {', '.join(TEXT_KINDS + EMPTY_KINDS)}; got {kind!r}")
    rng, fonts = Random(f"{kind} {seed}"), fonts or Fonts()
    inches = inches or ((rng.uniform(4, 9), 3.1) if kind == "receipt" else A4)
    points = rng.uniform(8, 13)
    size = round(max(points * dpi / 72, _FINEST_GRID))
    height, width = (round(side * size * 72 / points) for side in inches)
    text = ""
    if kind in EMPTY_KINDS:
        ink = _empty(kind, (height, width), size, fonts, rng)
    else:
        plane = np.zeros((height, width), np.uint8)
        text = _compose(kind, plane, size, fonts, rng)
        ink = plane / np.float32(255)
    if worn:
        ink = printed(ink, size, rng)
        if rng.random() < 0.3:  # Add scanner background next to a slightly skewed sheet.
            edge = width * np.linspace(rng.uniform(0, 0.04), rng.uniform(0, 0.04), height)
            ink = np.maximum(ink, np.arange(width) < edge[:, None])
    image = as_image(scanned(ink, size, rng) if worn else 1 - ink)
    bilevel = image.getcolors(2) is not None
    image = image.resize([round(side * dpi) for side in inches[::-1]], Image.Resampling.BILINEAR)
    if bilevel:
        image = image.point(lambda value: 255 * (value > 150))
    elif worn and rng.random() < 0.3:
        paper = (255, rng.randint(215, 255), rng.randint(170, 255))
        image = ImageOps.colorize(image, (10, 10, rng.randint(10, 110)), paper)
    return Page(image, text)

"""Sheets from real pages, brought to the size of the rendered ones."""

from collections.abc import Iterator
from random import Random

import numpy as np
from PIL import Image

from affinet.pages.judge import VERTICAL
from affinet.pages.rendering.pictures import as_image, as_ink
from affinet.pages.rendering.scripts import SQUARE
from affinet.pages.rendering.sheets import SIDE, TEXT_SIZE, Sheet, busy_places, sheet_of

_LONGEST_SIDE = 2400  # Of the copy on which text is measured.


def text_size_of(page: np.ndarray) -> float | None:
    """The size in pixels of an upright page's text, from the heights of its lines.

    Lines are measured in narrow strips, so that columns, pictures and a slight skew do no harm.
    """
    edges = np.abs(page[:, 2:] - page[:, :-2])
    edges = edges > max(0.02, 0.4 * float(np.quantile(edges[::3, ::3], 0.995)))
    width = max(8, max(page.shape) // 30)
    heights = []
    for left in range(0, edges.shape[1], width):
        counts = edges[:, left : left + width].sum(1)
        # Handwritten lines touch, but only by a stroke or two.
        inked = counts >= max(2, 0.25 * np.quantile(counts, 0.9))
        ends = np.flatnonzero(np.diff(inked, prepend=False, append=False))
        heights += (ends[1::2] - ends[::2]).tolist()
    runs = np.sort([height for height in heights if 4 <= height <= max(64, len(page) / 10)])
    if len(runs) < 3:
        return None
    # Weighted by height, as specks and broken letters make many short runs.
    return float(runs[np.searchsorted(runs.cumsum(), runs.sum() / 2)]) / 0.67


def _written(page: np.ndarray) -> np.ndarray:
    """The (y, x) of cells with strokes both ways, which a page's edges and its rules lack."""
    slopes = np.abs(np.diff(page, axis=0))[:, 1:], np.abs(np.diff(page, axis=1))[1:]
    detail = np.minimum(*(np.asarray(Image.fromarray(slope).reduce(16)) for slope in slopes))
    return np.argwhere(detail > (np.quantile(detail, 0.99) + np.quantile(detail, 0.2)) / 2) * 16 + 8


def scan_sheets(page: np.ndarray, count: int, rng: Random, script: str = "") -> Iterator[Sheet]:
    """Up to ``count`` sheets from an upright scan of ``(H, W)`` brightness; none if it is blank."""
    image = Image.fromarray(np.rot90(page) if script.endswith(VERTICAL) else page)
    step = -(-max(page.shape) // _LONGEST_SIDE)
    image = image.reduce(step)
    if min(image.size) < 8 or (size := text_size_of(np.asarray(image))) is None:
        return
    size *= 0.76 if script[:4] in SQUARE else 1  # These fill their lines.
    shape = [max(2, round(side * TEXT_SIZE / size)) for side in image.size]
    page = as_ink(as_image(np.asarray(image)).resize(shape, Image.Resampling.BICUBIC))
    centres = _written(page)
    page = np.pad(page, SIDE // 2 + 8, constant_values=np.median(page[::7, ::7]))
    for _ in range(min(count, len(centres))):
        top, left = centres[rng.randrange(len(centres))] + 8
        square = page[top : top + SIDE, left : left + SIDE]
        if sheet := sheet_of(square, busy_places(square), True, rng, script):
            yield sheet

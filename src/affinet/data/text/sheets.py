"""Small squares of upright text, and of anything else, from which training tiles are cut."""

from collections.abc import Iterator
from random import Random
from typing import NamedTuple

import numpy as np
from PIL import Image

from affinet.data.text.fonts import Fonts
from affinet.data.text.pictures import as_image, as_ink, numpy_rng, picture
from affinet.data.text.setting import BLOCKS, Box, Setter
from affinet.data.text.wear import coarsely_scanned, printed, scanned, show_through

SIDE = 288
TEXT_SIZE = 22.0
_MARGIN = 64  # A tile about a place further in stays on the sheet.
_PLACES = 32
_SHARES = {"prose": 40, "table": 18, "receipt": 17, "form": 7, "boxed": 9, "sparse": 9}
_COARSE = 0.2


class Sheet(NamedTuple):
    """``(SIDE, SIDE)`` uint8 brightness, and (x, y) places on it that are worth a tile."""

    image: np.ndarray
    places: np.ndarray
    is_text: bool


def _sheet(brightness: np.ndarray, places: np.ndarray, is_text: bool, rng: Random) -> Sheet | None:
    places = places[((places > _MARGIN) & (places < SIDE - _MARGIN)).all(1)]
    if len(places) < 4:
        return None
    chosen = numpy_rng(rng).choice(places, _PLACES).astype(np.float32)
    return Sheet(np.asarray(as_image(brightness)), chosen, is_text)


def _busy_places(image: np.ndarray) -> np.ndarray:
    """Where the image changes along both axes."""
    dy, dx = (np.abs(np.diff(image, axis=axis, append=0))[:-8, :-8] for axis in (0, 1))
    cells = SIDE // 8 - 1
    busy = np.minimum(*(d.reshape(cells, 8, cells, 8).mean((1, 3)) for d in (dx, dy)))
    return np.argwhere(busy >= 0.4 * np.quantile(busy, 0.97))[:, ::-1] * 8 + 4


def _set_block(fonts: Fonts, rng: Random) -> tuple[np.ndarray, np.ndarray]:
    ink = np.zeros((SIDE, SIDE), np.uint8)
    setter = Setter(ink, fonts.pick(rng), TEXT_SIZE, rng)
    left, top, right, bottom = (
        rng.choice((-60, -30, -10, 60)) + rng.uniform(0, 30) for _ in "ltrb"
    )
    (kind,) = rng.choices(list(_SHARES), list(_SHARES.values()))
    BLOCKS[kind](setter, Box(left, top, SIDE - right, SIDE - bottom))
    return ink.astype(np.float32) / 255, np.array(setter.places).reshape(-1, 2)


def _scan(ink: np.ndarray, rng: Random) -> np.ndarray:
    return (coarsely_scanned if rng.random() < _COARSE else scanned)(ink, TEXT_SIZE, rng)


def rendered_sheet(fonts: Fonts, rng: Random) -> Sheet:
    while True:
        ink, places = _set_block(fonts, rng)
        ink = printed(ink, TEXT_SIZE, rng)
        if rng.random() < 0.08:
            ink = np.maximum(ink, rng.uniform(0.1, 0.3) * picture((SIDE, SIDE), TEXT_SIZE, rng))
        if sheet := _sheet(_scan(ink, rng), places, True, rng):
            return sheet


def other_sheet(text: Sheet, rng: Random) -> Sheet:
    """A picture; or ``text`` made too small or too large to read, or seen through the paper."""
    while True:
        draw, source = rng.random(), Image.fromarray(text.image)
        if draw < 0.12:
            image = np.tile(as_ink(source.reduce(4)), (4, 4))
        elif draw < 0.26:
            x, y = rng.choice(text.places.tolist())
            reach = SIDE / 2 / rng.uniform(4, 7)
            box = (x - reach, y - reach, x + reach, y + reach)
            image = as_ink(source.resize((SIDE, SIDE), Image.Resampling.BICUBIC, box))
        elif draw < 0.38:
            noise = numpy_rng(rng).standard_normal((SIDE, SIDE), np.float32)
            image = show_through(as_ink(source), TEXT_SIZE, rng) + rng.uniform(0, 0.1) * noise
        else:
            image = _scan(picture((SIDE, SIDE), TEXT_SIZE, rng), rng)
        if sheet := _sheet(image, _busy_places(image), False, rng):
            return sheet


def text_size_of(page: np.ndarray) -> float | None:
    """The size in pixels of an upright page's text, from the heights of its lines.

    Lines are measured in narrow strips, so that columns, pictures and a slight skew do no harm.
    """
    edges = np.abs(np.diff(page, axis=1))
    edges = edges > max(0.02, 0.4 * float(np.quantile(edges[::3, ::3], 0.999)))
    width = max(8, max(page.shape) // 30)
    heights = []
    for left in range(0, page.shape[1] - 1, width):
        inked = edges[:, left : left + width].sum(1) >= 2
        ends = np.flatnonzero(np.diff(inked, prepend=False, append=False))
        heights += (ends[1::2] - ends[::2]).tolist()
    runs = np.sort([height for height in heights if 4 <= height <= max(64, len(page) / 10)])
    if len(runs) < 3:
        return None
    # Weighted by height, as specks and broken letters make many short runs.
    return float(runs[np.searchsorted(runs.cumsum(), runs.sum() / 2)]) / 0.75


def scan_sheets(page: np.ndarray, count: int, rng: Random) -> Iterator[Sheet]:
    """Up to ``count`` sheets from an upright scan of ``(H, W)`` brightness; none if it is blank."""
    if (size := text_size_of(page)) is None:
        return
    height, width = (max(1, round(side * TEXT_SIZE / size)) for side in page.shape)
    page = as_ink(as_image(page).resize((width, height), Image.Resampling.LANCZOS))
    page = np.pad(page, SIDE // 2, constant_values=np.median(page))
    detail = np.abs(np.diff(page, axis=1))
    inked = np.argwhere(detail > 0.5 * np.quantile(detail, 0.9995))
    inked = inked[((inked >= SIDE // 2) & (inked < np.array(page.shape) - SIDE // 2)).all(1)]
    for _ in range(min(count, len(inked))):
        top, left = inked[rng.randrange(len(inked))] - SIDE // 2
        image = page[top : top + SIDE, left : left + SIDE]
        if sheet := _sheet(image, _busy_places(image), True, rng):
            yield sheet

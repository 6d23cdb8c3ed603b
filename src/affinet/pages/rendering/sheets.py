"""Makes sheets: small squares of horizontal text or other content, to cut training tiles from."""

from random import Random
from typing import NamedTuple

import numpy as np
from PIL import Image

from affinet.pages.judge import UNKNOWN_SCRIPT, VERTICAL
from affinet.pages.rendering.degradation import (
    as_handwriting,
    coarsely_scanned,
    printed,
    scanned,
    show_through,
)
from affinet.pages.rendering.fonts import Fonts
from affinet.pages.rendering.graphics import GRAPHICS, Graphic, empty_bubbles
from affinet.pages.rendering.invented import InventedFace, staves
from affinet.pages.rendering.pictures import as_image, as_ink, blurred, numpy_rng, picture
from affinet.pages.rendering.scripts import LATIN, SQUARE
from affinet.pages.rendering.typesetting import BLOCKS, Box, ScriptSetter, Setter

SIDE = 288
TEXT_SIZE = 22.0
_MARGIN = 64  # A tile whose centre is at least this far from the edge stays on the sheet.
_PLACES = 32
_SHARES = {"prose": 40, "table": 18, "receipt": 17, "form": 7, "boxed": 9, "sparse": 9}
# Digits look alike in most scripts, so tables of numbers are only used for Latin.
_OTHER_SHARES = {"prose": 85, "form": 5, "boxed": 4, "sparse": 6}
_COARSE = 0.15
_BY_HAND = 0.25


class Sheet(NamedTuple):
    """A ``(SIDE, SIDE)`` uint8 grey image, and the (x, y) positions where tiles may be cut.

    Attributes:
        script: The judge's name for the script, or empty if it is not known. Vertical text is
            rotated 90 degrees counter-clockwise, so that its lines are horizontal too.
        is_graphic: Its text does not run in lines, so only the letters' shapes show the pose.
    """

    image: np.ndarray
    places: np.ndarray
    is_text: bool
    script: str = ""
    is_graphic: bool = False


def sheet_of(
    brightness: np.ndarray, places: np.ndarray, is_text: bool, rng: Random, script: str = ""
) -> Sheet | None:
    """Make a sheet, or return ``None`` if too few of the positions are clear of its edges."""
    places = places[((places > _MARGIN) & (places < SIDE - _MARGIN)).all(1)]
    if len(places) < 4:
        return None
    chosen = numpy_rng(rng).choice(places, _PLACES).astype(np.float32)
    return Sheet(np.asarray(as_image(brightness)), chosen, is_text, script)


def busy_places(image: np.ndarray) -> np.ndarray:
    """Return the positions where the image changes along both axes."""
    dy, dx = (np.abs(np.diff(image, axis=axis, append=0))[:-8, :-8] for axis in (0, 1))
    cells = SIDE // 8 - 1
    busy = np.minimum(*(d.reshape(cells, 8, cells, 8).mean((1, 3)) for d in (dx, dy)))
    return np.argwhere(busy >= 0.4 * np.quantile(busy, 0.97))[:, ::-1] * 8 + 4


def _blank() -> np.ndarray:
    return np.zeros((SIDE, SIDE), np.uint8)


def _set_block(setter: Setter, shares: dict[str, int]) -> tuple[np.ndarray, np.ndarray]:
    rng = setter.rng
    left, top, right, bottom = (
        rng.choice((-60, -30, -10, 60)) + rng.uniform(0, 30) for _ in "ltrb"
    )
    (kind,) = rng.choices(list(shares), list(shares.values()))
    BLOCKS[kind](setter, Box(left, top, SIDE - right, SIDE - bottom))
    return setter.ink, np.array(setter.places).reshape(-1, 2)


def _scan(ink: np.ndarray, rng: Random) -> np.ndarray:
    return (coarsely_scanned if rng.random() < _COARSE else scanned)(ink, TEXT_SIZE, rng)


def _degraded(plane: np.ndarray, places: np.ndarray, script: str, rng: Random) -> Sheet | None:
    ink = plane / np.float32(255)
    if rng.random() < _BY_HAND:
        ink = as_handwriting(ink, TEXT_SIZE, rng)
    ink = printed(ink, TEXT_SIZE, rng)
    if rng.random() < 0.08:
        ink = np.maximum(ink, rng.uniform(0.1, 0.3) * picture((SIDE, SIDE), TEXT_SIZE, rng))
    return sheet_of(_scan(ink, rng), places, True, rng, script)


def rendered_sheet(fonts: Fonts, rng: Random) -> Sheet:
    script = fonts.script
    in_columns = script in SQUARE and rng.random() < 0.45
    while True:
        font = fonts.pick(rng)
        if script == LATIN:
            block = _set_block(Setter(_blank(), font, TEXT_SIZE, rng), _SHARES)
        else:
            setter = ScriptSetter(_blank(), font, TEXT_SIZE, rng, script, in_columns)
            block = _set_block(setter, _OTHER_SHARES)
        if sheet := _degraded(*block, script + VERTICAL * in_columns, rng):
            return sheet


def graphic_sheet(fonts: Fonts, rng: Random) -> Sheet:
    """Render part of an answer sheet, chart or plan. Its print may be far paler than its marks."""
    while True:
        graphic = Graphic((SIDE, SIDE), fonts.pick(rng), TEXT_SIZE, rng)
        rng.choices(list(GRAPHICS), list(GRAPHICS.values()))[0](graphic)
        ink = graphic.ink / np.float32(255)
        brightness = _scan(printed(ink, TEXT_SIZE, rng) if rng.random() < 0.5 else ink, rng)
        paper = np.quantile(brightness[::4, ::4], 0.8)
        letters = graphic.text.ink > 100
        if not letters.any() or np.median(brightness[letters]) > paper - 0.15:
            # The degradation erased the thin text, and nothing else shows the orientation.
            continue
        brightness = paper + (brightness - paper) * rng.choice((1, 1, rng.uniform(0.25, 0.8)))
        marks = blurred(graphic.marks.ink / np.float32(255), TEXT_SIZE * rng.uniform(0.01, 0.05))
        places = np.array(graphic.text.places).reshape(-1, 2)
        if sheet := sheet_of(brightness * (1 - 0.9 * marks), places, True, rng, LATIN):
            return sheet._replace(is_graphic=True)


def invented_sheet(rng: Random) -> Sheet:
    """Render lines of writing whose orientation cannot be known."""
    while True:
        if rng.random() < 0.12:
            block = staves((SIDE, SIDE), TEXT_SIZE, rng)
        else:
            setter = Setter(_blank(), None, TEXT_SIZE, rng)
            setter.face = InventedFace(TEXT_SIZE, rng)
            block = _set_block(setter, {"prose": 1})
        if sheet := _degraded(*block, UNKNOWN_SCRIPT, rng):
            return sheet


def negative_sheet(text: Sheet, rng: Random) -> Sheet:
    """Make a negative example: a picture, or ``text`` at an unreadable size or as show-through."""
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
        elif draw < 0.46:
            image = _scan(empty_bubbles((SIDE, SIDE), TEXT_SIZE, rng), rng)
        else:
            image = _scan(picture((SIDE, SIDE), TEXT_SIZE, rng), rng)
        if sheet := sheet_of(image, busy_places(image), False, rng):
            return sheet

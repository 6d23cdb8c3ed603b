"""The demo's picture: a page and some digits, before and after."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageColor, ImageDraw, ImageFont, ImageOps, PngImagePlugin
from torch import Tensor

from affinet.store.atomic import atomic_path

_MARK = ("Source", "affinet demo")
_UNMARKED_SIZE = (1040, 252)  # Of the picture that version 0.1.0 drew.
_RIGHT, _WRONG, _TEXT = "#15803d", "#c2410c", "#000000"
_TONES = ("#140c06", "#a9723f", "#fffdf6")  # That a grey photo is tinted with.
_MARGIN, _TOP, _GAP, _ARROW = 16, 78, 6, 40
_PANEL, _SHEET = 330, 260  # The height of the pages' panels, and the width of the second.
_COLUMNS, _CELL = 5, 88
_DIGITS_LEFT = _MARGIN + _PANEL + _ARROW + _SHEET + 48
_SIZE = (_DIGITS_LEFT + _COLUMNS * (_CELL + _GAP) - _GAP + _MARGIN, _TOP + _PANEL + 40)


class Page(NamedTuple):
    """A grey photo and the page in it, the corners that were found, and by how much they miss."""

    before: Image.Image
    after: Image.Image
    corners: np.ndarray
    slant: float
    error: float


class Digits(NamedTuple):
    """``(N, 1, H, W)`` images, and the class that was given to each."""

    images: Tensor
    verdicts: Tensor


def _write(
    picture: Image.Image,
    place: tuple[float, float],
    text: str,
    anchor: str = "mm",
    colour: str = _TEXT,
    size: int = 18,
) -> None:
    ImageDraw.Draw(picture).text(place, text, colour, ImageFont.load_default(size), anchor)


def _title(picture: Image.Image, left: int, title: str, source: str) -> None:
    _write(picture, (left, 26), title, "lm", size=24)
    _write(picture, (left, 55), source, "lm", "#666666", 17)


def _tinted(grey: Image.Image) -> Image.Image:
    dark, middle, light = _TONES
    return ImageOps.colorize(grey, dark, light, middle, midpoint=110, whitepoint=218)


def _draw_page(picture: Image.Image, page: Page) -> None:
    _title(picture, _MARGIN, "A photographed page", "A simulated photo of random words")
    left = _MARGIN
    for image, width, caption in (
        (page.before, _PANEL, f"Input, at a slant of {page.slant:.0f}°"),
        (page.after, _SHEET, "Straightened and cropped"),
    ):
        small = _tinted(ImageOps.contain(image, (width, _PANEL), Image.Resampling.LANCZOS))
        small = (
            small
            if image is page.before
            else ImageOps.expand(
                small.crop((1, 1, small.width - 1, small.height - 1)), 1, "#666666"
            )
        )
        picture.paste(
            small, (left + (width - small.width) // 2, _TOP + (_PANEL - small.height) // 2)
        )
        _write(picture, (left + width / 2, _TOP + _PANEL + 20), caption)
        left += width + _ARROW
    for x, y in page.corners * _PANEL / page.before.width + (_MARGIN, _TOP):
        ImageDraw.Draw(picture).circle((x, y), 5, _RIGHT, "white", 2)
    arrow = (_MARGIN + _PANEL + _ARROW // 2 - 3, _TOP + _PANEL // 2, 13)
    ImageDraw.Draw(picture).regular_polygon(arrow, 3, -90, "#666666")


def _draw_digits(picture: Image.Image, top: int, name: str, digits: Digits, labels: Tensor) -> None:
    for column in range(_COLUMNS):
        left = _DIGITS_LEFT + column * (_CELL + _GAP)
        pixels = digits.images[column, 0].clamp(0, 1).mul(255).byte().numpy()
        cell = Image.fromarray(pixels).resize((_CELL, _CELL), Image.Resampling.BICUBIC)
        picture.paste(cell, (left, top))
        verdict, label = int(digits.verdicts[column]), int(labels[column])
        text, colour = (
            (f"{verdict}", _RIGHT) if verdict == label else (f"{verdict}, not {label}", _WRONG)
        )
        _write(picture, (left + _CELL / 2, top + _CELL + 16), text, colour=colour)
    share = (digits.verdicts == labels).float().mean()
    middle = (_DIGITS_LEFT + _SIZE[0] - _MARGIN) / 2
    _write(picture, (middle, top + _CELL + 46), f"{name}: {share:.1%} of {len(labels)} read right")


def _in_few_colours(picture: Image.Image) -> Image.Image:
    """Shades of the three inks and of the photo, for a small file."""
    shades = [
        np.linspace(ImageColor.getrgb(ink), (255, 255, 255), count)
        for ink, count in ((_TEXT, 18), (_RIGHT, 6), (_WRONG, 6))
    ]
    shades.append(
        np.asarray(_tinted(Image.fromarray(np.arange(0, 221, 5, dtype=np.uint8)[None])))[0]
    )
    colours, pixels = np.concatenate(shades).round(), np.asarray(picture, np.float32)
    # Pillow's own matching is coarse, and would tint the greys.
    nearest = (np.square(colours).sum(1) - 2 * pixels @ colours.T).argmin(-1)
    small = Image.fromarray(nearest.astype(np.uint8))
    small.putpalette(colours.astype(np.uint8).tobytes())
    return small


def save_picture(path: Path, page: Page, before: Digits, after: Digits, labels: Tensor) -> None:
    picture = Image.new("RGB", _SIZE, "white")
    _draw_page(picture, page)
    source = "MNIST test digits, read by one ordinary classifier"
    _title(picture, _DIGITS_LEFT, "Digits turned, zoomed and sheared", source)
    second = _TOP + _PANEL - _CELL - 26
    _draw_digits(picture, _TOP, "Input", before, labels)
    _draw_digits(picture, second, "Straightened", after, labels)
    arrow = ((_DIGITS_LEFT + _SIZE[0] - _MARGIN) // 2, second - 38, 13)
    ImageDraw.Draw(picture).regular_polygon(arrow, 3, 180, "#666666")
    notes = PngImagePlugin.PngInfo()
    notes.add_text(*_MARK)
    with atomic_path(path) as partial:
        _in_few_colours(picture).save(partial, pnginfo=notes, optimize=True)


def is_demo_picture(path: Path) -> bool:
    with PngImagePlugin.PngImageFile(path) as picture:
        return _MARK in picture.info.items() or (
            picture.size == _UNMARKED_SIZE and not picture.info
        )

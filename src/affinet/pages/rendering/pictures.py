"""Draws what pages contain besides text: photographs, textures, drawings, patterns and dirt.

Each function returns float32 foreground, from 0 for paper to 1. Features are drawn in proportion to
``grain``, which plays the role of the text size.
"""

import math
from random import Random

import numpy as np
from PIL import Image, ImageDraw, ImageFilter

Shape = tuple[int, int]


def numpy_rng(rng: Random) -> np.random.Generator:
    return np.random.default_rng(rng.getrandbits(32))


def as_image(ink: np.ndarray) -> Image.Image:
    return Image.fromarray((ink.clip(0, 1) * 255 + 0.5).astype(np.uint8))


def as_ink(image: Image.Image) -> np.ndarray:
    return np.asarray(image, np.float32) / 255


def blurred(ink: np.ndarray, sigma: float) -> np.ndarray:
    return as_ink(as_image(ink).filter(ImageFilter.GaussianBlur(sigma)))


def smooth_noise(shape: Shape, cell: float, rng: Random, stretch: float = 1.0) -> np.ndarray:
    """Return noise of about unit variance that is correlated over ``cell`` pixels."""
    cells = (int(shape[0] / max(cell, 1)) + 2, int(shape[1] / max(cell * stretch, 1)) + 2)
    coarse = Image.fromarray(numpy_rng(rng).standard_normal(cells, np.float32))
    return np.asarray(coarse.resize(shape[::-1], Image.Resampling.BICUBIC))


def _texture(shape: Shape, grain: float, rng: Random) -> np.ndarray:
    cell, slope = grain * 2 ** rng.uniform(-4, -1), rng.uniform(-0.5, 1)
    stretch = rng.choice((1, 1, 2, 6))
    field = sum(2 ** (slope * i) * smooth_noise(shape, cell * 2**i, rng, stretch) for i in range(4))
    field = np.asarray(field) / np.std(field)
    field = np.abs(field) * 2 - 1 if rng.random() < 0.3 else field
    return (0.5 + (field - rng.uniform(0, 1.2)) * rng.choice((0.2, 0.3, 0.6, 3))).clip(0, 1)


def _shapes(shape: Shape, grain: float, rng: Random, outlines: bool) -> np.ndarray:
    image = Image.new("L", shape[::-1], 0 if outlines else rng.randrange(255))
    draw, unit = ImageDraw.Draw(image), grain * 2 ** rng.uniform(-2.5, 0.5)
    count = shape[0] * shape[1] / unit**2 * 2 ** rng.uniform(-7, -3 if outlines else -1)
    kinds = rng.sample(range(5), rng.randint(1, 4))
    width = max(1, round(grain * rng.uniform(0.03, 0.16)))
    for _ in range(min(int(count) + 3, 500)):
        x, y = rng.uniform(0, shape[1]), rng.uniform(0, shape[0])
        w, h = (unit * min(rng.paretovariate(1.3), 20) for _ in range(2))
        corners, shade = (x - w, y - h, x + w, y + h), 255 if outlines else rng.randrange(255)
        style = {"outline": shade, "width": width} if outlines else {"fill": shade}
        path = [(x + rng.gauss(0, w), y + rng.gauss(0, h)) for _ in range(rng.randint(3, 5))]
        match rng.choice(kinds):
            case 0:
                draw.ellipse(corners, **style)
            case 1:
                draw.rectangle(corners, **style)
            case 2:
                draw.polygon(path, fill=None if outlines else shade, outline=shade)
            case 3:
                draw.line(path, shade, width)
            case _:
                draw.arc(corners, rng.uniform(0, 360), rng.uniform(0, 360), shade, width)
    return as_ink(image)


def photograph(shape: Shape, grain: float, rng: Random) -> np.ndarray:
    """Draw overlapping, textured shapes of all sizes, sometimes halftoned for print."""
    share = rng.choice((0.05, 0.2, 0.5, 1))
    ink = (1 - share) * _shapes(shape, grain, rng, False) + share * _texture(shape, grain, rng)
    draw = rng.random()
    if draw < 0.15:
        ys, xs = (np.arange(n, dtype=np.float32) for n in shape)
        pitch = 2 * math.pi / max(3, grain * rng.uniform(0.12, 0.6))
        screen = 0.5 + 0.5 * np.cos(pitch * xs) * np.cos(pitch * ys)[:, None]
        return (ink > screen).astype(np.float32)
    return as_ink(as_image(ink).convert("1").convert("L")) if draw < 0.22 else ink


def _pattern(shape: Shape, grain: float, rng: Random) -> np.ndarray:
    """Draw ruled or squared paper, dotted lines, bar codes or matrix codes."""
    generator, draw = numpy_rng(rng), rng.random()
    ys, xs = (np.arange(n) for n in shape)

    def bars(places: np.ndarray, least: float, most: float) -> np.ndarray:
        period = max(3, grain * rng.uniform(least, most))
        return places % period < max(1, period * rng.choice((0.05, 0.1, 0.2, 0.5)))

    if draw < 0.35:
        cell = max(1, round(grain * rng.uniform(0.08, 0.45)))
        code = generator.random((shape[0] // cell + 1, shape[1] // cell + 1)) < 0.5
        ink = code[ys // cell][:, xs // cell]
        if draw < 0.17:
            ink = ink[:1] & (ys % (grain * rng.uniform(3, 8)) > grain)[:, None]
    elif draw < 0.7:
        ink = bars(ys, 0.3, 3)[:, None] | (bars(xs, 0.3, 4) & (draw < 0.58))
    else:
        ink = bars(ys, 0.4, 2.5)[:, None] & bars(xs, 0.2, 1.2)
    return ink.astype(np.float32)


def specks(shape: Shape, grain: float, rng: Random, count: int) -> np.ndarray:
    image = Image.new("L", shape[::-1])
    draw = ImageDraw.Draw(image)
    for _ in range(count):
        x, y = rng.uniform(0, shape[1]), rng.uniform(0, shape[0])
        w, h = (grain * 0.03 * min(rng.paretovariate(1.5), 8) for _ in range(2))
        draw.ellipse((x - w, y - h, x + w, y + h), rng.randint(120, 255))
    return as_ink(image)


def _dirt(shape: Shape, grain: float, rng: Random) -> np.ndarray:
    """Draw specks, and the ragged edge of the scanner background."""
    ink = specks(shape, grain, rng, int(shape[0] * shape[1] / grain**2 * 2 ** rng.uniform(-4, 2)))
    if rng.random() < 0.5:
        across = (np.arange(shape[0], dtype=np.float32) - shape[0] / 2)[:, None] / grain
        depth = across if rng.random() < 0.5 else rng.uniform(0, 0.4) - np.abs(across)
        rough = rng.uniform(0, 0.5) * smooth_noise(shape, grain * rng.uniform(0.1, 0.5), rng)
        ink = np.maximum(ink, depth + rough > 0)
    return ink


def picture(shape: Shape, grain: float, rng: Random) -> np.ndarray:
    """Draw a random image that contains no text."""
    draw = rng.random()
    if draw < 0.45:
        return photograph(shape, grain, rng)
    if draw < 0.65:
        return _shapes(shape, grain, rng, True)
    return (_pattern if draw < 0.85 else _dirt)(shape, grain, rng)

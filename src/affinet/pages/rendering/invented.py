"""Generates writing in no known script: random alphabets, and sheet music.

A judge could memorise the few scripts that have fonts. Random alphabets are unlimited, so it has to
learn what the known scripts look like, and to report all others as unknown.
"""

import math
from random import Random

import numpy as np
from PIL import Image, ImageDraw

from affinet.pages.rendering.fonts import Face, Glyph

_FINE = 3  # Strokes are drawn this many times larger, and reduced.
_ALONG = np.linspace(0, 1, 10)[:, None]
_BEZIER = np.hstack([math.comb(3, i) * _ALONG**i * (1 - _ALONG) ** (3 - i) for i in range(4)])


class InventedFace(Face):
    """A random font, which gives each letter a shape of random strokes in a common style."""

    def __init__(self, size: float, rng: Random) -> None:
        self.size, self._rng, self._glyphs = size, rng, {}
        self._height, self._width = size * rng.uniform(0.45, 0.75), size * rng.uniform(0.35, 0.8)
        self._curved, self._tall = rng.choice((0, 0.3, 0.7, 1)), rng.choice((0, 0.15, 0.35))
        self._pen = size * rng.uniform(0.04, 0.1)
        angle, broad = rng.uniform(0, math.pi), size * rng.choice((0, 0, 0.05, 0.09))
        self._nib = broad * np.array([math.cos(angle), math.sin(angle)])
        # A bar may join the letters at the bottom or the top.
        self._bar = rng.choice((None, None, None, 0, 0, 1))
        self._strokes = rng.randint(2, 4)

    def _stroke(self, start: np.ndarray) -> np.ndarray:
        rng = self._rng
        points = np.array([[rng.randrange(3), rng.randrange(3)] for _ in range(4)]) / 2
        points[0] = start
        if rng.random() < self._tall / 2:
            points[3, 1] = rng.choice((-0.5, 1.5))
        if rng.random() < self._curved:
            points[1:3] = 0.5 + 1.6 * (points[1:3] - 0.5)
            return _BEZIER @ points
        return points[[0, 3]] if rng.random() < 0.5 else points[[0, 1, 3]]

    def glyph(self, letter: str) -> Glyph:
        if letter not in self._glyphs:
            rng, width = self._rng, self._width * self._rng.uniform(0.6, 1.2)
            strokes = [self._stroke(np.array([0, rng.randrange(3) / 2]))]
            for _ in range(rng.randrange(self._strokes)):
                strokes.append(self._stroke(strokes[-1][rng.choice((0, -1))]))
            if self._bar is not None:
                strokes.append(np.array([[-0.3, self._bar], [1.3, self._bar]]))
            side = round(2 * self.size)
            image = Image.new("L", (_FINE * side, _FINE * side))
            left, top = side // 4, side * 2 // 3
            for stroke in strokes if letter != " " else ():
                for share in (0, 0.5, 1):
                    path = stroke * [width, -self._height] + [left, top] + share * self._nib
                    ImageDraw.Draw(image).line(
                        (_FINE * path).flatten().tolist(), 255, round(_FINE * self._pen)
                    )
            ink = np.asarray(image.reduce(_FINE))
            advance = 0.4 * self.size if letter == " " else width + 0.16 * self.size
            self._glyphs[letter] = Glyph(ink, -left, -top, advance)
        return self._glyphs[letter]


def staves(shape: tuple[int, int], size: float, rng: Random) -> tuple[np.ndarray, np.ndarray]:
    """Draw music as uint8 foreground, and return it with the (x, y) positions of its notes."""
    image, places = Image.new("L", shape[::-1]), []
    draw, gap = ImageDraw.Draw(image), size * rng.uniform(0.28, 0.45)
    thin = max(1, round(gap / 8))
    for top in np.arange(rng.uniform(0, 3 * gap), shape[0], gap * rng.uniform(8, 13)).tolist():
        for line in range(5):
            draw.line([(0, top + line * gap), (shape[1], top + line * gap)], 255, thin)
        x = 0.0
        while (x := x + gap * rng.uniform(2, 5)) < shape[1]:
            y, way = top + gap * rng.randint(-2, 10) / 2, rng.choice((-1, 1))
            if rng.random() < 0.15:
                draw.line([(x, top), (x, top + 4 * gap)], 255, thin)
                continue
            head = (x - 0.65 * gap, y - gap / 2, x + 0.65 * gap, y + gap / 2)
            draw.ellipse(head, 255 * (rng.random() < 0.8), 255, thin)
            stem, end = x + 0.6 * way * gap, y - 3.5 * way * gap
            draw.line([(stem, y), (stem, end)], 255, thin)
            if rng.random() < 0.4:
                draw.line(
                    [(stem, end), (stem + 3 * gap, end + rng.uniform(-gap, gap))], 255, 4 * thin
                )
            places.append((x, y))
    return np.asarray(image), np.array(places).reshape(-1, 2)

"""A bracket, a gear and a nut on a belt, drawn with Pillow at known poses."""

import math
from functools import cache

import numpy as np
import torch
from PIL import Image, ImageDraw

SIZE = (200, 150)
_FINE = 4


def _ring(radii, count):
    angles = np.arange(count) * math.tau / count
    return np.stack([np.cos(angles), np.sin(angles)], 1) * np.resize(radii, count)[:, None]


def _hole(x, y, radius):
    return _ring([radius], 24) + np.array([x, y])


# An outline, and then what is cut from it.
BRACKET = [(-25, -28), (-8, -28), (-8, 8), (30, 8), (30, 24), (-25, 24)], _hole(20, 16, 4)
GEAR = _ring([34, 34, 28, 28], 40), _hole(0, 0, 7), _hole(17, 0, 4)
NUT = _ring([32], 6), _hole(0, 0, 14)


def pose(angle=0.0, zoom=1.0, centre=None, shear=0.0):
    """From the part's own coordinates to a frame's pixels. It turns counter-clockwise."""
    cos, sin = math.cos(math.radians(angle)), math.sin(math.radians(angle))
    linear = (
        zoom * np.array([[cos, sin], [-sin, cos]]) @ [[1, math.tan(math.radians(shear))], [0, 1]]
    )
    return np.r_[np.c_[linear, centre or np.subtract(SIZE, 1) / 2], [[0, 0, 1]]]


def drawn(*parts, belt=110, colour=210):
    """A ``(1, H, W)`` frame of (shape, pose) pairs."""
    image = Image.new("L", [_FINE * side for side in SIZE], belt)
    for shape, matrix in parts:
        for index, points in enumerate(shape):
            places = (np.array(points) @ matrix[:2, :2].T + matrix[:2, 2] + 0.5) * _FINE
            ImageDraw.Draw(image).polygon(places.ravel().tolist(), belt if index else colour)
    return torch.tensor(np.array(image.reduce(_FINE)))[None] / 255


@cache
def lights():
    ys, xs = torch.meshgrid(*(torch.linspace(-1, 1, n) for n in SIZE[::-1]), indexing="ij")
    return {
        "even": torch.ones_like(xs),
        "gradient": 0.8 + 0.3 * xs - 0.1 * ys,
        "vignette": (1 + 0.35 * (xs**2 + ys**2)) ** -2,
        "shadow": 1 - 0.4 * (20 * (xs + ys - 0.1)).sigmoid(),
    }


def with_rail(frame):
    frame = frame.clone()
    frame[:, :12], frame[:, 12:15] = 0.95, 0.05
    return frame


def misplacement(matrix, truth):
    """In pixels, at the corners of a box about the part."""
    corners = np.array([[x, y, 1] for x in (-35, 35) for y in (-35, 35)]).T
    return np.linalg.norm(
        matrix.double().numpy() @ truth @ corners - pose() @ corners, axis=0
    ).max()

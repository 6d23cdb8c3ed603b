"""The demo's simulated photo of a rendered page on a wooden desk."""

import math
from typing import NamedTuple

import cv2
import numpy as np

from affinet.geometry.camera import focal_pixels, mapped, middle_of, outline_of, shift
from affinet.pages.rendering.pages import render_page

_SIDE, _FOCAL_LENGTH = 1200, 27


class Photo(NamedTuple):
    """Grey bytes, the paper's ``(4, 2)`` corners from its top left, and its slant in degrees."""

    image: np.ndarray
    corners: np.ndarray
    slant: float


def _desk(rng: np.random.Generator) -> np.ndarray:
    def grain(across: int, down: int) -> np.ndarray:
        noise = rng.standard_normal((down, across), np.float32)
        return cv2.resize(noise, (_SIDE, _SIDE), interpolation=cv2.INTER_CUBIC)

    return 105 + 7 * grain(4, 14) + 6 * grain(6, 110)


def photograph_page(seed: int) -> Photo:
    rng, size = np.random.default_rng(seed), (_SIDE, _SIDE)
    sheet = np.asarray(
        render_page("prose", 150, seed=10, inches=(4.8, 3.7), worn=False).image, np.float32
    )
    turn, slant = rng.uniform(-math.pi, math.pi), rng.uniform(32, 42)
    pitch, spin = (
        cv2.Rodrigues(np.array(x))[0] for x in ([-math.radians(slant), 0, 0], [0, 0, turn])
    )
    focal = focal_pixels(_FOCAL_LENGTH, size)
    pose = np.c_[(pitch @ spin)[:, :2], [0, 0, 1.02 * focal]]
    matrix = np.diag([focal, focal, 1]) @ pose @ shift(-middle_of(sheet.shape))
    matrix = shift(middle_of(size)) @ matrix

    paper, mask = (cv2.warpPerspective(x, matrix, size) for x in (sheet, np.ones_like(sheet)))
    shadow = cv2.GaussianBlur(np.roll(mask, (7, 4), (0, 1)), (0, 0), 6)
    image = _desk(rng) * (1 - 0.5 * shadow) * (1 - mask) + paper
    light = cv2.resize(np.array([[0.86, 0.97], [0.9, 1.0]]), size)
    corners = mapped(matrix, outline_of(sheet.shape))
    return Photo(cv2.convertScaleAbs(image * light), corners, slant)

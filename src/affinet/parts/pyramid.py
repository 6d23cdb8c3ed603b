"""A grey image at every power of two of its size."""

import math

import cv2
import numpy as np
import torch
from torch.nn.functional import grid_sample

from affinet.geometry.camera import resizing
from affinet.parts.placements import Array, scaled

_SAMPLES = 2**14  # So many pixels tell an image's range.


def normalised(image: Array) -> Array:
    """The image with its usual values between 0 and 1, so that no threshold depends on contrast.

    Nothing is clipped, and a few hot pixels do not set the range.
    """
    step = max(1, math.isqrt(image.shape[-1] * image.shape[-2] // _SAMPLES))
    low, high = map(float, np.percentile(image[..., ::step, ::step], [0.1, 99.9]))
    if not high > low:
        low, high = float(image.min()), float(image.max())
    return (image - np.float32(low)) * np.float32(1 / max(high - low, 1e-30))


def blurred(image: Array, sigma: float) -> Array:
    return cv2.GaussianBlur(image, (0, 0), sigma, borderType=cv2.BORDER_REPLICATE)


class Pyramid:
    """Levels are made on first use. Pixel ``x`` of level ``n`` is at ``x * 2 ** n``."""

    def __init__(self, image: Array) -> None:
        self.size: tuple[int, ...] = image.shape
        self._levels = [image]
        self._smoothed: dict[int, Array] = {}

    def __getitem__(self, level: int) -> Array:
        while len(self._levels) <= level:
            self._levels.append(cv2.pyrDown(self._levels[-1], borderType=cv2.BORDER_REPLICATE))
        return self._levels[level]

    def smoothed(self, level: int) -> Array:
        """A level that is smooth enough to interpolate and to differentiate."""
        if level not in self._smoothed:
            self._smoothed[level] = cv2.GaussianBlur(
                self[level], (3, 3), 0, borderType=cv2.BORDER_REPLICATE
            )
        return self._smoothed[level]

    def resized(self, zoom: float) -> tuple[Array, Array]:
        """An anti-aliased copy at about this scale, and the matrix from its pixels to level 0's."""
        level = max(math.floor(-math.log2(zoom)) - 1, 0)
        sides = np.array(self[level].shape[::-1])
        wanted = np.maximum(np.round(sides * zoom * 2**level), 1).astype(int)
        how = cv2.INTER_AREA if zoom < 1 else cv2.INTER_CUBIC
        copy = cv2.resize(self[level], wanted.tolist(), interpolation=how)
        return copy, scaled(2**level) @ resizing(sides / wanted)

    def sample(self, level: int, placements: Array, points: Array) -> Array:
        """``(K, P)`` values of a smoothed level at ``(3, P)`` points, under ``K`` placements."""
        image = self.smoothed(level)
        sides = np.array(image.shape[::-1])
        to_grid = (scaled(2 / (2**level * sides), 1 / sides - 1) @ placements).astype(np.float32)
        grid = (to_grid[:, :2].reshape(-1, 3) @ points).reshape(len(placements), 2, -1)
        if placements[:, 2, :2].any():
            grid /= np.maximum(to_grid[:, 2] @ points, 1e-6)[:, None]
        else:
            grid /= to_grid[:, 2:, 2:]
        places = torch.from_numpy(grid).mT[:, None]
        images = torch.from_numpy(image).expand(len(placements), 1, -1, -1)
        return grid_sample(images, places, "bilinear", "border", False)[:, 0, 0].numpy()

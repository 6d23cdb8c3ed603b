"""A photo as bytes in a pyramid, from which small warped views are cheap to take."""

import math

import cv2
import numpy as np
import torch
from torch import Tensor

from affinet.geometry.camera import linear_at, mapped, middle_of, resizing, shift
from affinet.io.resampling import contiguous

Size = tuple[int, int]


def framed(matrix: np.ndarray, points: np.ndarray, zoom: float) -> tuple[np.ndarray, Size]:
    """A homography, scaled and moved onto a canvas that just holds these points, and its size."""
    matrix = resizing(zoom) @ matrix
    seen = mapped(matrix, points)
    width, height = np.ceil(np.ptp(seen, axis=0)).clip(1).astype(int).tolist()
    return shift(-0.5 - seen.min(0)) @ matrix, (height, width)


def warped(image: np.ndarray, matrix: np.ndarray, size: Size, extend: bool = False) -> np.ndarray:
    """Bilinear. Outside the image it is 0, or else the nearest pixel."""
    border = cv2.BORDER_REPLICATE if extend else cv2.BORDER_CONSTANT
    return cv2.warpPerspective(image, matrix, size[::-1], borderMode=border)


class Photo:
    """A ``(C, H, W)`` image, float or uint8. Its views are grey or RGB bytes, channels last."""

    def __init__(self, image: Tensor) -> None:
        self.size: Size = (image.shape[1], image.shape[2])
        if len(image) not in (1, 3):
            image = image.float().mean(0, keepdim=True)
        if image.dtype != torch.uint8:  # A deep image may use little of its range.
            low, high = image.amin().clamp_max(0), image.amax()
            image = (image - low).mul_(255 / (high - low).clamp_min(1e-12)).add_(0.5).byte()
        pixels = contiguous(image.cpu().permute(1, 2, 0).numpy())
        self._levels = [pixels[..., 0] if len(image) == 1 else pixels]

    def _level(self, zoom: float) -> tuple[np.ndarray, np.ndarray]:
        """The smallest level that is at least this fine, and the matrix from the photo to it."""
        wanted = max(math.floor(-math.log2(zoom) + 0.01), 0)
        while len(self._levels) <= wanted and min((last := self._levels[-1]).shape[:2]) > 3:
            height, width = (side // 2 for side in last.shape[:2])
            even = last[: 2 * height, : 2 * width]
            self._levels.append(cv2.resize(even, (width, height), interpolation=cv2.INTER_AREA))
        index = min(wanted, len(self._levels) - 1)
        return self._levels[index], resizing(0.5**index)

    def view(self, matrix: np.ndarray, size: Size) -> np.ndarray:
        """The photo through a homography. Its edges extend outwards."""
        middle = mapped(np.linalg.inv(matrix), middle_of(size))
        zoom = math.sqrt(abs(np.linalg.det(linear_at(matrix, middle))))
        # Where a level must shrink by more than this, the next is enlarged, against aliasing.
        level, to_level = self._level(0.7 * zoom)
        return warped(level, matrix @ np.linalg.inv(to_level), size, extend=True)

    def part(self, low: np.ndarray, high: np.ndarray, zoom: float) -> tuple[np.ndarray, np.ndarray]:
        """The box between two (x, y), at up to twice this zoom, and the matrix to it."""
        level, to_level = self._level(zoom)
        (left, top), (right, bottom) = (mapped(to_level, np.stack([low, high])) + 0.5).clip(0)
        left, top = min(int(left), level.shape[1] - 1), min(int(top), level.shape[0] - 1)
        cut = level[top : max(math.ceil(bottom), top + 1), left : max(math.ceil(right), left + 1)]
        return cut, shift(np.array([-left, -top])) @ to_level


def as_rgb(view: np.ndarray) -> np.ndarray:
    """Bytes as ``(h, w, 3)`` floats in [0, 1]."""
    view = cv2.cvtColor(view, cv2.COLOR_GRAY2RGB) if view.ndim == 2 else view
    return view * np.float32(1 / 255)


def as_grey(view: np.ndarray) -> np.ndarray:
    return view if view.ndim == 2 else cv2.cvtColor(view, cv2.COLOR_RGB2GRAY)

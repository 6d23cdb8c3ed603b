"""The grey levels of a page's pyramid, and reading from them.

A large scan takes longer to convert to floats than to search, and little of its full resolution is
ever read. So the first level of an 8-bit page stays in integers, and :func:`as_float` converts the
parts that are cut from it.
"""

from collections.abc import Callable, Sequence
from itertools import pairwise

import cv2
import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import avg_pool1d

_WHITE = {torch.uint8: 255, torch.int16: 3 * 255}  # A grey page, and the sum of three colours.
_ROWS = 32  # That are converted at once, so that they stay in the cache.


def white_of(level: Tensor) -> int:
    return _WHITE.get(level.dtype, 1)


def as_float(part: Tensor) -> Tensor:
    """Any part of any level, in [0, 1]."""
    return part if part.is_floating_point() else part.float().div_(white_of(part))


def brightness_of(level: Tensor) -> float:
    """The largest magnitude in it."""
    return float(as_float(torch.stack([level.amin(), level.amax()])).abs().max())


def grey_of(image: Tensor) -> Tensor:
    """The first level of a ``(C, H, W)`` image, which is float, or uint8 on the CPU."""
    if len(image) == 1:
        return image[0] if image.dtype == torch.uint8 else image[0].float()
    if len(image) != 3 or image.dtype != torch.uint8:
        return as_float(image).mean(0).float()
    pixels, sums = image.permute(1, 2, 0).numpy(), np.empty(image.shape[1:], np.int16)
    for top in range(0, len(sums), _ROWS):
        strip, target = pixels[top : top + _ROWS], sums[top : top + _ROWS]
        red, green, blue = cv2.split(strip) if strip.strides[2] == 1 else strip.transpose(2, 0, 1)
        np.add(red, green, out=target, dtype=np.int16)
        np.add(target, blue, out=target)
    return torch.from_numpy(sums)


def halved(level: Tensor) -> Tensor:
    """The next level, in floats. An odd last row or column is left out."""
    if not level.is_cpu or level.requires_grad:
        rows = level[:-1:2] + level[1::2]
        return (rows[:, :-1:2] + rows[:, 1::2]).div_(4)
    height, width = (side // 2 for side in level.shape)
    whole, half = level[: 2 * height, : 2 * width].numpy(), np.empty((height, width), np.float32)
    if level.is_floating_point():
        return torch.from_numpy(cv2.resize(whole, (width, height), interpolation=cv2.INTER_AREA))
    weight = 1 / (4 * white_of(level))
    for top in range(0, height, 2 * _ROWS):
        strip = whole[2 * top : 2 * (top + 2 * _ROWS)]
        sums = cv2.add(strip[::2], strip[1::2], dtype=cv2.CV_16S)
        left, right = cv2.split(sums.reshape(len(sums), -1, 2))
        cv2.addWeighted(left, weight, right, weight, 0, half[top : top + len(sums)], cv2.CV_32F)
    return torch.from_numpy(half)


def cell_means(maps: Callable[[slice], Sequence[np.ndarray]], height: int, cell: int) -> Tensor:
    """``(K, h, w)``, the means of ``K`` maps over square cells. The last cells may be cut short.

    Args:
        maps: Computes some rows of each. Whole maps would cost more to allocate than to fill.
    """
    whole, step = height // cell * cell, max(2 * _ROWS // cell, 1) * cell
    strips = []
    for top, bottom in pairwise(sorted({*range(0, whole, step), whole, height})):
        count = min(cell, bottom - top)
        planes = (plane.reshape(-1, count, plane.shape[1]) for plane in maps(slice(top, bottom)))
        strips.append(np.stack([plane.sum(1) for plane in planes]) / count)
    return avg_pool1d(torch.from_numpy(np.concatenate(strips, 1)), cell, ceil_mode=True)


def sampled(level: np.ndarray, to_level: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """Bilinear samples at the places that a ``(2, 3)`` matrix gives. The level's edges extend."""
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    return cv2.warpAffine(level, to_level, size[::-1], None, flags, cv2.BORDER_REPLICATE)

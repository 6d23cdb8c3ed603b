"""Resampling ``(H, W, C)`` samples of any type through a homography, with OpenCV.

The work is done in tiles. That bounds the memory, keeps OpenCV's single-precision coordinates
small and so exact, and lets the anti-aliasing follow a scale that varies over the image.
"""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import cv2
import numpy as np

from affinet.io.correction import jacobians
from affinet.io.rearranging import contiguous, filled

_TILE_REACH = 512  # Input pixels along the side of one tile.
_LEAST_TILE = 8  # Output pixels along the side of a tile that is not split for its scale's sake.
_EVEN_SCALE = 1.05  # Footprints within this factor share a filter, and no seam shows.
_NO_SHRINKING = 1.001
_WIDEST_KERNEL = 15  # Wider boxes are rounded to whole pixels, which costs the same at any width.
_CHANNELS_AT_ONCE = 4
_EVEN_COLOUR = 6.0  # The standard deviation of chroma, in levels, that ink on paper stays under.
_CORNERS = np.array([(0, 0), (1, 0), (0, 1), (1, 1)])

Conversion = Callable[[np.ndarray], np.ndarray]


class _Tile(NamedTuple):
    """A part of the output.

    Attributes:
        low: The (x, y) of the first input pixel that it reads, which may lie outside the input.
        high: The (x, y) just past the last.
        footprint: The (width, height) of one of its pixels in the input, and at least 1.
    """

    rows: slice
    columns: slice
    low: np.ndarray
    high: np.ndarray
    footprint: np.ndarray


def _tiles(inverse: np.ndarray, sides: np.ndarray, size: tuple[int, int]) -> Iterator[_Tile]:
    """Halve the parts of the output until each reads a small part of the input, at one scale."""
    step = _TILE_REACH * 7 // 8  # A part of this side needs no splitting under a small skew.
    starts = np.mgrid[: size[0] : step, : size[1] : step].reshape(2, -1).T[:, ::-1]
    lengths = np.minimum(step, size[::-1] - starts)
    while len(starts):
        corners = starts + _CORNERS[:, None] * (lengths - 1)
        points = corners @ inverse[:, :2].T + inverse[:, 2]
        is_small, in_front = lengths.max(1) <= _LEAST_TILE, points[..., 2] > 0
        # Beyond the horizon, a mirror image would show.
        splits = in_front.any(0) & ~is_small
        whole = np.flatnonzero(in_front.all(0))
        linear = jacobians(inverse, corners[:, whole].reshape(-1, 2)).reshape(4, -1, 2, 2)
        footprints = np.linalg.norm(linear, axis=-1).clip(1, sides)
        points, margin = points[:, whole, :2] / points[:, whole, 2:], np.ceil(footprints.max(0) / 2)
        low = (np.floor(points.min(0)) - 2 - margin).clip(-margin, sides).astype(int)
        high = (np.ceil(points.max(0)) + 3 + margin).clip(0, sides + margin).astype(int)
        shows = (np.minimum(high, sides) > np.maximum(low, 0)).all(1)
        is_even = is_small[whole] | (footprints.max(0) <= _EVEN_SCALE * footprints.min(0)).all(1)
        is_done = shows & is_even & (np.ptp(points, axis=0).max(1) <= _TILE_REACH)
        done = (x[is_done] for x in (starts[whole], lengths[whole], low, high, footprints.mean(0)))
        for (x, y), (width, height), *rest in zip(*done, strict=True):
            yield _Tile(slice(y, y + height), slice(x, x + width), *rest)

        splits[whole] = shows & ~is_done
        starts, lengths = starts[splits], lengths[splits]
        is_longer = lengths.argmax(1)[:, None] == (0, 1)
        half = lengths // 2 * is_longer
        starts = np.concatenate([starts, starts + half])
        lengths = np.concatenate([np.where(is_longer, half, lengths), lengths - half])


def _box(width: float) -> np.ndarray:
    """The share of each pixel in a box of this width about the middle one."""
    reach = math.ceil((width - 1) / 2)
    return ((width + 1) / 2 - np.abs(np.arange(-reach, reach + 1))).clip(0, 1) / width


def _averaged(planes: np.ndarray, footprint: np.ndarray) -> np.ndarray:
    if footprint.max() > _WIDEST_KERNEL:
        across, down = (2 * int(side / 2) + 1 for side in footprint)
        return cv2.blur(planes, (across, down), borderType=cv2.BORDER_CONSTANT)
    across_kernel, down_kernel = map(_box, footprint)
    return cv2.sepFilter2D(planes, -1, across_kernel, down_kernel, borderType=cv2.BORDER_CONSTANT)


def _warped(
    planes: np.ndarray,
    inverse: np.ndarray,
    size: tuple[int, ...],
    fill: np.ndarray,
    kernel: int = cv2.INTER_CUBIC,
) -> np.ndarray:
    flags, outside = kernel | cv2.WARP_INVERSE_MAP, (cv2.BORDER_CONSTANT, fill.tolist())
    if inverse[2].tolist() == [0, 0, 1]:
        result = cv2.warpAffine(planes, inverse[:2], size[::-1], None, flags, *outside)
    else:
        result = cv2.warpPerspective(planes, inverse, size[::-1], None, flags, *outside)
    return result.reshape(*size, -1)


def _warped_subsampled(
    pixels: np.ndarray, inverse: np.ndarray, size: tuple[int, ...], fill: np.ndarray
) -> np.ndarray:
    """Bicubic only for the brightness of RGB pixels, where their colour has no detail to lose."""
    planes, outside = (cv2.cvtColor(x, cv2.COLOR_RGB2YCrCb) for x in (pixels, fill[None, None]))
    if cv2.meanStdDev(planes[::8])[1][1:].max() > _EVEN_COLOUR:
        return _warped(pixels, inverse, size, fill)
    result = _warped(planes, inverse, size, outside[0, 0], cv2.INTER_LINEAR)
    brightness = _warped(cv2.extractChannel(planes, 0), inverse, size, outside[0, 0])
    cv2.insertChannel(brightness, result, 0)
    return cv2.cvtColor(result, cv2.COLOR_YCrCb2RGB, result)


def _warped_floats(
    planes: np.ndarray, inverse: np.ndarray, size: tuple[int, ...], fill: np.ndarray, tile: _Tile
) -> np.ndarray:
    """``planes`` cover all that the tile reads, and are overwritten."""
    # OpenCV's weights have single precision, so a large offset would drown the variations.
    offset = np.median(planes[::16, ::16], axis=(0, 1))
    planes -= offset
    parts = []
    for start in range(0, len(fill), _CHANNELS_AT_ONCE):
        channels = slice(start, start + _CHANNELS_AT_ONCE)
        part, outside = planes[..., channels], (fill - offset)[channels]
        if tile.footprint.max() > _NO_SHRINKING:
            part = _averaged(part - outside, tile.footprint).reshape(part.shape) + outside
        parts.append(_warped(part, inverse, size, outside))
    return np.dstack(parts) + offset


def _shift(x: float, y: float) -> np.ndarray:
    return np.array([[1, 0, x], [0, 1, y], [0, 0, 1]], float)


def _marked(
    source: np.ndarray, background: np.ndarray, matrix: np.ndarray, tile: _Tile
) -> tuple[slice, slice] | None:
    """The part of a tile that differs from the background, as a clean scan's margins do not."""
    corners = source[:: max(len(source) - 1, 1), :: max(source.shape[1] - 1, 1)]
    if not (corners == background).all(2).any():
        return tile.rows, tile.columns
    level = tuple(background.tolist())
    blank = cv2.inRange(source, level, level)
    xs, ys = (np.flatnonzero(blank.min(axis) == 0) for axis in (0, 1))
    if not len(xs):
        return None
    box = [(x, y, 1) for x in (xs[0] - 2, xs[-1] + 2) for y in (ys[0] - 2, ys[-1] + 2)]
    points = box @ matrix.T
    if (points[:, 2] <= 0).any():
        return tile.rows, tile.columns
    ends = (tile.columns.start, tile.rows.start), (tile.columns.stop, tile.rows.stop)
    points = np.ceil(points[:, :2] / points[:, 2:]).clip(*ends).astype(int)
    (left, top), (right, bottom) = points.min(0), points.max(0)
    return (slice(top, bottom), slice(left, right)) if top < bottom and left < right else None


def resampled(
    samples: np.ndarray,
    matrix: np.ndarray,
    size: tuple[int, int],
    background: np.ndarray,
    conversions: tuple[Conversion, Conversion],
    *,
    are_linear: bool = False,
    subsampled: bool = False,
) -> np.ndarray:
    """Bicubic, after averaging over each output pixel's footprint wherever the image shrinks.

    Args:
        matrix: ``(3, 3)``, from input to output pixels, with a positive last coordinate in view.
        background: The ``(C,)`` samples of all that lies outside the input.
        conversions: From samples to new float planes that can be interpolated, and back.
        are_linear: The conversions only change the type, so 8 and 16 bits need none.
        subsampled: They are 8-bit RGB, whose colour was stored at half the resolution.
    """
    to_planes, to_samples = conversions
    is_direct = are_linear and samples.dtype in (np.uint8, np.uint16)
    is_direct &= len(background) <= _CHANNELS_AT_ONCE
    warp = _warped_subsampled if subsampled and len(background) == 3 else _warped
    samples = contiguous(samples)
    inverse, sides = np.linalg.inv(matrix), np.array(samples.shape[1::-1])
    fill = to_planes(background[None, None])[0, 0]
    result = filled(size, background.astype(samples.dtype))
    for tile in _tiles(inverse, sides, size):
        first, last = np.maximum(tile.low, 0), np.minimum(tile.high, sides)
        source = samples[first[1] : last[1], first[0] : last[0]]
        if is_direct and tile.footprint.max() <= _NO_SHRINKING:
            if part := _marked(source, background, matrix @ _shift(*first), tile):
                target, onwards = result[part], inverse @ _shift(part[1].start, part[0].start)
                target[:] = warp(source, _shift(*-first) @ onwards, target.shape[:2], background)
            continue
        planes = to_planes(source)
        if (tile.low < first).any() or (last < tile.high).any():  # Averaging spreads the image.
            (left, top), inner = first - tile.low, planes
            planes = np.tile(fill, (*(tile.high - tile.low)[::-1], 1))
            planes[top : top + inner.shape[0], left : left + inner.shape[1]] = inner
        target = result[tile.rows, tile.columns]
        local = _shift(*-tile.low) @ inverse @ _shift(tile.columns.start, tile.rows.start)
        target[:] = to_samples(_warped_floats(planes, local, target.shape[:2], fill, tile))
    return result

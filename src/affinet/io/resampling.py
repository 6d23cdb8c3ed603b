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

_TILE_REACH = 512  # Input pixels along the side of one tile.
_LEAST_TILE = 8  # Output pixels along the side of a tile that is not split for its scale's sake.
_EVEN_SCALE = 1.05  # Footprints within this factor share a filter, and no seam shows.
_NO_SHRINKING = 1.001
_WIDEST_KERNEL = 15  # Wider boxes are rounded to whole pixels, which costs the same at any width.
_CHANNELS_AT_ONCE = 4
_STRIP = 64  # Rows that are rotated at once, so that they stay in the cache.
_PIXEL_BYTES = (1, 2, 3, 4, 6, 8, 12, 16)  # The sizes of the pixels that OpenCV transposes.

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


def _tiles(inverse: np.ndarray, sides: np.ndarray, rows: slice, columns: slice) -> Iterator[_Tile]:
    """Halve a part of the output until it reads a small part of the input, at one scale."""
    height, width = rows.stop - rows.start, columns.stop - columns.start
    xs, ys = (columns.start, columns.stop - 1), (rows.start, rows.stop - 1)
    corners = np.array([(x, y, 1) for y in ys for x in xs], float)
    points = corners @ inverse.T
    is_small, in_front = max(height, width) <= _LEAST_TILE, points[:, 2] > 0
    if in_front.all():
        footprints = np.linalg.norm(jacobians(inverse, corners[:, :2]), axis=2).clip(1, sides)
        points, margin = points[:, :2] / points[:, 2:], np.ceil(footprints.max(0) / 2)
        low = np.maximum(np.floor(points.min(0)) - 2 - margin, -margin)
        high = np.minimum(np.ceil(points.max(0)) + 3 + margin, sides + margin)
        if (np.minimum(high, sides) <= np.maximum(low, 0)).any():
            return
        is_even = is_small or (footprints.max(0) <= _EVEN_SCALE * footprints.min(0)).all()
        reach = max(*np.ptp(points, axis=0), height / 2, width / 2)
        if is_even and reach <= _TILE_REACH:
            yield _Tile(rows, columns, low.astype(int), high.astype(int), footprints.mean(0))
            return
    elif is_small or not in_front.any():  # Beyond the horizon, a mirror image would show.
        return
    longer = rows if height > width else columns
    middle = (longer.start + longer.stop) // 2
    for half in slice(longer.start, middle), slice(middle, longer.stop):
        yield from _tiles(inverse, sides, *((half, columns) if height > width else (rows, half)))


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


def _bicubic(
    planes: np.ndarray, inverse: np.ndarray, size: tuple[int, ...], fill: np.ndarray
) -> np.ndarray:
    flags = cv2.INTER_CUBIC | cv2.WARP_INVERSE_MAP
    warped = cv2.warpPerspective(planes, inverse, size[::-1], None, flags, 0, fill.tolist())
    return warped.reshape(*size, -1)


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
        parts.append(_bicubic(part, inverse, size, outside))
    return np.dstack(parts) + offset


def _shift(x: float, y: float) -> np.ndarray:
    return np.array([[1, 0, x], [0, 1, y], [0, 0, 1]], float)


def resampled(
    samples: np.ndarray,
    matrix: np.ndarray,
    size: tuple[int, int],
    background: np.ndarray,
    conversions: tuple[Conversion, Conversion],
    *,
    are_linear: bool = False,
) -> np.ndarray:
    """Bicubic, after averaging over each output pixel's footprint wherever the image shrinks.

    Args:
        matrix: ``(3, 3)``, from input to output pixels, with a positive last coordinate in view.
        background: The ``(C,)`` samples of all that lies outside the input.
        conversions: From samples to new float planes that can be interpolated, and back.
        are_linear: The conversions only change the type, so 8 and 16 bits need none.
    """
    to_planes, to_samples = conversions
    is_direct = are_linear and samples.dtype in (np.uint8, np.uint16)
    is_direct &= len(background) <= _CHANNELS_AT_ONCE
    inverse, sides = np.linalg.inv(matrix), np.array(samples.shape[1::-1])
    fill = to_planes(background[None, None])[0, 0]
    result = np.empty((*size, len(background)), samples.dtype)
    result[:] = np.tile(background, (size[1], 1))  # NumPy is slow over a short innermost axis.
    for tile in _tiles(inverse, sides, slice(0, size[0]), slice(0, size[1])):
        target = result[tile.rows, tile.columns]
        first, last = np.maximum(tile.low, 0), np.minimum(tile.high, sides)
        source = samples[first[1] : last[1], first[0] : last[0]]
        onwards = inverse @ _shift(tile.columns.start, tile.rows.start)
        if is_direct and tile.footprint.max() <= _NO_SHRINKING:
            target[:] = _bicubic(source, _shift(*-first) @ onwards, target.shape[:2], background)
            continue
        planes = to_planes(source)
        if (tile.low < first).any() or (last < tile.high).any():  # Averaging spreads the image.
            (left, top), inner = first - tile.low, planes
            planes = np.tile(fill, (*(tile.high - tile.low)[::-1], 1))
            planes[top : top + inner.shape[0], left : left + inner.shape[1]] = inner
        local = _shift(*-tile.low) @ onwards
        target[:] = to_samples(_warped_floats(planes, local, target.shape[:2], fill, tile))
    return result


def rearranged(
    samples: np.ndarray, matrix: np.ndarray, size: tuple[int, int], background: np.ndarray
) -> np.ndarray:
    """The same for a matrix that moves whole pixels, whose samples are then copied exactly."""
    samples = samples if matrix[0, 0] else samples.swapaxes(0, 1)
    result = target = np.empty((*size, len(background)), samples.dtype)
    for axis, (x, y, shift) in zip((1, 0), matrix[:2].astype(int).tolist(), strict=True):
        length = samples.shape[axis]
        if x + y < 0:
            samples, shift = np.flip(samples, axis), shift - length + 1
        first, last = (min(max(end, 0), size[axis]) for end in (shift, shift + length))
        before = (slice(None),) * axis
        samples = samples[*before, max(first - shift, 0) :][*before, : last - first]
        target = target[*before, first:last]
    if target.shape != result.shape:
        result[:] = np.tile(background, (size[1], 1))
    _copy(samples, target)
    return result


def _copy(samples: np.ndarray, target: np.ndarray) -> None:
    """As ``target[:] = samples``, which is slow where the samples are a flipped or turned view."""
    pixel = samples.shape[2] * samples.itemsize
    is_turned = abs(samples.strides[0]) == pixel != abs(samples.strides[1])
    is_packed = abs(samples.strides[not is_turned]) == pixel
    is_packed &= samples.strides[2] == samples.itemsize or samples.shape[2] == 1
    if not (is_packed and pixel in _PIXEL_BYTES and samples.size):
        target[:] = samples
        return
    if samples.strides[0] < 0:
        samples, target = samples[::-1], target[::-1]
    is_mirrored = samples.strides[1] < 0
    for top in range(0, len(samples), _STRIP):
        strip = samples[top : top + _STRIP, :: -1 if is_mirrored else 1].view(np.uint8)
        strip = cv2.transpose(strip.swapaxes(0, 1)) if is_turned else strip
        strip = cv2.flip(strip, 1) if is_mirrored else strip
        target[top : top + _STRIP].view(np.uint8)[:] = strip.reshape(len(strip), -1, pixel)


def contiguous(samples: np.ndarray) -> np.ndarray:
    """As ``np.ascontiguousarray``, but quick for a page whose orientation was applied as a view."""
    if samples.flags.c_contiguous and min(samples.strides) >= 0:
        return samples
    _copy(samples, result := np.empty(samples.shape, samples.dtype))
    return result

"""Pictures from files as tensors, and their resampling. ``io`` itself works on NumPy alone.

A page is warped in its own channels and depth, in tiles so that large scans need little memory.
"""

import itertools
import math
import os
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import avg_pool2d

from affinet.geometry.matrices import apply, invert_affine
from affinet.geometry.resampling import moves_whole_pixels, resample
from affinet.geometry.warp import between, centre_of
from affinet.io.correction import Correction, is_sideways
from affinet.io.exif import as_dpi
from affinet.io.picture import Picture
from affinet.io.pixel_limit import pixel_limit
from affinet.io.reading import open_document

_TILE_REACH = 1024  # Input pixels along the side of one tile.
_STRIP = 256  # Columns that are rotated at once, so that their source stays in the cache.
_MOST_GROWTH = 4  # A page doubles at 45 degrees; a long strip has no bound.
_NO_CLIPPING = (-torch.inf, torch.inf)
_SAME_SCALE = 1e-4  # A scale as near to 1 as this differs from it by rounding.
_PIXELS_AT_ONCE = 1 << 18


def to_tensor(picture: Picture, shrink: int = 1) -> Tensor:
    """How a page looks: float ``(1 or 3, H, W)`` in [0, 1].

    Args:
        shrink: Average squares of this many pixels a side.
    """
    height, width = (-(-side // shrink) for side in picture.size)
    planes = np.empty((1 if picture.mode.startswith("L") else 3, height, width), np.float32)
    rows = max(1, _PIXELS_AT_ONCE // width)  # Strips keep a large scan's temporaries small.
    for top in range(0, height, rows):
        strip = picture.appearance(picture.samples[top * shrink : (top + rows) * shrink])
        strip = strip.transpose(2, 0, 1)
        if shrink > 1:
            strip = avg_pool2d(torch.from_numpy(strip), shrink, ceil_mode=True).numpy()
        planes[:, top : top + rows] = strip
    return torch.from_numpy(planes)


def read_image(path: str | os.PathLike[str], page: int = 1) -> Tensor:
    """A page of an image file or a PDF as it looks: float ``(1 or 3, H, W)`` in [0, 1].

    Its orientation is applied, its depth is kept, and transparency is laid over a colour that
    contrasts with the foreground.

    Args:
        page: Of a TIFF's or PDF's pages or an animation's frames, counted from 1.

    Raises:
        :class:`BrokenImage` if the file cannot be read, and ``ValueError`` if it has no such page.
    """
    if page < 1:
        raise ValueError(f"pages are counted from 1, got page={page}")
    with open_document(path) as document, closing(document.pages_near(page)) as pages:
        for number, picture in pages:
            if number == page:
                return to_tensor(picture)
    raise ValueError(f"{path} has no page {page}; its last is page {number}")


def _to_planes(samples: np.ndarray, picture: Picture) -> Tensor:
    dtype = np.float32 if samples.dtype == np.uint8 else np.float64
    planes = torch.from_numpy(samples.astype(dtype)).permute(2, 0, 1)
    if picture.has_alpha:  # Premultiplied, so that the colours of transparent pixels do not bleed.
        planes[:-1] *= planes[-1] / picture.opaque
    return planes


def _to_samples(planes: Tensor, picture: Picture) -> np.ndarray:
    if picture.has_alpha:
        coverage = (planes[-1].clamp_(0, picture.opaque) / picture.opaque).clamp_min(1e-5)
        planes[:-1] /= coverage
    colours = planes[: -1 if picture.has_alpha else None]
    colours.clamp_(*picture.levels)  # Bicubic weights overshoot.
    planes = planes.permute(1, 2, 0)
    return (planes if picture.samples.dtype.kind == "f" else planes.round()).numpy()


def _rearranged(samples: np.ndarray, matrix: Tensor, size: tuple[int, int]) -> np.ndarray | None:
    """The result of quarter turns or flips that fill ``size`` exactly, or None for other warps."""
    linear = matrix[:2, :2]
    ends = centre_of(samples.shape, matrix), centre_of(size, matrix)
    samples = samples if linear[0, 0] else samples.swapaxes(0, 1)
    fits = samples.shape[:2] == size and torch.equal(matrix, between(linear[None], *ends)[0])
    if not (fits and moves_whole_pixels(matrix)):
        return None
    across, down = linear.sum(1).long().tolist()
    samples, result = samples[::down, ::across], np.empty(samples.shape, samples.dtype)
    for left in range(0, size[1], _STRIP):
        for channel in range(samples.shape[2]):  # NumPy is slow over an innermost axis of three.
            result[:, left : left + _STRIP, channel] = samples[:, left : left + _STRIP, channel]
    return result


def _scaled_dpi(dpi: tuple[float, float] | None, matrix: Tensor) -> tuple[float, float] | None:
    """The resolution at which the content keeps its physical size, or its area if it is sheared."""
    scale = math.sqrt(abs(matrix[:2, :2].det()))
    return dpi if dpi is None or abs(scale - 1) < _SAME_SCALE else as_dpi(*dpi, scale)


def warp_picture(
    picture: Picture, matrix: np.ndarray, size: tuple[int, int], background: np.ndarray
) -> Picture:
    """Resample through a ``(3, 3)`` matrix onto ``size``, filling with ``(C,)`` samples.

    Quarter turns and whole-pixel shifts are lossless. A no-data value replaces the background.
    """
    exact = torch.tensor(matrix, dtype=torch.float64)

    def warped(samples: np.ndarray) -> np.ndarray:
        if (whole := _rearranged(samples, exact, size)) is not None:
            return whole
        if picture.no_data is not None:
            return _resampled_with_gaps(samples, picture, exact, size)
        layer, fill = picture, background
        if samples is not picture.samples:
            # Extra bands are not weighted by alpha, and each is filled with its typical value.
            layer = Picture(samples, "L", picture.format)
            fill = np.median(samples[::4, ::4], axis=(0, 1)).astype(samples.dtype)
        conversions = partial(_to_planes, picture=layer), partial(_to_samples, picture=layer)
        return _resampled(samples, exact, size, fill, *conversions)

    placement = picture.metadata.placement.warped(exact.numpy(), picture.size)
    result = picture.moved(warped, placement, sideways=is_sideways(exact.numpy(), picture.aspect))
    return replace(result, dpi=_scaled_dpi(result.dpi, exact))


def _resampled_with_gaps(
    samples: np.ndarray, picture: Picture, matrix: Tensor, size: tuple[int, int]
) -> np.ndarray:
    """Samples with no data get zero weight, so that -9999 does not blend into its neighbours."""
    blank = np.full(samples.shape[-1], picture.no_data, samples.dtype)
    if not len(values := samples[picture.has_data(samples)]):
        return np.tile(blank, (*size, 1))
    low, high = float(values.min()), float(values.max())

    def to_planes(part: np.ndarray) -> Tensor:
        weights = picture.has_data(part)
        planes = np.dstack([np.where(weights, part, 0), weights]).astype(np.float64)
        return torch.from_numpy(planes).permute(2, 0, 1)

    def to_samples(planes: Tensor) -> np.ndarray:
        sums, weights = planes.permute(1, 2, 0).chunk(2, -1)
        means = (sums / weights.clamp_min(0.5)).clamp(low, high)
        if samples.dtype.kind != "f":  # Between -1 and 1, a no-data value of 0 must not arise.
            means = means.round()
            means[means == picture.no_data] += 1
        return np.where(weights.numpy() >= 0.5, means.numpy(), blank)

    return _resampled(samples, matrix, size, blank, to_planes, to_samples)


def _resampled(
    samples: np.ndarray,
    matrix: Tensor,
    size: tuple[int, int],
    background: np.ndarray,
    to_planes: Callable[[np.ndarray], Tensor],
    to_samples: Callable[[Tensor], np.ndarray],
) -> np.ndarray:
    """Each tile is converted to float planes, resampled, and converted back."""
    inverse = invert_affine(matrix)
    shrink = max(1.0, float(inverse[:2, :2].norm(dim=-1).max()))
    step, margin = max(1, int(_TILE_REACH / shrink)), shrink / 2 + 3
    fill = to_planes(background[None, None]).reshape(1, -1)
    result = np.empty((*size, len(background)), samples.dtype)
    result[:] = background
    for top, left in itertools.product(range(0, size[0], step), range(0, size[1], step)):
        tile = result[top : top + step, left : left + step]
        height, width = tile.shape[:2]
        corners = [(x, y) for x in (left, left + width - 1) for y in (top, top + height - 1)]
        reach = apply(inverse[:2, :2], matrix.new_tensor(corners)) + inverse[:2, 2]
        x0, y0 = (reach.amin(0) - margin).clamp_min(0).long().tolist()
        x1, y1 = (reach.amax(0) + margin + 1).clamp_min(0).long().tolist()
        source = samples[y0:y1, x0:x1]
        if source.size == 0:
            continue
        local = matrix.clone()
        local[:2, 2] += matrix[:2, :2] @ matrix.new_tensor([x0, y0]) - matrix.new_tensor(corners[0])
        planes = to_planes(source)[None]
        planes = resample(
            planes, local[None], (height, width), fill, sharp=True, levels=_NO_CLIPPING
        )
        tile[:] = to_samples(planes[0])
    return result


def corrected(page: Picture, correction: Correction | None) -> Picture:
    """The page with its correction applied, if it has one."""
    if correction is None:
        return page
    matrix, (height, width), fill, (rows, columns) = correction
    if height * width > (most := _MOST_GROWTH * pixel_limit()):
        raise ValueError(
            f"straightened it would be {width:,} x {height:,}, past the limit of "
            f"{most:,} pixels; give a smaller size, or raise --max-pixels"
        )
    result = warp_picture(page, matrix, (height, width), background := page.sample_like(fill))
    for planes, value in (result.samples, background), (result.extra_bands, 0):
        if planes is not None:
            blank = value if page.no_data is None else page.no_data
            planes[:rows] = planes[height - rows :] = blank
            planes[:, :columns] = planes[:, width - columns :] = blank
    return result

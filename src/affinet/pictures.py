"""Pictures from files as tensors, and their warping in their own channels and depth."""

import math
import os
from contextlib import closing
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import avg_pool2d

from affinet.io.correction import Correction, is_sideways, moves_whole_pixels, normalised
from affinet.io.exif import as_dpi
from affinet.io.picture import Picture
from affinet.io.pixel_limit import pixel_limit
from affinet.io.reading import open_document
from affinet.io.rearranging import contiguous, rearranged
from affinet.io.resampling import resampled

_MOST_GROWTH = 4  # A page doubles at 45 degrees; a long strip has no bound.
_SAME_SCALE = 1e-4  # A scale as near to 1 as this differs from it by rounding.
_PIXELS_AT_ONCE = 1 << 18


def to_tensor(picture: Picture, shrink: int = 1) -> Tensor:
    """How a page looks: float ``(1 or 3, H, W)`` in [0, 1].

    Args:
        shrink: Average squares of this many pixels a side.
    """
    height, width = (-(-side // shrink) for side in picture.size)
    planes = np.empty((1 if picture.mode.startswith("L") else 3, height, width), np.float32)
    if picture.is_plain and shrink == 1:
        for plane, channel in zip(planes, picture.samples.transpose(2, 0, 1), strict=True):
            np.divide(channel, np.float32(255), out=plane)
        return torch.from_numpy(planes)
    rows = max(1, _PIXELS_AT_ONCE // width)  # Strips keep a large scan's temporaries small.
    for top in range(0, height, rows):
        strip = picture.appearance(picture.samples[top * shrink : (top + rows) * shrink])
        strip = strip.transpose(2, 0, 1)
        if shrink > 1:
            strip = avg_pool2d(torch.from_numpy(strip), shrink, ceil_mode=True).numpy()
        planes[:, top : top + rows] = strip
    return torch.from_numpy(planes)


def to_bytes(picture: Picture) -> Tensor | None:
    """The samples as uint8 ``(1 or 3, H, W)``, or None if they do not look as they are stored.

    The tensor may share the picture's memory, so it must not be changed.
    """
    if not picture.is_plain:
        return None
    return torch.from_numpy(np.require(contiguous(picture.samples), None, "W")).permute(2, 0, 1)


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


def _to_planes(samples: np.ndarray, picture: Picture) -> np.ndarray:
    dtype = np.float32 if samples.itemsize <= 2 else np.float64
    planes: np.ndarray = samples.astype(dtype, order="C")
    if picture.has_alpha:  # Premultiplied, so that the colours of transparent pixels do not bleed.
        planes[..., :-1] *= planes[..., -1:] / picture.opaque
    return planes


def _to_samples(planes: np.ndarray, picture: Picture) -> np.ndarray:
    colours = planes[..., : -1 if picture.has_alpha else None]
    if picture.has_alpha:
        alpha = planes[..., -1:]
        colours /= np.maximum(alpha.clip(0, picture.opaque, out=alpha) / picture.opaque, 1e-5)
    colours.clip(*picture.levels, out=colours)  # Bicubic weights overshoot.
    return planes if picture.samples.dtype.kind == "f" else np.rint(planes, out=planes)


def _scaled_dpi(dpi: tuple[float, float] | None, linear: np.ndarray) -> tuple[float, float] | None:
    """The resolution at which the content keeps its physical size, or its area if it is sheared."""
    scale = math.sqrt(abs(np.linalg.det(linear)))
    return dpi if dpi is None or abs(scale - 1) < _SAME_SCALE else as_dpi(*dpi, scale)


def warp_picture(
    picture: Picture, matrix: np.ndarray, size: tuple[int, int], background: np.ndarray
) -> Picture:
    """Resample through a ``(3, 3)`` homography onto ``size``, filling with ``(C,)`` samples.

    Quarter turns and whole-pixel shifts are lossless. A no-data value replaces the background.
    Under perspective, the resolution is the one in the middle of the result.
    """
    matrix, linear = normalised(matrix, size)

    def warped(samples: np.ndarray) -> np.ndarray:
        layer, fill = picture, background
        if picture.no_data is not None:
            fill = np.full(samples.shape[-1], picture.no_data, samples.dtype)
        elif samples is not picture.samples:
            # Extra bands are not weighted by alpha, and each is filled with its typical value.
            layer = Picture(samples, "L", picture.format)
            fill = np.median(samples[::4, ::4], axis=(0, 1)).astype(samples.dtype)
        if moves_whole_pixels(matrix):
            return rearranged(samples, matrix, size, fill)
        if picture.no_data is not None:
            return _resampled_with_gaps(samples, picture, matrix, size, fill)
        conversions = partial(_to_planes, picture=layer), partial(_to_samples, picture=layer)
        facts = {"are_linear": not layer.has_alpha, "subsampled": layer.subsampled}
        return resampled(samples, matrix, size, fill, conversions, **facts)

    placement = picture.metadata.placement.warped(matrix, picture.size)
    result = picture.moved(warped, placement, sideways=is_sideways(linear, picture.aspect))
    return replace(result, dpi=_scaled_dpi(result.dpi, linear), subsampled=False)


def _resampled_with_gaps(
    samples: np.ndarray,
    picture: Picture,
    matrix: np.ndarray,
    size: tuple[int, int],
    blank: np.ndarray,
) -> np.ndarray:
    """Samples with no data get zero weight, so that -9999 does not blend into its neighbours."""
    if not len(values := samples[picture.has_data(samples)]):
        return np.tile(blank, (*size, 1))
    low, high = float(values.min()), float(values.max())

    def to_planes(part: np.ndarray) -> np.ndarray:
        weights = picture.has_data(part)
        return np.dstack([np.where(weights, part.astype(np.float64) - low, 0), weights])

    def to_samples(planes: np.ndarray) -> np.ndarray:
        sums, weights = np.split(planes, 2, -1)
        means = (low + sums / np.maximum(weights, 0.5)).clip(low, high)
        if samples.dtype.kind != "f":  # Between -1 and 1, a no-data value of 0 must not arise.
            means = means.round()
            means[means == picture.no_data] += 1
        return np.where(weights >= 0.5, means, blank)

    return resampled(samples, matrix, size, blank, (to_planes, to_samples))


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
    if correction.quarter_turns(page.size) and not (rows or columns):  # No background shows.
        return warp_picture(page, matrix, (height, width), page.samples[0, 0])
    result = warp_picture(page, matrix, (height, width), background := page.sample_like(fill))
    if not (rows or columns):
        return result

    def framed(samples: np.ndarray) -> np.ndarray:
        value = background if samples is result.samples else 0
        planes = np.full_like(samples, value if page.no_data is None else page.no_data, order="C")
        inner = np.s_[rows : height - rows, columns : width - columns]
        planes[inner] = samples[inner]
        return planes

    return result.moved(framed, result.metadata.placement, sideways=False)

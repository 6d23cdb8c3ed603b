"""Warping a page in its own channels and depth, in tiles so that large scans need little memory."""

import itertools
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from affinet.geometry.matrices import apply, invert_affine
from affinet.geometry.resampling import moves_whole_pixels, resample
from affinet.geometry.warp import between, centre_of
from affinet.io.picture import Picture
from affinet.io.pixel_limit import pixel_limit

_TILE_REACH = 1024  # Input pixels along the side of one tile.
_STRIP = 256  # Columns that are turned at once, so that their source stays in the cache.
_MOST_GROWTH = 4  # A page doubles at 45 degrees; a long strip has no bound.
_UNCUT = (-torch.inf, torch.inf)


def _to_planes(samples: np.ndarray, picture: Picture) -> Tensor:
    dtype = np.float32 if samples.dtype == np.uint8 else np.float64
    planes = torch.from_numpy(samples.astype(dtype)).permute(2, 0, 1)
    if picture.has_alpha:  # Premultiplied, so that the colours of clear pixels do not bleed.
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


def is_sideways(matrix: Tensor, aspect: float = 1.0) -> bool:
    """Whether, on paper, it is nearer to a quarter turn than to none or a half."""
    # The margin gives 45 degrees one answer, whatever the rounding.
    return bool(matrix[0, 1].abs() > matrix[0, 0].abs() * aspect * (1 + 1e-9))


def _turned_whole(samples: np.ndarray, matrix: Tensor, size: tuple[int, int]) -> np.ndarray | None:
    """If quarter turns or flips carry the page exactly onto ``size``: that, with no floats."""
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


def warp_picture(
    picture: Picture, matrix: Tensor, size: tuple[int, int], background: np.ndarray
) -> Picture:
    """Resample through a ``(3, 3)`` matrix onto ``size``, filling with ``(C,)`` samples.

    Quarter turns and whole-pixel shifts are lossless.
    """
    matrix = matrix.detach().cpu().double()

    def warped(samples: np.ndarray) -> np.ndarray:
        if (whole := _turned_whole(samples, matrix, size)) is not None:
            return whole
        if samples is picture.samples:
            return _resampled(picture, matrix, size, background)
        # Extra bands are not weighted by alpha, and each is filled with its typical value.
        fill = np.median(samples[::4, ::4], axis=(0, 1)).astype(samples.dtype)
        return _resampled(Picture(samples, "L", picture.format), matrix, size, fill)

    placement = picture.metadata.placement.warped(matrix.numpy(), picture.size)
    return picture.moved(warped, placement, sideways=is_sideways(matrix, picture.aspect))


def _resampled(
    picture: Picture, matrix: Tensor, size: tuple[int, int], background: np.ndarray
) -> np.ndarray:
    inverse = invert_affine(matrix)
    shrink = max(1.0, float(inverse[:2, :2].norm(dim=-1).max()))
    step, margin = max(1, int(_TILE_REACH / shrink)), shrink / 2 + 3
    fill = _to_planes(background[None, None], picture).reshape(1, -1)
    result = np.empty((*size, len(background)), picture.samples.dtype)
    result[:] = background
    for top, left in itertools.product(range(0, size[0], step), range(0, size[1], step)):
        tile = result[top : top + step, left : left + step]
        height, width = tile.shape[:2]
        corners = [(x, y) for x in (left, left + width - 1) for y in (top, top + height - 1)]
        reach = apply(inverse[:2, :2], matrix.new_tensor(corners)) + inverse[:2, 2]
        x0, y0 = (reach.amin(0) - margin).clamp_min(0).long().tolist()
        x1, y1 = (reach.amax(0) + margin + 1).clamp_min(0).long().tolist()
        source = picture.samples[y0:y1, x0:x1]
        if source.size == 0:
            continue
        local = matrix.clone()
        local[:2, 2] += matrix[:2, :2] @ matrix.new_tensor([x0, y0]) - matrix.new_tensor(corners[0])
        planes = _to_planes(source, picture)[None]
        planes = resample(planes, local[None], (height, width), fill, sharp=True, levels=_UNCUT)
        tile[:] = _to_samples(planes[0], picture)
    return result


class Correction(NamedTuple):
    """How a page is to be warped.

    Attributes:
        matrix: ``(3, 3)``, from the page's pixels to the result's.
        size: The result's (height, width).
        fill: The background, as a colour of ``Picture.to_tensor``.
        margins: Rows and columns, at each end of the result, that show only the background.
    """

    matrix: Tensor
    size: tuple[int, int]
    fill: Tensor
    margins: tuple[int, int] = (0, 0)


def corrected(page: Picture, correction: Correction | None) -> Picture:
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
            planes[:rows] = planes[height - rows :] = value
            planes[:, :columns] = planes[:, width - columns :] = value
    return result

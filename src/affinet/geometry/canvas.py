"""The output canvas, computed from the four corners of the region that should be visible.

Corners are ``(..., 4, 2)`` points in (x, y) pixels, clockwise from the top left. They lie on the
outer edges of pixels, so an image's first corner is (-0.5, -0.5).
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from affinet.geometry.homographies import map_point, project_near_side
from affinet.geometry.matrices import eye_like, multiply
from affinet.geometry.warp import as_size, between, centre_of

_MOST_ENLARGED = 4  # Times the middle of an image, by perspective. The horizon has no bound.


def rectangle(middle: Tensor, sides: Tensor) -> Tensor:
    """The corners of an upright rectangle, from its ``(..., 2)`` middle and (width, height)."""
    across, down = sides[..., 0] / 2, sides[..., 1] / 2
    signs = ((-1, -1), (1, -1), (1, 1), (-1, 1))
    offsets = [torch.stack([x * across, y * down], -1) for x, y in signs]
    return middle.unsqueeze(-2) + torch.stack(offsets, -2)


def corners_of(size: Sequence[int], like: Tensor) -> Tensor:
    """The ``(4, 2)`` corners of an image of this (height, width)."""
    middle = centre_of(size, like)
    return rectangle(middle, 2 * middle + 1)


def bounds(corners: Tensor) -> tuple[Tensor, Tensor]:
    """The middle and the (width, height) of the smallest upright rectangle around the corners."""
    low, high = corners.amin(-2), corners.amax(-2)
    return (low + high) / 2, high - low


def project(matrix: Tensor, points: Tensor) -> Tensor:
    """Map ``(..., N, 2)`` points through ``(..., 3, 3)`` matrices, which may have perspective."""
    return map_point(matrix.unsqueeze(-3), points)


def _mapped_bounds(matrix: Tensor, given: Sequence[int]) -> tuple[Tensor, Tensor]:
    corners, middle = corners_of(given, matrix), centre_of(given, matrix)
    return bounds(project_near_side(matrix, corners, middle, 1 / _MOST_ENLARGED))


def _whole_pixels(sides: Tensor) -> Tensor:
    return (sides - 1e-6).ceil().clamp_min(1)


def expanded_region(matrix: Tensor, given: Sequence[int]) -> Tensor:
    """The smallest rectangle of whole pixels that holds all of a mapped image of size ``given``.

    Of an image that reaches its horizon, it holds the nearer part.
    """
    middle, sides = _mapped_bounds(matrix, given)
    return rectangle(middle, _whole_pixels(sides))


def onto_canvas(
    matrix: Tensor, corners: Tensor, size: tuple[int, int] | None
) -> tuple[Tensor, tuple[int, int]]:
    """Extend ``(B, 3, 3)`` matrices so that they end on a canvas that shows the given regions.

    Args:
        corners: ``(B, 4, 2)``, in the coordinates that the matrices map to.
        size: Each region is scaled to fit this canvas, and centred. With ``None`` nothing is
            scaled, the canvas fits the largest region, and each region is at its top left.

    Returns:
        The matrices from input pixels to canvas pixels, and the canvas's (height, width).
    """
    middle, sides = bounds(corners)
    linear = eye_like(matrix[:, :2, :2])
    if size is None:
        sides = _whole_pixels(sides)
        target = (sides - 1) / 2
        size = as_size(sides.amax(0).long().tolist()[::-1])
    else:
        target = centre_of(size, matrix)
        linear = linear * ((2 * target + 1) / sides).amin(1)[:, None, None]
    return multiply(between(linear, middle, target), matrix), size


def showing_all(matrix: Tensor, given: Sequence[int], size: Sequence[int]) -> Tensor:
    """The matrices, zoomed out and shifted just enough to put all of ``given`` inside ``size``."""
    source, sides = _mapped_bounds(matrix, given)
    middle = centre_of(size, matrix)
    offset, reach, room = source - middle, sides / 2, middle + 0.5
    zoom = (room / reach).amin(1, keepdim=True).clamp_max(1)
    play = (room - zoom * reach).clamp_min(0)
    target = middle + torch.minimum(torch.maximum(zoom * offset, -play), play)
    # A matrix that loses nothing is kept to the bit, so that a quarter turn stays lossless.
    loses = (offset.abs() + reach - room).amax(1) > 1e-3
    fitting = between(eye_like(matrix[:, :2, :2]) * zoom[..., None], source, target)
    return torch.where(loses[:, None, None], multiply(fitting, matrix), matrix)

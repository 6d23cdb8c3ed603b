"""Separates an isolated object from its plain background, and measures its moments.

A camera's background may be unevenly lit and have other objects at its edge;
:func:`clean_background` corrects both.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import max_pool2d, pad

from affinet.geometry.matrices import entries, inverse2, matrix2, multiply

# These are shares of the peak contrast. Ringing and JPEG noise lie below the first.
_LOWEST_THRESHOLD, _HIGHEST_THRESHOLD = 0.12, 0.6
_NOISE_MARGIN = 6
_OUTLIER_FROM, _OUTLIER_TO = 4.0, 5.0


class Foreground(NamedTuple):
    mass: Tensor
    """``(B, 1, H, W)`` in [0, 1], exactly 0 on the background, whether it is light or dark."""
    contrast: Tensor
    """``(B, 1, 1, 1)``: the largest distance from the background; 1 for a blank image."""
    clarity: Tensor
    """``(B,)``: 1 if the foreground is well above the background's noise, 0 for a blank image."""


def _border(images: Tensor) -> Tensor:
    return torch.cat([images[:, :, 0], images[:, :, -1], images[..., 0], images[..., -1]], -1)


def median(values: Tensor) -> Tensor:
    # ONNX has a sort but no median.
    return values.sort(-1).values[..., (values.shape[-1] - 1) // 2]


def background_of(images: Tensor) -> Tensor:
    """Return the median colour of each image's border, ``(B, C)``."""
    return median(_border(images))


def border_contrast(image: Tensor, share: float) -> float:
    """Return a quantile of a ``(C, H, W)`` image's border contrast, relative to its peak."""
    difference = (image[None] - background_of(image[None])[..., None, None]).abs().mean(1, True)
    return (_border(difference).quantile(share) / difference.max().clamp_min(1e-12)).item()


def are_isolated(images: Sequence[Tensor]) -> bool:
    """Return whether most of these ``(C, H, W)`` images show an object on a plain background."""
    # The border is either mostly grainy paper, or a flat colour that the object may reach into.
    plain = [border_contrast(x, 0.75) <= 0.06 or border_contrast(x, 0.55) <= 0.005 for x in images]
    return sum(plain) >= 0.7 * len(plain)


def find_foreground(images: Tensor, background: Tensor) -> Foreground:
    difference = images - background[..., None, None]
    lighter, darker = (side.relu().mean(1, keepdim=True) for side in (difference, -difference))
    light, dark = (side.amax((1, 2, 3), keepdim=True) for side in (lighter, darker))
    contrast = torch.maximum(light, dark)
    noise = _NOISE_MARGIN * median(_border(difference).abs().mean(1))[:, None, None, None]
    # Blank paper has grain, which is faint or no stronger than it is along the border.
    paper = background.abs().amax(1)[:, None, None, None]
    blank = contrast <= torch.minimum(1.5 * noise, 0.15 * paper).maximum(0.02 * paper) + 1e-12
    contrast = torch.where(blank, 1.0, contrast)
    noise = noise / contrast

    def gain(peak: Tensor) -> Tensor:
        # With a dark foreground, slightly lighter pixels are glare. The reverse holds for a light
        # one.
        return ((peak / contrast - 0.35) / 0.15).clamp(0, 1) / contrast

    threshold = noise.clamp(_LOWEST_THRESHOLD, _HIGHEST_THRESHOLD)
    mass = (gain(light) * lighter + gain(dark) * darker - threshold).relu() / (1 - threshold)
    clarity = torch.where(blank, 0.0, (2 - 2 * noise).clamp(0.05, 1.0))
    return Foreground(mass, contrast, clarity.flatten())


def _moments(mass: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    ys, xs = (torch.arange(n, dtype=mass.dtype, device=mass.device) for n in mass.shape[1:])
    columns, rows = mass.sum(1), mass.sum(2)
    total = rows.sum(1, keepdim=True).clamp_min(1e-6)
    x = (columns * xs).sum(1, keepdim=True) / total
    y = (rows * ys).sum(1, keepdim=True) / total
    dx, dy = xs - x, ys - y
    sums = (columns * dx * dx, (mass * dx[:, None]).sum(2) * dy, rows * dy * dy)
    xx, xy, yy = (terms.sum(1) / total[:, 0] for terms in sums)
    # A pixel has the variance of a unit square, which keeps a thin line's covariance invertible.
    covariance = matrix2(xx * (1 + 1e-5) + 1 / 12, xy, xy, yy * (1 + 1e-5) + 1 / 12)
    return torch.cat([x, y], 1), covariance, dx[:, None], dy[:, :, None]


def _inlier_weight(squared_deviations: Tensor) -> Tensor:
    return ((_OUTLIER_TO**2 - squared_deviations) / (_OUTLIER_TO**2 - _OUTLIER_FROM**2)).clamp(0, 1)


def foreground_moments(mass: Tensor) -> tuple[Tensor, Tensor]:
    """Return the centroid ``(B, 2)`` and covariance ``(B, 2, 2)`` of a ``(B, 1, H, W)`` mass.

    Specks many standard deviations away are left out, a rule that commutes with affine maps.
    """
    mass = mass[:, 0]
    centroid, covariance, dx, dy = _moments(mass)
    for _ in range(2):
        a, b, _, d = (entry[:, None, None] for entry in entries(inverse2(covariance)))
        squared = (a * dx * dx + d * dy * dy) + (2 * b * dy) * dx
        centroid, covariance, dx, dy = _moments(mass * _inlier_weight(squared))
    return centroid, covariance


def third_moment(mass: Tensor, centroid: Tensor, linear: Tensor) -> Tensor:
    """Return the foreground's mean of ``|z|² z``, ``(B, 2)``, for ``z = linear @ (x - centroid)``.

    Distant specks are ignored, as in :func:`foreground_moments`, if ``linear`` gives ``z`` a
    standard deviation near 1.
    """
    ys, xs = (torch.arange(n, dtype=mass.dtype, device=mass.device) for n in mass.shape[2:])
    dx, dy = (xs - centroid[:, :1])[:, None], (ys - centroid[:, 1:])[:, :, None]
    a, b, c, d = (entry[:, None, None] for entry in entries(linear))
    x, y = a * dx + b * dy, c * dx + d * dy
    squared = x * x + y * y
    weight = mass[:, 0] * _inlier_weight(squared) * squared
    sums = torch.stack([(weight * x).sum((1, 2)), (weight * y).sum((1, 2))], 1)
    return sums / mass.sum((2, 3)).clamp_min(1e-6)


# Smaller images are cropped tightly around their object, so they are not cleaned.
SMALLEST_SIDE = 64
_GRID, _CELLS = 24, 64
_BLACK = 0.05
_FITS = 6
# Powers of y and x: a quadratic, and the even quartic that a vignette adds.
_TERMS = (0, 0), (0, 1), (1, 0), (0, 2), (1, 1), (2, 0), (0, 4), (2, 2), (4, 0)
_OUTER = [
    i for i in range(_GRID**2) if not 1 < min(divmod(i, _GRID)) <= max(divmod(i, _GRID)) < _GRID - 2
]


def _subsample(images: Tensor, side: int) -> Tensor:
    """Subsample to ``(B, C, side, side)``, at even steps from edge to edge."""
    for dim in 2, 3:
        steps = torch.arange(side, device=images.device) / (side - 1)
        images = images.index_select(dim, (steps * (images.shape[dim] - 1)).round().long())
    return images


def _powers(side: int, like: Tensor) -> Tensor:
    """Return ``(side, 5)``: coordinates from -1 to 1, raised to the powers 0 to 4."""
    places = torch.arange(side, dtype=like.dtype, device=like.device) + 0.0
    places = (2 * places - (side - 1)) / places[-1].clamp_min(1)
    return torch.stack([torch.ones_like(places), *(places**power for power in range(1, 5))], 1)


def _solve(matrix: Tensor, wanted: Tensor) -> Tensor:
    """Solve positive definite systems by Gauss-Jordan elimination, since ONNX has no solver."""
    size = len(_TERMS)
    both, identity = torch.cat([matrix, wanted], 2), torch.eye(size).to(matrix)
    for place in range(size):
        row = both[:, place : place + 1]
        both = (
            both
            - (both[..., place : place + 1] - identity[:, place : place + 1])
            * row
            / row[..., place : place + 1]
        )
    return both[..., size:]


def estimate_background(images: Tensor) -> Tensor:
    """Estimate what ``(B, C, H, W)`` images would show without any objects on their background.

    A polynomial starts from the colours near the edges and is refitted with robust weights. It
    models a gradient and a vignette, and ignores the object and a conveyor's rail.
    """
    seen = _subsample(images, _GRID).flatten(2).transpose(1, 2)
    powers = _powers(_GRID, images)
    basis = torch.stack([(powers[:, y, None] * powers[:, x]).flatten() for y, x in _TERMS], 1)
    prior = 0.4 + (torch.maximum(powers[:, 2, None], powers[:, 2]).flatten() > 0.8).to(images.dtype)
    identity = torch.eye(len(_TERMS)).to(images)
    quartic = identity * images.new_tensor([sum(term) > 2 for term in _TERMS])
    fitted = median(seen[:, _OUTER].transpose(1, 2))[:, None]
    for fit in range(_FITS):
        residuals = (seen - fitted).abs().mean(2)
        typical = median(residuals[:, _OUTER])[:, None] + 1e-3
        weights = prior / (1 + (residuals / (2 * typical)).square()).square()
        weighted = (weights[..., None] * basis).transpose(1, 2)
        # The quartic terms could fit a rail, so they are held back until the rail has a low weight.
        ridge = quartic * (5 if fit < 3 else 2e-3) + 1e-5 * identity
        # These equations are too ill-conditioned for TF32.
        terms = _solve(multiply(weighted, basis) + ridge, multiply(weighted, seen))
        fitted = multiply(basis, terms)
    down, across = _powers(images.shape[2], images), _powers(images.shape[3], images)
    down, across = down[:, [y for y, _ in _TERMS]], across[:, [x for _, x in _TERMS]]
    return (down * terms.transpose(1, 2)[:, :, None]) @ across.transpose(0, 1)


def _edge_objects(distance: Tensor) -> Tensor:
    """Return a mask of the objects that enter from the edge, if another object is clear of it.

    Args:
        distance: ``(B, 1, n, n)``, the distance from the background.
    """
    inner = pad(torch.ones_like(distance[..., 2:, 2:]), [1] * 4)
    border = torch.cat(
        [distance[..., 0], distance[..., -1], distance[:, :, 0], distance[:, :, -1]], 2
    )
    peak = distance.amax((2, 3), keepdim=True)
    foreground = (distance > torch.maximum(4 * median(border)[..., None, None], 0.1 * peak)).to(
        distance
    )
    cells = max_pool2d(foreground, 2)
    touching = cells * max_pool2d(1 - inner, 2)
    for _ in range(_CELLS // 3):
        touching = max_pool2d(touching, 3, 1, 1) * cells

    def share(values: Tensor) -> Tensor:
        return values.mean((2, 3), keepdim=True)

    distances = _powers(_CELLS, distance)[:, 1].abs()
    outwards = share(touching * torch.maximum(distances[:, None], distances))
    free, area = share(cells - touching), share(touching)
    # An object that fills the image also touches the edge, but most of it lies further in.
    apart = (outwards > 0.72 * area) & (area < 0.35) & (free > (0.1 * area).clamp_min(0.005))
    return max_pool2d(touching, 3, 1, 1) * apart * (1 - cells + touching)


def clean_background(images: Tensor) -> Tensor:
    """Even out the lighting of ``(B, C, H, W)``, and remove rails and partly visible objects."""
    if min(map(int, images.shape[2:])) < SMALLEST_SIDE:
        return images
    light = estimate_background(images.detach()).clamp_min(-_BLACK / 2) + _BLACK
    level = _subsample(light, 3)[..., 1:2, 1:2]
    difference = (images + _BLACK) * (level / light) - level
    intruders = _edge_objects(
        _subsample(difference.detach(), 2 * _CELLS).abs().mean(1, keepdim=True)
    )
    for dim in 2, 3:
        places = torch.arange(images.shape[dim], device=images.device) + 0.5
        intruders = intruders.index_select(dim, (places * _CELLS / images.shape[dim]).long())
    return difference * (1 - intruders) + (level - _BLACK)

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

# Shares of the peak contrast. Under the first lie ringing and JPEG noise.
_LOWEST_THRESHOLD, _HIGHEST_THRESHOLD = 0.12, 0.6
_NOISE_MARGIN = 6
_STRAY_FROM, _STRAY_TO = 4.0, 5.0


class Foreground(NamedTuple):
    mass: Tensor
    """``(B, 1, H, W)`` in [0, 1], exactly 0 on the background, whether it is light or dark."""
    contrast: Tensor
    """``(B, 1, 1, 1)``: the largest distance from the background; 1 for a blank image."""
    clarity: Tensor
    """``(B,)``: 1 where the ink stands clear of the background's noise, 0 for a blank image."""


def _border(images: Tensor) -> Tensor:
    return torch.cat([images[:, :, 0], images[:, :, -1], images[..., 0], images[..., -1]], -1)


def median(values: Tensor) -> Tensor:
    # ONNX has a sort but no median.
    return values.sort(-1).values[..., (values.shape[-1] - 1) // 2]


def background_of(images: Tensor) -> Tensor:
    """The median colour of each image's border, ``(B, C)``."""
    return median(_border(images))


def border_contrast(image: Tensor, share: float) -> float:
    """How near the background that share of a ``(C, H, W)`` image's border is, beside its peak."""
    difference = (image[None] - background_of(image[None])[..., None, None]).abs().mean(1, True)
    return (_border(difference).quantile(share) / difference.max().clamp_min(1e-12)).item()


def are_isolated(images: Sequence[Tensor]) -> bool:
    """Whether most of these ``(C, H, W)`` images show an object on a plain background."""
    # Paper with grain along most of the border, or a flat colour that the object may reach into.
    plain = [border_contrast(x, 0.75) <= 0.06 or border_contrast(x, 0.55) <= 0.005 for x in images]
    return sum(plain) >= 0.7 * len(plain)


def find_foreground(images: Tensor, background: Tensor) -> Foreground:
    difference = images - background[..., None, None]
    lighter, darker = (side.relu().mean(1, keepdim=True) for side in (difference, -difference))
    light, dark = (side.amax((1, 2, 3), keepdim=True) for side in (lighter, darker))
    contrast = torch.maximum(light, dark)
    noise = _NOISE_MARGIN * median(_border(difference).abs().mean(1))[:, None, None, None]
    # Bare paper has grain: faint, or no stronger anywhere than it is along the border.
    paper = background.abs().amax(1)[:, None, None, None]
    blank = contrast <= torch.minimum(1.5 * noise, 0.15 * paper).maximum(0.02 * paper) + 1e-12
    contrast = torch.where(blank, 1.0, contrast)
    noise = noise / contrast

    def gain(peak: Tensor) -> Tensor:
        # Beside dark ink, what is a little lighter than the paper is glare; and the reverse.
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
    # A pixel is a square, not a point, which also keeps a hairline's covariance invertible.
    covariance = matrix2(xx * (1 + 1e-5) + 1 / 12, xy, xy, yy * (1 + 1e-5) + 1 / 12)
    return torch.cat([x, y], 1), covariance, dx[:, None], dy[:, :, None]


def _nearness(squared_deviations: Tensor) -> Tensor:
    return ((_STRAY_TO**2 - squared_deviations) / (_STRAY_TO**2 - _STRAY_FROM**2)).clamp(0, 1)


def foreground_moments(mass: Tensor) -> tuple[Tensor, Tensor]:
    """The centroid ``(B, 2)`` and covariance ``(B, 2, 2)`` of ``(B, 1, H, W)`` ink.

    Specks many standard deviations away are left out, a rule that commutes with affine maps.
    """
    mass = mass[:, 0]
    centroid, covariance, dx, dy = _moments(mass)
    for _ in range(2):
        a, b, _, d = (entry[:, None, None] for entry in entries(inverse2(covariance)))
        squared = (a * dx * dx + d * dy * dy) + (2 * b * dy) * dx
        centroid, covariance, dx, dy = _moments(mass * _nearness(squared))
    return centroid, covariance


def third_moment(mass: Tensor, centroid: Tensor, linear: Tensor) -> Tensor:
    """The ink's mean of ``|z|² z``, ``(B, 2)``, where ``z = linear @ (place - centroid)``.

    Far specks fade out, as in :func:`ink_moments`, if ``linear`` gives ``z`` a deviation near 1.
    """
    ys, xs = (torch.arange(n, dtype=mass.dtype, device=mass.device) for n in mass.shape[2:])
    dx, dy = (xs - centroid[:, :1])[:, None], (ys - centroid[:, 1:])[:, :, None]
    a, b, c, d = (entry[:, None, None] for entry in entries(linear))
    x, y = a * dx + b * dy, c * dx + d * dy
    squared = x * x + y * y
    weight = mass[:, 0] * _nearness(squared) * squared
    sums = torch.stack([(weight * x).sum((1, 2)), (weight * y).sum((1, 2))], 1)
    return sums / mass.sum((2, 3)).clamp_min(1e-6)


SMALLEST_SIDE = 64  # Smaller images are cut close around their object, and are left as they are.
_GRID, _CELLS = 24, 64
_BLACK = 0.05
_FITS = 6
# Powers of y and x: a quadratic, and the even quartic that a vignette adds.
_TERMS = (0, 0), (0, 1), (1, 0), (0, 2), (1, 1), (2, 0), (0, 4), (2, 2), (4, 0)
_OUTER = [
    i for i in range(_GRID**2) if not 1 < min(divmod(i, _GRID)) <= max(divmod(i, _GRID)) < _GRID - 2
]


def _sampled(images: Tensor, side: int) -> Tensor:
    """``(B, C, side, side)``: pixels at even steps from edge to edge."""
    for dim in 2, 3:
        steps = torch.arange(side, device=images.device) / (side - 1)
        images = images.index_select(dim, (steps * (images.shape[dim] - 1)).round().long())
    return images


def _powers(side: int, like: Tensor) -> Tensor:
    """``(side, 5)``: a place from -1 to 1, to the powers 0 to 4."""
    places = torch.arange(side, dtype=like.dtype, device=like.device) + 0.0
    places = (2 * places - (side - 1)) / places[-1].clamp_min(1)
    return torch.stack([torch.ones_like(places), *(places**power for power in range(1, 5))], 1)


def _solved(matrix: Tensor, wanted: Tensor) -> Tensor:
    """Gauss-Jordan elimination of positive definite matrices, since ONNX has no solver."""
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
    """What ``(B, C, H, W)`` images would show with nothing on their background.

    It is a polynomial that starts from the colours near the edges, and is refitted to whatever
    lies near it. That holds a gradient and a vignette, and leaves out the object and a rail.
    """
    seen = _sampled(images, _GRID).flatten(2).transpose(1, 2)
    powers = _powers(_GRID, images)
    basis = torch.stack([(powers[:, y, None] * powers[:, x]).flatten() for y, x in _TERMS], 1)
    say = 0.4 + (torch.maximum(powers[:, 2, None], powers[:, 2]).flatten() > 0.8).to(images.dtype)
    identity = torch.eye(len(_TERMS)).to(images)
    quartic = identity * images.new_tensor([sum(term) > 2 for term in _TERMS])
    fitted = median(seen[:, _OUTER].transpose(1, 2))[:, None]
    for fit in range(_FITS):
        misses = (seen - fitted).abs().mean(2)
        typical = median(misses[:, _OUTER])[:, None] + 1e-3
        weights = say / (1 + (misses / (2 * typical)).square()).square()
        weighted = (weights[..., None] * basis).transpose(1, 2)
        # The quartic terms could follow a rail, so they wait until that has lost its weight.
        ridge = quartic * (5 if fit < 3 else 2e-3) + 1e-5 * identity
        # These equations are too ill-conditioned for TF32.
        terms = _solved(multiply(weighted, basis) + ridge, multiply(weighted, seen))
        fitted = multiply(basis, terms)
    down, across = _powers(images.shape[2], images), _powers(images.shape[3], images)
    down, across = down[:, [y for y, _ in _TERMS]], across[:, [x for _, x in _TERMS]]
    return (down * terms.transpose(1, 2)[:, :, None]) @ across.transpose(0, 1)


def _at_the_edge(departure: Tensor) -> Tensor:
    """1 on things that come in from the edge, where there is an object clear of it too.

    Args:
        departure: ``(B, 1, n, n)``, the distance from the background.
    """
    inner = pad(torch.ones_like(departure[..., 2:, 2:]), [1] * 4)
    border = torch.cat(
        [departure[..., 0], departure[..., -1], departure[:, :, 0], departure[:, :, -1]], 2
    )
    peak = departure.amax((2, 3), keepdim=True)
    ink = (departure > torch.maximum(4 * median(border)[..., None, None], 0.1 * peak)).to(departure)
    cells = max_pool2d(ink, 2)
    touching = cells * max_pool2d(1 - inner, 2)
    for _ in range(_CELLS // 3):
        touching = max_pool2d(touching, 3, 1, 1) * cells

    def share(values: Tensor) -> Tensor:
        return values.mean((2, 3), keepdim=True)

    distances = _powers(_CELLS, departure)[:, 1].abs()
    outwards = share(touching * torch.maximum(distances[:, None], distances))
    free, area = share(cells - touching), share(touching)
    # An object that fills the frame touches its edge too, but does not keep to it.
    apart = (outwards > 0.72 * area) & (area < 0.35) & (free > (0.1 * area).clamp_min(0.005))
    return max_pool2d(touching, 3, 1, 1) * apart * (1 - cells + touching)


def clean_background(images: Tensor) -> Tensor:
    """``(B, C, H, W)`` under even light, and without rails or objects that are half in view."""
    if min(map(int, images.shape[2:])) < SMALLEST_SIDE:
        return images
    light = estimate_background(images.detach()).clamp_min(-_BLACK / 2) + _BLACK
    level = _sampled(light, 3)[..., 1:2, 1:2]
    difference = (images + _BLACK) * (level / light) - level
    strays = _at_the_edge(_sampled(difference.detach(), 2 * _CELLS).abs().mean(1, keepdim=True))
    for dim in 2, 3:
        places = torch.arange(images.shape[dim], device=images.device) + 0.5
        strays = strays.index_select(dim, (places * _CELLS / images.shape[dim]).long())
    return difference * (1 - strays) + (level - _BLACK)

"""Telling an isolated object from its background, and measuring its moments."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from affinet.geometry.matrices import entries, inverse2, matrix2

# Shares of the peak contrast. Under the first lie ringing and JPEG noise.
_LOWEST_THRESHOLD, _HIGHEST_THRESHOLD = 0.12, 0.6
_NOISE_MARGIN = 6
_STRAY_FROM, _STRAY_TO = 4.0, 5.0


class Ink(NamedTuple):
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


def find_ink(images: Tensor, background: Tensor) -> Ink:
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
    return Ink(mass, contrast, clarity.flatten())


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


def ink_moments(mass: Tensor) -> tuple[Tensor, Tensor]:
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

"""Augmentation that moves no pixel, for light objects on black."""

import torch
from torch import Tensor
from torch.nn.functional import interpolate

from affinet.geometry.foreground import foreground_moments

_PIXELS_A_KNOT = 7
_DIGIT_VARIANCE = 50.0  # In px², of a full-size MNIST digit, summed over both axes.


def softened(images: Tensor, weight: Tensor) -> Tensor:
    """Each pixel takes this share of each neighbour. It wraps round the edges."""
    for axis in (2, 3):
        images = images + weight * (images.roll(1, axis) + images.roll(-1, axis) - 2 * images)
    return images


def shaded(images: Tensor, strength: float) -> Tensor:
    """Vary the gamma, light the object unevenly, and blur it in proportion to its size.

    Uneven light shifts the ink's moments, so a network behind them meets slightly different frames.
    """
    count, device = len(images), images.device

    def uniform() -> Tensor:
        return torch.rand(count, 1, 1, 1, device=device)

    images = images ** (0.6 * strength * (2 * uniform() - 1)).exp()
    knots = [side // _PIXELS_A_KNOT for side in images.shape[2:]]
    light = interpolate(
        torch.randn(count, 1, *knots, device=device), images.shape[2:], mode="bicubic"
    )
    images = images * (0.35 * strength * light).exp()
    covariance = foreground_moments(images)[1]
    size = ((covariance[:, 0, 0] + covariance[:, 1, 1]) / _DIGIT_VARIANCE).clamp_max(1)
    for _ in range(2):
        weight = 0.3 * strength * size[:, None, None, None] * (1.6 * uniform() - 0.6).relu()
        images = softened(images, weight)
    return images

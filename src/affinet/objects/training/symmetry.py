"""Noticing that the user's objects look the same after a part of a turn."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import avg_pool2d

from affinet.geometry.devices import sample_border
from affinet.geometry.foreground import background_of, find_foreground, foreground_moments
from affinet.geometry.warp import centre_of

_IMAGES, _HIGHEST, _STEPS, _RINGS = 15, 24, 360, 40
_ALIKE = 0.12  # Of the difference that a turn half as large makes.


def _rings(image: Tensor, isolated: bool) -> Tensor:
    """``(C, rings, steps)``, about the object's centroid or else the picture's middle."""
    centre, radius = centre_of(image.shape[1:], image), min(image.shape[1:]) / 2
    if isolated:
        (centre,), (covariance,) = foreground_moments(
            find_foreground(image[None], background_of(image[None])).mass
        )
        radius = 2 * float(covariance.trace().sqrt())
    angles, radii = torch.arange(_STEPS) * (math.tau / _STEPS), torch.linspace(0.1, 1, _RINGS)
    points = centre + radius * radii[:, None, None] * torch.stack([angles.cos(), angles.sin()], 1)
    grid = (2 * points + 1) / points.new_tensor(image.shape[:0:-1]) - 1
    soft = avg_pool2d(image[None], 3, 1, 1, count_include_pad=False)
    return sample_border(soft, grid[None])[0]


def symmetry_of(images: Sequence[Tensor], isolated: bool) -> int:
    """The most turns, up to 24, under which most of the ``(C, H, W)`` images stay the same."""
    orders, frequencies = torch.arange(2, _HIGHEST + 1), torch.arange(_STEPS // 2 + 1)
    phases = math.tau * frequencies[:, None] / orders
    found = []
    for image in images[:_IMAGES]:
        power = torch.fft.rfft(_rings(image, isolated)).abs().square().sum((0, 1))
        whole, half = (power @ (1 - (share * phases).cos()) for share in (1, 0.5))
        found.append(whole < _ALIKE * half)
    return int(max(orders[torch.stack(found).float().mean(0) > 0.7], default=1))

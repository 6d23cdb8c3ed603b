"""Warped digits, placed so that their position does not give their pose away.

MNIST centres its ink on pixel 14.0 and the published warps turn about 13.5, so there the centroid
alone tells the angle to within 90 degrees. The leak-free and wide protocols centre the ink first,
then shift it at random.
"""

from dataclasses import dataclass

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from affinet.geometry.matrices import apply, invert_affine
from affinet.geometry.poses import PoseRanges
from affinet.geometry.warp import between, centre_of, warp


@dataclass(frozen=True)
class Protocol:
    ranges: PoseRanges
    canvas: int
    jitter: float = 1.5
    """Largest shift on each axis before the warp, in pixels."""


LEAK_FREE = Protocol(PoseRanges(), canvas=56)
WIDE = Protocol(PoseRanges(scale=(0.7, 2.0), shear=40.0), canvas=112)


def centroids_of(images: Tensor) -> Tensor:
    ys, xs = (torch.arange(float(n)) for n in images.shape[2:])
    moments = torch.stack([(images * xs).sum((1, 2, 3)), (images * ys[:, None]).sum((1, 2, 3))], 1)
    return moments / images.sum((1, 2, 3)).clamp_min(1e-6)[:, None]


def pillow_bicubic(digits: Tensor, matrix: Tensor, side: int) -> Tensor:
    """An independent resampler, from and to uint8 ``(B, 1, H, W)``."""
    inverse = invert_affine(matrix.double())[:, :2].clone()
    # Pillow counts from pixel corners.
    inverse[:, :, 2] += 0.5 - 0.5 * inverse[:, :, :2].sum(2)
    warped = np.empty((len(digits), 1, side, side), np.uint8)
    for digit, row, out in zip(digits.numpy(), inverse.flatten(1).tolist(), warped, strict=True):
        picture = Image.fromarray(digit[0]).transform(
            (side, side), Image.Transform.AFFINE, row, Image.Resampling.BICUBIC
        )
        out[0] = np.asarray(picture)
    return torch.from_numpy(warped)


def warp_digits(
    digits: Tensor,
    protocol: Protocol = LEAK_FREE,
    generator: torch.Generator | None = None,
    *,
    pillow: bool = False,
    off_centre: int = 0,
) -> tuple[Tensor, Tensor]:
    """Warp uint8 ``(B, 1, H, W)`` digits; return float images and the ``(B, 3, 3)`` matrices.

    Args:
        pillow: Resample with Pillow's bicubic filter, not bilinearly.
        off_centre: Also shift by up to this many pixels after the warp, on a wider canvas.
    """
    images = digits / 255
    linear = protocol.ranges.sample(len(images), generator=generator)
    before, after = 2 * torch.rand(2, len(images), 2, generator=generator) - 1
    side = protocol.canvas + 2 * off_centre
    target = centre_of((side, side), images) + apply(linear, protocol.jitter * before)
    matrix = between(linear, centroids_of(images), target + off_centre * after)
    if pillow:
        return pillow_bicubic(images.mul(255).round().byte(), matrix, side) / 255, matrix
    return warp(images, matrix, (side, side), antialias=False), matrix

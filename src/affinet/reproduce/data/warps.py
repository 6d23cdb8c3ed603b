"""The warps of the published protocols, and the control that removes only their leak."""

import torch
from torch import Tensor

from affinet.data.protocols import centroids_of
from affinet.geometry.poses import PoseRanges
from affinet.geometry.warp import between, centre_of, warp

PUBLISHED = {
    "mild": PoseRanges(angle=10.0, scale=(0.9, 1.1), shear=5.0),
    "gl2": PoseRanges(angle=180.0, scale=(0.8, 1.2), shear=10.0),
    "rs": PoseRanges(angle=180.0, scale=(0.8, 1.2), shear=0.0),
    "scale": PoseRanges(angle=0.0, scale=(0.8, 1.6), shear=0.0),
}
"""The ranges of Li et al., ICLR 2025, for `random_affine`."""


def random_affine(
    images: Tensor,
    ranges: PoseRanges,
    generator: torch.Generator | None = None,
    mode: str = "nearest",
) -> tuple[Tensor, Tensor]:
    """Warp float ``(B, C, H, W)`` images as torchvision's RandomAffine does, each by its own pose.

    The warp is about the image centre, the size is unchanged, and the fill is 0.

    Returns:
        The images, and the ``(B, 2, 2)`` linear maps.
    """
    if images.ndim != 4 or not images.is_floating_point():
        raise ValueError(
            f"images must be float (B, C, H, W), got {images.dtype} {tuple(images.shape)}"
        )
    if ranges.shift:
        raise ValueError(f"the published protocols do not shift, but shift is {ranges.shift}")
    drawn_on = None if generator is None else generator.device
    linear = ranges.sample(len(images), generator=generator, device=drawn_on).to(images.device)
    size = images.shape[2:]
    middle = centre_of(size, linear)
    return warp(images, between(linear, middle, middle), size, mode=mode, antialias=False), linear


def warp_about_ink(
    images: Tensor, ranges: PoseRanges, generator: torch.Generator | None = None
) -> tuple[Tensor, Tensor]:
    """Warp like :func:`random_affine`, but centre the centroid, which removes only the leak."""
    linear, size = ranges.sample(len(images), generator=generator), images.shape[2:]
    matrix = between(linear, centroids_of(images), centre_of(size, linear))
    return warp(images, matrix, size, mode="nearest", antialias=False), linear

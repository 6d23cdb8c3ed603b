"""Oblique maps between oblong grids, and smooth images that are known everywhere."""

import torch

from affinet.geometry.groups import Group
from affinet.geometry.transform import Transform
from affinet.geometry.warp import between, centre_of


def oblique(count=3, input_size=(40, 56), output_size=(48, 36), zoom=1.0, mirrors=False, seed=0):
    generator = torch.Generator().manual_seed(seed)
    linear = Group("affine", mirrors).sample(count, generator=generator, dtype=torch.float64)
    shift = torch.rand(count, 2, generator=generator, dtype=torch.float64)
    source, target = centre_of(input_size, linear), centre_of(output_size, linear)
    return Transform(between(zoom * linear, source, target + shift), input_size, output_size)


def pixel_positions(size):
    """``(2, H, W)``: each pixel's own x and y."""
    y, x = torch.meshgrid(*(torch.arange(n, dtype=torch.float64) for n in size), indexing="ij")
    return torch.stack([x, y])


def blob(size, centre, sigma=3.0):
    offsets = pixel_positions(size) - torch.as_tensor(centre)[:, None, None]
    return (-offsets.square().sum(0) / (2 * sigma**2)).exp()


def centroid(image):
    return (pixel_positions(image.shape[-2:]) * image).sum((-2, -1)) / image.sum()

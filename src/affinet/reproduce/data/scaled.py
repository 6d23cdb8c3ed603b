"""Scale-MNIST, RS-MNIST and their Fashion-MNIST versions, as in Li et al., CVPR 2024.

The seed alone fixes each image's position and warp, so smaller splits are prefixes of larger ones.
"""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import interpolate

from affinet.data.idx import Labelled, find_idx, read_mnist
from affinet.data.protocols import pillow_bicubic
from affinet.geometry.poses import PoseRanges
from affinet.geometry.warp import between, centre_of

Sizes = tuple[int, int, int]
SCALE_SIZES = (10_000, 2_000, 50_000)
ROTATION_SCALE_SIZES = (5_000, 2_000, 50_000)


class Splits(NamedTuple):
    train: Labelled
    validation: Labelled
    test: Labelled


def _pool(folder: Path, sizes: Sizes) -> Labelled:
    """Return the folder's training and test images together."""
    if len(sizes) != 3 or min(sizes) < 0:
        raise ValueError(f"sizes must be counts of (train, validation, test), got {sizes}")
    parts = ("all-train", "test") if find_idx(folder, "train-images") else ("test",)
    images, labels = zip(*(read_mnist(folder, part) for part in parts), strict=True)
    if (count := sum(map(len, labels))) < sum(sizes):
        raise ValueError(
            f"splits of {sizes} need {sum(sizes):,} images, but {folder} has {count:,}"
        )
    return torch.cat(images), torch.cat(labels)


def _split(order: Tensor, sizes: Sizes, usual: Sizes, make: Callable[[Tensor], Labelled]) -> Splits:
    train, validation, test = sizes
    start = max(train, min(usual[0], len(order) - test - validation))
    rows = order[:train], order[start : start + validation], order.flip(0)[:test]
    return Splits(*map(make, rows))


def _stratified_order(labels: Tensor, generator: torch.Generator) -> Tensor:
    """Return a permutation in which every run of images has the overall class proportions."""
    places = torch.rand(len(labels), generator=generator, dtype=torch.float64)
    for label in labels.unique():
        members = labels == label
        count = int(members.sum())
        places[members] = (places[members] + torch.randperm(count, generator=generator)) / count
    return places.argsort()


def shrink(images: Tensor, sides: Tensor) -> Tensor:
    """Resize uint8 images to their ``sides``, corners aligned, and paste them on black."""
    shrunk = torch.zeros_like(images)
    for side in sides.unique().tolist():
        rows, start = sides == side, (images.shape[-1] - side) // 2
        small = interpolate(images[rows].float(), side, mode="bilinear", align_corners=True)
        shrunk[rows, :, start : start + side, start : start + side] = small.round().byte()
    return shrunk


def scale_set(folder: Path, seed: int, smallest: float = 0.3, sizes: Sizes = SCALE_SIZES) -> Splits:
    """Scale images by U[smallest, 1] on their 28 x 28 canvas, as SS-CNN's generator does.

    That generator keeps floats; these are rounded to 8 bits.
    """
    if not 0.05 <= smallest <= 1:
        raise ValueError(f"smallest must be a scale from 0.05 to 1, got {smallest}")
    images, labels = _pool(folder, sizes)
    generator = torch.Generator().manual_seed(seed)
    order = torch.randperm(len(labels), generator=generator)
    scales = smallest + (1 - smallest) * torch.rand(len(labels), generator=generator)
    sides = (images.shape[-1] * scales).round().long()
    return _split(
        order, sizes, SCALE_SIZES, lambda rows: (shrink(images[rows], sides[rows]), labels[rows])
    )


def rotation_scale_set(
    folder: Path,
    seed: int,
    sizes: Sizes = ROTATION_SCALE_SIZES,
    enlarge: bool = True,
    *,
    warp_last: bool = False,
) -> Splits:
    """Rotate images by any angle and scale them by U[0.3, 1], as RST-CNN's generator does.

    Args:
        enlarge: Repeat each pixel 2 x 2 times, to 56 x 56.
        warp_last: Instead, enlarge bilinearly before the warp. This departs from the paper's text,
            and small digits keep far more detail.
    """
    images, labels = _pool(folder, sizes)
    generator = torch.Generator().manual_seed(seed)
    order = _stratified_order(labels, generator)
    linear = PoseRanges(scale=(0.3, 1.0), shear=0.0).sample(len(labels), generator=generator)
    side = images.shape[-1] * (2 if warp_last else 1)
    middle = centre_of((side, side), linear)

    def make(rows: Tensor) -> Labelled:
        matrix = between(linear[rows], middle, middle)
        upright = interpolate(images[rows], side, mode="bilinear") if warp_last else images[rows]
        warped = pillow_bicubic(upright, matrix, side)
        if enlarge and not warp_last:
            warped = warped[:, :, :, None, :, None].expand(-1, -1, -1, 2, -1, 2)
            warped = warped.flatten(4, 5).flatten(2, 3)
        return warped, labels[rows]

    return _split(order, sizes, ROTATION_SCALE_SIZES, make)

"""Finds the part on a reference's plain background, and the mix of colours that shows it."""

import cv2
import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import max_pool2d

from affinet.geometry.foreground import estimate_background
from affinet.parts.placements import Array
from affinet.parts.pyramid import blurred, normalised

_COARSE_SIDE = 160
_SMALL_SIDE, _SPOT = 96, 24  # In so small an image, so small a spot is only a detail of the part.
_MANY_PIECES = 12  # As on a form or a slide, where the small ones are no dust.


def _rim_of(image: Array) -> Array:
    return np.concatenate([image[0], image[-1], image[:, 0], image[:, -1]])


def _departure(image: Tensor) -> tuple[Array, float]:
    """How far each pixel is from the smooth background, and the most that is still background.

    Both are shares of the image's range.
    """
    image = torch.from_numpy(normalised(image.numpy()))
    planes = (image - estimate_background(image[None])[0]).numpy()
    distance = np.max([np.abs(blurred(plane, 0.8)) for plane in planes], 0)
    return distance, 0.03 + 4 * float(np.median(_rim_of(distance)))


def is_plain_around(image: Tensor, mask: Array) -> bool:
    """Whether the part's outline has nothing but a plain background beside it."""
    distance, noise = _departure(image)
    near = blurred(mask.astype(np.float32), 3.0)
    beside = distance[(near > 0.02) & (near < 0.2)]
    return len(beside) > 0 and float((beside < min(2 * noise, 0.15)).mean()) > 0.75


def find_part(image: Tensor) -> Array | None:
    """The ``(H, W)`` mask of what lies on the plain background of ``(C, H, W)``.

    It is None if the image was cut from a picture, so that all of it is the part. Things along the
    edge, such as a rail, are left out, and so are specks beside the part.
    """
    distance, noise = _departure(image)
    if (_rim_of(distance) < noise).mean() < 0.5 or noise > 0.3 or distance.max() < 1.5 * noise:
        return None
    ink: Array = distance > max(noise, 0.3 * float(np.median(distance[distance > noise])))
    # Print crosses the background's shade.
    ink = cv2.morphologyEx(ink.view(np.uint8), cv2.MORPH_CLOSE, np.ones((5, 5)))
    step = -(-max(ink.shape) // _COARSE_SIDE)
    cells = max_pool2d(torch.from_numpy(ink)[None].float(), step, ceil_mode=True)[0].numpy()
    cells = cv2.dilate(cells, np.ones((3, 3))).astype(np.uint8)
    _, labels = cv2.connectedComponents(cells)
    attached = np.isin(labels, _rim_of(labels)) & (cells > 0)
    free = (cells > 0) & ~attached
    if attached.sum() > 0.02 * free.sum() and not _is_a_rail(attached, free):
        # A tightly cropped part touches the edge too, but most of that edge has one shade.
        rim = _rim_of(normalised(image.mean(0).numpy()))
        is_cropped = (np.abs(rim - np.median(rim)) < 0.06).mean() > 0.8
        return _unless_a_detail(ink > 0) if is_cropped else None

    sizes = np.bincount(labels[free], minlength=labels.max() + 1)
    # A pale label may show only as its separate words, so large pieces all count.
    large = sizes >= 0.1 * sizes.max()
    if (sizes >= 0.02 * sizes.max()).sum() < _MANY_PIECES:
        left, top, width, height = cv2.boundingRect(large[labels].view(np.uint8))
        box = np.zeros_like(free)
        box[top : top + height, left : left + width] = True
        free &= box
    kept = free.repeat(step, 0).repeat(step, 1)[: ink.shape[0], : ink.shape[1]]
    return _unless_a_detail((ink > 0) & kept)


def _unless_a_detail(part: Array) -> Array | None:
    extent = max(cv2.boundingRect(part.view(np.uint8))[2:])
    return None if max(part.shape) <= _SMALL_SIDE and extent < _SPOT else part


def _is_a_rail(attached: Array, free: Array) -> bool:
    """Whether the things that touch the edge keep to it, and are no part of the subject."""
    rows, columns = (slice(side // 4, -(side // 4) or None) for side in free.shape)
    _, _, width, height = cv2.boundingRect(free.view(np.uint8))
    fills_the_image = width * height > 0.4 * free.size
    return free.sum() > 0.1 * attached.sum() and not (
        fills_the_image or attached[rows, columns].any()
    )


def telling_colours(image: Tensor, mask: Tensor) -> Tensor:
    """Three weights. They are equal, unless the part shows in hue and hardly in brightness."""
    even = image.new_full([3], 1 / 3)
    if len(image) != 3:
        return even
    near = cv2.dilate(mask.numpy(), np.ones((9, 9))) > 0
    covariance = image[:, torch.from_numpy(near)].cov()
    variances, axes = torch.linalg.eigh(covariance)
    if 3 * even @ covariance @ even > 0.2 * variances[-1]:
        return even
    return axes[:, -1] / axes[:, -1].abs().sum()

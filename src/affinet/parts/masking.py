"""Finding the part on a reference's plain background, and the mix of colours that shows it."""

import torch
from torch import Tensor
from torch.nn.functional import interpolate, max_pool2d

from affinet.geometry.foreground import estimate_background
from affinet.parts.patches import blurred

_COARSE_SIDE = 160


def _grown(seed: Tensor, within: Tensor) -> Tensor:
    """All of ``within`` that is connected to the seed. Both are ``(1, H, W)`` of 0 and 1."""
    while not torch.equal(grown := max_pool2d(seed, 3, 1, 1) * within, seed):
        seed = grown
    return seed


def _rim_of(like: Tensor) -> Tensor:
    rim = torch.ones_like(like)
    rim[..., 1:-1, 1:-1] = 0
    return rim


def _departure(image: Tensor) -> tuple[Tensor, float]:
    """How far each pixel is from the smooth background, and the most that is still background."""
    distance = blurred((image - estimate_background(image[None])[0])[:, None], 0.8).abs().amax(0)
    return distance, 0.02 + 4 * float(distance[_rim_of(distance) > 0].median())


def is_plain_around(image: Tensor, mask: Tensor) -> bool:
    """Whether the part's outline has nothing but a plain background beside it."""
    distance, noise = _departure(image)
    near = blurred(mask[None, None], 3.0)[0]
    beside = distance[(near > 0.02) & (near < 0.2)]
    return len(beside) > 0 and float((beside < min(2 * noise, 0.06)).float().mean()) > 0.75


def find_part(image: Tensor) -> Tensor:
    """The ``(H, W)`` mask of the largest thing on the plain background of ``(C, H, W)``.

    Things at the edge, such as a rail, count only if there is nothing else. Smaller things are
    kept if they lie within its bounding box, as the print on a pale label does.
    """
    distance, noise = _departure(image)
    if float((distance[_rim_of(distance) > 0] < noise).float().mean()) < 0.5 or noise > 0.15:
        raise ValueError(
            "the reference's background is not plain, so the part cannot be found by itself; "
            "give a mask that is white on the part, or all white if the part fills the image"
        )
    if not (distance > 1.5 * noise).any():
        raise ValueError("the reference shows nothing but a plain background")
    ink = (distance > max(noise, 0.25 * float(distance[distance > noise].median()))).float()
    ink = -max_pool2d(-max_pool2d(ink, 5, 1, 2), 5, 1, 2)  # Print crosses the background's shade.
    step = -(-max(ink.shape) // _COARSE_SIDE)
    cells = max_pool2d(max_pool2d(ink, step, ceil_mode=True), 3, 1, 1)
    free = cells - _grown(cells * _rim_of(cells), cells)
    cells = free if free.sum() > 0.1 * cells.sum() else cells

    labels = cells * torch.arange(1.0, cells.numel() + 1, device=cells.device).view_as(cells)
    labels = _grown(labels, cells).long()
    sizes = labels.flatten().bincount()
    sizes[0] = 0
    # A pale label may show only as its separate words, so large pieces all count.
    _, ys, xs = (sizes[labels] >= 0.1 * sizes.max()).nonzero().T
    box = torch.zeros_like(cells)
    box[:, ys.min() : ys.max() + 1, xs.min() : xs.max() + 1] = 1
    kept = interpolate((cells * box)[None], scale_factor=step)[0, 0]
    return ink[0] * kept[: ink.shape[1], : ink.shape[2]]


def telling_colours(image: Tensor, mask: Tensor) -> Tensor:
    """Three weights. They are equal, unless the part shows in hue and hardly in brightness."""
    even = image.new_full([3], 1 / 3)
    if len(image) != 3:
        return even
    near = max_pool2d(mask[None], 9, 1, 4)[0] > 0.5
    variances, axes = torch.linalg.eigh(image[:, near].cov())
    if 3 * even @ image[:, near].cov() @ even > 0.2 * variances[-1]:
        return even
    return axes[:, -1] / axes[:, -1].abs().sum()

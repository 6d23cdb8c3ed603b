"""A plain background as cameras see it: unevenly lit, and with other things at its edge."""

import torch
from torch import Tensor
from torch.nn.functional import max_pool2d, pad

from affinet.geometry.ink import median
from affinet.geometry.matrices import multiply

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


def lighting_of(images: Tensor) -> Tensor:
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


def cleared(images: Tensor) -> Tensor:
    """``(B, C, H, W)`` under even light, and without rails or objects that are half in view."""
    if min(map(int, images.shape[2:])) < SMALLEST_SIDE:
        return images
    light = lighting_of(images.detach()).clamp_min(-_BLACK / 2) + _BLACK
    level = _sampled(light, 3)[..., 1:2, 1:2]
    difference = (images + _BLACK) * (level / light) - level
    strays = _at_the_edge(_sampled(difference.detach(), 2 * _CELLS).abs().mean(1, keepdim=True))
    for dim in 2, 3:
        places = torch.arange(images.shape[dim], device=images.device) + 0.5
        strays = strays.index_select(dim, (places * _CELLS / images.shape[dim]).long())
    return difference * (1 - strays) + (level - _BLACK)

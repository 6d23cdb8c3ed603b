"""Represents the reference image as small patches on its edges, and fits them to a frame.

Fitting takes Gauss-Newton steps on an image pyramid. Each patch is compared up to its own gain and
offset, so shadows and uneven lighting do no harm. Occluded patches get zero weight.

A placement is a ``(3, 3)`` matrix from the part's coordinates, in which it lies in the unit disc,
to a frame's pixels. Coordinates never pass through ``@``, which may run in TF32; grey levels and
weights may.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import avg_pool2d, conv2d, interpolate, max_pool2d, pad

from affinet.geometry.devices import sample_border
from affinet.geometry.groups import Group
from affinet.geometry.matrices import apply, multiply

_SIDE, _SIGMA = 7, 2.4
_LIGHTING_TERMS = (
    3  # Lighting may add three terms to a patch: an offset, and a slope along each axis.
)
_FAINTEST = 0.12  # Edges weaker than this share of the part's strong edges get no patch.
_MOST_BOOST = 10
_DAMPING = 5e-4
_SETTLED = 0.005  # Refinement stops at a step of this many pixels of the pyramid level.


class Patches(NamedTuple):
    """``N`` patches of ``n`` pixels, at one level of the pyramid.

    Attributes:
        points: ``(3, N * n)``, in the part's coordinates.
        window: ``(N, n)`` weights that add up to 1.
        filters: ``(N, n, 4 + D)``. They give a patch's lighting, its correlation with the
            reference, and that with the reference's derivative along each of the ``D`` motions.
        curvature: ``(N, D * D)``, the Gauss-Newton Hessian of its squared error in those motions.
        on_outline: ``(N,)``. A patch on the outline is inverted if the background's contrast with
            the part has the opposite sign.
        motions: ``(D, 9)``, the group's generators.
    """

    points: Tensor
    window: Tensor
    filters: Tensor
    curvature: Tensor
    on_outline: Tensor
    motions: Tensor

    def only(self, chosen: Tensor) -> "Patches":
        points = self.points.unflatten(1, self.window.shape)[:, chosen].flatten(1)
        return Patches._make([points, *(part[chosen] for part in self[1:-1]), self.motions])


def _motions(group: Group, like: Tensor) -> Tensor:
    rows = [[0, 0, 1, 0, 0, 0], [0, 0, 0, 0, 0, 1], [0, -1, 0, 1, 0, 0]]
    rows += [[1, 0, 0, 0, 1, 0]] * group.scales
    rows += [[1, 0, 0, 0, -1, 0], [0, 1, 0, 1, 0, 0]] * group.shears
    return pad(like.new_tensor(rows), [0, 3])


def _centres(strength: Tensor, most: int) -> Tensor:
    """Return (y, x) of the strongest pixel per cell, on the finest grid that gives <= ``most``."""
    strong = strength[strength > 0]
    strength = strength * (strength > _FAINTEST * strong.sort().values[int(0.9 * len(strong))])
    cell = max(2, int(math.sqrt(int(strength.count_nonzero()) / most) / 1.2))
    while True:
        peaks, places = max_pool2d(strength[None], cell, ceil_mode=True, return_indices=True)
        if len(places := places[peaks > 0]) <= most:
            return torch.stack([places // strength.shape[1], places % strength.shape[1]], 1)
        cell += 1


def patches_of(
    image: Tensor,
    inside: Tensor,
    usable: Tensor,
    to_part: Tensor,
    group: Group,
    most: int,
    strict: bool,
) -> Patches:
    """Choose at most ``most`` patches on one smoothed pyramid level of the reference image.

    Args:
        inside: The share of each pixel that belongs to the part. ``usable`` is the share that may
            be compared.
        to_part: ``(3, 3)``, from the level's pixels to the part's coordinates.
        strict: Also ignore a change of blur, which scaling causes, and a lighting gradient, so
            that a shadow's soft edge is not mistaken for the part's. Such patches converge from a
            shorter distance.
    """
    margin = _SIDE // 2 + 1
    image, inside = (pad(x[None], [margin] * 4, "replicate")[0] for x in (image, inside))
    usable, (dy, dx) = pad(usable, [margin] * 4), torch.gradient(image)
    near = avg_pool2d(inside[None], 3, 1, 1)[0]
    strength = torch.hypot(dx, dy) * (near > 0.1) * (usable > 0.9)
    if not strength.max() > 1e-4:
        raise ValueError("the part shows no edges, so it cannot be aligned")
    centres = _centres(strength, most)

    offsets = torch.cartesian_prod(*[torch.arange(_SIDE, device=image.device) - _SIDE // 2] * 2)
    ys, xs = (centres[:, None] + offsets).unbind(2)
    window = (-offsets.square().sum(1) / (2 * _SIGMA**2)).exp() * usable[ys, xs]
    window = window / window.sum(1, keepdim=True)
    pixels = torch.stack([xs - margin, ys - margin, torch.ones_like(xs)], 2).to(image)
    points = apply(to_part, pixels)
    motions = _motions(group, image)
    moved = apply(motions.view(-1, 3, 3), points[:, :, None]) / to_part[0, 0]
    changes = moved[..., 0] * dx[ys, xs, None] + moved[..., 1] * dy[ys, xs, None]

    def weighted(values: Tensor) -> Tensor:
        return (window[..., None] * values).sum(1, keepdim=True)

    blur = torch.gradient(dx, dim=1)[0] + torch.gradient(dy, dim=0)[0]
    slopes = offsets.to(image).expand(len(ys), -1, -1) * strict
    edge = torch.stack([image[ys, xs], blur[ys, xs] * strict], 2)
    values = torch.cat([torch.ones_like(window)[..., None], slopes, edge, changes], 2)
    # This is Gram-Schmidt. The derivatives are scaled like the reference.
    for done in range(_LIGHTING_TERMS + 2):
        column, rest = values[..., done : done + 1], values[..., done + 1 :]
        size = weighted(column.square()).sqrt().clamp_min(1e-5)
        column /= size
        rest -= column * weighted(column * rest)
        if done == _LIGHTING_TERMS:
            rest /= size
    changes = values[..., _LIGHTING_TERMS + 2 :]
    filters = window[..., None] * torch.cat([values[..., : _LIGHTING_TERMS + 1], changes], 2)
    curvature = multiply(filters[..., _LIGHTING_TERMS + 1 :].mT, changes).flatten(1)
    # Rare patches get more weight: only a ring's notch shows its rotation, and the noise of all the
    # other patches would drown it out.
    total = curvature.sum(0).view(len(motions), -1)
    # MPS has no eigendecomposition.
    inverse = torch.linalg.pinv(total.cpu().double(), rtol=1e-4, hermitian=True).to(total)
    leverage = apply(curvature, inverse.flatten())
    boost = (leverage / (2 * leverage.mean())).clamp(1, _MOST_BOOST)[:, None]
    filters[..., _LIGHTING_TERMS + 1 :] *= boost[..., None]
    curvature = curvature * boost
    on_outline = (window * inside[ys, xs]).sum(1) < 0.85
    return Patches(
        points.flatten(0, 1).T.contiguous(), window, filters, curvature, on_outline, motions
    )


def _compare(
    patches: Patches, image: Tensor, pitch: float, placements: Tensor
) -> tuple[Tensor, Tensor]:
    """Return ``(N, K)`` correlations under ``K`` placements, and their ``(N, K, D)`` gradients."""
    x, y = (2 / (pitch * side) for side in image.shape[::-1])
    to_grid = placements.new_tensor([[x, 0, x / 2 - 1], [0, y, y / 2 - 1]])
    along_x, along_y, shift = multiply(to_grid, placements).split(1, 2)
    xs, ys, _ = patches.points
    grid = torch.addcmul(shift, along_x, xs).addcmul_(along_y, ys).mT[:, None]
    images = image.expand(len(placements), 1, -1, -1)
    seen = sample_border(images, grid).view(-1, *patches.window.shape)
    seen = (seen - seen[..., :1]).transpose(0, 1)
    sums = seen @ patches.filters
    variance = seen.square_() @ patches.window[..., None] - sums[
        ..., :_LIGHTING_TERMS
    ].square().sum(2, True)
    sums = sums[..., _LIGHTING_TERMS:] * variance.clamp_min_(1e-7).rsqrt_()
    inverted = patches.on_outline.to(sums) @ sums[..., 0] < 0
    sums = torch.where((patches.on_outline[:, None] & inverted)[..., None], -sums, sums)
    return sums[..., 0], sums[..., 1:]


def correlations(patches: Patches, image: Tensor, pitch: float, placements: Tensor) -> Tensor:
    """Return ``(N, K)`` correlations on a smoothed level, whose pixel is ``pitch`` frame pixels."""
    return _compare(patches, image, pitch, placements)[0]


def refined(
    patches: Patches, image: Tensor, pitch: float, placements: Tensor, steps: int, strictness: int
) -> tuple[Tensor, Tensor]:
    """Refine placements by at most ``steps`` Gauss-Newton steps.

    The correlations from before the last step are returned with them.

    Args:
        strictness: A patch's weight is its correlation to this power.
    """
    motions = patches.motions
    damping = torch.eye(len(motions), device=image.device) * patches.curvature.amax(1).mean()
    identity = torch.eye(3, device=image.device)
    for _ in range(steps):
        similarity, gradients = _compare(patches, image, pitch, placements)
        weights = similarity.clamp_min(0).pow(strictness).T
        curvature = (weights @ patches.curvature).unflatten(1, damping.shape)
        pull = (weights[:, None] @ gradients.transpose(0, 1)).mT
        floor = _DAMPING * (1 + weights.sum(1) / 10)[:, None, None] * damping
        amounts = torch.linalg.solve_ex(curvature + floor, pull)[0].clamp(-0.2, 0.2)
        step = (amounts * motions).sum(1).view(-1, 3, 3)
        # This is the exponential to second order, so that a rotation preserves lengths.
        placements = multiply(placements, identity - step + multiply(step, step) / 2)
        if step.abs().max() * placements[0, :2, :2].norm() < _SETTLED * pitch:
            break
    return placements, similarity


_BLACK = 0.04  # This is added before the logarithm, so that noise does not dominate in shadows.
_LIGHT_SIGMA = 4.0  # Variation slower than this many working pixels is treated as lighting.
_STRONG = 0.4  # A step of this size in the logarithm gives about the full response.


def smoothed(image: Tensor) -> Tensor:
    """Smooth ``(H, W)`` with a 1, 2, 1 filter along each axis."""
    image = pad(image[None], [1] * 4, "replicate")[0]
    for _ in range(2):
        image = image[1:] + image[:-1]
        image = image[:, 1:] + image[:, :-1]
    return image.div_(16)


def _halved(image: Tensor) -> Tensor:
    image = pad(image[None], [0, image.shape[1] % 2, 0, image.shape[0] % 2], "replicate")
    size = [side // 2 for side in image.shape[1:]]
    return interpolate(image[None], size, mode="bilinear", antialias=True)[0, 0]


def pyramid_of(grey: Tensor, levels: int) -> list[Tensor]:
    """Halve an image repeatedly. Pixel ``x`` of level ``n`` is at ``(x + 0.5) * 2 ** n - 0.5``."""
    images = [grey]
    while len(images) < levels:
        images.append(_halved(images[-1]))
    return images


def blurred(images: Tensor, sigma: float) -> Tensor:
    """Blur ``(B, 1, H, W)`` with a Gaussian."""
    radius = round(2.5 * sigma)
    offsets = torch.arange(-radius, radius + 1, dtype=images.dtype, device=images.device)
    taps = (-offsets.square() / (2 * sigma**2)).softmax(0).expand(len(images), 1, 1, -1)
    images = pad(images.transpose(0, 1), [radius] * 4, "replicate")
    return conv2d(conv2d(images, taps, groups=len(taps)), taps.mT, groups=len(taps)).transpose(0, 1)


def without_lighting(images: Tensor) -> Tensor:
    """Return local contrast, capped so that clutter in the frame cannot dominate SupNorm."""
    logarithm = (images.clamp_min(0) + _BLACK).log()
    return ((logarithm - blurred(logarithm, _LIGHT_SIGMA)) / _STRONG).tanh()

"""Proposes placements from a trained network, which lets every place on the part vote."""

import math

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import conv2d, pad

from affinet.canonical.inputs import device_of
from affinet.canonical.pooling import votes_of
from affinet.parts.placements import Array, placed, project
from affinet.parts.pyramid import Pyramid

WORKING_RADIUS = 13.0  # Of the part, in the network's pixels.
_BLACK = 0.05  # This share of white is added before the logarithm, for the noise in shadows.
_LIGHT_SIGMA = 4.0  # Variation slower than this many working pixels is treated as lighting.
_STRONG = 0.4  # A step of this size in the logarithm gives about the full response.
_BANDWIDTH = 0.22  # Votes for one placement may differ by this share of the part's radius.
_MOST_VOTES, _MOST_CLUSTERS = 1024, 128


def blurred(images: Tensor, sigma: float) -> Tensor:
    """Blur ``(B, 1, H, W)`` with a Gaussian."""
    radius = round(2.5 * sigma)
    offsets = torch.arange(-radius, radius + 1, dtype=images.dtype, device=images.device)
    taps = (-offsets.square() / (2 * sigma**2)).softmax(0).expand(len(images), 1, 1, -1)
    images = pad(images.transpose(0, 1), [radius] * 4, "replicate")
    return conv2d(conv2d(images, taps, groups=len(taps)), taps.mT, groups=len(taps)).transpose(0, 1)


def without_lighting(images: Tensor) -> Tensor:
    """Return local contrast, capped so that clutter in the frame cannot dominate SupNorm."""
    white = images.amax((1, 2, 3), keepdim=True).clamp_min(1e-20)
    logarithm = (images.clamp_min(0) / white + _BLACK).log()
    return ((logarithm - blurred(logarithm, _LIGHT_SIGMA)) / _STRONG).tanh()


def octaves_of(low: float, high: float) -> list[float]:
    """The scales about which the network looks, each for an octave of a range of scales."""
    first, last = round(math.log2(low) + 0.05), round(math.log2(high) - 0.05)
    return [2.0**octave for octave in range(first, max(first, last) + 1)]


def voted(network: nn.Module, frame: Pyramid, radius: float) -> tuple[Array, Array]:
    """The densest clusters of votes for a part of about this radius, and their weights."""
    image, to_frame = frame.resized(WORKING_RADIUS / radius)
    small = torch.from_numpy(image)[None, None].to(device_of(network))
    field = votes_of(network, without_lighting(small))
    if field.logits is None or field.centres is None:
        raise ValueError("the network must give logits and centres, as PoseNet(centres=True) does")
    poses, centres, weights = (
        x[0].nan_to_num(0, 0, 0).cpu().numpy().astype(float)
        for x in (field.poses, field.centres, field.logits.sigmoid())
    )
    (sound,) = np.nonzero((np.linalg.det(poses) > 0.1) & (np.square(poses).sum((1, 2)) < 20))
    best = sound[np.argsort(-weights[sound])[: np.clip(len(poses) // 4, 96, _MOST_VOTES)]]
    centres = project(to_frame, centres[best] + (np.array(image.shape[::-1]) - 1) / 2)
    return _clusters(placed(radius * np.linalg.inv(poses[best]), centres), weights[best], radius)


def _clusters(placements: Array, weights: Array, radius: float) -> tuple[Array, Array]:
    # With these weights, a distance is about the typical displacement of the part's points.
    places = (placements[:, :2] * [0.5, 0.5, 1]).reshape(-1, 6) / (_BANDWIDTH * radius)
    squares = np.square(places).sum(1)
    near = np.exp(-(squares[:, None] + squares - 2 * places @ places.T).clip(0, 30))
    means, densities, left = [], [], weights + 1e-12
    for _ in range(min(len(places), max(8, len(places) // 12), _MOST_CLUSTERS)):
        members = near[(left * (near @ left)).argmax()]
        densities.append(members @ left)
        means.append(np.average(placements, 0, members * (weights + 1e-12)))
        left = left * (1 - np.sqrt(members))
    return np.reshape(means, (-1, 3, 3)), np.array(densities)

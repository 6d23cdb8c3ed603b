"""Upright images in random poses, made so that only their content tells the pose.

Borders, fill colour, position and a resampler's blur would each give it away. So the shift is
random, resamplers are mixed, and a cluttered picture is only ever seen through a window that lies
inside it.
"""

import math
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import grid_sample, interpolate

from affinet.geometry.devices import sample_border
from affinet.geometry.foreground import background_of
from affinet.geometry.groups import Group
from affinet.geometry.matrices import apply, inverse2
from affinet.geometry.poses import PoseRanges

_JITTER = 0.01
_RESAMPLERS = ("bilinear", "bilinear", "bicubic", "nearest")


class Posed(NamedTuple):
    images: Tensor
    linear: Tensor
    """``(B, 2, 2)``, from upright to posed."""
    shift: Tensor
    """``(B, 2)``: where the upright image's middle went, in pixels from the posed one's."""


def safe_window(ranges: PoseRanges, group: Group) -> float:
    """The widest central disc, as a share of the side, that no pose brings a border into."""
    return min(ranges.stretch_limits(group)[0], 1) - 2 * math.sqrt(2) * (ranges.shift + _JITTER)


def _uniform(low: float, high: float, *shape: int, like: Tensor) -> Tensor:
    return low + (high - low) * torch.rand(shape, device=like.device)


def _vary_tone(images: Tensor, background: Tensor | None) -> Tensor:
    """For a picture, its gamma. For an object, that of its ink, which thins or thickens strokes."""
    if background is None:
        gamma = _uniform(-0.4, 0.4, len(images), 1, 1, 1, like=images).exp()
        return (images.clamp_min(1e-4).log() * gamma).exp()
    ink = images - background
    peak = ink.abs().amax((1, 2, 3), keepdim=True).clamp_min(1e-6)
    gamma = _uniform(-0.6, 1.1, len(images), 1, 1, 1, like=images).exp()
    return background + ink * ((ink.abs() / peak).clamp_min(1e-4).log() * (gamma - 1)).exp()


def pose_images(
    upright: Tensor,
    ranges: PoseRanges,
    group: Group,
    *,
    extent: float | None = None,
    distortion: float = 0.0,
) -> Posed:
    """Warp square ``(B, C, s, s)`` images, with torch's global generator.

    Args:
        extent: For objects on a plain background, the width of the central disc that holds them,
            as a share of the side. They get a canvas that loses nothing; pictures keep theirs.
        distortion: If above 0, also vary the tone, and bend each image smoothly by about this share
            of its side, so that a few examples stand for many.
    """
    count, side = len(upright), upright.shape[-1]
    linear = ranges.sample(count, group, device=upright.device)
    reach = side * (ranges.shift + _JITTER)
    shift = _uniform(-reach, reach, count, 2, like=upright)
    canvas, isolated = side, extent is not None
    if extent is not None:
        shift = shift + _uniform(-0.5, 0.5, count, 2, like=upright)
        canvas = math.ceil(side * ranges.stretch_limits(group)[1] * extent + 2 * reach + 2)

    offsets = torch.arange(canvas, device=upright.device) - (canvas - 1) / 2
    back = inverse2(linear) * (2 / side)
    start = apply(back, -shift)[:, None, None]
    back = back[:, None, None]
    grid = back[..., 0] * offsets[:, None] + (back[..., 1] * offsets[:, None, None] + start)
    if distortion:
        knots = 2 * canvas // side + 4
        bends = 2 * distortion * torch.randn(count, 2, knots, knots, device=upright.device)
        bends = bends * _uniform(0, 1.5, count, 1, 1, 1, like=upright)
        splines = torch.eye(knots, device=upright.device)[None, None]
        splines = interpolate(splines, (canvas, knots), mode="bicubic")[0, 0]
        grid = grid + (splines @ bends @ splines.T).permute(0, 2, 3, 1)

    background = background_of(upright)[..., None, None] if isolated else None
    source = upright if background is None else upright - background
    sample = partial(grid_sample, align_corners=False) if isolated else sample_border
    parts = zip(source.chunk(4), grid.chunk(4), _RESAMPLERS, strict=False)
    images = torch.cat([sample(x, at, mode) for x, at, mode in parts])
    images = (images if background is None else images + background).clamp(0, 1)
    return Posed(_vary_tone(images, background) if distortion else images, linear, shift)

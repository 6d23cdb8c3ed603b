"""The first step of a canonicalizer, which reduces an image of any size to the network's input."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from affinet.geometry.devices import smaller
from affinet.geometry.foreground import (
    background_of,
    clean_background,
    find_foreground,
    foreground_moments,
)
from affinet.geometry.matrices import det2, eye_like, inverse_root2
from affinet.geometry.warp import between, centre_of, warp
from affinet.nn.downsampling import centred_avg_pool
from affinet.store.architecture import Configured

_MOST_PIXELS = 2**23


class Centred(NamedTuple):
    """What a centring step returns when it is called as ``step(images, view_size)``.

    Attributes:
        image: ``(B, c, s, s)``, the pose network's input.
        centre: ``(B, 2)``, the input pixel that lies in the middle of ``image``.
        linear: ``(B, 2, 2)``, from offsets in the input to offsets in ``image``.
        unit: The scale factor that makes ``unit * vote @ linear`` a pose.
        resize: View pixels per input pixel when the pose is the identity.
        anchor: Where the object's centre goes, as (x, y) pixels from the view's middle.
        fill: ``(B, C)``, the colour beyond the input's edge.
        clarity: ``(B,)`` in [0, 1], a factor of the confidence; 0 for a blank image.
    """

    image: Tensor
    centre: Tensor
    linear: Tensor
    unit: float
    resize: float
    anchor: tuple[float, float]
    fill: Tensor
    clarity: Tensor


def with_channels(images: Tensor, channels: int) -> Tensor:
    if channels == 1:
        return images.mean(1, keepdim=True)
    if images.shape[1] not in (1, channels):
        raise ValueError(
            f"this canonicalizer expects 1 or {channels} channels, got shape {tuple(images.shape)}"
        )
    return images.expand(-1, channels, -1, -1)


def _resample(images: Tensor, linear: Tensor, centre: Tensor, side: int) -> Tensor:
    matrix = between(linear, centre, centre_of((side, side), centre))
    return warp(images, matrix, (side, side))


class Whitening(Configured):
    """Centres an object on a plain background, and makes its covariance isotropic.

    That removes translation, scale and shear exactly, and leaves a rotation or reflection. It
    needs the whole object in view, and no clutter. Past 8 megapixels it works on a reduced copy.

    Args:
        side: The side of the network's input, in pixels.
        channels: With 1 the network sees only the foreground, light or dark. With more, it sees the
            foreground and then that many colours, as differences from the background.
        spread: The foreground's standard deviation in the network's input; ``0.186 * side`` if
            ``None``.
        view_spread: The same for a typical upright object in the view; ``spread`` if ``None``.
        anchor: Where the centroid goes, as (x, y) pixels from the view's middle.
        isotropic: Only rescale, for groups that cannot stretch.
        clears: First even out the lighting, and remove whatever enters from the edge, such as a
            rail or the next object. Images with a side under 64 pixels are used as they are.
    """

    def __init__(
        self,
        side: int = 28,
        channels: int = 1,
        *,
        spread: float | None = None,
        view_spread: float | None = None,
        anchor: Sequence[float] = (0.0, 0.0),
        isotropic: bool = False,
        clears: bool = False,
    ) -> None:
        super().__init__()
        self.side, self.channels, self.isotropic = side, channels, isotropic
        self.spread = 0.186 * side if spread is None else spread
        self.view_spread = self.spread if view_spread is None else view_spread
        self.anchor = (float(anchor[0]), float(anchor[1]))
        self.out_channels = 1 if channels == 1 else 1 + channels
        self.clears = clears

    def forward(self, images: Tensor, view_size: Sequence[int]) -> Centred:
        height, width = images.shape[-2:]
        if height * width <= _MOST_PIXELS:
            return self._whiten(images)
        factor = math.ceil(math.sqrt(int(height) * int(width) / _MOST_PIXELS))
        small = centred_avg_pool(images, factor)
        found = self._whiten(small)
        offset = factor * (found.centre - centre_of(small.shape[-2:], small))
        centre = centre_of((height, width), small) + offset
        return found._replace(centre=centre, linear=found.linear / factor)

    def _whiten(self, images: Tensor) -> Centred:
        images = clean_background(images) if self.clears else images
        background = background_of(images)
        foreground = find_foreground(images, background)
        centroid, covariance = foreground_moments(foreground.mass)
        if self.isotropic:
            area = det2(covariance).clamp_min(1e-4).sqrt()[:, None, None]
            inverse_root = eye_like(covariance) / area.sqrt()
        else:
            inverse_root = inverse_root2(covariance)
        seen = foreground.mass
        if self.channels > 1:
            colours = with_channels(images - background[..., None, None], self.channels)
            seen = torch.cat([seen, colours / foreground.contrast], 1)
        linear = self.spread * inverse_root
        image = _resample(seen, linear, centroid, self.side)
        unit = self.view_spread / self.spread
        return Centred(
            image, centroid, linear, unit, 1.0, self.anchor, background, foreground.clarity
        )


class CentreCrop(Configured):
    """Resizes the centre of a cluttered image that its subject fills.

    Args:
        side: The side of the network's input, in pixels.
        channels: The network's input channels. Grey is repeated, and colour averaged, to match.
        window: Show only a disc whose diameter is this share of the image's shorter side. Its mean
            colour is subtracted and its rim fades out, so that no corner or border reveals the
            pose. ``None`` shows the central square as it is.
    """

    def __init__(self, side: int = 32, channels: int = 3, *, window: float | None = None) -> None:
        super().__init__()
        if window is not None and not 0 < window <= 1:
            raise ValueError(f"window must be a share of the side, in (0, 1], got {window}")
        self.side, self.channels, self.window = side, channels, window
        self.out_channels = channels

    def forward(self, images: Tensor, view_size: Sequence[int]) -> Centred:
        shorter = smaller(*images.shape[-2:])
        scale = self.side / (shorter * (self.window or 1))
        centre = centre_of(images.shape[-2:], images).expand(images.shape[0], 2)
        linear = scale * torch.eye(2, dtype=images.dtype, device=images.device)
        linear = linear.expand(images.shape[0], 2, 2)
        seen = with_channels(images, self.channels)
        matrix = between(linear, centre, centre_of((self.side, self.side), centre))
        image = warp(seen, matrix, (self.side, self.side), fill="edge")

        weight = self._disc(image) if self.window else torch.ones_like(image[:1, :1])
        mean = (image * weight).sum((2, 3), keepdim=True) / weight.sum()
        detail = (image - mean) * weight
        clear = detail.abs().amax((1, 2, 3)) > 1e-5 * mean.abs().amax((1, 2, 3)) + 1e-12
        return Centred(
            detail if self.window else image,
            centre,
            linear,
            unit=1 / scale,
            resize=min(view_size) / shorter,
            anchor=(0.0, 0.0),
            fill=background_of(images),
            clarity=clear.to(images.dtype),
        )

    def _disc(self, like: Tensor) -> Tensor:
        offsets = (
            torch.arange(self.side, dtype=like.dtype, device=like.device) - (self.side - 1) / 2
        )
        inside = self.side / 2 - (offsets**2 + offsets[:, None] ** 2).sqrt()
        ramp = (inside / (self.side / 10)).clamp(0, 1)
        return ramp * ramp * (3 - 2 * ramp)

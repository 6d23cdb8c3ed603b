"""A blur whose shape is read from the image, and so moves with it under any affine warp."""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import pad

from affinet.geometry.foreground import background_of
from affinet.geometry.matrices import entries, eye_like, inverse2, matrix2
from affinet.invariants.supnorm import unit_peak
from affinet.kernels.dispatch import in_layout_of
from affinet.nn._arguments import at_least_float32

STRENGTH = 0.6
"""A weaker blur leaves a deep stack less equivariant, and a stronger one removes useful detail."""
_LARGEST_BY_PRODUCTS = 400  # Their cost for each pixel grows with the side, and the FFT's hardly.

Size = tuple[int, int]
Blur = Callable[[Tensor], Tensor]


def _slope(padded: Tensor, axis: int) -> Tensor:
    """Fourth-order differences. A layer's stencils blur, which would bias the covariance."""
    at = [padded.narrow(axis, start, padded.shape[axis] - 4) for start in range(5)]
    return torch.add(at[0] - at[4], at[3] - at[1], alpha=8) / 12


def detail_covariance(scalars: Tensor, circular: bool = False) -> Tensor:
    """``sum(u²) inverse(sum(∇u ∇uᵀ))``, ``(B, 2, 2)``, with ``u`` the image less its background.

    A warp ``A`` takes it to ``A S Aᵀ``. Along stripes it would be infinite, so it is held to about
    the image's own size.
    """
    scalars = at_least_float32(scalars)
    background = scalars.mean((2, 3)) if circular else background_of(scalars)
    u = unit_peak(scalars - background[..., None, None])
    wide = pad(u, [2] * 4, mode="circular" if circular else "replicate")
    ux, uy = _slope(wide[:, :, 2:-2], 3), _slope(wide[..., 2:-2], 2)
    xx, xy, yy, energy = ((a * b).sum((1, 2, 3)) for a, b in ((ux, ux), (ux, uy), (uy, uy), (u, u)))
    sharpness = matrix2(xx, xy, xy, yy) / energy.clamp_min(1e-12)[:, None, None]
    # The first term keeps the determinant of oblique stripes clear of rounding.
    floor = 1e-5 * sharpness.detach().abs().amax((1, 2), keepdim=True)
    return inverse2(sharpness + (floor + 1 / math.prod(u.shape[2:])) * eye_like(sharpness))


def _gains(covariance: Tensor, fy: Tensor, fx: Tensor) -> Tensor:
    """The Gaussian's response at these frequencies, ``(B, len(fy), len(fx))``."""
    xx, xy, _, yy = (entry[:, None, None] for entry in entries(covariance))
    # The highest frequency of an even side has no sign, so a reflection must not change it.
    sx, sy = (torch.where(f.abs() > 0.5 - 1e-6, 0, f) for f in (fx, fy))
    exponent = xx * fx**2 + 2 * xy * sx * sy[:, None] + yy * fy[:, None] ** 2
    return (-2 * math.pi**2 * exponent).clamp_min(-30).exp()  # Subnormal numbers are slow.


def _hartley(side: int, margin: int, like: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """One axis's frequencies, from lowest to highest, and the transforms to them and back."""
    period = side + 2 * margin
    waves = torch.arange(-(period // 2), period // 2 + 1, device=like.device)[:, None]
    turns = (waves * torch.arange(period, device=like.device) % period).to(like.dtype) / period
    basis = math.sqrt(2) * torch.cos(2 * math.pi * turns - math.pi / 4)
    inner = basis[:, margin : margin + side]
    # The margins repeat the edge pixels, so their columns add to those pixels' columns.
    before, after = basis[:, :margin].sum(1, True), basis[:, margin + side :].sum(1, True)
    there = inner + pad(before, [0, side - 1]) + pad(after, [side - 1, 0])
    listed_twice = 2 * waves.abs() == period
    back = torch.where(listed_twice, inner / 2, inner).T / period
    return waves[:, 0].to(like.dtype) / period, there, back


def _by_products(covariance: Tensor, size: Size, margins: Size) -> Blur:
    """Separable Hartley transforms as matrix products, which suit channels-last maps."""
    (fy, y_there, y_back), (fx, x_there, x_back) = (
        _hartley(side, margin, covariance) for side, margin in zip(size, margins, strict=True)
    )
    gains = _gains(covariance, fy, fx)
    # The part of the gains that is odd in both axes couples opposite frequencies.
    even, odd = (((gains.flip(2) + g) / 2).flatten(1)[..., None] for g in (gains, -gains))

    def along(matrix: Tensor, x: Tensor) -> Tensor:
        return torch.bmm(matrix.expand(x.shape[0], -1, -1), x)

    def blur(x: Tensor) -> Tensor:
        batch, channels, height, width = x.shape
        x = along(x_there, x.permute(0, 2, 3, 1).reshape(-1, width, channels))
        x = along(y_there, x.view(batch, height, -1)).view(batch, -1, channels)
        x = torch.addcmul(even * x, odd, x.flip(1))
        x = along(y_back, x.view(batch, len(fy), -1)).view(-1, len(fx), channels)
        return along(x_back, x).view(batch, height, width, channels).permute(0, 3, 1, 2)

    return blur


def _by_fft(covariance: Tensor, size: Size, margins: Size) -> Blur:
    (height, width), (top, left) = size, margins
    periods = (height + 2 * top, width + 2 * left)
    like = {"device": covariance.device, "dtype": covariance.dtype}
    fy, fx = torch.fft.fftfreq(periods[0], **like), torch.fft.rfftfreq(periods[1], **like)
    gains = _gains(covariance, fy, fx)[:, None]

    def blur(x: Tensor) -> Tensor:
        spectrum = torch.fft.rfft2(pad(x, [left, left, top, top], mode="replicate"))
        wide = torch.fft.irfft2(spectrum * gains, periods)
        return wide[..., top : top + height, left : left + width]

    return blur


class AdaptedBlur:
    """A Gaussian blur adapted to each image of a batch, for any maps computed from it.

    A map on a coarser grid gets the same blur, in its own pixels.
    """

    def __init__(
        self, scalars: Tensor, strength: float = STRENGTH, padding: str = "replicate"
    ) -> None:
        self.circular, self.area = padding == "circular", scalars.shape[2] * scalars.shape[3]
        self.covariance = strength**2 * detail_covariance(scalars, self.circular)
        self._blurs: dict[Size, Blur] = {}

    def _blur_of(self, height: int, width: int) -> Blur:
        margins = (0, 0) if self.circular else (1 + height // 16, 1 + width // 16)
        make = _by_products if max(height, width) <= _LARGEST_BY_PRODUCTS else _by_fft
        return make(self.covariance * (height * width / self.area), (height, width), margins)

    def __call__(self, x: Tensor) -> Tensor:
        if x.shape[0] == 0:
            return x
        size = (int(x.shape[2]), int(x.shape[3]))
        # The next layer differentiates the result, so half precision would be too coarse.
        with torch.autocast(x.device.type, enabled=False):
            if size not in self._blurs:
                self._blurs[size] = self._blur_of(*size)
            return in_layout_of(x, self._blurs[size](x.to(self.covariance.dtype))).to(x.dtype)

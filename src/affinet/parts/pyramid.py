"""A grey image at halving sizes, and the copy of it that the pose network sees."""

import torch
from torch import Tensor
from torch.nn.functional import conv2d, interpolate, pad

_BLACK = 0.04  # Added before the logarithm, under which noise would swamp the shadows.
_LIGHT_SIGMA = 4.0  # Working pixels. What varies more slowly is taken for lighting.
_STRONG = 0.4  # A step in the logarithm that is seen at about full strength.


def smoothed(image: Tensor) -> Tensor:
    """``(H, W)`` under a 1, 2, 1 filter along each axis."""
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
    """Pixel ``x`` of level ``n`` lies at ``(x + 0.5) * 2 ** n - 0.5`` on the image."""
    images = [grey]
    while len(images) < levels:
        images.append(_halved(images[-1]))
    return images


def blurred(images: Tensor, sigma: float) -> Tensor:
    """``(B, 1, H, W)`` under a Gaussian."""
    radius = round(2.5 * sigma)
    offsets = torch.arange(-radius, radius + 1, dtype=images.dtype, device=images.device)
    taps = (-offsets.square() / (2 * sigma**2)).softmax(0).expand(len(images), 1, 1, -1)
    images = pad(images.transpose(0, 1), [radius] * 4, "replicate")
    return conv2d(conv2d(images, taps, groups=len(taps)), taps.mT, groups=len(taps)).transpose(0, 1)


def without_lighting(images: Tensor) -> Tensor:
    """Local contrast, capped so that nothing else in the frame can set the layers' SupNorm."""
    logarithm = (images.clamp_min(0) + _BLACK).log()
    return ((logarithm - blurred(logarithm, _LIGHT_SIGMA)) / _STRONG).tanh()

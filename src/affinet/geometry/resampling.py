"""How an image is resampled once its pose is known: in a view, or in a file."""

import torch
from torch import Tensor

from affinet.geometry.warp import warp


def moves_whole_pixels(matrix: Tensor) -> bool:
    """Whether a ``(3, 3)`` matrix only rearranges pixels, as quarter turns and flips do."""
    is_whole = torch.equal(matrix, matrix.round()) and matrix[2].tolist() == [0, 0, 1]
    return is_whole and matrix[:2, :2].abs().sum().item() == 2


def _rearranged(image: Tensor, matrix: Tensor, size: tuple[int, int], fill: Tensor) -> Tensor:
    image = image if matrix[0, 0] else image.mT
    canvas = target = fill[:, None, None].to(image.dtype).repeat(1, *size)
    for axis, (x, y, shift) in zip((2, 1), matrix[:2].long().tolist(), strict=True):
        length = image.shape[axis]
        image, start = (image.flip(axis), shift - length + 1) if x + y < 0 else (image, shift)
        first, last = (min(max(end, 0), size[axis - 1]) for end in (start, start + length))
        image = image.narrow(axis, min(max(first - start, 0), length), last - first)
        target = target.narrow(axis, first, last - first)
    target.copy_(image)
    return canvas


def resample(
    images: Tensor,
    matrix: Tensor,
    size: tuple[int, int],
    fill: Tensor,
    *,
    sharp: bool,
    levels: tuple[float, float] | None = None,
) -> Tensor:
    """Warp ``(B, C, H, W)`` images once, anti-aliased, onto their ``(B, C)`` background colours.

    Args:
        sharp: Bicubic, and lossless where whole pixels move. Otherwise bilinear, which exports.
        levels: What bicubic overshoot is cut to; by default each image's own range.
    """
    if not sharp or not len(images):
        return warp(images, matrix, size, fill=fill)
    results = [
        _rearranged(image, one, size, colour)
        if moves_whole_pixels(one)
        else warp(image[None], one[None], size, mode="bicubic", fill=colour[None])[0].clamp(
            *(levels or image.detach().aminmax())
        )
        for image, one, colour in zip(images, matrix, fill, strict=True)
    ]
    return torch.stack(results)

"""Checks of the images and sizes that users hand to a canonicalizer."""

from collections.abc import Sequence

import torch
from torch import Tensor

from affinet.geometry.transform.inputs import plain

Size = int | Sequence[int]


def as_float_images(images: Tensor) -> Tensor:
    """``(B, C, H, W)`` in float32, or in float64 if it came so; uint8 is scaled to [0, 1]."""
    if not isinstance(images, Tensor):
        raise TypeError(f"expected a tensor of images (B, C, H, W), got {type(images).__name__}")
    shape = images.shape
    channels_last = len(shape) == 4 and shape[1] > 4 and shape[3] in (1, 3, 4)
    if len(shape) != 4 or channels_last or 0 in shape[1:]:
        hints = {2: " For one grey image, pass x[None, None].", 3: " For one image, pass x[None]."}
        hint = " If channels come last, pass x.permute(0, 3, 1, 2)." if channels_last else ""
        raise ValueError(
            f"expected images of shape (B, C, H, W), with C, H and W at least 1, got "
            f"{tuple(shape)}.{hints.get(len(shape), hint)}"
        )
    if images.dtype != torch.uint8 and not images.is_floating_point():
        raise TypeError(f"expected images that are float in [0, 1] or uint8, got {images.dtype}")
    images = plain(images, "images")
    if images.dtype == torch.uint8:
        return images.float().div_(255)
    return images.to(torch.promote_types(images.dtype, torch.float32))

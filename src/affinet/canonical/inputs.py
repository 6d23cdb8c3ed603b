"""Reading the images that users hand to a canonicalizer, in whatever form they have them."""

import warnings
from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from affinet.geometry.devices import is_eager_cpu
from affinet.geometry.transform.inputs import plain
from affinet.io.pillow_images import picture_of
from affinet.pictures import to_tensor

Size = int | Sequence[int]
OneOrBatch = Tensor | np.ndarray | Image.Image
Images = OneOrBatch | Sequence[OneOrBatch]

WHITE = {torch.uint8: 255, torch.uint16: 65535, torch.bool: 1}
# Normalised images stay under 3, and so does a resampler's overshoot.
SURELY_0_TO_255 = 4.0
_MOST_COLOURS = 4
_DTYPES = "expected images that are float in [0, 1], uint8, uint16 or bool"


def device_of(module: nn.Module) -> torch.device | None:
    weight = next(module.parameters(), None)
    return None if weight is None else weight.device


def as_stored(x: Tensor | np.ndarray) -> Tensor:
    """A tensor of the same shape and dtype, whatever an array's strides and byte order."""
    if isinstance(x, Tensor):
        return x
    # The bools that Pillow hands to numpy hold 255, which torch misreads.
    x = x.view(np.uint8) != 0 if x.dtype == bool else x
    return torch.from_numpy(x.astype(x.dtype.newbyteorder("="), order="C"))


def _array_as_batch(array: np.ndarray) -> Tensor:
    if array.dtype.kind not in "biuf":
        raise TypeError(f"{_DTYPES}, got an array of {array.dtype}")
    # float64 is numpy's default, and no wish for precision.
    array = array.astype(np.float32, copy=False) if array.dtype.kind == "f" else array
    # Bytes are converted before anything is made of them, so they need no copy here.
    is_shared = array.dtype == np.uint8 and array.flags.carray and min(array.strides, default=0) > 0
    x = torch.from_numpy(array) if is_shared else as_stored(array)
    if x.ndim > 2 and x.shape[-1] <= _MOST_COLOURS:
        x = x.movedim(-1, -3)
        x = x if x.dtype == torch.uint8 else x.contiguous()
    elif x.ndim == 3:
        if len(x) == 3:
            raise ValueError(
                f"an array of shape {array.shape} could be one colour image or three grey ones. "
                "Pass x.transpose(1, 2, 0) for the first, or x[..., None] for the second"
            )
        x = x[:, None]
    return x[*[None] * (4 - x.ndim)] if x.ndim > 1 else x


def _check_shape(shape: torch.Size, listed: bool) -> None:
    hint = None
    if len(shape) not in (2, 3, 4) or 0 in shape[-3:]:
        hint = ""
    elif len(shape) > 2 and shape[-3] > _MOST_COLOURS:
        if shape[-1] in (1, 3, 4):
            order = "2, 0, 1" if len(shape) == 3 else "0, 3, 1, 2"
            hint = f" If channels come last, pass x.permute({order})."
        elif len(shape) == 3 and not listed:
            hint = " For grey images pass x[:, None], and for one with that many channels x[None]."
    if hint is not None:
        raise ValueError(
            "expected images of shape (B, C, H, W), (C, H, W) or (H, W), with C, H and W at "
            f"least 1, got {tuple(shape)}.{hint}"
        )


def as_batch(images: Any, device: torch.device | None, listed: bool = False) -> Tensor:
    """One image or a batch as ``(B, C, H, W)``. What was no tensor is put on ``device``."""
    if isinstance(images, Tensor):
        _check_shape(images.shape, listed)
        return images if images.ndim == 4 else images[*[None] * (4 - images.ndim)]
    if isinstance(images, Image.Image):
        x = to_tensor(picture_of(images))[None]
    elif isinstance(images, np.ndarray):
        x = _array_as_batch(images)
        _check_shape(x.shape, listed)
    else:
        hint = ""
        if isinstance(images, Mapping):
            hint = "; give a processor's output to the wrapper, as robust(**inputs)"
        elif isinstance(images, str) or hasattr(images, "__fspath__"):
            hint = "; affinet.read_image reads a file"
        raise TypeError(
            "expected a tensor, an array or a PIL image, or one flat list of them, got "
            f"{type(images).__name__}{hint}"
        )
    # Still on the CPU, where its values can be looked at.
    return x if device is None or device.type == "cpu" else as_float_images(x).to(device)


def as_singles(images: Sequence[Any], device: torch.device | None) -> list[Tensor]:
    """A list's images, each as ``(1, C, H, W)``."""
    batches = [as_batch(item, device, listed=True) for item in images]
    singles = [one for batch in batches if batch.shape[0] for one in batch.split(1)]
    if not singles:
        raise ValueError("a list must hold one or more images, got none")
    return singles


def as_batches(images: Any, device: torch.device | None) -> list[Tensor]:
    """The images in order, in batches of one size each. Grey among colour is repeated."""
    if not isinstance(images, list | tuple):
        return [as_batch(images, device)]
    singles = as_singles(images, device)
    channels = {one.shape[1] for one in singles}
    if len(channels - {1}) > 1:
        raise ValueError(
            f"a list's images must be grey or have the same channels, got {sorted(channels)}"
        )
    runs = groupby(singles, lambda one: (one.shape, one.dtype))
    return [torch.cat(list(run)).expand(-1, max(channels), -1, -1) for _, run in runs]


def as_float_images(images: Tensor) -> Tensor:
    """In float32, or in float64 if they came so. Whole numbers are scaled to [0, 1]."""
    images = plain(images, "images")
    if images.dtype in WHITE:
        return images.contiguous().float().div_(WHITE[images.dtype])
    if not images.is_floating_point():
        raise TypeError(f"{_DTYPES}, got {images.dtype}")
    if is_eager_cpu(images) and images.numel():
        peaks = images.detach().amax((1, 2, 3)).nan_to_num(0, 0, 0)
        if peaks.max() > SURELY_0_TO_255:
            warnings.warn(
                "these float images seem to run from 0 to 255, and a canonicalizer expects [0, 1], "
                "so the pose may be wrong. Divide them by 255, or pass them as uint8",
                stacklevel=2,
            )
    return images.to(torch.promote_types(images.dtype, torch.float32))

"""Whatever users hand over as pictures (a folder, a tensor, a Dataset), read one by one."""

import os
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from affinet.data.folder import BrokenImage, ImageFolder
from affinet.io.pillow_images import picture_of
from affinet.pictures import to_tensor


class ImageSource:
    """Gives float ``(1 or 3, H, W)`` images in [0, 1], and ``None`` for one that is broken.

    Attributes:
        broken: Why each such item could not be used, by its index.
    """

    def __init__(self, data: Any) -> None:
        if isinstance(data, str | os.PathLike):
            data = ImageFolder(data)
        if isinstance(data, Tensor | np.ndarray) and data.ndim not in (3, 4):
            raise ValueError(f"expected images of shape (N, C, H, W), got {tuple(data.shape)}")
        if not (hasattr(data, "__len__") and hasattr(data, "__getitem__")):
            raise TypeError(
                "expected a folder, a tensor (N, C, H, W), or a Dataset with a length; got "
                f"{type(data).__name__}"
            )
        self.data = data
        self.broken: dict[int, str] = {}

    def __len__(self) -> int:
        return len(self.data)

    def name(self, index: int) -> str:
        if isinstance(self.data, ImageFolder):
            return self.data.paths[index].relative_to(self.data.root).as_posix()
        return f"image {index}"

    def read(self, index: int) -> Tensor | None:
        return self.read_labelled(index)[0]

    def read_labelled(self, index: int) -> tuple[Tensor | None, Any]:
        """The image, and the label that came with it, if one did."""
        try:
            item, label = self.data[index], None
        except BrokenImage as error:
            self.broken[index] = str(error)
            return None, None
        if isinstance(item, Mapping) and "image" in item:
            item, label = item["image"], item.get("label")
        elif isinstance(item, tuple | list) and item:
            item, label = item[0], item[1] if len(item) > 1 else None
        name = self.name(index)
        image = _as_image(item, name)
        low, high = (bound.item() for bound in image.aminmax())
        if not -np.inf < low <= high < np.inf:
            self.broken[index] = f"{name} holds NaN or infinity"
            return None, None
        # Some slack, for the overshoot of resampling and added noise.
        if low < -0.5 or high > 1.5:
            raise ValueError(
                f"images must be uint8, or float in [0, 1], but {name} runs from {low:.3g} to "
                f"{high:.3g}; leave out any normalisation, or divide by 255"
            )
        return image, label


def _as_image(item: Any, name: str) -> Tensor:
    if isinstance(item, Image.Image):
        return to_tensor(picture_of(item))
    if isinstance(item, np.ndarray):
        item = torch.from_numpy(item.astype(item.dtype.newbyteorder("="), order="C"))
        item = item.movedim(-1, 0) if item.ndim == 3 and item.shape[0] not in (1, 3) else item
    if not isinstance(item, Tensor):
        raise TypeError(f"expected a tensor or a PIL image, but {name} is {type(item).__name__}")
    image = item.detach().cpu().as_subclass(Tensor)
    image = image[None] if image.ndim == 2 else image
    if image.ndim != 3 or image.shape[0] not in (1, 3) or not image.numel():
        raise ValueError(
            f"expected images of shape (1 or 3, H, W), but {name} has {tuple(image.shape)}"
        )
    if image.dtype in (torch.uint8, torch.uint16):
        return image.float() / torch.iinfo(image.dtype).max
    if not image.is_floating_point():
        raise TypeError(
            f"expected images that are float in [0, 1] or uint8 or uint16, got {image.dtype}"
        )
    return image.float()

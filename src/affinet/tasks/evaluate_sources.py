"""Upright images from a folder, tensor or dataset, in batches of one shape."""

import os
import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn.functional import interpolate

from affinet.data.folder import BrokenImage, ImageFolder

_BATCH = 64
_BATCH_PIXELS = 1 << 21


class Batch(NamedTuple):
    images: Tensor
    names: list[str]
    labels: list[int | None]


def _as_image(item: Any, name: str, longest_side: int | None) -> Tensor:
    if isinstance(item, Image.Image):
        samples = np.array(item.convert("L" if item.mode in ("1", "L") else "RGB"))
        item = torch.from_numpy(np.atleast_3d(samples)).permute(2, 0, 1)
    if not isinstance(item, Tensor) or item.ndim != 3 or len(item) not in (1, 3):
        got = f"shape {tuple(item.shape)}" if isinstance(item, Tensor) else type(item).__name__
        raise ValueError(f"each image must be a (1 or 3, H, W) tensor, but {name} is {got}")
    if item.dtype != torch.uint8 and not item.is_floating_point():
        raise ValueError(f"images must be float in [0, 1] or uint8, but {name} is {item.dtype}")
    image = (item / 255 if item.dtype == torch.uint8 else item.float()).cpu().as_subclass(Tensor)
    if not -0.5 <= image.min() <= image.max() <= 1.5:
        raise ValueError(
            f"float images must lie in [0, 1], but {name} runs from {image.min():.3g} to "
            f"{image.max():.3g}; leave out any normalisation, and pass mean= and std= instead"
        )
    if longest_side and (shrink := max(image.shape[1:]) / longest_side) > 1:
        size = [max(1, round(side / shrink)) for side in image.shape[1:]]
        image = interpolate(image[None], size, mode="bilinear", antialias=True)[0]
    return image


class Source:
    """The images to evaluate on, with their labels if those are wanted.

    Attributes:
        broken: The message of each unreadable file met so far, by its index.
    """

    def __init__(
        self, images: Any, labels: Any, *, labelled: bool, longest_side: int | None
    ) -> None:
        if isinstance(images, str | os.PathLike):
            images = ImageFolder(images)
        if not (hasattr(images, "__len__") and hasattr(images, "__getitem__")):
            raise TypeError(
                "images must be a folder, a (N, C, H, W) tensor or a Dataset with a length, got "
                f"{type(images).__name__}"
            )
        if labels is not None and not labelled:
            raise ValueError("labels were given without a model; pass model= too, or neither")
        self._folders: list[str] = []
        if labelled and labels is None and isinstance(images, ImageFolder):
            labels, self._folders = images.labels(), list(images.classes())
        if labels is not None and len(labels) != len(images):
            raise ValueError(f"each of the {len(images)} images needs a label, got {len(labels)}")
        self.images, self.labels, self.labelled = images, labels, labelled
        self.longest_side = longest_side
        self.broken: dict[int, str] = {}

    def __len__(self) -> int:
        return len(self.images)

    def warn_unless_folders_match(self, classes: int) -> None:
        """Labels that come from sorting names are the model's only if no class is missing."""
        if len(self._folders) != classes and not all(map(str.isdecimal, self._folders)):
            warnings.warn(
                f"the model has {classes} classes but there are {len(self._folders)} class "
                "folders, so the labels may be wrong; name each folder by its class's number",
                stacklevel=3,
            )

    def _name(self, index: int) -> str:
        if isinstance(self.images, ImageFolder):
            return self.images.paths[index].relative_to(self.images.root).as_posix()
        return f"image {index}"

    def _label(self, index: int, rest: Sequence[Any]) -> int | None:
        if not self.labelled:
            return None
        if self.labels is None and not rest:
            raise ValueError("accuracy needs labels: pass labels=, or a Dataset of (image, label)")
        return int(rest[0] if self.labels is None else self.labels[index])

    def read(self, indices: Iterable[int]) -> Iterator[tuple[Tensor, str, int | None]]:
        for index in indices:
            try:
                item = self.images[index]
            except BrokenImage as error:
                self.broken[index] = str(error)
                continue
            image, *rest = item if isinstance(item, tuple | list) else (item,)
            name = self._name(index)
            yield _as_image(image, name, self.longest_side), name, self._label(index, rest)

    def batches(self, indices: Iterable[int]) -> Iterator[Batch]:
        waiting: dict[torch.Size, list] = defaultdict(list)
        count = pixels = 0

        def flush() -> Iterator[Batch]:
            for images, names, labels in (zip(*items, strict=True) for items in waiting.values()):
                yield Batch(torch.stack(images), list(names), list(labels))
            waiting.clear()

        for item in self.read(indices):
            waiting[item[0].shape].append(item)
            count, pixels = count + 1, pixels + item[0][0].numel()
            if count == _BATCH or pixels >= _BATCH_PIXELS:
                yield from flush()
                count = pixels = 0
        yield from flush()

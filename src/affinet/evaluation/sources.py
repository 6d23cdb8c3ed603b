"""Upright images from a folder, tensor or dataset, in batches of one shape."""

import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import interpolate

from affinet.data.folder import ImageFolder
from affinet.data.source import ImageSource

_BATCH = 64
_BATCH_PIXELS = 1 << 21


class Batch(NamedTuple):
    images: Tensor
    names: list[str]
    labels: list[int | None]


def shrunk(image: Tensor, longest_side: int) -> Tensor:
    if (shrink := max(image.shape[1:]) / longest_side) <= 1:
        return image
    size = [max(1, round(side / shrink)) for side in image.shape[1:]]
    return interpolate(image[None], size, mode="bilinear", antialias=True)[0]


class Source(ImageSource):
    """The images to evaluate on, with their labels if those are wanted."""

    def __init__(self, images: Any, labels: Any, *, labelled: bool, longest_side: int) -> None:
        super().__init__(images)
        images = self.data
        if labels is not None and not labelled:
            raise ValueError("labels were given without a model; pass model= too, or neither")
        self._folders: list[str] = []
        if labelled and labels is None and isinstance(images, ImageFolder):
            labels, self._folders = images.labels(), list(images.classes())
        if labels is not None and len(labels) != len(images):
            raise ValueError(f"each of the {len(images)} images needs a label, got {len(labels)}")
        self.labels, self.labelled, self.longest_side = labels, labelled, longest_side

    def warn_unless_folders_match(self, classes: int) -> None:
        """Labels that come from sorting names are the model's only if no class is missing."""
        if len(self._folders) != classes and not all(map(str.isdecimal, self._folders)):
            warnings.warn(
                f"the model has {classes} classes but there are {len(self._folders)} class "
                "folders, so the labels may be wrong; name each folder by its class's number",
                stacklevel=3,
            )

    def _label(self, index: int, own: Any) -> int | None:
        if not self.labelled:
            return None
        if self.labels is None and own is None:
            raise ValueError("accuracy needs labels: pass labels=, or a Dataset of (image, label)")
        return int(own if self.labels is None else self.labels[index])

    def items(self, indices: Iterable[int]) -> Iterator[tuple[Tensor, str, int | None]]:
        for index in indices:
            image, own = self.read_labelled(index)
            if image is not None:
                yield shrunk(image, self.longest_side), self.name(index), self._label(index, own)

    def batches(self, indices: Iterable[int]) -> Iterator[Batch]:
        waiting: dict[torch.Size, list] = defaultdict(list)
        count = pixels = 0

        def flush() -> Iterator[Batch]:
            for images, names, labels in (zip(*items, strict=True) for items in waiting.values()):
                yield Batch(torch.stack(images), list(names), list(labels))
            waiting.clear()

        for item in self.items(indices):
            waiting[item[0].shape].append(item)
            count, pixels = count + 1, pixels + item[0][0].numel()
            if count == _BATCH or pixels >= _BATCH_PIXELS:
                yield from flush()
                count = pixels = 0
        yield from flush()

"""Training images: the split into training and validation, and small copies of both."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from affinet._progress import counting
from affinet.data.source import ImageSource

MEMORY_BYTES = 2**30
_MOST_HELD_OUT = 1000


class Split(NamedTuple):
    """The sources of training and validation images, which may be one, and the indices in each."""

    source: ImageSource
    training: list[int]
    held_out: ImageSource
    validation: list[int]

    @classmethod
    def of(cls, data: Any, validation: Any) -> Self:
        """Hold out a tenth of ``data``, unless ``validation`` is given."""
        source = ImageSource(data)
        held_out = source if validation is None else ImageSource(validation)
        if len(source) < 2 or not len(held_out):
            raise ValueError(
                "fit needs at least 2 images, so that one can be held out, and a few hundred to "
                f"work well; got {min(len(source), len(held_out))}. For one image, use "
                "fit_reference (--reference)"
            )
        if held_out is not source:
            return cls(source, list(range(len(source))), held_out, list(range(len(held_out))))
        order = np.random.default_rng(0).permutation(len(source)).tolist()
        count = min(max(len(source) // 10, 1), _MOST_HELD_OUT)
        return cls(source, sorted(order[count:]), source, sorted(order[:count]))

    @property
    def skipped(self) -> list[str]:
        """Why each broken image that has been met so far could not be used."""
        return sorted({*self.source.broken.values(), *self.held_out.broken.values()})


def to_device(values: Tensor, device: torch.device) -> Tensor:
    """Copy from the host without waiting for the device to finish its work."""
    return (values.pin_memory() if device.type == "cuda" else values).to(device, non_blocking=True)


class ImageBank:
    """Some of a source's images, held on the device if they fit, and streamed if not.

    A broken image is replaced by the next one that can be read.

    Args:
        shrink: Brings an image to the common shape.
    """

    def __init__(
        self,
        source: ImageSource,
        indices: Sequence[int],
        shrink: Callable[[Tensor], Tensor],
        device: torch.device,
        quiet: bool = False,
    ) -> None:
        self.source, self.indices, self.shrink, self.device = source, indices, shrink, device
        self.held: Tensor | None = None
        first = self._read(0)
        if len(indices) * first.nbytes > MEMORY_BYTES:
            return
        held = first.new_empty(len(indices), *first.shape)
        with counting("Reading", len(indices), quiet) as advance:
            for place in range(len(indices)):
                held[place] = self._read(place)
                advance(1)
        self.held = held.to(device)

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, places: Tensor) -> Tensor:
        if self.held is not None:
            return self.held[to_device(places, self.device)].float()
        images = torch.stack([self._read(place) for place in places.tolist()])
        return to_device(images, self.device).float()

    def _read(self, place: int) -> Tensor:
        for ahead in range(len(self)):
            index = self.indices[(place + ahead) % len(self)]
            if index not in self.source.broken and (image := self.source.read(index)) is not None:
                return self.shrink(image).half()
        raise ValueError(f"too few images can be read: {next(iter(self.source.broken.values()))}")

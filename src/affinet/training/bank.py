"""Training images at one small size: held on the device if they fit, and streamed if not."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from affinet._progress import counting
from affinet.data.source import ImageSource

MEMORY_BYTES = 2**30


def to_device(values: Tensor, device: torch.device) -> Tensor:
    """Copy from the host without waiting for the device to finish its work."""
    return (values.pin_memory() if device.type == "cuda" else values).to(device, non_blocking=True)


class ImageBank:
    """Some of a source's images. One that is broken gives way to the next that is not.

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

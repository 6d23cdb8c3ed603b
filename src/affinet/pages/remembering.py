"""Running a network on each tile of a page only once, however often the search comes back to it."""

from collections.abc import Callable
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

Answers = TypeVar("Answers", bound=tuple)

_BATCH = 64  # Tiles whose activations fit in a processor's cache together.


class Remembering(Generic[Answers]):
    """Wraps a function from a batch of tiles to a named tuple of batches."""

    def __init__(self, network: Callable[[Tensor], Answers]) -> None:
        self._network = network
        self._rows: dict[bytes, int] = {}
        self._parts: list[Any] = []

    def __call__(self, tiles: Tensor) -> Answers:
        keys = [tile.tobytes() for tile in tiles.cpu().numpy()]
        if new := {key: index for index, key in enumerate(keys) if key not in self._rows}:
            batches = tiles[list(new.values())].split(_BATCH if tiles.is_cpu else len(new))
            self._parts += map(self._network, batches)
            self._rows |= {key: row for row, key in enumerate(new, len(self._rows))}
        fields = zip(*self._parts, strict=True)
        known = self._parts[0]._make(None if x[0] is None else torch.cat(x) for x in fields)
        self._parts = [known]
        rows = torch.tensor([self._rows[key] for key in keys], device=tiles.device)
        return known._make(None if field is None else field[rows] for field in known)

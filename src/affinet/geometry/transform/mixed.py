"""The transform of a list of images whose sizes differ."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from affinet.geometry.transform.inputs import plain, rewrap
from affinet.geometry.transform.transform import Transform


def _shared(sizes: list[tuple[int, int]]) -> tuple[int, int] | None:
    return sizes[0] if all(size == sizes[0] for size in sizes) else None


def joined(transforms: Iterable[Transform]) -> Transform:
    """One transform for the images of all of these, in order."""
    mixed = MixedTransform([one for transform in transforms for one in transform])
    if mixed.input_size is None or mixed.output_size is None:
        return mixed
    return Transform(mixed.matrix, mixed.input_size, mixed.output_size)


class MixedTransform(Transform):
    """A size that the images do not share is None, and what cannot be stacked comes as a list."""

    parts: list[Transform]

    def __init__(self, parts: list[Transform]) -> None:
        vars(self).update(
            parts=parts,
            matrix=torch.cat([one.matrix for one in parts]),
            input_size=_shared([one.input_size for one in parts]),
            output_size=_shared([one.output_size for one in parts]),
        )

    def __getitem__(self, index: int | slice | Sequence[int] | Tensor) -> Transform:
        if isinstance(index, int):
            return self.parts[index]
        places = torch.arange(len(self), device=index.device if isinstance(index, Tensor) else None)
        chosen = places[list(index) if isinstance(index, Sequence) else index].reshape(-1).tolist()
        return joined(self.parts[i] for i in chosen) if chosen else self.parts[0][:0]

    def __matmul__(self, first: Transform) -> Transform:
        if not isinstance(first, Transform):
            return NotImplemented
        return joined(a @ b for a, b in zip(self.parts, first._for_each(self.parts), strict=True))

    def __rmatmul__(self, second: Transform) -> Transform:
        if not isinstance(second, Transform):
            return NotImplemented
        return joined(a @ b for a, b in zip(second._for_each(self.parts), self.parts, strict=True))

    def inverse(self) -> Transform:
        return MixedTransform([one.inverse() for one in self.parts])

    def to(self, *args: Any, **kwargs: Any) -> Transform:
        return MixedTransform([one.to(*args, **kwargs) for one in self.parts])

    def images(self, x: Any, **options: Any) -> Any:
        if isinstance(x, list):
            return super().images(x, **options)
        return self._gathered(super().images(self._split(x), **options), x)

    def valid_mask(self) -> Any:
        return self._gathered([one.valid_mask() for one in self.parts], self.matrix)

    def _each(self, x: Any, function: Callable[..., Tensor], *options: Any) -> Any:
        if isinstance(x, list):
            return super()._each(x, function, *options)
        if not self._is_batch(x) and function(self.parts[0], x, *options) is x:
            return x
        items = self._split(x)
        results = super()._each(items, function, *options)
        kept = all(result is item for result, item in zip(results, items, strict=True))
        return x if kept else self._gathered(results, x)

    def _is_batch(self, x: Tensor) -> bool:
        return plain(x, "data").shape[:1] == (len(self),) and not hasattr(x, "canvas_size")

    def _split(self, x: Tensor) -> list[Tensor]:
        if not self._is_batch(x):
            raise ValueError(
                f"this transform holds {len(self)} maps, so it needs a batch axis of {len(self)}, "
                f"or a list of {len(self)} items; got shape {tuple(x.shape)}"
            )
        return [rewrap(item, x, self) for item in plain(x, "data").split(1)]

    def _gathered(self, results: list[Tensor], like: Tensor) -> Any:
        if all(result.shape == results[0].shape for result in results):
            return rewrap(torch.cat(results), like, self)
        return [rewrap(result[0], like, self) for result in results]

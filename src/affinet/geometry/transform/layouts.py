"""Tables whose columns the user names, such as a detector's rows of box, score and class."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from affinet.geometry.transform import coordinates
from affinet.geometry.transform.inputs import Maps, check_batch, tv_kind

_PLACES = {"xyxy": 4, "xywh": 4, "cxcywh": 4, "xy": 2}
_WIDTHS = _PLACES | {f"{word}n": width for word, width in _PLACES.items()}
_WIDTHS |= {"score": 1, "label": 1, "_": 1}


@dataclass(frozen=True)
class Layout:
    """What the last axis holds. ``open`` lets more columns follow the words."""

    words: tuple[str, ...]
    open: bool

    def __str__(self) -> str:
        return " ".join(self.words + ("...",) * self.open)

    @property
    def width(self) -> int:
        return sum(_WIDTHS[word] for word in self.words)

    @property
    def box_word(self) -> str | None:
        return next((word for word in self.words if _WIDTHS[word] == 4), None)

    def columns(self, word: str) -> slice:
        start = sum(_WIDTHS[before] for before in self.words[: self.words.index(word)])
        return slice(start, start + _WIDTHS[word])

    def fits(self, x: Tensor) -> bool:
        return x.ndim > 0 and (
            x.shape[-1] >= self.width if self.open else x.shape[-1] == self.width
        )


Layouts = dict[str | None, Layout]
"""By dict key. None stands for tensors that have no name."""


def _parsed(text: Any) -> Layout:
    if isinstance(text, Layout):
        return text
    words = text.split() if isinstance(text, str) else []
    is_open = words[-1:] == ["..."]
    if not words or any(word not in _WIDTHS for word in words[: len(words) - is_open]):
        raise ValueError(
            f'a layout names columns, as "xyxy score label" does, with the words '
            f'{", ".join(_WIDTHS)} and a last "..."; got {text!r}'
        )
    return Layout(tuple(words[: len(words) - is_open]), is_open)


def as_layouts(layout: str | Mapping[Any, Any] | None) -> Layouts:
    if isinstance(layout, Mapping):
        return {key if key is None else str(key): _parsed(text) for key, text in layout.items()}
    return {} if layout is None else {None: _parsed(layout)}


def layout_for(layouts: Layouts, x: Tensor, key: str | None) -> Layout | None:
    layout = None if tv_kind(x) else layouts.get(key or None)
    # A tuple holds other things beside the table.
    is_other = key == "" and layout is not None and not (x.ndim in (2, 3) and layout.fits(x))
    return None if is_other else layout


def _map_columns(transform: Maps, x: Tensor, word: str, clip: bool) -> Tensor:
    if word.endswith("n"):
        before, after = (
            torch.stack([x.new_full((), side) for side in size[::-1] * (_WIDTHS[word] // 2)])
            for size in (transform.input_size, transform.output_size)
        )
        return _map_columns(transform, x * before, word[:-1], clip) / after
    if word == "xy":
        return coordinates.map_points(transform, x, "corner")
    return coordinates.map_boxes(transform, x, word, clip) if word in _PLACES else x


def map_table(transform: Maps, x: Tensor, layout: Layout, clip: bool) -> Tensor:
    if not layout.words:
        return x
    if not layout.fits(x):
        raise ValueError(
            f'the layout "{layout}" needs a last axis of {layout.width}{" or more" * layout.open}, '
            f"got shape {tuple(x.shape)}. If the rows come last, pass x.mT"
        )
    # (N, 6) must not pass for one row an image just because N is the batch's length.
    check_batch(transform, x, 2, "tables")
    x = x if x.is_floating_point() else x.to(transform.matrix.dtype)
    widths = [_WIDTHS[word] for word in layout.words]
    *parts, rest = x.split([*widths, x.shape[-1] - layout.width], -1)
    pairs = zip(parts, layout.words, strict=True)
    return torch.cat([*(_map_columns(transform, *pair, clip) for pair in pairs), rest], -1)

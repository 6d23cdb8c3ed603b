"""The piece of a large reference that is kept, and its resolution."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np
import torch
from torch import Tensor

from affinet.geometry.camera import resizing
from affinet.parts.placements import Array, scaled

MOST_PIXELS = 3_000_000  # That are kept of a reference. A4 at 150 dpi has 2.2 million.


class Window(NamedTuple):
    """``width`` by ``height`` squares of ``step`` pixels a side, from (``left``, ``top``) on."""

    left: int
    top: int
    width: int
    height: int
    step: int

    @classmethod
    def over(cls, left: int, top: int, width: int, height: int) -> "Window":
        """The finest window on a box of pixels that is within the limit."""
        step = min(math.ceil(math.sqrt(width * height / MOST_PIXELS)), width, height)
        return cls(left, top, width // step, height // step, step)

    @classmethod
    def checked(cls, values: Sequence[int] | None, size: tuple[int, int]) -> "Window":
        window = cls(0, 0, size[1], size[0], 1) if values is None else cls(*values)
        rows, columns = window.box
        if (
            min(window[:2]) < 0
            or min(window[2:]) < 1
            or rows.stop > size[0]
            or columns.stop > size[1]
        ):
            raise ValueError(f"{window} does not lie in a reference of {size[1]} x {size[0]}")
        return window

    @property
    def box(self) -> tuple[slice, slice]:
        return (
            slice(self.top, self.top + self.height * self.step),
            slice(self.left, self.left + self.width * self.step),
        )

    @property
    def to_whole(self) -> Array:
        """The matrix from its pixels to the whole reference's."""
        return scaled(1, np.array([self.left, self.top])) @ resizing(self.step)

    def around(self, mask: Array) -> "Window":
        """The finest window that holds a mask on this one's pixels, and a margin."""
        left, top, width, height = cv2.boundingRect(mask.view(np.uint8))
        margin = max(width, height) // 4 + 8
        right, bottom = (
            min(left + width + margin, self.width),
            min(top + height + margin, self.height),
        )
        left, top = max(left - margin, 0), max(top - margin, 0)
        x, y, width, height = (self.step * n for n in (left, top, right - left, bottom - top))
        return self.over(self.left + x, self.top + y, width, height)

    def cut(self, mask: Tensor) -> Tensor:
        """Its pixels of a mask that has the whole reference's size."""
        return mask[self.box][self.step // 2 :: self.step, self.step // 2 :: self.step]

    def pasted(self, mask: Tensor, size: tuple[int, int]) -> Tensor:
        """The inverse of :meth:`cut`."""
        # NumPy allocates it, since a file's few pixels are no measure of this size.
        whole = torch.from_numpy(np.zeros(size, np.uint8))
        whole[self.box] = mask.cpu().repeat_interleave(self.step, 0).repeat_interleave(self.step, 1)
        return whole

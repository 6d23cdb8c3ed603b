"""What a family decides about one page of a file: how it is read, and which region is kept."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

from torch import Tensor
from torch.nn.functional import interpolate

from affinet.canonical.proposal import Decision
from affinet.geometry.canvas import bounds, expanded_region, project, rectangle
from affinet.geometry.homographies import is_surely_affine
from affinet.geometry.warp import centre_of
from affinet.io.picture import Picture
from affinet.pictures import to_bytes, to_tensor

_MOST_PIXELS = 40_000_000  # That are held as floats. A4 at 600 dpi has 35 million.


class PageImage(NamedTuple):
    """A page as a model sees it.

    Attributes:
        image: ``(C, H, W)``, float or uint8.
        scale: Its pixels for each pixel of the page, in x and in y.
    """

    image: Tensor
    scale: tuple[float, float] = (1.0, 1.0)


def on_square_pixels(page: Picture, enough: float = math.inf) -> PageImage:
    """The page at the finer of its two resolutions, downsampled if it is huge.

    Args:
        enough: Rows and columns are skipped as long as at least this many pixels remain.
    """
    if (step := max(int(math.sqrt(math.prod(page.size) / enough)), 1)) > 1:
        page = replace(page, samples=page.samples[::step, ::step])
    across, down = 1 / min(page.aspect, 1), max(page.aspect, 1)
    height, width = page.size[0] * down, page.size[1] * across
    shrink = math.ceil(math.sqrt(height * width / _MOST_PIXELS))
    image = to_tensor(page, shrink)
    if page.aspect != 1:
        size = [max(1, round(side / shrink)) for side in (height, width)]
        image = interpolate(image[None], size, mode="bilinear")[0]
    return PageImage(image, (across / (step * shrink), down / (step * shrink)))


def unconverted(page: Picture) -> PageImage:
    """The same, but an ordinary 8-bit page stays uint8, and shares the picture's memory."""
    is_plain = page.aspect == 1 and math.prod(page.size) <= _MOST_PIXELS
    image = to_bytes(page) if is_plain else None
    return on_square_pixels(page) if image is None else PageImage(image)


@dataclass(frozen=True)
class UprightPage:
    """A page whose pose is decided, and whose canvas is not. Geometry is float64, on the CPU.

    Attributes:
        image: What the model saw, float or uint8.
        decision: What it decided for that image, as a batch of one.
        size: The page's (height, width).
        matrix: ``(3, 3)``, from the page's pixels to upright pixels of the same resolution.
        region: The proposed corners in those upright pixels, if there are any.
        axes: ``[1, 0]`` if the rotation swaps width and height, and otherwise ``[0, 1]``.
        corners: ``(4, 2)``, the decision's corners in the page's pixels, if it has any.
    """

    image: Tensor
    decision: Decision
    size: tuple[int, int]
    matrix: Tensor
    region: Tensor | None
    axes: list[int]
    corners: Tensor | None = None

    @property
    def sides(self) -> Tensor:
        """The page's (width, height) after the nearest quarter turn."""
        return self.matrix.new_tensor(self.size[::-1])[self.axes]

    @property
    def expanded(self) -> Tensor:
        """The corners of the smallest canvas that loses nothing."""
        return expanded_region(self.matrix, self.size)

    def centred(self, sides: Tensor) -> Tensor:
        """The corners of a rectangle of this (width, height) around the page's middle."""
        if is_surely_affine(self.matrix):
            return rectangle(bounds(self.expanded)[0], sides)
        middle = centre_of(self.size, self.matrix)[None] if self.corners is None else self.corners
        return rectangle(bounds(project(self.matrix, middle))[0], sides)


Canvas = Callable[[UprightPage], Tensor | None]
"""Gives the ``(4, 2)`` corners of the region to keep, or None to leave the page as it is."""


def grow(page: UprightPage) -> Tensor | None:
    """The proposed region, which by default is the whole page."""
    if not page.decision.changed:
        return None
    return page.expanded if page.region is None else page.region


def keep(page: UprightPage) -> Tensor | None:
    """As many pixels as the page had."""
    return page.centred(page.sides) if page.decision.changed else None

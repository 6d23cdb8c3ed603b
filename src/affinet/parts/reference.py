"""Reads a reference image and its mask, and keeps no more of them than a search needs."""

import os
from contextlib import closing
from dataclasses import replace
from typing import Any, NamedTuple

import cv2
import numpy as np
from PIL import Image
from torch import Tensor
from torch.nn.functional import avg_pool2d

from affinet.canonical.inputs import as_batch, as_float_images
from affinet.io.picture import Picture
from affinet.io.pillow_images import picture_of
from affinet.io.pixel_limit import MAX_PIXELS
from affinet.io.reading import open_document
from affinet.parts.masking import find_part, is_plain_around
from affinet.parts.placements import Array
from affinet.parts.window import Window
from affinet.pictures import to_tensor

_LEAST_DPI = 20  # Files that know no resolution often state 1.


class Reference(NamedTuple):
    """``(C, h, w)`` pixels and a boolean mask of a window on an image of this ``size``."""

    pixels: Tensor
    mask: Array
    plain: bool
    size: tuple[int, int]
    window: Window
    dpi: float | None


class _Image:
    """One image in any form. Only the pieces that are asked for become floats."""

    def __init__(self, image: Any, name: str) -> None:
        self.name, self.dpi = name, None
        self.source: Picture | Tensor
        if isinstance(image, str | os.PathLike):
            with open_document(image) as document, closing(document.pages_near(1)) as pages:
                self.source = next(pages)[1]
        elif isinstance(image, Image.Image):
            self.source = picture_of(image)
        elif len(batch := as_batch(image, None)) == 1:
            self.source = batch.detach().cpu()
        else:
            raise ValueError(f"{name} must be one image, got a batch of {len(batch)}")
        if isinstance(self.source, Tensor):
            self.size = self.source.shape[2], self.source.shape[3]
        else:
            self.size, dpi = self.source.size, self.source.dpi
            self.dpi = dpi[0] if dpi and dpi[0] >= _LEAST_DPI else None
        if self.size[0] * self.size[1] > MAX_PIXELS:
            raise ValueError(f"{name} is {self}, past the limit of {MAX_PIXELS:,} pixels")

    def __str__(self) -> str:
        return f"{self.size[1]} x {self.size[0]}"

    def __getitem__(self, window: Window) -> Tensor:
        if isinstance(self.source, Tensor):
            piece = as_float_images(self.source[:, :, *window.box]).float()
            pixels = avg_pool2d(piece, window.step)[0]
        else:
            piece_of_page = replace(self.source, samples=self.source.samples[window.box])
            pixels = to_tensor(piece_of_page, window.step)
        if not pixels.isfinite().all():
            raise ValueError(f"{self.name} holds NaN or infinity")
        return pixels


def _light_part(mask: _Image, window: Window) -> Array:
    values = mask[window].amax(0)
    if not values.max() > 0:
        raise ValueError("the mask is all black; it must be light on the part")
    return (values > values.max() / 2).numpy()


def read_reference(image: Any, mask: Any) -> Reference:
    """Without a mask, the part is what lies on a plain background, or else the whole image."""
    source = _Image(image, "the reference")
    given = None if mask is None else _Image(mask, "the mask")
    if given is not None and given.size != source.size:
        raise ValueError(f"the mask is {given}, but the reference is {source}")
    window = Window.over(0, 0, *source.size[::-1])
    pixels = source[window]
    if not (pixels != pixels[:, :1, :1]).any():
        raise ValueError("the reference shows nothing but a plain background")
    if given is not None:
        plain = is_plain_around(pixels, part := _light_part(given, window))
    else:
        plain = (found := find_part(pixels)) is not None
        part = np.ones(pixels.shape[1:], bool) if found is None else found
    if window.step > 1:  # A small part in a large image keeps its resolution.
        whole, window = window, window.around(part)
        pixels, back = source[window], np.linalg.inv(window.to_whole) @ whole.to_whole
        size, border = (window.width, window.height), cv2.BORDER_REPLICATE
        part = cv2.warpAffine(part.astype(np.float32), back[:2], size, borderMode=border) > 0.5
    return Reference(pixels, part, plain, source.size, window, source.dpi)

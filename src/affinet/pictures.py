"""Pictures from files as tensors. ``io`` itself works on NumPy alone."""

import os
from contextlib import closing

import torch
from torch import Tensor

from affinet.io.picture import Picture
from affinet.io.reading import open_document


def to_tensor(picture: Picture, shrink: int = 1) -> Tensor:
    """How a page looks, as :meth:`Picture.to_array` gives it."""
    return torch.from_numpy(picture.to_array(shrink))


def read_image(path: str | os.PathLike[str], page: int = 1) -> Tensor:
    """A page of an image file or a PDF as it looks: float ``(1 or 3, H, W)`` in [0, 1].

    Its orientation is applied, its depth is kept, and transparency is laid over a colour that
    contrasts with the ink.

    Args:
        page: Of a TIFF's or PDF's pages or an animation's frames, counted from 1.

    Raises:
        :class:`BrokenImage` if the file cannot be read, and ``ValueError`` if it has no such page.
    """
    if page < 1:
        raise ValueError(f"pages are counted from 1, got page={page}")
    with open_document(path) as document, closing(document.pages_near(page)) as pages:
        for number, picture in pages:
            if number == page:
                return to_tensor(picture)
    raise ValueError(f"{path} has no page {page}; its last is page {number}")

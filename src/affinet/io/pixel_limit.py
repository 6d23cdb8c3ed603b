"""The limit on the pixels of a page. Formats read it here, so none takes it as an argument."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from PIL import Image

MAX_PIXELS = 80_000_000  # A3 at 600 dpi has 70 million.

_limit = ContextVar("max_pixels", default=MAX_PIXELS)
_lock = threading.Lock()
_for_pillow: list[int] = []  # Its own limit, then each higher one that is in force.


def pixel_limit() -> int:
    return _limit.get()


def too_large() -> str:
    return f"past the limit of {pixel_limit():,} pixels a page, which --max-pixels sets"


@contextmanager
def _allowed_in_pillow(pixels: int) -> Iterator[None]:
    """Pillow's limit is the whole process's, so the last thread to leave puts it back."""
    with _lock:
        own = _for_pillow[0] if _for_pillow else Image.MAX_IMAGE_PIXELS
        if raised := own is not None and pixels > own:
            _for_pillow.extend([pixels] if _for_pillow else [own or 0, pixels])
            Image.MAX_IMAGE_PIXELS = max(_for_pillow)
    try:
        yield
    finally:
        if raised:
            with _lock:
                _for_pillow.remove(pixels)
                Image.MAX_IMAGE_PIXELS = max(_for_pillow)
                if len(_for_pillow) == 1:
                    _for_pillow.clear()


@contextmanager
def limited_to(pixels: int) -> Iterator[None]:
    """Inside, and in this thread only, a page may have so many pixels."""
    token = _limit.set(pixels)
    try:
        with _allowed_in_pillow(pixels):
            yield
    finally:
        _limit.reset(token)

"""WebP, which is written without loss."""

import struct
from collections.abc import Iterator
from typing import IO, Any

from PIL import WebPImagePlugin

from affinet.io import dropped, exif
from affinet.io.formats.pillow import PillowFormat
from affinet.io.metadata import Metadata
from affinet.io.picture import Picture

_REPLACED = {b"VP8 ", b"VP8L", b"VP8X", b"ALPH", b"ANIM", b"ANMF", b"ICCP", b"EXIF", b"XMP "}


def _other_chunks(file: IO[bytes]) -> Iterator[str]:
    file.seek(4)
    start, end = 12, 8 + int.from_bytes(file.read(4), "little")
    while start + 8 <= end:
        file.seek(start)
        kind, length = struct.unpack("<4sI", file.read(8))
        if kind not in _REPLACED:
            yield f"WebP chunk {kind.decode('ascii', 'replace')}"
        start += 8 + length + length % 2
    file.seek(end)
    if file.read().strip(b"\0"):
        yield dropped.TRAILER


class WebP(PillowFormat):
    name = "WebP"
    suffixes = (".webp",)
    signature = rb"RIFF....WEBP"
    opener = WebPImagePlugin.WebPImageFile
    longest_side = 16383
    holds = frozenset({"ICC profile", "EXIF", "XMP"})

    def metadata(self, image: Any, file: IO[bytes]) -> Metadata:
        return super().metadata(image, file).dropping(_other_chunks(file))

    def save_options(self, page: Picture) -> dict[str, Any]:
        block = exif.encode(page.metadata.tags, page.dpi, needs_dpi=True)  # Its only place.
        return super().save_options(page) | {"lossless": True, "exact": True, "exif": block}

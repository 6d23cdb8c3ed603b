"""WebP, which is written without loss."""

from typing import Any

from PIL import WebPImagePlugin

from affinet.files import exif
from affinet.files.formats.pillow import PillowFormat
from affinet.files.picture import Picture


class WebP(PillowFormat):
    name = "WebP"
    suffixes = (".webp",)
    signature = rb"RIFF....WEBP"
    opener = WebPImagePlugin.WebPImageFile
    longest_side = 16383
    holds = frozenset({"ICC profile", "EXIF", "XMP"})

    def save_options(self, page: Picture) -> dict[str, Any]:
        block = exif.encode(page.metadata.tags, page.dpi, needs_dpi=True)  # Its only place.
        return super().save_options(page) | {"lossless": True, "exact": True, "exif": block}

"""WebP, which is written without loss."""

from typing import Any

from PIL import WebPImagePlugin

from affinet.files.formats.pillow import PillowFormat
from affinet.files.metadata import exif_with
from affinet.files.picture import Picture


class WebP(PillowFormat):
    name = "WebP"
    suffixes = (".webp",)
    signature = rb"RIFF....WEBP"
    opener = WebPImagePlugin.WebPImageFile
    longest_side = 16383

    def save_options(self, page: Picture) -> dict[str, Any]:
        exif = exif_with(page.dpi) if page.dpi else b""  # The only place for a resolution.
        return super().save_options(page) | {"lossless": True, "exact": True, "exif": exif}

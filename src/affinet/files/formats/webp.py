"""WebP, which is written without loss."""

from typing import Any

from PIL import WebPImagePlugin

from affinet.files.formats.pillow import PillowFormat
from affinet.files.picture import Picture


class WebP(PillowFormat):
    name = "WebP"
    suffixes = (".webp",)
    signature = rb"RIFF....WEBP"
    opener = WebPImagePlugin.WebPImageFile
    longest_side = 16383

    def save_options(self, page: Picture) -> dict[str, Any]:
        exif = page.notes.exif_for(page.size, page.dpi, needs_dpi=True)  # Its only place.
        return super().save_options(page) | {"lossless": True, "exact": True, "exif": exif}

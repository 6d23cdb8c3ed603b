"""BMP."""

import struct
from typing import IO, Any

from PIL import BmpImagePlugin, Image

from affinet.files.formats.pillow import PillowFormat
from affinet.files.picture import Picture
from affinet.files.pillow_images import stored_picture


def _with_alpha(image: Any, file: IO[bytes]) -> Image.Image:
    """Many programs keep alpha in a 32-bit BMP's spare byte, which Pillow drops."""
    _, _, offset, (raw_mode, *layout) = image.tile[0]
    if raw_mode != "BGRX" or image.info["compression"] != 0:
        return image
    file.seek(offset)
    rgba = Image.frombytes("RGBA", image.size, file.read(), "raw", "BGRA", *layout)
    least, most = rgba.getchannel("A").getextrema()
    return rgba if least != most == 255 else image


def _write_with_alpha(picture: Picture, file: IO[bytes]) -> None:
    """Pillow writes the old header, under which most readers, itself included, ignore alpha."""
    pixels = picture.samples[::-1, :, [2, 1, 0, 3]].tobytes()
    per_metre = (round(dots / 0.0254) for dots in picture.dpi or (0, 0))
    bit_fields, masks = 3, (0xFF0000, 0xFF00, 0xFF, 0xFF000000)
    layout = (108, *picture.size[::-1], 1, 32, bit_fields, len(pixels), *per_metre)
    header = struct.pack("<IiiHHIIii8x4I4s48x", *layout, *masks, b"BGRs")
    start = 14 + len(header)
    file.write(struct.pack("<2sI4xI", b"BM", start + len(pixels), start) + header + pixels)


class Bmp(PillowFormat):
    name = "BMP"
    suffixes = (".bmp",)
    signature = rb"BM"
    opener = BmpImagePlugin.BmpImageFile

    def decode(self, image: Any, file: IO[bytes]) -> Picture:
        return stored_picture(_with_alpha(image, file))

    def save_options(self, page: Picture) -> dict[str, Any]:
        return {"dpi": page.dpi or (0, 0)}  # Or Pillow writes 96.

    def write_page(self, page: Picture, file: IO[bytes]) -> None:
        (_write_with_alpha if page.mode == "RGBA" else super().write_page)(page, file)

"""PNG. Pillow opens 16-bit colour as 8 bits and cannot save it, so imagecodecs does both."""

import struct
import zlib
from typing import IO, Any

import imagecodecs
import numpy as np
from PIL import PngImagePlugin

from affinet.files.formats.pillow import PillowFormat
from affinet.files.picture import Picture

_HEADER = 33  # Bytes of the signature and the first chunk.
_DEEP_MODES = {"LA;16B": "LA", "RGB;16B": "RGB", "RGBA;16B": "RGBA"}


class Png(PillowFormat):
    name = "PNG"
    suffixes = (".png",)
    signature = rb"\x89PNG"
    opener = PngImagePlugin.PngImageFile

    def decode(self, image: Any, file: IO[bytes]) -> Picture:
        if image.is_animated or not (mode := _DEEP_MODES.get(image.tile[0][3])):
            return super().decode(image, file)
        image.load()  # Finds the metadata that follows the pixels.
        file.seek(0)
        samples = imagecodecs.png_decode(file.read())[..., : len(mode)]
        if (key := image.info.get("transparency")) is not None:
            alpha = (samples != key).any(-1) * np.uint16(65535)
            samples, mode = np.dstack([samples, alpha]), mode + "A"
        return Picture(samples, mode, self.name)

    def write_page(self, page: Picture, file: IO[bytes]) -> None:
        if page.samples.dtype != np.uint16 or page.mode == "L":
            return super().write_page(page, file)
        encoded = imagecodecs.png_encode(np.ascontiguousarray(page.samples))
        file.write(encoded[:_HEADER])
        if page.icc:
            PngImagePlugin.putchunk(file, b"iCCP", b"ICC Profile\0\0" + zlib.compress(page.icc))
        if page.dpi:
            per_metre = (round(dots / 0.0254) for dots in page.dpi)
            PngImagePlugin.putchunk(file, b"pHYs", struct.pack(">IIB", *per_metre, 1))
        file.write(encoded[_HEADER:])

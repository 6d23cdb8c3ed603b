"""BMP. Pillow knows only some layouts of bit fields and writes no alpha, so imagecodecs helps."""

import io
import struct
from collections.abc import Iterator
from dataclasses import replace
from typing import IO, Any

import imagecodecs
import numpy as np
from PIL import BmpImagePlugin, Image

from affinet.io.exif import as_dpi
from affinet.io.formats.base import PillowFormat, check_size
from affinet.io.picture import Picture
from affinet.io.pillow_images import stored_picture

_BIT_FIELDS = 3
# Offsets in the file. Version 3 of the header ends at the masks, and version 5 after the profile's.
_RESOLUTION, _MASKS, _COLOUR, _PROFILE, _END = 38, 54, 70, 126, 138
_INCH = 0.0254


def _header_end(content: bytes) -> int:
    return 14 + int.from_bytes(content[14:18], "little")


def _with_alpha(image: Any, file: IO[bytes]) -> Image.Image:
    """Many programs keep alpha in a 32-bit BMP's spare byte, which Pillow drops."""
    _, _, offset, (raw_mode, *layout) = image.tile[0]
    if raw_mode != "BGRX" or image.info["compression"] != 0:
        return image
    file.seek(offset)
    rgba = Image.frombytes("RGBA", image.size, file.read(), "raw", "BGRA", *layout)
    least, most = rgba.getchannel("A").getextrema()
    return rgba if least != most == 255 else image


def _decode_bit_fields(content: bytes) -> Picture:
    check_size(*map(abs, struct.unpack_from("<ii", content, 18)))
    # A short header has no mask for alpha, and imagecodecs would take the first pixel for one.
    samples = imagecodecs.bmp_decode(content)[..., : 4 if _header_end(content) >= _COLOUR else 3]
    across, down = struct.unpack_from("<ii", content, _RESOLUTION)
    dpi = as_dpi(across, down, _INCH)
    return Picture(samples, "RGBA"[: samples.shape[-1]], Bmp.name, dpi=dpi)


def _with_colour_space(page: Picture, content: bytes) -> Picture:
    """Later versions of the header declare one, by numbers or by a profile."""
    header = content[: min(_header_end(content), _END)]
    colour = header[_COLOUR:_PROFILE]
    if colour.startswith(b"DEBM") and len(header) == _END:
        start, length = struct.unpack_from("<II", header, _PROFILE)
        return replace(page, icc=content[14 + start : 14 + start + length])
    if colour.startswith(b"KNIL"):
        return replace(page, metadata=page.metadata.dropping(["link to a colour profile"]))
    return replace(page, options={"colour space": colour}) if any(colour) else page


def _with_header(page: Picture, content: bytes) -> bytes:
    """The file with the page's resolution and colour space, which the encoders do not write."""
    end, profile = _header_end(content), page.icc or b""
    header, rest = bytearray(content[:end]), content[end:]
    per_metre = (round(dots / _INCH) for dots in page.dpi or (0, 0))
    struct.pack_into("<ii", header, _RESOLUTION, *per_metre)
    colour: Any = page.options.get("colour space", b"BGRs" * page.has_alpha)
    if profile or colour:
        colour = b"DEBM".ljust(52, b"\0") + b"\4" if profile else colour  # Perceptual intent.
        header = header[:_COLOUR].ljust(_COLOUR, b"\0") + colour.ljust(_END - _COLOUR, b"\0")
        if profile:
            struct.pack_into("<II", header, _PROFILE, _END - 14 + len(rest), len(profile))
    pixels = int.from_bytes(content[10:14], "little") + len(header) - end
    length = len(header) + len(rest) + len(profile)
    struct.pack_into("<I4xII", header, 2, length, pixels, len(header) - 14)
    return bytes(header) + rest + profile


class Bmp(PillowFormat):
    name = "BMP"
    suffixes = (".bmp",)
    signature = rb"BM"
    opener = BmpImagePlugin.BmpImageFile
    holds = frozenset({"ICC profile"})

    def read(self, file: IO[bytes]) -> Iterator[Picture]:
        content = file.read()
        has_fields = _header_end(content) >= _MASKS and content[30:31] == bytes([_BIT_FIELDS])
        pages = [_decode_bit_fields(content)] if has_fields else super().read(io.BytesIO(content))
        return (_with_colour_space(page, content) for page in pages)

    def decode(self, image: Any, file: IO[bytes]) -> Picture:
        return stored_picture(_with_alpha(image, file))

    def encode_page(self, page: Picture, file: IO[bytes]) -> None:
        encoded = io.BytesIO()
        if page.mode == "RGBA":
            encoded.write(imagecodecs.bmp_encode(np.ascontiguousarray(page.samples)))
        else:
            super().encode_page(page, encoded)
        file.write(_with_header(page, encoded.getvalue()))

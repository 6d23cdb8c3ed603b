"""PNG. Pillow opens 16-bit colour as 8 bits and cannot save it, so imagecodecs does both."""

import re
import struct
import zlib
from contextlib import suppress
from dataclasses import replace
from typing import IO, Any

import imagecodecs
import numpy as np
from PIL import PngImagePlugin

from affinet.files.formats.pillow import PillowFormat
from affinet.files.notes import EXIF_MARK, Notes
from affinet.files.picture import Picture

_HEADER = 33  # Bytes of the signature and the first chunk.
_DEEP_MODES = {"LA;16B": "LA", "RGB;16B": "RGB", "RGBA;16B": "RGBA"}
_XMP = "XML:com.adobe.xmp"
_PROFILE = "Raw profile type "  # ImageMagick's and ExifTool's way to hold other formats' metadata.
# What is written anew, and ImageMagick's copies of tags that a warp makes untrue.
_NO_TEXT = re.compile(
    f"{_XMP}|{_PROFILE}(exif|APP1|xmp|iptc|8bim)"
    "|(exif|tiff):(Orientation|Pixel.Dimension|(Exif)?Image(Width|Length)|.Resolution|thumbnail:.*)"
)


def _profile(text: dict[str, str], name: str) -> bytes:
    with suppress(ValueError):  # Damaged metadata is no reason to refuse the pixels.
        return bytes.fromhex("".join(text.get(_PROFILE + name, "").split()[2:]))
    return b""


def _text_chunks(page: Picture) -> PngImagePlugin.PngInfo:
    notes, chunks = page.notes, PngImagePlugin.PngInfo()
    for keyword, text in notes.text.items():
        chunks.add_text(keyword, text)
    if notes.comment:
        try:
            chunks.add_text("Comment", notes.comment.rstrip(b"\0").decode())
        except UnicodeDecodeError:
            chunks.add_text("Comment", notes.comment.rstrip(b"\0"))
    if notes.iptc:
        chunks.add_text(f"{_PROFILE}iptc", f"\niptc\n{len(notes.iptc):8}\n{notes.iptc.hex()}\n")
    if notes.xmp:
        chunks.add_itxt(_XMP, notes.xmp_for(page.size).rstrip(b"\0"))
    return chunks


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

    def notes(self, image: Any) -> Notes:
        # Not `image.text`, which leaves an animation's frame.
        text = {key: value for key, value in image.info.items() if isinstance(value, str)}
        exif = image.info.get("exif") or _profile(text, "exif") or _profile(text, "APP1")
        xmp = image.info.get("xmp") or text.get(_XMP) or _profile(text, "xmp")
        return replace(
            Notes.from_info({"exif": exif, "xmp": xmp}),
            iptc=_profile(text, "iptc"),
            text={key: value for key, value in text.items() if not _NO_TEXT.fullmatch(key)},
        )

    def save_options(self, page: Picture) -> dict[str, Any]:
        return super().save_options(page) | {"pnginfo": _text_chunks(page)}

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
        if exif := page.notes.exif_for(page.size, page.dpi):
            PngImagePlugin.putchunk(file, b"eXIf", exif.removeprefix(EXIF_MARK))
        for kind, data, *_ in _text_chunks(page).chunks:
            PngImagePlugin.putchunk(file, kind, data)
        file.write(encoded[_HEADER:])

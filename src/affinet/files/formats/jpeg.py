"""JPEG. Further images in a phone's file are previews or depth maps, and are not read."""

import os
import struct
from dataclasses import replace
from typing import IO, Any

import numpy as np
from PIL import JpegImagePlugin

from affinet.files.formats.base import Outcome
from affinet.files.formats.pillow import PillowFormat
from affinet.files.metadata import dpi_in, exif_of
from affinet.files.notes import Notes
from affinet.files.picture import Picture

_LARGEST_DENSITY = 65535
_LARGEST_SEGMENT = 65533
_XMP_HEADER = 29  # Bytes before the packet in its segment.
_IPTC = 0x0404  # Among Photoshop's resources, of which another is a thumbnail.
_FULL_COLOUR, _HALF_ACROSS = 0, 1  # Pillow's numbers for 4:4:4 and 4:2:2.


def _own_quality(image: Any, length: int) -> dict[str, object]:
    numbers = [layer[3] for layer in image.layer]
    while len(numbers) > 1 and numbers[-1] == numbers[-2]:  # Pillow repeats the last table.
        numbers.pop()
    # Pillow has room to optimise only a file of under two bytes a pixel.
    roomy = length < image.width * image.height
    return {
        "qtables": [image.quantization[number] for number in numbers],
        "subsampling": max(JpegImagePlugin.get_sampling(image), _FULL_COLOUR),
        "optimize": roomy,
        "progressive": roomy and "progressive" in image.info,
    }


def _quality(page: Picture) -> dict[str, Any]:
    if page.format != Jpeg.name or not page.options:
        return {"quality": 95, "subsampling": _FULL_COLOUR}
    options: dict[str, Any] = dict(page.options)
    if page.transposed:  # So are the frequencies in each block.
        tables = np.reshape(options["qtables"], (-1, 8, 8)).swapaxes(1, 2)
        options["qtables"] = tables.reshape(-1, 64).tolist()
        if options["subsampling"] == _HALF_ACROSS:
            options["subsampling"] = _FULL_COLOUR
    return options


def _iptc_segment(iptc: bytes) -> bytes:
    resource = struct.pack(">4sHHI", b"8BIM", _IPTC, 0, len(iptc)) + iptc + bytes(len(iptc) % 2)
    body = b"Photoshop 3.0\0" + resource
    return struct.pack(">HH", 0xFFED, 2 + len(body)) + body


class Jpeg(PillowFormat):
    name = "JPEG"
    suffixes = (".jpg", ".jpeg", ".jpe", ".jfif")
    signature = rb"\xff\xd8\xff"
    opener = JpegImagePlugin.JpegImageFile
    longest_side = 65500

    def options(self, image: Any, file: IO[bytes]) -> dict[str, object]:
        # A lossless JPEG has no tables.
        has_tables = all(layer[3] in image.quantization for layer in image.layer)
        return _own_quality(image, file.seek(0, os.SEEK_END)) if has_tables else {}

    def notes(self, image: Any) -> Notes:
        return replace(
            super().notes(image),
            iptc=image.info.get("photoshop", {}).get(_IPTC, b""),
            comment=b"\n".join(data for marker, data in image.applist if marker == "COM"),
        )

    def dpi(self, image: Any) -> tuple[float, float] | None:
        # With no unit in the JFIF header, Pillow's figure is 72, or EXIF's horizontal one twice.
        header = super().dpi(image) if image.info.get("jfif_unit") in (1, 2) else None
        exif = dpi_in(exif_of(image))
        # The header holds whole numbers, so EXIF is the more exact where they agree.
        return exif if exif and header in (None, tuple(map(round, exif))) else header

    def saved_as(self, outcome: Outcome) -> str:
        options = self.save_options(outcome.sample)
        segments = [len(options.get(key, b"")) for key in ("exif", "comment")]
        segments.append(len(options.get("xmp", b"")) + _XMP_HEADER)
        fits = outcome.longest_side <= self.longest_side and max(segments) <= _LARGEST_SEGMENT
        # A quarter turn is lossless, which it would not be if saved as JPEG again.
        if outcome.exact or not fits:
            return "TIFF" if outcome.sample.mode == "CMYK" else "PNG"
        return self.name

    def save_options(self, page: Picture) -> dict[str, Any]:
        options = super().save_options(page) | _quality(page)
        if page.dpi and max(page.dpi) > _LARGEST_DENSITY:
            del options["dpi"]
        if page.dpi and options.get("dpi") != tuple(map(round, page.dpi)):
            options["exif"] = page.notes.exif_for(page.size, page.dpi, needs_dpi=True)
        if page.notes.iptc:
            options["extra"] = _iptc_segment(page.notes.iptc)
        return options

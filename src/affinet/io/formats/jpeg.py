"""JPEG. Further images in a phone's file are not read, only named."""

import os
import re
import struct
from collections.abc import Iterator
from dataclasses import replace
from typing import IO, Any

import numpy as np
from PIL import JpegImagePlugin

from affinet.io import dropped, exif, xmp
from affinet.io.formats.base import Outcome
from affinet.io.formats.pillow import PillowFormat
from affinet.io.metadata import Metadata
from affinet.io.picture import Picture

_LARGEST_DENSITY = 65535
_LARGEST_SEGMENT = 65533
_LARGEST_XMP = _LARGEST_SEGMENT - 29  # The segment's header comes first.
_EXTENDED_XMP, _PHOTOSHOP = b"http://ns.adobe.com/xmp/extension/\0", b"Photoshop 3.0\0"
_EXTENSION_HEADER = len(_EXTENDED_XMP) + 40  # An identifier, the whole length, and an offset.
# Segments that are written anew, or only point to what follows the image.
_REPLACED = re.compile(
    rb"JFIF|Exif\0|http://ns.adobe.com/x|ICC_PROFILE|Photoshop 3.0|Adobe|MPF\0|urn:iso:|AMPF|\0*\Z"
)
_SEGMENT_NAMES = {
    b"JFXX": dropped.PREVIEW,
    b"FLIR": dropped.THERMAL,
    b"AROT": dropped.GAIN_MAP,
    b"JP": dropped.CREDENTIALS,
    b"Ducky": "Photoshop settings",
    b"FPXR": "FlashPix data",
}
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


def _segment(marker: int, body: bytes) -> bytes:
    return struct.pack(">HH", marker, 2 + len(body)) + body


def _extension_segments(extension: bytes, identifier: bytes) -> Iterator[bytes]:
    step = _LARGEST_SEGMENT - _EXTENSION_HEADER
    for start in range(0, len(extension), step):
        header = _EXTENDED_XMP + identifier + struct.pack(">II", len(extension), start)
        yield _segment(0xFFE1, header + extension[start : start + step])


def _resource_segments(resources: bytes) -> Iterator[bytes]:
    step = _LARGEST_SEGMENT - len(_PHOTOSHOP)
    for start in range(0, len(resources), step):
        yield _segment(0xFFED, _PHOTOSHOP + resources[start : start + step])


def _extended_xmp(segments: list[bytes], packet: bytes) -> bytes:
    """Only the extension that the packet names counts. Its parts may come in any order."""
    start = len(_EXTENDED_XMP)
    parts = [s[start:] for s in segments if s.startswith(_EXTENDED_XMP)]
    return b"".join(part[40:] for part in sorted(parts) if part[:32] in packet)


def _other_segments(image: Any) -> Iterator[str]:
    for marker, data in image.applist:
        if data.startswith(b"JFIF") and any(data[12:14]):
            yield dropped.PREVIEW
        elif marker != "COM" and not _REPLACED.match(data):
            names = (name for start, name in _SEGMENT_NAMES.items() if data.startswith(start))
            yield next(names, f"JPEG segment {marker}")


def _after_the_image(content: bytes) -> Iterator[str]:
    """The names of the further images and other data that follow."""
    end = exif.jpeg_end(content) or len(content)
    while rest := content[end:].lstrip(b"\0\r\n"):
        is_image = rest.startswith(b"\xff\xd8\xff")
        content, end = rest, (is_image and exif.jpeg_end(rest)) or len(rest)
        if part := content[:end].strip(b"\0\xff"):
            names = dropped.recognised_in(part)
            if is_image:
                yield names[0] if names else dropped.FURTHER_IMAGE
            else:
                yield from names or [dropped.TRAILER]


class Jpeg(PillowFormat):
    name = "JPEG"
    suffixes = (".jpg", ".jpeg", ".jpe", ".jfif")
    signature = rb"\xff\xd8\xff"
    opener = JpegImagePlugin.JpegImageFile
    longest_side = 65500
    holds = frozenset({"ICC profile", "EXIF", "XMP", "IPTC", "comment"})

    def options(self, image: Any, file: IO[bytes]) -> dict[str, object]:
        # A lossless JPEG has no tables.
        has_tables = all(layer[3] in image.quantization for layer in image.layer)
        return _own_quality(image, file.seek(0, os.SEEK_END)) if has_tables else {}

    def metadata(self, image: Any, file: IO[bytes]) -> Metadata:
        metadata, segments = super().metadata(image, file), [data for _, data in image.applist]
        resources = [s.removeprefix(_PHOTOSHOP) for s in segments if s.startswith(_PHOTOSHOP)]
        metadata = replace(
            metadata.with_resources(b"".join(resources)),
            extended_xmp=_extended_xmp(segments, metadata.xmp),
            comment=b"\n".join(data for marker, data in image.applist if marker == "COM"),
        )
        file.seek(0)
        return metadata.dropping([*_other_segments(image), *_after_the_image(file.read())])

    def dpi(self, image: Any) -> tuple[float, float] | None:
        # With no unit in the JFIF header, Pillow's figure is 72, or EXIF's horizontal one twice.
        header = super().dpi(image) if image.info.get("jfif_unit") in (1, 2) else None
        tags = exif.dpi_in(exif.exif_of(image))
        # The header holds whole numbers, so EXIF is the more exact where they agree.
        return tags if tags and header in (None, tuple(map(round, tags))) else header

    def saved_as(self, outcome: Outcome) -> str:
        options = self.save_options(outcome.sample.with_updated_metadata())
        segments = [len(options.get(key, b"")) for key in ("exif", "comment")]
        segments.append(len(options["xmp"]) + _LARGEST_SEGMENT - _LARGEST_XMP)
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
            options["exif"] = exif.encode(page.metadata.tags, page.dpi, needs_dpi=True)
        options["xmp"], *extension = xmp.split(page.metadata.xmp, _LARGEST_XMP)
        resources = page.metadata.resources if page.metadata.iptc else b""
        segments = *_extension_segments(*extension), *_resource_segments(resources)
        return options | {"extra": b"".join(segments)}

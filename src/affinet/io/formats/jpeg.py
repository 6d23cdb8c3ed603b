"""JPEG. Further images in a phone's file are not read, only named."""

import re
import struct
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import IO, Any, NamedTuple

import imagecodecs
import numpy as np
from PIL import JpegImagePlugin

from affinet.io import exif, xmp
from affinet.io.formats.base import Outcome, PillowFormat, with_updated_metadata
from affinet.io.metadata import Dropped, Metadata, recognised_in
from affinet.io.orientation import check_page_count, orientation_in, rotated, with_xmp_orientation
from affinet.io.picture import Picture
from affinet.io.tiff_tags import TiffEditor

_LARGEST_DENSITY = 65535
_LARGEST_SEGMENT = 65533
_APP0, _APP1, _APP2, _APP13, _START_OF_SCAN = 0xE0, 0xE1, 0xE2, 0xED, 0xDA
_MARKER = re.compile(rb"\xff([\xc0-\xcf\xda-\xfe])")  # Those that have a length.
_XMP, _MPF = b"http://ns.adobe.com/xap/1.0/\0", b"MPF\0"
_LARGEST_EXIF = _LARGEST_SEGMENT - len(exif.EXIF_MARK)
_MP_ENTRIES = 0xB002
_MP_VIEWS = 1, 2  # The classes of large thumbnails, and of the frames of a stereo pair or panorama.
_LARGEST_XMP = _LARGEST_SEGMENT - len(_XMP)
_EXTENDED_XMP, _PHOTOSHOP = b"http://ns.adobe.com/xmp/extension/\0", b"Photoshop 3.0\0"
_EXTENSION_HEADER = len(_EXTENDED_XMP) + 40  # An identifier, the whole length, and an offset.
# Segments that are written anew, or only point to what follows the image.
_REPLACED = re.compile(
    rb"JFIF|Exif\0|http://ns.adobe.com/x|ICC_PROFILE|Photoshop 3.0|Adobe|MPF\0|urn:iso:|AMPF|\0*\Z"
)
_SEGMENT_NAMES = {
    b"JFXX": Dropped.PREVIEW,
    b"FLIR": Dropped.THERMAL,
    b"AROT": Dropped.GAIN_MAP,
    b"JP": Dropped.CREDENTIALS,
    b"Ducky": "Photoshop settings",
    b"FPXR": "FlashPix data",
}
_FULL_COLOUR, _HALF_ACROSS, _HALF_EACH_WAY = range(3)  # Pillow's 4:4:4, 4:2:2 and 4:2:0.
_HUFFMAN_TABLES = 0xC4
# The code counts of the standard's example table for luminance, which most devices use.
_STANDARD_CODES = bytes([0x10, 0, 2, 1, 3, 3, 2, 4, 3, 5, 5, 4, 4, 0, 0, 1, 125])


def _own_quality(image: Any, content: bytes) -> dict[str, object]:
    numbers = [layer[3] for layer in image.layer]
    while len(numbers) > 1 and numbers[-1] == numbers[-2]:  # Pillow repeats the last table.
        numbers.pop()
    # Pillow has room to optimise only a file of under two bytes a pixel.
    roomy = len(content) < image.width * image.height
    # Optimising doubles the time, so it is done only where the file would otherwise grow.
    tables = (content[body] for marker, body in _segments(content) if marker == _HUFFMAN_TABLES)
    is_standard = any(_STANDARD_CODES in table for table in tables)
    return {
        "qtables": [image.quantization[number] for number in numbers],
        "subsampling": max(JpegImagePlugin.get_sampling(image), _FULL_COLOUR),
        "optimize": roomy and not is_standard,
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
    return struct.pack(">BBH", 0xFF, marker, 2 + len(body)) + body


def _extension_segments(extension: bytes, identifier: bytes) -> Iterator[bytes]:
    step = _LARGEST_SEGMENT - _EXTENSION_HEADER
    for start in range(0, len(extension), step):
        header = _EXTENDED_XMP + identifier + struct.pack(">II", len(extension), start)
        yield _segment(_APP1, header + extension[start : start + step])


def _resource_segments(resources: bytes) -> Iterator[bytes]:
    step = _LARGEST_SEGMENT - len(_PHOTOSHOP)
    for start in range(0, len(resources), step):
        yield _segment(_APP13, _PHOTOSHOP + resources[start : start + step])


def _extended_xmp(segments: list[bytes], packet: bytes) -> bytes:
    """Only the extension that the packet names counts. Its parts may come in any order."""
    start = len(_EXTENDED_XMP)
    parts = [s[start:] for s in segments if s.startswith(_EXTENDED_XMP)]
    return b"".join(part[40:] for part in sorted(parts) if part[:32] in packet)


def _other_segments(image: Any) -> Iterator[str]:
    for marker, data in image.applist:
        if data.startswith(b"JFIF") and any(data[12:14]):
            yield Dropped.PREVIEW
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
            names = recognised_in(part)
            if is_image:
                yield names[0] if names else Dropped.FURTHER_IMAGE
            else:
                yield from names or [Dropped.TRAILER]


class _Segment(NamedTuple):
    marker: int
    body: slice


def _segments(data: bytes | bytearray, start: int = 0) -> Iterator[_Segment]:
    """The segments before the first scan. Stray bytes between them are skipped, as decoders do."""
    while (match := _MARKER.search(data, start)) and (marker := match[1][0]) != _START_OF_SCAN:
        start = match.end() + max(2, *struct.unpack_from(">H", data, match.end()))
        yield _Segment(marker, slice(match.end() + 2, start))


def _payloads(data: bytearray, marker: int, header: bytes, start: int = 0) -> list[slice]:
    """What follows the header, in each segment that has it."""
    return [
        slice(body.start + len(header), body.stop)
        for found, body in _segments(data, start)
        if found == marker and data.startswith(header, body.start, body.stop)
    ]


def _update_jpeg(data: bytearray, orientation: int, start: int = 0) -> None:
    """Overwrite every orientation that the image at ``start`` states already."""
    for span in _payloads(data, _APP1, exif.EXIF_MARK, start):
        data[span] = exif.with_exif_orientation(bytes(data[span]), orientation)
    for span in _payloads(data, _APP1, _XMP, start):
        data[span] = with_xmp_orientation(bytes(data[span]), orientation)


def _update_mp_index(
    data: bytearray, index: slice, orientation: int, position: int, growth: int
) -> None:
    """Prepare the index of a multi-picture file for ``growth`` more bytes at ``position``.

    Previews rotate with the image. A gain map or a depth map takes the image's orientation anyway.
    """
    editor = TiffEditor(data[index])
    layout = struct.Struct(editor.order + "III4x")
    for entry in editor.entries(editor.first, _MP_ENTRIES):
        table = range(index.start + entry.values, index.stop - layout.size + 1, layout.size)
        for row in table[: entry.length // layout.size]:
            kind, size, offset = layout.unpack_from(data, row)
            if offset == 0:  # The first image, unless a removed one has left its row empty.
                size += growth if size else 0
            else:
                start = index.start + offset
                if kind >> 16 & 0xFF in _MP_VIEWS and data.startswith(b"\xff\xd8", start):
                    _update_jpeg(data, orientation, start)
                offset += growth if position > index.start else 0
            struct.pack_into(editor.order + "II", data, row + 4, size, offset)


class Jpeg(PillowFormat):
    name = "JPEG"
    suffixes = (".jpg", ".jpeg", ".jpe", ".jfif")
    signature = rb"\xff\xd8\xff"
    opener = JpegImagePlugin.JpegImageFile
    longest_side = 65500
    has_orientation = True
    holds = frozenset({"ICC profile", "EXIF", "XMP", "IPTC", "comment"})

    def decode(self, image: Any, file: IO[bytes]) -> Picture:
        file.seek(0)
        content = file.read()
        # Pillow decodes alike, but copies thrice. It knows CMYK, and refuses a file cut short.
        if image.mode == "CMYK" or exif.jpeg_end(content) is None:
            return super().decode(image, file)
        space = "RGB" if image.mode == "RGB" else "GRAYSCALE"
        samples = np.atleast_3d(imagecodecs.jpeg8_decode(content, outcolorspace=space))
        subsampled = JpegImagePlugin.get_sampling(image) == _HALF_EACH_WAY
        return Picture(samples, image.mode, self.name, subsampled=subsampled)

    def options(self, image: Any, file: IO[bytes]) -> dict[str, object]:
        # A lossless JPEG has no tables.
        has_tables = all(layer[3] in image.quantization for layer in image.layer)
        file.seek(0)
        return _own_quality(image, file.read()) if has_tables else {}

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
        options = self.save_options(with_updated_metadata(outcome.sample))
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

    def set_orientation(self, data: bytearray, quarter_turns: Sequence[int]) -> None:
        check_page_count(1, quarter_turns)
        blocks, xmps = (_payloads(data, _APP1, header) for header in (exif.EXIF_MARK, _XMP))
        tags = exif.exif_of(b"".join(data[span] for span in blocks))
        old = orientation_in(tags, bytes(data[xmps[-1]]) if xmps else None)
        _update_jpeg(data, orientation := rotated(old, quarter_turns[0]))

        if blocks and exif.is_exif(block := bytes(data[blocks[0]])):
            span = slice(blocks[0].start - len(exif.EXIF_MARK) - 4, blocks[0].stop)
        else:  # A new segment goes first, except that JFIF's must stay in front.
            block, position = b"", 2
            for marker, body in _segments(data):
                if marker != _APP0:
                    break
                position = body.stop
            span = slice(position, position)
        payload = exif.EXIF_MARK + exif.with_exif_orientation_added(
            block, orientation, _LARGEST_EXIF
        )
        segment = _segment(_APP1, payload)
        growth = len(segment) - (span.stop - span.start)
        for index in _payloads(data, _APP2, _MPF):
            if exif.is_exif(bytes(data[index])):
                _update_mp_index(data, index, orientation, span.start, growth)
        data[span] = segment

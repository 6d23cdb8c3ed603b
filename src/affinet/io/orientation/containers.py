"""JPEG, TIFF and WebP, the formats whose orientation is EXIF's tag."""

import re
import struct
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from PIL import ExifTags

from affinet.io.exif import exif_of, orientation_in
from affinet.io.orientation.tags import (
    Directories,
    is_exif,
    rotated,
    with_exif_orientation,
    with_exif_orientation_added,
    with_xmp_orientation,
)

_TAG = ExifTags.Base

_APP0, _APP1, _APP2, _START_OF_SCAN = 0xE0, 0xE1, 0xE2, 0xDA
_MARKER = re.compile(rb"\xff([\xc0-\xcf\xda-\xfe])")  # Those that have a length.
_EXIF, _XMP, _MPF = b"Exif\0\0", b"http://ns.adobe.com/xap/1.0/\0", b"MPF\0"
_LARGEST_EXIF = 65533 - len(_EXIF)
_MP_ENTRIES = 0xB002
_MP_VIEWS = 1, 2  # The classes of large thumbnails, and of the frames of a stereo pair or panorama.

_REDUCED_OR_MASK, _OLD_REDUCED = 0b101, 2
_HAS_ALPHA, _HAS_EXIF = 0x10, 0x08


def common_turns(quarter_turns: Sequence[int]) -> int:
    """The rotation of a file that has one orientation for all of its frames."""
    if len(set(quarter_turns)) > 1:
        raise ValueError("its frames share one orientation, but need different rotations")
    return quarter_turns[0]


def check_page_count(found: int, quarter_turns: Sequence[int]) -> None:
    if found != len(quarter_turns):
        raise ValueError(f"it has {found} pages, but {len(quarter_turns)} rotations were given")


class _Segment(NamedTuple):
    marker: int
    body: slice


def _segments(data: bytearray, start: int = 0) -> Iterator[_Segment]:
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
    for span in _payloads(data, _APP1, _EXIF, start):
        data[span] = with_exif_orientation(bytes(data[span]), orientation)
    for span in _payloads(data, _APP1, _XMP, start):
        data[span] = with_xmp_orientation(bytes(data[span]), orientation)


def _update_mp_index(
    data: bytearray, index: slice, orientation: int, position: int, growth: int
) -> None:
    """Prepare the index of a multi-picture file for ``growth`` more bytes at ``position``.

    Previews turn with the image. A gain map or a depth map takes the image's orientation anyway.
    """
    directories = Directories(data[index])
    layout = struct.Struct(directories.order + "III4x")
    for entry in directories.entries(directories.first, _MP_ENTRIES):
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
            struct.pack_into(directories.order + "II", data, row + 4, size, offset)


def rotate_jpeg(data: bytearray, quarter_turns: Sequence[int]) -> None:
    check_page_count(1, quarter_turns)
    exifs, xmps = (_payloads(data, _APP1, header) for header in (_EXIF, _XMP))
    tags = exif_of(b"".join(data[span] for span in exifs))
    old = orientation_in(tags, bytes(data[xmps[-1]]) if xmps else None)
    _update_jpeg(data, orientation := rotated(old, quarter_turns[0]))

    if exifs and is_exif(exif := bytes(data[exifs[0]])):
        span = slice(exifs[0].start - len(_EXIF) - 4, exifs[0].stop)
    else:  # A new segment goes first, except that JFIF's must stay in front.
        exif, position = b"", 2
        for marker, body in _segments(data):
            if marker != _APP0:
                break
            position = body.stop
        span = slice(position, position)
    payload = _EXIF + with_exif_orientation_added(exif, orientation, _LARGEST_EXIF)
    segment = struct.pack(">BBH", 0xFF, _APP1, 2 + len(payload)) + payload
    growth = len(segment) - (span.stop - span.start)
    for index in _payloads(data, _APP2, _MPF):
        if is_exif(bytes(data[index])):
            _update_mp_index(data, index, orientation, span.start, growth)
    data[span] = segment


def _is_page(tiff: Directories, link: int) -> bool:
    """Whether a directory is a page, and not a reduced copy or a mask of the one before it."""
    if kind := tiff.integer(link, _TAG.NewSubfileType):
        return link == tiff.first or not kind & _REDUCED_OR_MASK
    return link == tiff.first or tiff.integer(link, _TAG.SubfileType) != _OLD_REDUCED


def rotate_tiff(data: bytearray, quarter_turns: Sequence[int]) -> None:
    tiff = Directories(data)
    check_page_count(sum(_is_page(tiff, link) for link in tiff.chain()), quarter_turns)
    remaining, turns, orientation = iter(quarter_turns), 0, 1
    for link in tiff.chain():
        packets = [
            slice(entry.values, entry.values + entry.length)
            for entry in tiff.entries(link, _TAG.XMLPacket)
        ]
        if _is_page(tiff, link):
            turns, old = next(remaining), tiff.integer(link, _TAG.Orientation)
            tags: dict[int, int] = {} if old is None else {_TAG.Orientation: old}
            xmp = bytes(data[packets[0]]) if packets else None
            orientation = rotated(orientation_in(tags, xmp), turns)
        if turns:
            for span in packets:
                data[span] = with_xmp_orientation(bytes(data[span]), orientation)
            tiff.set_orientation(link, orientation)
            for below in tiff.sub_links(link):
                tiff.set_orientation(below, orientation)


def _chunk(name: bytes, body: bytes) -> bytes:
    return struct.pack("<4sI", name, len(body)) + body + bytes(len(body) % 2)


def _extended_header(name: bytes, stream: bytes) -> bytes:
    """The body of the ``VP8X`` chunk that a simple WebP needs before it can hold metadata."""
    if name == b"VP8L":
        (bits,) = struct.unpack_from("<I", stream, 1)
        flags, sides = _HAS_ALPHA * (bits >> 28 & 1), [bits & 0x3FFF, bits >> 14 & 0x3FFF]
    else:
        flags, sides = 0, [(side & 0x3FFF) - 1 for side in struct.unpack_from("<HH", stream, 6)]
    return bytes([flags, 0, 0, 0]) + b"".join(side.to_bytes(3, "little") for side in sides)


def rotate_webp(data: bytearray, quarter_turns: Sequence[int]) -> None:
    chunks: list[tuple[bytes, bytes]] = []
    position, end = 12, min(8 + struct.unpack_from("<I", data, 4)[0], len(data))
    while position + 8 <= end:
        name, size = struct.unpack_from("<4sI", data, position)
        chunks.append((name, bytes(data[position + 8 : position + 8 + size])))
        position += 8 + size + size % 2
    if chunks[0][0] != b"VP8X":
        chunks.insert(0, (b"VP8X", _extended_header(*chunks[0])))
    first = dict(reversed(chunks))
    old = orientation_in(exif_of(first.get(b"EXIF")), first.get(b"XMP "))
    orientation = rotated(old, common_turns(quarter_turns))
    if not is_exif(first.get(b"EXIF", b"").removeprefix(_EXIF)):
        later = [index for index, (name, _) in enumerate(chunks) if name in (b"EXIF", b"XMP ")]
        chunks.insert(min(later, default=len(chunks)), (b"EXIF", b""))

    content = bytearray(b"WEBP")
    for name, body in chunks:
        if name == b"VP8X":
            body = bytes([body[0] | _HAS_EXIF]) + body[1:]
        elif name == b"XMP ":
            body = with_xmp_orientation(body, orientation)
        elif name == b"EXIF" and (is_exif(exif := body.removeprefix(_EXIF)) or not body):
            body = body.removesuffix(exif) + with_exif_orientation_added(exif, orientation)
        content += _chunk(name, body)
    data[:end] = _chunk(b"RIFF", bytes(content))

"""WebP, which is written without loss."""

import io
import struct
from collections.abc import Iterator, Sequence
from typing import IO, Any

from PIL import WebPImagePlugin

from affinet.io import exif
from affinet.io.formats.base import PillowFormat
from affinet.io.metadata import Dropped, Metadata
from affinet.io.orientation import orientation_in, rotated, with_xmp_orientation
from affinet.io.picture import Picture

_REPLACED = {b"VP8 ", b"VP8L", b"VP8X", b"ALPH", b"ANIM", b"ANMF", b"ICCP", b"EXIF", b"XMP "}
_HAS_ALPHA, _HAS_EXIF = 0x10, 0x08


def _layout(file: IO[bytes]) -> tuple[list[tuple[bytes, slice]], int]:
    """The name of each chunk with the place of its body, and where the container ends."""
    size, chunks = file.seek(0, io.SEEK_END), []
    file.seek(4)
    start, end = 12, min(8 + int.from_bytes(file.read(4), "little"), size)
    while start + 8 <= end:
        file.seek(start)
        name, length = struct.unpack("<4sI", file.read(8))
        chunks.append((name, slice(start + 8, start + 8 + length)))
        start += 8 + length + length % 2
    return chunks, end


def _other_chunks(file: IO[bytes]) -> Iterator[str]:
    chunks, end = _layout(file)
    for name, _ in chunks:
        if name not in _REPLACED:
            yield f"WebP chunk {name.decode('ascii', 'replace')}"
    file.seek(end)
    if file.read().strip(b"\0"):
        yield Dropped.TRAILER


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


class WebP(PillowFormat):
    name = "WebP"
    suffixes = (".webp",)
    signature = rb"RIFF....WEBP"
    opener = WebPImagePlugin.WebPImageFile
    longest_side = 16383
    has_orientation = True
    holds = frozenset({"ICC profile", "EXIF", "XMP"})

    def metadata(self, image: Any, file: IO[bytes]) -> Metadata:
        return super().metadata(image, file).dropping(_other_chunks(file))

    def save_options(self, page: Picture) -> dict[str, Any]:
        block = exif.encode(page.metadata.tags, page.dpi, needs_dpi=True)  # Its only place.
        return super().save_options(page) | {"lossless": True, "exact": True, "exif": block}

    def set_orientation(self, data: bytearray, quarter_turns: Sequence[int]) -> None:
        if len(set(quarter_turns)) > 1:
            raise ValueError("its frames share one orientation, but need different rotations")
        found, end = _layout(io.BytesIO(data))
        chunks = [(name, bytes(data[body])) for name, body in found]
        if chunks[0][0] != b"VP8X":
            chunks.insert(0, (b"VP8X", _extended_header(*chunks[0])))
        first = dict(reversed(chunks))
        old = orientation_in(exif.exif_of(first.get(b"EXIF")), first.get(b"XMP "))
        orientation = rotated(old, quarter_turns[0])
        if not exif.is_exif(first.get(b"EXIF", b"").removeprefix(exif.EXIF_MARK)):
            later = [index for index, (name, _) in enumerate(chunks) if name in (b"EXIF", b"XMP ")]
            chunks.insert(min(later, default=len(chunks)), (b"EXIF", b""))

        content = bytearray(b"WEBP")
        for name, body in chunks:
            if name == b"VP8X":
                body = bytes([body[0] | _HAS_EXIF]) + body[1:]
            elif name == b"XMP ":
                body = with_xmp_orientation(body, orientation)
            elif name == b"EXIF" and (
                exif.is_exif(block := body.removeprefix(exif.EXIF_MARK)) or not body
            ):
                body = body.removesuffix(block) + exif.with_exif_orientation_added(
                    block, orientation
                )
            content += _chunk(name, body)
        data[:end] = _chunk(b"RIFF", bytes(content))

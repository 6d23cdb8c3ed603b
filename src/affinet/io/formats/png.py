"""PNG. Pillow opens 16-bit colour as 8 bits and cannot save it, so imagecodecs does both."""

import io
import os
import re
import struct
import zlib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import IO, Any

import imagecodecs
import numpy as np
from PIL import PngImagePlugin

from affinet.io import exif
from affinet.io.formats.base import EVERYTHING, PillowFormat
from affinet.io.metadata import CodePoints, Dropped, Metadata
from affinet.io.picture import Picture

_HEADER = 33  # Bytes of the signature and the first chunk.
_DEPTH = 24  # The offset of the bits in a sample.
_DEEP_MODES = {"LA;16B": "LA", "RGB;16B": "RGB", "RGBA;16B": "RGBA"}
_XMP = "XML:com.adobe.xmp"
_PROFILE = "Raw profile type "  # ImageMagick's and ExifTool's way to hold other formats' metadata.
# What is written anew, and ImageMagick's copies of tags that a warp makes untrue.
_NO_TEXT = re.compile(
    f"{_XMP}|{_PROFILE}(exif|APP1|xmp|iptc|8bim)|(exif|tiff):(Orientation|Pixel.Dimension"
    "|(Exif)?Image(Width|Length)|.Resolution|MakerNote|Subject(Area|Location)|thumbnail:.*)"
)
_COLOUR_CHUNKS, _LEVEL_CHUNKS = (b"gAMA", b"cHRM", b"sRGB"), (b"mDCV", b"cLLI")
# Chunks that are written anew, or are only about the old encoding.
_REPLACED = re.compile(
    b"IHDR|PLTE|IDAT|IEND|tRNS|iCCP|pHYs|eXIf|tEXt|zTXt|iTXt|acTL|fcTL|fdAT|sBIT|hIST|sPLT|tIME|iDOT"
)
_CHUNK_NAMES = {
    b"bKGD": "background colour",
    b"caBX": Dropped.CREDENTIALS,
    b"gmAP": Dropped.GAIN_MAP,
    b"gdAT": Dropped.GAIN_MAP,
}


def _other_chunks(file: IO[bytes]) -> dict[bytes, bytes]:
    """The start of each chunk that Pillow does not hand on. A trailer has the kind ``b""``."""
    found, start, end = {}, 8, file.seek(0, os.SEEK_END)
    while start + 12 <= end:
        file.seek(start)
        length, kind = struct.unpack(">I4s", file.read(8))
        if not _REPLACED.fullmatch(kind):
            found[kind] = file.read(min(length, 32))
        start += 12 + length
        if kind == b"IEND":
            file.seek(start)
            found |= {b"": b""} if file.read().strip(b"\0\r\n") else {}
            break
    return found


def _with_chunks(metadata: Metadata, chunks: dict[bytes, bytes]) -> Metadata:
    if len(codes := chunks.get(b"cICP", b"")) == 4:
        metadata = replace(metadata, code_points=CodePoints(codes[0], codes[1], bool(codes[3])))
    levels = {kind: chunks[kind] for kind in _LEVEL_CHUNKS if kind in chunks}
    names = _CHUNK_NAMES | {b"": Dropped.TRAILER}
    return replace(metadata, light_levels=levels).dropping(
        names.get(kind, f"PNG chunk {kind.decode('ascii', 'replace')}")
        for kind in chunks
        if kind not in (b"cICP", *_COLOUR_CHUNKS, *_LEVEL_CHUNKS)
    )


def _profile(text: dict[str, str], name: str) -> bytes:
    """The text has a title of one or more words, a line with the length, and then hex digits."""
    with suppress(ValueError, IndexError):  # Damaged metadata is no reason to refuse the pixels.
        body = re.split(r"\n\s*\d+\s*\n", text.get(_PROFILE + name, ""), maxsplit=1)[1]
        return bytes.fromhex("".join(body.split()))
    return b""


def _text_chunks(metadata: Metadata) -> PngImagePlugin.PngInfo:
    chunks = PngImagePlugin.PngInfo()
    for keyword, text in metadata.text.items():
        chunks.add_text(keyword, text)
    if metadata.comment:
        try:
            chunks.add_text("Comment", metadata.comment.rstrip(b"\0").decode())
        except UnicodeDecodeError:
            chunks.add_text("Comment", metadata.comment.rstrip(b"\0"))
    if metadata.iptc:
        block = metadata.resources
        digits = block.hex("\n", -36)
        chunks.add_text(f"{_PROFILE}iptc", f"\nIPTC profile\n{len(block):8}\n{digits}\n")
    if metadata.xmp:
        chunks.add_itxt(_XMP, metadata.xmp)
    return chunks


def _chunks(page: Picture) -> Iterator[tuple[bytes, bytes]]:
    metadata = page.metadata
    if codes := metadata.code_points:
        yield b"cICP", bytes([codes.primaries, codes.transfer, 0, codes.full_range])
    # Few viewers know cICP yet, so one that was made from nclx comes with a profile.
    if profile := page.icc if page.format == Png.name else page.profile:
        yield b"iCCP", b"ICC Profile\0\0" + zlib.compress(profile)
    own: Any = page.options.get("colour chunks", {})
    yield from {**own, **metadata.light_levels}.items()
    if page.dpi:
        yield b"pHYs", struct.pack(">IIB", *(round(dots / 0.0254) for dots in page.dpi), 1)
    if block := exif.encode(metadata.tags, page.dpi):
        yield b"eXIf", block.removeprefix(exif.EXIF_MARK)
    for kind, data, *_ in _text_chunks(metadata).chunks:
        yield kind, data


def _write_with_chunks(encoded: bytes | memoryview, page: Picture, file: IO[bytes]) -> None:
    file.write(encoded[:_HEADER])
    for kind, data in _chunks(page):
        PngImagePlugin.putchunk(file, kind, data)
    file.write(encoded[_HEADER:])


class Png(PillowFormat):
    name = "PNG"
    suffixes = (".png",)
    signature = rb"\x89PNG"
    opener = PngImagePlugin.PngImageFile
    holds = EVERYTHING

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

    def read(self, file: IO[bytes]) -> Iterator[Picture]:
        chunks = _other_chunks(file)
        colour = {kind: chunks[kind] for kind in _COLOUR_CHUNKS if kind in chunks}
        file.seek(_DEPTH)
        is_deep = file.read(1) == b"\x10"
        file.seek(0)
        for page in super().read(file):
            narrowed = is_deep and page.samples.dtype == np.uint8  # As an animation's frames are.
            metadata = _with_chunks(page.metadata, chunks).dropping([Dropped.DEPTH] * narrowed)
            options = page.options | {"colour chunks": colour}
            yield replace(page, options=options, metadata=metadata)

    def metadata(self, image: Any, file: IO[bytes]) -> Metadata:
        # Not `image.text`, which leaves an animation's frame.
        text = {key: value for key, value in image.info.items() if isinstance(value, str)}
        block = image.info.get("exif") or _profile(text, "exif") or _profile(text, "APP1")
        xmp = image.info.get("xmp") or text.get(_XMP) or _profile(text, "xmp")
        metadata = exif.metadata_in_info({"exif": block, "xmp": xmp})
        iptc = _profile(text, "iptc")  # It is bare, or among Photoshop's resources.
        metadata = replace(
            metadata,
            iptc=iptc if iptc.startswith(b"\x1c") else metadata.iptc,
            text={key: value for key, value in text.items() if not _NO_TEXT.fullmatch(key)},
        )
        return metadata.with_resources(_profile(text, "8bim")).with_resources(iptc)

    def save_options(self, page: Picture) -> dict[str, Any]:
        return {}

    def encode_page(self, page: Picture, file: IO[bytes]) -> None:
        encoded = io.BytesIO()
        if page.samples.dtype == np.uint16 and page.mode != "L":
            encoded.write(imagecodecs.png_encode(np.ascontiguousarray(page.samples)))
        else:
            super().encode_page(page, encoded)
        _write_with_chunks(encoded.getbuffer(), page, file)

    def encode_frames(self, frames: Sequence[Picture], file: IO[bytes]) -> None:
        super().encode_frames(frames, encoded := io.BytesIO())
        _write_with_chunks(encoded.getbuffer(), frames[0], file)

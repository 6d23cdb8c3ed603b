"""AVIF, written only on request. Pillow opens 10 and 12 bits as 8, so imagecodecs decodes those."""

import io
import re
import struct
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import IO, Any

import imagecodecs
import numpy as np
from PIL import AvifImagePlugin, ExifTags

from affinet.io import dropped, exif
from affinet.io.formats.base import Outcome
from affinet.io.formats.heif import stand_in, with_boxes
from affinet.io.formats.pillow import PillowFormat
from affinet.io.metadata import Metadata
from affinet.io.picture import Picture, widened

_EXIF_ITEM = re.compile(rb"(?:\0{4}|Exif\0\0)(?=II\*\0|MM\0\*)")


def _depth(content: bytes) -> int:
    """The most bits that any stream declares. Neither library tells."""
    flags = [byte[0] for byte in re.findall(rb"av1C\x81.(.)", content, re.DOTALL)]
    return max((8 + 2 * (flag & 0x60).bit_count() for flag in flags), default=8)


class Avif(PillowFormat):
    name = "AVIF"
    suffixes = (".avif",)
    signature = rb"....ftyp(....){0,13}avi[fs]"
    opener = AvifImagePlugin.AvifImageFile
    holds = frozenset({"ICC profile", "code points", "EXIF", "XMP"})

    def read(self, file: IO[bytes]) -> Iterator[Picture]:
        content = file.read()
        is_deep_sequence = b"avis" in content[:64] and _depth(content) > 8
        for page in super().read(io.BytesIO(content)):
            metadata = with_boxes(page.metadata, content)
            yield replace(page, metadata=metadata.dropping([dropped.DEPTH] * is_deep_sequence))

    def metadata(self, image: Any, file: IO[bytes]) -> Metadata:
        # To add the rotation box to the EXIF, Pillow writes every tag anew, and spoils accents.
        file.seek(0)
        block, content = image.info.get("exif", b""), file.read()
        if block not in content:
            block = content[item.end() :] if (item := _EXIF_ITEM.search(content)) else b""
        return Metadata.from_info(image.info | {"exif": block})

    def decode(self, image: Any, file: IO[bytes]) -> Picture:
        file.seek(0)
        if image.is_animated or (bits := _depth(content := file.read())) == 8:
            return super().decode(image, file)
        samples = np.atleast_3d(imagecodecs.avif_decode(content))
        if samples.dtype == np.uint16:  # Or only a gain map was deep.
            samples = widened(samples, bits)
        return Picture(samples, ("L", "LA", "RGB", "RGBA")[samples.shape[-1] - 1], self.name)

    def orientation(self, image: Any) -> int:
        # Only the file's own orientation counts, and Pillow has put that into the EXIF.
        return exif.orientation_in(exif.exif_of(image.info.get("exif")))

    def saved_as(self, outcome: Outcome) -> str:
        return "PNG" if outcome.pages > 1 else stand_in(outcome)

    def save_options(self, page: Picture) -> dict[str, Any]:
        if page.samples.dtype != np.uint8:
            raise ValueError("only 8 bits are written; leave out --keep-format")
        # To take an orientation out, Pillow would write all the tags anew, and spoil accents.
        tags = {k: v for k, v in page.metadata.tags.items() if k != ExifTags.Base.Orientation}
        block = exif.encode(tags, page.dpi, needs_dpi=True)
        # A file does not tell its quality. Threads would make the bytes depend on the machine.
        own = {"quality": 90, "max_threads": 1, "exif": block, "icc_profile": page.icc}
        return super().save_options(page) | own

    def encode(self, pages: Iterable[Picture], file: IO[bytes]) -> None:
        pages = list(pages)
        super().encode(pages, encoded := io.BytesIO())
        content = encoded.getvalue()
        if (codes := pages[0].metadata.code_points) and not pages[0].icc:
            # Pillow always declares sRGB. The box outranks what the stream itself says.
            box = b"colrnclx" + struct.pack(">HH", codes.primaries, codes.transfer)
            content = content.replace(b"colrnclx\0\1\0\x0d", box)
        file.write(content)

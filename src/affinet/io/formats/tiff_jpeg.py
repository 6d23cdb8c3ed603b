"""Keeping the JPEG compression of a TIFF's page."""

import re
from dataclasses import dataclass
from typing import Any

import numpy as np
from tifffile import COMPRESSION, PHOTOMETRIC, PLANARCONFIG

from affinet.io.picture import Picture

COMPRESSIONS = COMPRESSION.JPEG, COMPRESSION.OJPEG
_FIRST_TABLE = re.compile(rb"\xff\xdb..\x00(.{64})", re.DOTALL)
_STANDARD_TABLE_SUM = 3688  # Of the luminance table, which libjpeg uses as it is at quality 50.
_UNKNOWN_QUALITY = 95
_BASELINE_FRAME = re.compile(rb"\xff[\xc0-\xc2]\x00.\x08", re.DOTALL)


def _quality(stream: bytes) -> int:
    """The setting at which libjpeg quantises as finely as the stream's first table."""
    if not (table := _FIRST_TABLE.search(stream)):
        return _UNKNOWN_QUALITY
    percent = 100 * sum(table[1]) / _STANDARD_TABLE_SUM
    return round(100 - percent / 2 if percent <= 100 else 5000 / percent)


@dataclass(frozen=True)
class Encoding:
    """How a page was compressed.

    Attributes:
        subsampling: Of the chroma, or None if the channels are not YCbCr.
        stored: Arguments with which tifffile writes the very same strips or tiles, if it can.
    """

    quality: int
    subsampling: tuple[int, int] | None
    stored: dict[str, Any]

    @classmethod
    def of(cls, page: Any) -> "Encoding | None":
        """Of one of tifffile's pages. None for lossless and 12-bit JPEG."""
        subsampling = (
            (page.subsampling or (2, 2)) if page.photometric == PHOTOMETRIC.YCBCR else None
        )
        if page.compression == COMPRESSION.OJPEG:
            return cls(_UNKNOWN_QUALITY, subsampling, {})
        handle = page.parent.filehandle
        found = handle.read_segments(page.dataoffsets, page.databytecounts, sort=False)
        segments = [segment or b"" for segment, _ in found]
        first = next(filter(None, segments), b"")
        if not _BASELINE_FRAME.search(first):
            return None
        stored = {
            "data": segments,
            "shape": page.shape,
            "dtype": page.dtype,
            "photometric": page.photometric,
            "jpegtables": page.jpegtables,
            "subsampling": subsampling,
            "tile": page.tile,
            "rowsperstrip": None if page.is_tiled else page.rowsperstrip,
        }
        is_simple = page.planarconfig == PLANARCONFIG.CONTIG and all(segments)
        quality = _quality((page.jpegtables or b"") + first)
        return cls(quality, subsampling, stored if is_simple else {})

    def write_options(self, page: Picture) -> dict[str, Any]:
        """Arguments for tifffile, or none if JPEG cannot hold the page as it is now."""
        # Compression would blur alpha and other bands, which hold measurements.
        is_plain = page.mode in ("L", "RGB", "CMYK") and page.extra_bands is None
        if not is_plain or page.samples.dtype != np.uint8:
            return {}
        arguments: dict[str, Any] = {"level": self.quality}
        options: dict[str, Any] = {"compression": "jpeg", "compressionargs": arguments}
        if page.mode == "RGB" and self.subsampling is None:
            arguments["outcolorspace"] = "RGB"
        if self.stored and not page.metadata.placement.moved:  # Its pixels must not change.
            return options | self.stored | {"data": iter(self.stored["data"])}
        if page.mode == "RGB":
            # Like a JPEG file, it keeps 4:2:0, and 4:2:2 unless it is on its side.
            kept = ((2, 2),) if page.transposed else ((2, 2), (2, 1))
            options["subsampling"] = self.subsampling if self.subsampling in kept else (1, 1)
        return options

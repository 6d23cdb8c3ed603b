"""PBM, PGM and PPM."""

import re
from typing import IO, Any

from PIL import PpmImagePlugin

from affinet.files import dropped
from affinet.files.formats.pillow import PillowFormat
from affinet.files.metadata import Metadata

_GAP = rb"(?:\s|#[^\r\n]*+)++"
_HEADER = re.compile(rb"P.%s\d+%s\d+(?:%s(\d+))?" % (_GAP, _GAP, _GAP))


class Pnm(PillowFormat):
    name = "PNM"
    suffixes = (".pnm", ".pbm", ".pgm", ".ppm")
    signature = rb"P[1-6f]\s"
    opener = PpmImagePlugin.PpmImageFile

    def metadata(self, image: Any, file: IO[bytes]) -> Metadata:
        file.seek(0)
        if not (header := _HEADER.match(file.read(1 << 16))):
            return Metadata()
        is_deep = image.mode == "RGB" and int(header[1] or 0) > 255  # Pillow keeps 8 bits.
        return Metadata().dropping(["comment"] * (b"#" in header[0]) + [dropped.DEPTH] * is_deep)

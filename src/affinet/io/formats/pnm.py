"""PBM, PGM and PPM. Pillow holds colour in 8 bits, so deeper files are read and written here."""

import re
from typing import IO, Any

import numpy as np
from PIL import PpmImagePlugin

from affinet.io.formats.base import PillowFormat
from affinet.io.metadata import Metadata
from affinet.io.picture import Picture

_GAP = rb"(?:\s|#[^\r\n]*+)++"
_HEADER = re.compile(rb"P[14]%s\d+%s\d+|P.%s\d+%s\d+%s(\d+)\s" % ((_GAP,) * 5))


def _header(file: IO[bytes]) -> re.Match[bytes] | None:
    file.seek(0)
    return _HEADER.match(file.read(1 << 16))


class Pnm(PillowFormat):
    name = "PNM"
    suffixes = (".pnm", ".pbm", ".pgm", ".ppm")
    signature = rb"P[1-6f]\s"
    opener = PpmImagePlugin.PpmImageFile

    def decode(self, image: Any, file: IO[bytes]) -> Picture:
        if image.mode != "RGB" or not (header := _header(file)) or (white := int(header[1])) < 256:
            return super().decode(image, file)
        file.seek(header.end())
        count = 3 * image.width * image.height
        if header[0].startswith(b"P3"):  # The samples are decimal text.
            stored = np.array(re.sub(_GAP, b" ", file.read()).split()[:count], np.uint16)
        else:
            stored = np.frombuffer(file.read(2 * count), ">u2")
        steps = np.linspace(0, 65535, white + 1).round().astype(np.uint16)
        samples = steps[np.minimum(stored, white)].reshape(image.height, image.width, 3)
        return Picture(samples, "RGB", self.name)

    def metadata(self, image: Any, file: IO[bytes]) -> Metadata:
        header = _header(file)
        return Metadata().dropping(["comment"] if header and b"#" in header[0] else [])

    def encode_page(self, page: Picture, file: IO[bytes]) -> None:
        if page.mode == "RGB" and page.samples.dtype == np.uint16:
            file.write(b"P6\n%d %d\n65535\n" % page.size[::-1])
            file.write(page.samples.astype(">u2").tobytes())
        else:
            super().encode_page(page, file)

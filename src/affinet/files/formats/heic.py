"""HEIC, which is only read: its encoder is under the GPL, and few programs open it."""

from collections.abc import Iterator
from dataclasses import replace
from typing import IO, Any

import numpy as np

from affinet.files.formats.base import Format, Outcome, check_size
from affinet.files.formats.jpeg import Jpeg
from affinet.files.metadata import dpi_in, exif_of, orientation_in
from affinet.files.notes import Notes
from affinet.files.picture import Picture, unpremultiplied, widened


def stand_in(outcome: Outcome) -> str:
    """The format for a phone's photo: as for a JPEG, unless that cannot hold it."""
    if outcome.pages > 1:
        return "TIFF"
    if outcome.sample.has_alpha or outcome.sample.samples.dtype != np.uint8:
        return "PNG"
    return Jpeg().saved_as(outcome)


def _decode(image: Any) -> Picture:
    check_size(*image.size)
    samples = np.atleast_3d(np.array(image))
    if samples.dtype == np.uint16:
        samples = widened(samples, image.info["bit_depth"])
    if "a" in image.mode:
        samples = unpremultiplied(samples)
    mode = ("L", "LA", "RGB", "RGBA")[samples.shape[-1] - 1]
    exif = exif_of(image.info["exif"])
    picture = Picture(samples, mode, Heic.name, dpi=dpi_in(exif), icc=image.info.get("icc_profile"))
    # The decoder has applied the file's own orientation, which EXIF only repeats.
    dpi = picture.oriented(orientation_in(exif)).dpi
    return replace(picture, dpi=dpi, notes=Notes.from_info(image.info))


class Heic(Format):
    name = "HEIC"
    suffixes = (".heic", ".heif", ".hif")
    signature = rb"....ftyp(hei[cxms]|hev[cxms]|mif1|msf1)"

    def read(self, file: IO[bytes]) -> Iterator[Picture]:
        import pi_heif  # Its libraries are loaded only for those who have such files.

        images = pi_heif.open_heif(file, convert_hdr_to_8bit=False, hdr_to_16bit=False)
        for image in sorted(images, key=lambda image: not image.info["primary"]):
            # A spatial photo's other images, each with its camera, show the same scene again.
            if image.info["primary"] or "heif" not in image.info:
                yield _decode(image)

    def saved_as(self, outcome: Outcome) -> str:
        return stand_in(outcome)

"""JPEG. Further images in a phone's file are previews or depth maps, and are not read."""

from typing import Any

from PIL import JpegImagePlugin

from affinet.files.formats.base import Outcome
from affinet.files.formats.pillow import PillowFormat
from affinet.files.metadata import dpi_in, exif_of, exif_with
from affinet.files.picture import Picture

_LARGEST_DENSITY = 65535


class Jpeg(PillowFormat):
    name = "JPEG"
    suffixes = (".jpg", ".jpeg", ".jpe", ".jfif")
    signature = rb"\xff\xd8\xff"
    opener = JpegImagePlugin.JpegImageFile
    longest_side = 65500

    def dpi(self, image: Any) -> tuple[float, float] | None:
        # With no unit in the JFIF header, Pillow's figure is 72, or EXIF's horizontal one twice.
        header = super().dpi(image) if image.info.get("jfif_unit") in (1, 2) else None
        exif = dpi_in(exif_of(image))
        # The header holds whole numbers, so EXIF is the more exact where they agree.
        return exif if exif and header in (None, tuple(map(round, exif))) else header

    def saved_as(self, outcome: Outcome) -> str:
        # A quarter turn is lossless, which it would not be if saved as JPEG again.
        if outcome.exact or outcome.longest_side > self.longest_side:
            return "TIFF" if outcome.sample.mode == "CMYK" else "PNG"
        return self.name

    def save_options(self, page: Picture) -> dict[str, Any]:
        options = super().save_options(page) | {"quality": 95, "subsampling": 0}
        if page.dpi and max(page.dpi) > _LARGEST_DENSITY:
            del options["dpi"]
        if page.dpi and options.get("dpi") != tuple(map(round, page.dpi)):
            options["exif"] = exif_with(page.dpi)
        return options

"""Orientation and resolution, as EXIF and XMP give them."""

import math
import re
from collections.abc import Mapping
from typing import Any

from PIL import ExifTags, Image

_TAG = ExifTags.Base
_XMP_ORIENTATION = re.compile(r"""tiff:Orientation\s*(?:=\s*["']|>)\s*([1-8])""")
_UNITS_PER_INCH = {2: 1, 3: 2.54, 4: 25.4, 5: 25_400}


def exif_of(source: Image.Image | bytes | None) -> dict[int, Any]:
    """The orientation and resolution tags. Damaged EXIF is no reason to refuse the pixels."""
    wanted = _TAG.Orientation, _TAG.XResolution, _TAG.YResolution, _TAG.ResolutionUnit
    try:
        if isinstance(source, Image.Image):
            exif = source.getexif()
        else:
            exif = Image.Exif()
            exif.load(source or b"")
        return {tag: exif[tag] for tag in wanted if tag in exif}
    except Exception:
        return {}


def orientation_in(tags: Mapping[int, Any], xmp: bytes | str | None = None) -> Any:
    """EXIF's orientation, or else XMP's."""
    text = xmp.decode("latin-1") if isinstance(xmp, bytes) else str(xmp)
    match = _XMP_ORIENTATION.search(text)
    return tags.get(_TAG.Orientation, int(match[1]) if match else 1)


def as_dpi(across: Any, down: Any, units_per_inch: float = 1) -> tuple[float, float] | None:
    """None for what programs write when they know no resolution: 0, 1 or nonsense."""
    try:
        dpi = float(across) * units_per_inch, float(down) * units_per_inch
    except (TypeError, ValueError):
        return None
    return dpi if all(1 < dots < math.inf for dots in dpi) else None


def dpi_in(tags: Mapping[int, Any]) -> tuple[float, float] | None:
    across, unit = tags.get(_TAG.XResolution), tags.get(_TAG.ResolutionUnit, 2)
    return as_dpi(across, tags.get(_TAG.YResolution, across), _UNITS_PER_INCH.get(unit, 0))

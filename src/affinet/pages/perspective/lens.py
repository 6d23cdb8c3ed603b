"""The focal length that a photo's EXIF gives."""

import math

from PIL import ExifTags

from affinet.io.picture import Picture
from affinet.io.tiff_tags import RATIONAL, Value

_TAG = ExifTags.Base
_FILM_DIAGONAL = math.hypot(36, 24)
_MILLIMETRES: dict[float, float] = {2: 25.4, 3: 10.0, 4: 1.0}  # By the code of a unit.


def focal_length_of(page: Picture) -> float | None:
    """The 35 mm equivalent, or None if the file has no plausible one."""
    exif = page.metadata.tags.get(ExifTags.IFD.Exif)
    tags = page.metadata.tags | (exif if isinstance(exif, dict) else {})

    def number(tag: int) -> float:
        value = tags.get(tag)
        numbers = value.numbers().tolist() if isinstance(value, Value) else []
        if isinstance(value, Value) and value.type == RATIONAL and len(numbers) > 1:
            return numbers[0] / numbers[1] if numbers[1] else 0.0
        return numbers[0] if numbers else 0.0

    focal_length = number(_TAG.FocalLengthIn35mmFilm)
    if not focal_length:
        # The sensor's resolution refers to the image as the camera wrote it.
        pixels = math.hypot(number(_TAG.ExifImageWidth), number(_TAG.ExifImageHeight))
        unit = _MILLIMETRES.get(number(_TAG.FocalPlaneResolutionUnit) or 2, 0.0)
        diagonal = unit * pixels / (number(_TAG.FocalPlaneXResolution) or math.inf)
        focal_length = number(_TAG.FocalLength) * _FILM_DIAGONAL / diagonal if diagonal else 0.0
    return float(focal_length) if 8 <= focal_length <= 1000 else None

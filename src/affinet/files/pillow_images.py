"""Between Pillow's images and pictures."""

import numpy as np
from PIL import ExifTags, Image

from affinet.files.picture import Picture


def _samples(image: Image.Image) -> tuple[np.ndarray, str]:
    if image.mode == "F":
        return np.asarray(image)[..., None], "L"
    if image.mode.startswith("I"):
        wide = image.mode == "I" and image.format not in ("PNG", "PPM")
        samples = np.asarray(image).astype(np.int32 if wide else np.uint16)[..., None]
        tags = getattr(image, "tag_v2", {})
        if not wide and tags.get(ExifTags.Base.PhotometricInterpretation) == 0:
            samples = np.invert(samples)  # Zero is white, which Pillow heeds only up to 8 bits.
        if wide or (key := image.info.get("transparency")) is None:
            return samples, "L"
        return np.dstack([samples, (samples != key) * np.uint16(65535)]), "LA"
    mode = "L" if image.mode in ("1", "L", "LA", "La") else "RGB"
    mode = "CMYK" if image.mode == "CMYK" else mode + "A" * image.has_transparency_data
    return np.atleast_3d(np.asarray(image if image.mode == mode else image.convert(mode))), mode


def _palette(image: Image.Image, mode: str) -> np.ndarray | None:
    if image.mode != "P":
        return None
    swatches = image.crop((0, 0, 256, 1))
    swatches.frombytes(bytes(range(256)))
    return np.asarray(swatches.convert(mode))[0, np.flatnonzero(image.histogram())]


def picture_of(image: Image.Image) -> Picture:
    """What the image's file would give: its depth, alpha and palette, turned as its EXIF says.

    The image is not changed. Pillow holds 16-bit colour in 8 bits, so those are all there is.
    """
    samples, mode = _samples(image)
    picture = Picture(
        samples,
        mode,
        format=image.format or "PNG",
        bilevel=image.mode == "1" and mode == "L",
        palette=_palette(image, mode),
    )
    # Asked only now, as Pillow turns a TIFF while it decodes it, and drops the tag.
    return picture.oriented(image.getexif().get(ExifTags.Base.Orientation))

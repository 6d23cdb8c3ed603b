"""Converting between Pillow's images and pictures."""

import numpy as np
from PIL import ExifTags, Image
from PIL.TiffImagePlugin import TiffImageFile

from affinet.io.exif import exif_of
from affinet.io.orientation import orientation_in
from affinet.io.picture import Picture
from affinet.io.rearranging import contiguous

_STRIP = 64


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
    if image.mode == "1" and not image.has_transparency_data:  # With no copy at a byte a pixel.
        rows = np.frombuffer(image.tobytes(), np.uint8).reshape(image.height, -1)
        bits = np.unpackbits(rows, axis=1, count=image.width)
        return np.multiply(bits, 255, out=bits)[..., None], "L"
    mode = "L" if image.mode in ("1", "L", "LA", "La") else "RGB"
    mode = "CMYK" if image.mode == "CMYK" else mode + "A" * image.has_transparency_data
    return np.atleast_3d(np.asarray(image if image.mode == mode else image.convert(mode))), mode


def _palette(image: Image.Image, mode: str) -> np.ndarray | None:
    if image.mode != "P":
        return None
    swatches = image.crop((0, 0, 256, 1))
    swatches.frombytes(bytes(range(256)))
    return np.asarray(swatches.convert(mode))[0, np.flatnonzero(image.histogram())]


def stored_picture(image: Image.Image) -> Picture:
    """The pixels as Pillow holds them, with no orientation applied and no metadata."""
    samples, mode = _samples(image)
    bilevel = image.mode == "1" and mode == "L"
    return Picture(samples, mode, image.format or "PNG", bilevel, _palette(image, mode))


def picture_of(image: Image.Image) -> Picture:
    """What the image's file would give: its depth, alpha and palette, with its orientation applied.

    The image is not changed. Pillow holds 16-bit colour in 8 bits, so those are all there is.
    """
    if isinstance(image, TiffImageFile) and image.tile and image.filename and image.fp:
        # Pillow would map the named file, and then it garbles a rotated page.
        page, file = image.tell(), image.fp
        file.seek(0)
        (image := TiffImageFile(file)).seek(page)
    picture = stored_picture(image)
    # Pillow rotates a TIFF as it decodes it, and drops the tag.
    xmp = None if image.format == "TIFF" else image.info.get("xmp")
    return picture.oriented(orientation_in(exif_of(image), xmp))


def _premultiplied(colours: np.ndarray) -> np.ndarray:
    colours = colours.astype(np.float32)
    if colours.shape[-1] == 4:
        colours[:, :3] *= colours[:, 3:] / 255
    return colours


def _with_palette(samples: np.ndarray, palette: np.ndarray) -> Image.Image:
    """Give each pixel the nearest colour. Pillow's ``quantize`` is inexact and ignores alpha."""
    pixels, colours = samples.reshape(-1, samples.shape[-1]), _premultiplied(palette)
    lengths = np.square(colours).sum(-1)
    indices = np.empty(len(pixels), np.uint8)
    for start in range(0, len(pixels), 1 << 15):
        part = slice(start, start + (1 << 15))
        indices[part] = (lengths - 2 * _premultiplied(pixels[part]) @ colours.T).argmin(-1)
    image = Image.fromarray(indices.reshape(samples.shape[:2]))
    image.putpalette(palette[:, :3].tobytes())
    if palette.shape[-1] == 4 and len(clear := np.flatnonzero(palette[:, 3] < 255)):
        one_key = len(clear) == 1 and palette[clear[0], 3] == 0
        image.info["transparency"] = int(clear[0]) if one_key else palette[:, 3].tobytes()
    return image


def to_pillow(picture: Picture) -> Image.Image:
    if picture.bilevel:
        rows = np.packbits(picture.samples[..., 0] > 127, axis=1)
        return Image.frombytes("1", picture.size[::-1], rows.tobytes())
    samples, mode = picture.samples, picture.mode
    if picture.palette is not None:
        return _with_palette(contiguous(samples), picture.palette)
    if mode == "L":
        return Image.fromarray(contiguous(samples)[..., 0])
    if samples.flags.c_contiguous:
        return Image.frombytes(mode, picture.size[::-1], samples.data)
    # A rotated view is copied in strips, since fresh memory for all of it costs more than the copy.
    image = Image.new(mode, picture.size[::-1], None)
    for top in range(0, image.height, _STRIP):
        strip = contiguous(samples[top : top + _STRIP])
        image.paste(Image.frombytes(mode, strip.shape[1::-1], strip.data), (0, top))
    return image

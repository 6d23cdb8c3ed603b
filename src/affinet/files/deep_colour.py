"""16-bit colour and grey-with-alpha, which Pillow opens as 8 bits and cannot save."""

import struct
import zlib
from pathlib import Path
from typing import IO, Any

import imagecodecs
import numpy as np
import tifffile
from PIL import ExifTags, Image, ImageFile, ImageOps, PngImagePlugin, TiffImagePlugin

from affinet.files.picture import Picture

_PNG_HEADER = 33  # Bytes of the signature and the first chunk.


def _raw_mode(image: ImageFile.ImageFile) -> str:
    arguments: Any = image.tile[0][3] if image.tile else ""
    return arguments if isinstance(arguments, str) else str(arguments[0])


def is_deep_colour(image: Any) -> bool:
    """Whether a page that is not yet decoded would lose bits in Pillow."""
    if image.mode not in ("RGB", "RGBA", "CMYK"):
        return False
    if image.format == "TIFF":
        return 16 in image.tag_v2.get(TiffImagePlugin.BITSPERSAMPLE, ())
    return image.format == "PNG" and not image.is_animated and ";16" in _raw_mode(image)


def read_deep_colour(path: Path, image: Any) -> tuple[np.ndarray, str]:
    """The uint16 samples and the mode of the page that ``image`` is on."""
    mode = "LA" if _raw_mode(image) == "LA;16B" else image.mode
    if image.format == "PNG":
        samples = imagecodecs.png_decode(path.read_bytes())[..., : len(mode)]
    else:
        samples = tifffile.imread(path, key=image.tell())
        planar = image.tag_v2.get(TiffImagePlugin.PLANAR_CONFIGURATION) == 2
        samples = (np.moveaxis(samples, 0, -1) if planar else samples)[..., : len(mode)]
        if image.tag_v2.get(TiffImagePlugin.EXTRASAMPLES) == (1,):  # Premultiplied alpha.
            straight = samples[..., :3] * np.float32(65535) / samples[..., 3:].clip(1)
            samples[..., :3] = straight.round().clip(0, 65535)
    orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
    planes = [Image.fromarray(plane) for plane in np.moveaxis(samples, -1, 0)]
    for plane in planes:
        plane.getexif()[ExifTags.Base.Orientation] = orientation
    return np.dstack([np.asarray(ImageOps.exif_transpose(plane)) for plane in planes]), mode


def write_deep_png(picture: Picture, file: IO[bytes]) -> None:
    encoded = imagecodecs.png_encode(np.ascontiguousarray(picture.samples))
    file.write(encoded[:_PNG_HEADER])
    if picture.icc:
        PngImagePlugin.putchunk(file, b"iCCP", b"ICC Profile\0\0" + zlib.compress(picture.icc))
    if picture.dpi:
        per_metre = (round(dots / 0.0254) for dots in picture.dpi)
        PngImagePlugin.putchunk(file, b"pHYs", struct.pack(">IIB", *per_metre, 1))
    file.write(encoded[_PNG_HEADER:])


def write_deep_tiff(picture: Picture, file: IO[bytes]) -> None:
    tifffile.imwrite(
        file,
        picture.samples,
        byteorder="<",
        photometric="separated" if picture.mode == "CMYK" else "rgb",
        planarconfig="contig",
        extrasamples=["unassalpha"] if picture.has_alpha else None,
        compression="zlib",
        resolution=picture.dpi,
        iccprofile=picture.icc,
        metadata=None,
    )

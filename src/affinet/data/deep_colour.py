"""16-bit colour and grey-with-alpha, which Pillow opens as 8 bits and cannot save."""

import struct
import zlib
from pathlib import Path
from typing import IO, Any

import numpy as np
from PIL import ExifTags, Image, ImageFile, ImageOps, PngImagePlugin, TiffImagePlugin

from affinet.data.picture import Picture

_PNG_COLOUR_TYPES = {"RGB": 2, "LA": 4, "RGBA": 6}
_INCHES_PER_METRE = 39.3701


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


def _decode_as(path: Path, frame: int, raw_mode: str) -> np.ndarray:
    with path.open("rb") as file, Image.open(file) as image:
        image.seek(frame)
        tiles: list[Any] = image.tile
        image.tile = [
            tile._replace(args=raw_mode if image.format == "PNG" else (raw_mode, *tile.args[1:]))
            for tile in tiles
        ]
        return np.asarray(ImageOps.exif_transpose(image))


def _read_planes(path: Path, frame: int, orientation: int) -> np.ndarray:
    import tifffile

    planes = [Image.fromarray(plane) for plane in tifffile.imread(path, key=frame)]
    for plane in planes:
        plane.getexif()[ExifTags.Base.Orientation] = orientation
    return np.dstack([np.asarray(ImageOps.exif_transpose(plane)) for plane in planes])


def read_deep_colour(path: Path, image: Any) -> tuple[np.ndarray, str]:
    """The uint16 samples and the mode of the page that ``image`` is on."""
    frame, raw_mode = image.tell(), _raw_mode(image)
    if raw_mode == "LA;16B":
        return _decode_as(path, frame, "RGBA").view(">u2").astype(np.uint16), "LA"
    tags = getattr(image, "tag_v2", {})
    if tags.get(TiffImagePlugin.PLANAR_CONFIGURATION) == 2:
        samples = _read_planes(path, frame, tags.get(ExifTags.Base.Orientation, 1))[
            ..., : len(image.mode)
        ]
    else:
        # Pillow keeps the high byte of each sample. Told the other byte order, it keeps the low.
        bands, order = raw_mode.upper().split(";16")
        order = order.replace("N", "L" if np.little_endian else "B")
        high, low = (_decode_as(path, frame, f"{bands};16{o}") for o in (order, "BL"[order == "B"]))
        samples = high.astype(np.uint16) << 8 | low
    if tags.get(TiffImagePlugin.EXTRASAMPLES) == (1,):  # Premultiplied alpha.
        straight = samples[..., :3] * np.float32(65535) / samples[..., 3:].clip(1)
        samples[..., :3] = straight.round().clip(0, 65535)
    return samples, image.mode


def write_deep_png(picture: Picture, file: IO[bytes]) -> None:
    height, width = picture.size
    header = struct.pack(">IIBBBBB", width, height, 16, _PNG_COLOUR_TYPES[picture.mode], 0, 0, 0)
    chunks = [(b"IHDR", header)]
    if picture.icc:
        chunks.append((b"iCCP", b"ICC Profile\0\0" + zlib.compress(picture.icc)))
    if picture.dpi:
        per_metre = (round(dots * _INCHES_PER_METRE) for dots in picture.dpi)
        chunks.append((b"pHYs", struct.pack(">IIB", *per_metre, 1)))
    rows = np.ascontiguousarray(picture.samples, ">u2").view(np.uint8).reshape(height, -1)
    unfiltered = np.pad(rows, ((0, 0), (1, 0)))  # Each row opens with its filter's number.
    file.write(b"\x89PNG\r\n\x1a\n")
    for kind, data in (*chunks, (b"IDAT", zlib.compress(unfiltered.data)), (b"IEND", b"")):
        PngImagePlugin.putchunk(file, kind, data)


def write_deep_tiff(picture: Picture, file: IO[bytes]) -> None:
    import tifffile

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

"""Saving pictures in the format, depth and resolution that they were read in."""

import io
import struct
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import IO, Any

import numpy as np
from PIL import Image, TiffImagePlugin

from affinet.files.deep_colour import write_deep_png, write_deep_tiff
from affinet.files.picture import Picture
from affinet.store.atomic import atomic_path

_OPTIONS: dict[str, dict[str, Any]] = {
    "JPEG": {"quality": 95, "subsampling": 0},
    "WEBP": {"lossless": True, "exact": True},
}
_KEPT_COMPRESSIONS = ("raw", "packbits", "tiff_lzw", "group3", "group4")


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


def _to_pillow(picture: Picture) -> Image.Image:
    samples = np.ascontiguousarray(picture.samples)
    if picture.bilevel:
        return Image.fromarray(samples[..., 0] > 127)
    if picture.palette is not None:
        return _with_palette(samples, picture.palette)
    if picture.mode == "L":
        return Image.fromarray(samples[..., 0])
    image = Image.frombytes(picture.mode, picture.size[::-1], samples.tobytes())
    return image.convert("RGBA") if picture.format == "GIF" and picture.has_alpha else image


def _options(picture: Picture) -> dict[str, Any]:
    options: dict[str, Any] = {"dpi": picture.dpi, "icc_profile": picture.icc}
    if picture.format == "TIFF":
        compression = picture.options.get("compression")
        kept = compression in _KEPT_COMPRESSIONS
        options["compression"] = compression if kept else "tiff_adobe_deflate"
    return {k: v for k, v in options.items() if v} | _OPTIONS.get(picture.format, {})


def _write_bmp_with_alpha(picture: Picture, file: IO[bytes]) -> None:
    """Pillow writes the old header, under which most readers, itself included, ignore alpha."""
    pixels = picture.samples[::-1, :, [2, 1, 0, 3]].tobytes()
    per_metre = (round(dots / 0.0254) for dots in picture.dpi or (0, 0))
    bit_fields, masks = 3, (0xFF0000, 0xFF00, 0xFF, 0xFF000000)
    layout = (108, *picture.size[::-1], 1, 32, bit_fields, len(pixels), *per_metre)
    header = struct.pack("<IiiHHIIii8x4I4s48x", *layout, *masks, b"BGRs")
    start = 14 + len(header)
    file.write(struct.pack("<2sI4xI", b"BM", start + len(pixels), start) + header + pixels)


def _write_page(picture: Picture, file: IO[bytes]) -> None:
    if picture.samples.dtype == np.uint16 and picture.mode != "L":
        (write_deep_png if picture.format == "PNG" else write_deep_tiff)(picture, file)
    elif picture.format == "BMP" and picture.mode == "RGBA":
        _write_bmp_with_alpha(picture, file)
    else:
        _to_pillow(picture).save(file, picture.format, **_options(picture))


def _write_tiff(pages: Iterable[Picture], file: IO[bytes]) -> None:
    """Encode pages one by one, so that each keeps its own depth, resolution and compression."""
    writer = TiffImagePlugin.AppendingTiffWriter(file)
    for page in pages:
        encoded = io.BytesIO()
        _write_page(page, encoded)
        writer.write(encoded.getvalue())
        writer.newFrame()


def _write_animation(frames: Sequence[Picture], file: IO[bytes]) -> None:
    # Frames share one canvas. Growing it down and to the right moves no pixel.
    size = np.max([frame.size for frame in frames], axis=0)
    mode = "RGBA" if any(frame.has_alpha for frame in frames) else "RGB"
    images = []
    for frame in frames:
        padding = [(0, missing) for missing in (*(size - frame.size), 0)]
        padded = replace(frame, samples=np.pad(frame.samples, padding, "edge"), palette=None)
        images.append(_to_pillow(padded).convert(mode))
    first = frames[0]
    options = _options(first) | {"duration": [f.options.get("duration", 0) for f in frames]}
    if "loop" in first.options:
        options["loop"] = first.options["loop"]
    if first.format == "GIF":
        options["disposal"] = 2  # Clear each frame, or it shows through the next.
    images[0].save(file, first.format, save_all=True, append_images=images[1:], **options)


def write_pages(path: Path, pages: Iterable[Picture]) -> None:
    """Save pages as one file of the first page's format. On failure ``path`` is untouched."""
    rest = iter(pages)
    first = next(rest)
    with atomic_path(path) as temporary, open(temporary, "w+b") as file:
        if first.format == "TIFF":
            _write_tiff(chain([first], rest), file)
        elif others := list(rest):
            _write_animation([first, *others], file)
        else:
            _write_page(first, file)

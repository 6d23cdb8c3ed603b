"""Reading image files as people save them."""

import itertools
import os
import warnings
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError
from PIL.TiffImagePlugin import PHOTOMETRIC_INTERPRETATION
from torch import Tensor

from affinet.files.deep_colour import is_deep_colour, read_deep_colour
from affinet.files.picture import Picture
from affinet.files.pillow_images import picture_of

__all__ = ["MAX_PIXELS", "BrokenImage", "picture_of", "read_image", "read_pages", "read_picture"]

MAX_PIXELS = 80_000_000  # A3 at 600 dpi has 70 million.
_FORMATS = ("PNG", "JPEG", "TIFF", "WEBP", "BMP", "GIF", "PPM")
_TOO_LARGE = f"past the limit of {MAX_PIXELS:,} pixels a page; scale it down first"


class BrokenImage(ValueError):
    """A file that cannot be read as an image. The message names the file and the cause."""


def _cause(error: Exception, path: Path) -> str:
    if isinstance(error, Image.DecompressionBombError):
        return f"the image is {_TOO_LARGE}"
    if isinstance(error, UnidentifiedImageError):
        if path.stat().st_size == 0:
            return "the file is empty"
        return "not a readable PNG, JPEG, TIFF, WebP, BMP, GIF or PNM image"
    if isinstance(error, OSError) and error.strerror:
        return error.strerror.lower()
    return f"cannot be decoded; it may be damaged or cut short ({str(error).strip()})"


@contextmanager
def _blaming(path: Path) -> Iterator[None]:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # About sizes, which we check, and unused metadata.
            yield
    except BrokenImage:
        raise
    except Exception as error:  # Decoders raise anything from SyntaxError to struct.error.
        raise BrokenImage(f"{path}: {_cause(error, path)}") from error


def _seek(image: Any, frame: int) -> bool:
    """Move to a frame, if the file has it."""
    if image.format == "MPO" and frame > 0:  # A phone's JPEG: the rest are previews or depth maps.
        return False
    if image.format == "TIFF" and frame > 0:  # Or a page without them gets the last page's.
        image.info.pop("dpi", None)
        image.info.pop("icc_profile", None)
    with warnings.catch_warnings():
        if image.format == "TIFF":  # Pillow only warns of a cut page list, and drops the rest.
            warnings.filterwarnings("error", "(?i).*(corrupt EXIF|truncated)")
        if image.format in ("PNG", "WEBP") and frame >= image.n_frames:
            return False
        try:
            image.seek(frame)
        except EOFError:
            if image.format in ("PNG", "WEBP"):
                raise
            return False
    return True


def _is_thumbnail(image: Any) -> bool:
    return image.format == "TIFF" and bool(image.tag_v2.get(ExifTags.Base.NewSubfileType, 0) & 1)


def _with_bmp_alpha(path: Path, image: Any) -> Image.Image:
    """Many programs keep alpha in a 32-bit BMP's spare byte, which Pillow drops."""
    _, _, offset, (raw_mode, *layout) = image.tile[0]
    if raw_mode != "BGRX" or image.info["compression"] != 0:
        return image
    rgba = Image.frombytes("RGBA", image.size, path.read_bytes()[offset:], "raw", "BGRA", *layout)
    least, most = rgba.getchannel("A").getextrema()
    return rgba if least != most == 255 else image


def _samples(path: Path, image: Any) -> tuple[np.ndarray, str]:
    key = image.info.get("transparency")
    if is_deep_colour(image):
        samples, mode = read_deep_colour(path, image)
    elif image.mode.startswith(("I", "F")):
        ImageOps.exif_transpose(image, in_place=True)
        wide = image.mode == "I" and image.format == "TIFF"
        dtype = np.float32 if image.mode == "F" else np.int32 if wide else np.uint16
        samples, mode = np.asarray(image).astype(dtype)[..., None], "L"
        white_is_zero = getattr(image, "tag_v2", {}).get(PHOTOMETRIC_INTERPRETATION) == 0
        if white_is_zero and dtype is np.uint16:  # Pillow inverts only up to 8 bits.
            samples = np.invert(samples)
    else:
        if image.format == "BMP":
            image = _with_bmp_alpha(path, image)
        ImageOps.exif_transpose(image, in_place=True)
        mode = "L" if image.mode in ("1", "L", "LA") else "CMYK" if image.mode == "CMYK" else "RGB"
        mode += "A" * image.has_transparency_data
        return np.atleast_3d(np.asarray(image if image.mode == mode else image.convert(mode))), mode
    if key is None:
        return samples, mode
    alpha = (samples != key).any(-1).astype(np.uint16) * np.uint16(65535)
    return np.dstack([samples, alpha]), mode + "A"


def _palette(image: Image.Image, mode: str) -> np.ndarray | None:
    if image.mode != "P":
        return None
    swatches = image.crop((0, 0, 256, 1))
    swatches.frombytes(bytes(range(256)))
    return np.asarray(swatches.convert(mode))[0, np.flatnonzero(image.histogram())]


def _decode(path: Path, image: Any) -> Picture:
    if image.width * image.height > MAX_PIXELS:
        raise BrokenImage(f"{path}: {image.width} x {image.height} is {_TOO_LARGE}")
    # Asking a PNG for EXIF that it has not shown yet would decode it, at 8 bits.
    has_exif = image.format == "TIFF" or "exif" in image.info
    orientation = image.getexif().get(ExifTags.Base.Orientation) if has_exif else 1
    samples, mode = _samples(path, image)
    if samples.dtype.kind == "f" and not np.isfinite(samples).all():
        raise BrokenImage(f"{path}: the image holds NaN or infinite values")
    x_dpi, y_dpi = (float(dots) for dots in image.info.get("dpi", (0, 0)))
    dpi = (y_dpi, x_dpi) if orientation in (5, 6, 7, 8) else (x_dpi, y_dpi)
    return Picture(
        samples,
        mode,
        format="JPEG" if image.format == "MPO" else image.format,
        bilevel=image.mode == "1" and mode == "L",
        palette=_palette(image, mode),
        dpi=dpi if x_dpi > 1 and y_dpi > 1 else None,
        icc=image.info.get("icc_profile") if image.mode != "LAB" else None,
        options={k: image.info[k] for k in ("compression", "duration", "loop") if k in image.info},
    )


def read_pages(path: str | os.PathLike[str]) -> Generator[Picture, None, None]:
    """Decode a file's pages, or an animation's frames, one at a time.

    Raises:
        BrokenImage: If the file is missing, damaged or no image, or a page is past ``MAX_PIXELS``.
    """
    path = Path(path)
    with _blaming(path):
        file = path.open("rb")  # Given a name, Pillow maps the file and misreads turned TIFFs.
    with file:
        with _blaming(path):
            image = Image.open(file, formats=_FORMATS)
        for frame in itertools.count():
            with _blaming(path):
                if not _seek(image, frame):
                    return
                if frame > 0 and _is_thumbnail(image):
                    continue
                picture = _decode(path, image)
            yield picture


def read_picture(path: str | os.PathLike[str]) -> Picture:
    """The first page of a file."""
    with closing(read_pages(path)) as pages:
        return next(pages)


def read_image(path: str | os.PathLike[str], page: int = 1) -> Tensor:
    """A page of an image file as it looks: float ``(1 or 3, H, W)`` in [0, 1].

    Its orientation is applied, its depth is kept, and transparency is laid over a colour that
    contrasts with the ink.

    Args:
        page: Of a TIFF's pages or an animation's frames, counted from 1.

    Raises:
        :class:`BrokenImage` if the file cannot be read, and ``ValueError`` if it has no such page.
    """
    if page < 1:
        raise ValueError(f"pages are counted from 1, got page={page}")
    with closing(read_pages(path)) as pages:
        for number, picture in enumerate(pages, 1):
            if number == page:
                return picture.to_tensor()
    raise ValueError(f"{path} has no page {page}; its last is page {number}")

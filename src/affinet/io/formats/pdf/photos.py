"""A page that is a single photo. PDF has no perspective, so the photo itself is resampled."""

import io
import math
import zlib
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import pikepdf
import pypdfium2 as pdfium
from pikepdf import Dictionary, Matrix, Name
from PIL import Image, JpegImagePlugin
from pypdfium2 import raw

from affinet.io.correction import Correction, normalised
from affinet.io.formats.pdf.geometry import Frame, operands
from affinet.io.formats.pdf.survey import (
    SCAN_COVERS,
    Survey,
    drawn,
    placed,
    without_needless_colour,
)
from affinet.io.pixel_limit import pixel_limit
from affinet.io.resampling import resampled

_DRAWN = (
    raw.FPDF_PAGEOBJ_IMAGE,
    raw.FPDF_PAGEOBJ_TEXT,
    raw.FPDF_PAGEOBJ_PATH,
    raw.FPDF_PAGEOBJ_SHADING,
)
_DEVICE_COLOURS = raw.FPDF_COLORSPACE_DEVICEGRAY, raw.FPDF_COLORSPACE_DEVICERGB


class Photo(NamedTuple):
    """An encoded image.

    Attributes:
        shape: (height, width, channels).
        keeps_colours: False if they were converted to sRGB from another space.
    """

    data: bytes
    filter: str
    shape: tuple[int, ...]
    keeps_colours: bool


def single_photo(page: pdfium.PdfPage, frame: Frame) -> tuple[pdfium.PdfImage, Matrix] | None:
    """The image and its matrix to the screen, if the page has nothing that could not follow it."""
    items = placed(page, frame, _DRAWN)
    first, second = next(items, None), next(items, None)
    if first is None or second is not None or raw.FPDFPage_GetAnnotCount(page):
        return None
    image, space = first
    if not isinstance(image, pdfium.PdfImage):
        return None
    matrix = Matrix(*image.get_matrix().get()) @ space
    area = abs(matrix.a * matrix.d - matrix.b * matrix.c)
    return (image, matrix) if area >= SCAN_COVERS * math.prod(frame.shown_size) else None


def _encoded(samples: np.ndarray, like: pdfium.PdfImage) -> tuple[bytes, str]:
    """A JPEG stays one, with its own quality. Any other image is stored without loss."""
    if like.get_filters(skip_simple=True) == ["DCTDecode"]:
        with suppress(OSError, SyntaxError, ValueError):  # PDFium reads more JPEGs than Pillow.
            old = JpegImagePlugin.JpegImageFile(io.BytesIO(like.get_data(decode_simple=True)))
            tables, sampling = list(old.quantization.values()), JpegImagePlugin.get_sampling(old)
            image = Image.fromarray(samples if samples.shape[2] > 1 else samples[..., 0])
            image.save(file := io.BytesIO(), "JPEG", qtables=tables, subsampling=max(sampling, 0))
            return file.getvalue(), "/DCTDecode"
    return zlib.compress(samples.tobytes()), "/FlateDecode"


def _enlarging(factor: int) -> np.ndarray:
    return np.array([[factor, 0, (factor - 1) / 2], [0, factor, (factor - 1) / 2], [0, 0, 1]])


def corrected_photo(page: pdfium.PdfPage, found: Survey, correction: Correction) -> Photo:
    """The page as PDFium draws it, which heeds masks and clipping, through a homography."""
    if (photo := single_photo(page, found.frame)) is None:
        raise ValueError("only a page that is a single photo can have its perspective corrected")
    image, _ = photo
    # The correction is for the pixels that were estimated, which may be fewer than the photo's.
    finer = math.sqrt(math.prod(image.get_px_size()) / math.prod(found.pixels))
    factor = max(1, min(round(finer), int(math.sqrt(pixel_limit() / math.prod(found.pixels)))))
    height, width = (side * factor for side in correction.size)
    if height * width > 4 * pixel_limit():
        raise ValueError(f"straightened it would be {width:,} x {height:,}; raise --max-pixels")
    samples = without_needless_colour(
        drawn(page, found.pixels[0] * factor, found.pixels[1] * factor)
    )
    matrix = _enlarging(factor) @ correction.matrix @ np.linalg.inv(_enlarging(factor))
    fill = np.resize(np.rint(255 * correction.fill), samples.shape[2]).astype(np.uint8)
    conversions = (lambda part: part.astype(np.float32)), (lambda x: np.rint(x.clip(0, 255)))
    matrix, _ = normalised(matrix, (height, width))
    samples = resampled(samples, matrix, (height, width), fill, conversions, are_linear=True)
    rows, columns = (margin * factor for margin in correction.margins)
    samples[:rows] = samples[height - rows :] = fill
    samples[:, :columns] = samples[:, width - columns :] = fill
    keeps_colours = image.get_metadata().colorspace in _DEVICE_COLOURS
    return Photo(*_encoded(samples, image), samples.shape, keeps_colours)


def show_only(pdf: pikepdf.Pdf, page: pikepdf.Page, photo: Photo, frame: Frame) -> None:
    """Make the photo fill the page, in place of all that it drew."""
    image = pdf.make_stream(
        photo.data,
        Type=Name.XObject,
        Subtype=Name.Image,
        Filter=Name(photo.filter),
        Height=photo.shape[0],
        Width=photo.shape[1],
        ColorSpace=Name.DeviceRGB if photo.shape[2] == 3 else Name.DeviceGray,
        BitsPerComponent=8,
    )
    height, width = frame.shown_size
    matrix = Matrix(width, 0, 0, -height, 0, height) @ frame.from_screen
    page.obj.Contents = pdf.make_stream(b"q %b cm /Photo Do Q" % operands(matrix.shorthand, 6))
    page.obj.Resources = Dictionary(XObject=Dictionary(Photo=image))
    if "/Thumb" in page.obj:
        del page.obj["/Thumb"]

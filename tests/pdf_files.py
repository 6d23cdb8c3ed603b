"""Small PDFs for tests, and ways to turn and look at them that need no model."""

import io
import math

import numpy as np
import pikepdf
import pypdfium2 as pdfium
from pikepdf import Dictionary, Name
from PIL import Image

from affinet.io.correction import Correction
from affinet.io.formats import FORMATS

WIDTH, HEIGHT = 200, 300
SHAPES = b"0 0 1 rg 20 30 60 20 re f 0 1 0 rg 120 200 30 70 re f 0 g 30 250 20 20 re f"


def new_pdf(*contents, **attributes):
    pdf = pikepdf.new()
    for content in contents or [SHAPES]:
        page = pdf.add_blank_page(page_size=(WIDTH, HEIGHT))
        page.Contents = pdf.make_stream(content)
        font = Dictionary(Type=Name.Font, Subtype=Name.Type1, BaseFont=Name.Helvetica)
        page.Resources = Dictionary(Font=Dictionary(F=font))
        for key, value in attributes.items():
            page.obj[f"/{key}"] = value
    return pdf


def scanned(*images, dpi=100):
    """As Pillow saves them: JPEG, or CCITT for 1 bit."""
    file = io.BytesIO()
    images[0].save(file, "PDF", save_all=True, append_images=images[1:], resolution=dpi)
    return pikepdf.open(file)


def as_bytes(pdf, **options):
    if isinstance(pdf, bytes):
        return pdf
    pdf.save(file := io.BytesIO(), **options)
    return file.getvalue()


def pictures(pdf):
    return list(FORMATS["PDF"].read(io.BytesIO(as_bytes(pdf))))


def turning(size, degrees, canvas=None):
    """A clockwise turn about the centre, onto a canvas that loses nothing unless one is given."""
    cos, sin = (round(f(math.radians(degrees)), 12) for f in (math.cos, math.sin))
    linear, extent = np.array([[cos, -sin], [sin, cos]]), np.array(size[::-1])
    new = np.array(canvas[::-1]) if canvas else np.ceil(abs(linear) @ extent).astype(int)
    matrix = np.eye(3)
    matrix[:2] = np.column_stack([linear, (new - 1) / 2 - linear @ (extent - 1) / 2])
    return Correction(np.array(matrix, np.float32), tuple(new[::-1].tolist()), np.ones(1))


def rewritten(pdf, *turns, keep=False):
    """The file's bytes with each page turned by so many degrees, or left alone for ``None``."""
    source, file = as_bytes(pdf), io.BytesIO()
    corrections = [
        None if turn is None else turning(page.size, turn, page.size if keep else None)
        for page, turn in zip(pictures(source), turns, strict=True)
    ]
    FORMATS["PDF"].rewrite(io.BytesIO(source), [], corrections, file)
    return file.getvalue()


def reopened(data):
    return pikepdf.open(io.BytesIO(data))


def shown(pdf, index=0):
    """A page as a viewer shows it, at two pixels a unit."""
    with pdfium.PdfDocument(as_bytes(pdf)) as document:
        document.init_forms()
        return document[index].render(scale=2).to_pil().convert("RGB")


def wrong_pixels(before, after, degrees):
    """How many pixels of ``after`` are unlike everything near them in ``before``, turned."""
    matrix = turning(before.size[::-1], degrees, after.size[::-1]).matrix.astype(float)
    centres = np.array([[1, 0, 0.5], [0, 1, 0.5], [0, 0, 1]])
    back = (centres @ np.linalg.inv(centres @ matrix))[:2].ravel().tolist()
    turned = before.transform(after.size, Image.AFFINE, back, Image.BILINEAR, fillcolor="white")
    expected, got = np.asarray(turned, int), np.asarray(after, int)
    near = [np.roll(expected, (y, x), (0, 1)) for y in range(-2, 3) for x in range(-2, 3)]
    wrong = (got < np.min(near, 0) - 60) | (got > np.max(near, 0) + 60)
    return int(wrong.any(-1)[2:-2, 2:-2].sum())


def on_screen(pdf, point, index=0):
    """The pixel of :func:`shown` at a point of user space, by PDFium's own reckoning."""
    with pdfium.PdfDocument(as_bytes(pdf)) as document:
        page = document[index]
        bitmap = page.render(scale=2)
        return bitmap.get_posconv(page).to_bitmap(*map(float, point))


def colour_at(pdf, point, index=0):
    return shown(pdf, index).getpixel(on_screen(pdf, point, index))


def image_streams(data):
    with reopened(data) as pdf:
        streams = [one for one in pdf.objects if isinstance(one, pikepdf.Stream)]
        images = [one for one in streams if one.get("/Subtype") == Name.Image]
        return sorted((repr(one.get("/Filter")), one.read_raw_bytes()) for one in images)

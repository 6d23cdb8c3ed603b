"""Moving links, markup and form fields along with a page's content."""

import math
from collections import Counter
from typing import Any

import numpy as np
import pikepdf
from pikepdf import Array, Dictionary, Matrix, Name, Rectangle, Stream

from affinet.io.formats.pdf.appearances import default_appearance, quadrilaterals
from affinet.io.formats.pdf.geometry import (
    centre,
    clip,
    matrix_in,
    number,
    numbers,
    operands,
    rectangle,
    shift,
    sides,
    written,
)

# Viewers draw these anew to fit their rectangle, which would swell if it were turned.
_KEPT_LEVEL = ("/Widget", "/Text", "/Popup", "/FileAttachment", "/Sound")
_NO_ROTATE = 1 << 4
_POINT_LISTS = ("/QuadPoints", "/Vertices", "/L", "/CL")
_LISTS_OF_POINT_LISTS = ("/InkList", "/Path")
_DRAWN_FROM_POINTS = ("/QuadPoints", "/Vertices", "/L", *_LISTS_OF_POINT_LISTS)
_MOST_OVERREACH = 0.5  # Points by which the box around a slice of a redaction may exceed it.
_MOST_SLICES = 200


def _listed(page: Any) -> list[Any]:
    found = page.get("/Annots")
    return [one for one in found if isinstance(one, Dictionary)] if isinstance(found, Array) else []


def unshare_annotations(pdf: pikepdf.Pdf) -> None:
    """Give each page its own copy of an annotation that several list, as a header's link may be."""
    uses: Counter[tuple[int, int]] = Counter()
    for page in pdf.pages:
        own, listed = [], _listed(page.obj)
        for one in listed:
            uses[one.objgen] += 1
            if not one.is_indirect or uses[one.objgen] > 1:
                one = pdf.make_indirect(Dictionary(dict(one.items())))
                if "/P" in one:
                    one.P = page.obj
            own.append(one)
        if listed:
            page.obj.Annots = Array(own)


def _moved_points(points: Any, matrix: Matrix) -> Any:
    if not (values := numbers(points)) or len(values) % 2:
        return points
    pairs = zip(values[::2], values[1::2], strict=True)
    return written(value for pair in pairs for value in matrix.transform(pair))


def _turned(pdf: pikepdf.Pdf, look: Any, rect: Rectangle, matrix: Matrix, shown: Rectangle) -> Any:
    """An appearance, or a dictionary of them, each in a new form that turns it."""
    if isinstance(look, Dictionary):
        return Dictionary(
            {
                key: _turned(pdf, one, rect, matrix, shown)
                for key, one in look.items()
                if isinstance(one, Stream) or key in ("/N", "/R", "/D")
            }
        )
    if not isinstance(look, Stream) or (box := rectangle(look.get("/BBox"))) is None:
        return look
    box = matrix_in(look).transform(box)
    if not box.width * box.height:
        return look
    # A viewer stretches an appearance to fill the annotation's rectangle.
    stretch = Matrix(rect.width / box.width, 0, 0, rect.height / box.height, rect.llx, rect.lly)
    fit = shift(-box.llx, -box.lly) @ stretch
    look.Subtype = Name.Form  # An appearance can do without it, but not what `Do` draws.
    return pdf.make_stream(
        b"%b %b cm /Look Do" % (clip(shown), operands(fit.shorthand, 6)),
        Type=Name.XObject,
        Subtype=Name.Form,
        BBox=written(sides(rect)),
        Matrix=written(matrix.shorthand, 6),
        Resources=Dictionary(XObject=Dictionary(Look=look)),
    )


def _stays_level(annotation: Any) -> bool:
    kind, flags = str(annotation.get("/Subtype")), int(number(annotation.get("/F")) or 0)
    can_rotate = any(key in annotation for key in ("/AP", *_DRAWN_FROM_POINTS))
    return kind in _KEPT_LEVEL or not can_rotate or flags & _NO_ROTATE > 0


def _make_rotatable(pdf: pikepdf.Pdf, annotation: Any, rect: Rectangle) -> None:
    """Spell out what the rectangle implies, since a rectangle that is rotated takes in more."""
    kind, (left, bottom, right, top) = str(annotation.get("/Subtype")), sides(rect)
    if not numbers(annotation.get("/QuadPoints")):
        if kind == "/Link":
            annotation.QuadPoints = written((left, bottom, right, bottom, right, top, left, top))
        elif kind == "/Redact":
            annotation.QuadPoints = written((left, top, right, top, left, bottom, right, bottom))
    if "/AP" not in annotation and (look := default_appearance(pdf, annotation, rect)) is not None:
        annotation.AP = Dictionary(N=look)


def _sliced(quad: np.ndarray) -> list[np.ndarray]:
    """A quadrilateral as slices across its longer side, each of which is nearly level."""
    along, across = quad[0, 1] - quad[0, 0], quad[1, 0] - quad[0, 0]
    if is_tall := math.hypot(*across) > math.hypot(*along):
        quad, along = quad.swapaxes(0, 1), across
    count = min(max(math.ceil(abs(along).min() / _MOST_OVERREACH), 1), _MOST_SLICES)
    cuts = np.linspace(quad[:, 0], quad[:, 1], count + 1)
    return [np.stack([cuts[n], cuts[n + 1]], 0 if is_tall else 1) for n in range(count)]


def _level_rectangle(annotation: Any, rect: Rectangle, matrix: Matrix) -> Rectangle:
    """It follows its centre. A box is scaled with the page, and an icon is not."""
    is_box = str(annotation.get("/Subtype")) in ("/Widget", "/FreeText", "/Stamp")
    zoom = math.sqrt(abs(matrix.a * matrix.d - matrix.b * matrix.c)) if is_box else 1
    x, y = centre(rect)
    return (shift(-x, -y) @ Matrix(zoom, 0, 0, zoom, *matrix.transform((x, y)))).transform(rect)


def move_annotations(pdf: pikepdf.Pdf, page: Any, matrix: Matrix, shown: Rectangle) -> None:
    for annotation in _listed(page):
        if (rect := rectangle(annotation.get("/Rect"))) is None:
            continue
        _make_rotatable(pdf, annotation, rect)
        for key in _POINT_LISTS:
            if key in annotation:
                annotation[key] = _moved_points(annotation[key], matrix)
        for key in _LISTS_OF_POINT_LISTS:
            if isinstance(strokes := annotation.get(key), Array):
                annotation[key] = Array([_moved_points(stroke, matrix) for stroke in strokes])
        if annotation.get("/Subtype") == Name.Redact:
            # Some programs erase the level box around each quadrilateral.
            slices = [one for quad in quadrilaterals(annotation) for one in _sliced(quad)]
            annotation.QuadPoints = written(np.ravel(slices))

        if _stays_level(annotation):
            annotation.Rect = written(sides(_level_rectangle(annotation, rect, matrix)))
            continue
        annotation.Rect = written(sides(matrix.transform(rect)))
        for key in "/AP", "/RO":  # The second is what a redaction leaves in place of the content.
            if key in annotation:
                annotation[key] = _turned(pdf, annotation[key], rect, matrix, shown)

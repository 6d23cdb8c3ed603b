"""Moving links, markup and form fields along with a page's content."""

from collections import Counter
from typing import Any

import pikepdf
from pikepdf import Array, Dictionary, Matrix, Name, Rectangle, Stream

from affinet.files.formats.pdf.geometry import (
    centre,
    clip,
    matrix_in,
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
    kind, flags = str(annotation.get("/Subtype")), annotation.get("/F")
    unturnable = kind == "/FreeText" and "/AP" not in annotation
    return kind in _KEPT_LEVEL or unturnable or (isinstance(flags, int) and flags & _NO_ROTATE > 0)


def move_annotations(pdf: pikepdf.Pdf, page: Any, matrix: Matrix, shown: Rectangle) -> None:
    for annotation in _listed(page):
        if (rect := rectangle(annotation.get("/Rect"))) is None:
            continue
        left, bottom, right, top = sides(rect)
        if annotation.get("/Subtype") == Name.Link and "/QuadPoints" not in annotation:
            # Once turned, the rectangles of links on neighbouring lines overlap.
            annotation.QuadPoints = written((left, bottom, right, bottom, right, top, left, top))
        for key in _POINT_LISTS:
            if key in annotation:
                annotation[key] = _moved_points(annotation[key], matrix)
        for key in _LISTS_OF_POINT_LISTS:
            if isinstance(strokes := annotation.get(key), Array):
                annotation[key] = Array([_moved_points(stroke, matrix) for stroke in strokes])

        if _stays_level(annotation):
            (x, y), (new_x, new_y) = centre(rect), matrix.transform(centre(rect))
            annotation.Rect = written(sides(shift(new_x - x, new_y - y).transform(rect)))
        else:
            annotation.Rect = written(sides(matrix.transform(rect)))
            if "/AP" in annotation:
                annotation.AP = _turned(pdf, annotation.AP, rect, matrix, shown)

"""Moving links, markup and form fields along with a page's content.

Viewers draw an annotation that has no appearance level, filling its rectangle, so it would swell
when a page is deskewed. It is therefore given an appearance, which is rotated with the page.
"""

import math
from collections import Counter
from typing import Any

import numpy as np
import pikepdf
from pikepdf import Array, Dictionary, Matrix, Name, Rectangle, Stream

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

_TEXT_MARKUP = ("/Highlight", "/Underline", "/StrikeOut", "/Squiggly")
_COLOUR_OPERATORS = {1: b"g", 3: b"rg", 4: b"k"}
_BEZIER_REACH = 0.5523  # Of the radius, for a quarter of a circle.
# Viewers draw these anew to fit their rectangle, which would swell if it were rotated.
_KEPT_LEVEL = ("/Widget", "/Text", "/Popup", "/FileAttachment", "/Sound")
_NO_ROTATE = 1 << 4
_POINT_LISTS = ("/QuadPoints", "/Vertices", "/L", "/CL")
_LISTS_OF_POINT_LISTS = ("/InkList", "/Path")
_DRAWN_FROM_POINTS = ("/QuadPoints", "/Vertices", "/L", *_LISTS_OF_POINT_LISTS)
_MOST_OVERREACH = 0.5  # Points by which the box around a slice of a redaction may exceed it.
_MOST_SLICES = 200


def _quadrilaterals(annotation: Any) -> list[np.ndarray]:
    """Each as ``(2, 2, 2)``: the top edge and the bottom edge, both from left to right."""
    values = numbers(annotation.get("/QuadPoints"))
    quads = np.reshape(values[: len(values) // 8 * 8], (-1, 2, 2, 2))
    # That is Acrobat's order. The standard's goes round counter-clockwise from the bottom left.
    return [
        quad if np.dot(*(quad[:, 1] - quad[:, 0])) >= 0 else np.stack([quad[1, ::-1], quad[0]])
        for quad in quads
    ]


def _colour(value: Any) -> bytes:
    """The operation that sets it for filling, and in upper case for stroking. Empty for none."""
    parts = numbers(value)
    operator = _COLOUR_OPERATORS.get(len(parts))
    return b"%b %b " % (operands(parts), operator) if operator else b""


def _border(annotation: Any) -> tuple[float, list[float]]:
    """Its width and its dashes."""
    style, border = annotation.get("/BS"), annotation.get("/Border")
    width, dashes = None, []
    if isinstance(style, Dictionary):
        width = number(style.get("/W"))
        dashes = (numbers(style.get("/D")) or [3]) if style.get("/S") == Name.D else []
    elif isinstance(border, Array) and len(border) > 2:
        width, dashes = number(border[2]), numbers(border[3]) if len(border) > 3 else []
    return 1 if width is None else width, dashes


def _polyline(points: Any) -> bytes:
    return b"%b m " % operands(points[0]) + b"".join(b"%b l " % operands(p) for p in points[1:])


def _ellipse(low: np.ndarray, high: np.ndarray) -> bytes:
    middle, radii = (low + high) / 2, (high - low) / 2
    arc = np.array([[1, _BEZIER_REACH], [_BEZIER_REACH, 1], [0, 1]])
    path = b"%b m " % operands((high[0], middle[1]))
    for _ in range(4):
        path += b"%b c " % operands((middle + arc * radii).ravel())
        arc = arc @ [[0, 1], [-1, 0]]
    return path + b"h "


def _shape(annotation: Any, rect: Rectangle) -> bytes:
    width, dashes = _border(annotation)
    inset = np.array(numbers(annotation.get("/RD"), 4) or [0] * 4) + width / 2
    low, high = rect.lower_left + inset[:2], rect.upper_right - inset[2:]
    fill = _colour(annotation.get("/IC"))
    stroke = _colour(annotation.get("/C", Array([0]))).upper() if width > 0 else b""
    if annotation.Subtype == Name.Circle:
        path = _ellipse(low, high)
    else:
        path = b"%b re " % operands((*low, *(high - low)))
    paint = (b"B" if stroke else b"f") if fill else (b"S" if stroke else b"n")
    return b"%b w [%b] 0 d " % (operands([width]), operands(dashes)) + fill + stroke + path + paint


def _text_markup(annotation: Any, quad: np.ndarray) -> bytes:
    (top, bottom), kind = quad, annotation.Subtype
    if kind == Name.Highlight:
        colour = _colour(annotation.get("/C", Array([1, 1, 0])))
        return colour and colour + _polyline([*top, *bottom[::-1]]) + b"f "
    up = top[0] - bottom[0]
    height = max(math.hypot(*up), 1)
    line = bottom + up * (0.5 if kind == Name.StrikeOut else 1 / 16)
    if kind == Name.Squiggly:
        line = np.linspace(line[0], line[1], 2 + min(int(6 * math.dist(*line) / height), 2000))
        line[1::2] += up / 8
    colour = _colour(annotation.get("/C", Array([0]))).upper()
    return colour and b"%b%b w %bS " % (colour, operands([height / 16]), _polyline(line))


def _default_appearance(pdf: pikepdf.Pdf, annotation: Any, rect: Rectangle) -> Stream | None:
    """What a viewer would draw for a square, a circle or text markup. None for other kinds."""
    kind = str(annotation.get("/Subtype"))
    if kind in ("/Square", "/Circle"):
        content = _shape(annotation, rect)
    elif kind in _TEXT_MARKUP and (quads := _quadrilaterals(annotation)):
        content = b"".join(_text_markup(annotation, quad) for quad in quads)
    else:
        return None
    opacity = number(annotation.get("/CA"))
    state = Dictionary(BM=Name.Multiply) if kind == "/Highlight" else Dictionary()
    if opacity is not None:
        state.CA = state.ca = opacity
    return pdf.make_stream(
        b"/State gs " + content,
        Type=Name.XObject,
        Subtype=Name.Form,
        BBox=written(sides(rect)),
        Resources=Dictionary(ExtGState=Dictionary(State=state)),
    )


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


def _rotated_appearance(
    pdf: pikepdf.Pdf, look: Any, rect: Rectangle, matrix: Matrix, shown: Rectangle
) -> Any:
    """An appearance, or a dictionary of them, each in a new form that rotates it."""
    if isinstance(look, Dictionary):
        return Dictionary(
            {
                key: _rotated_appearance(pdf, one, rect, matrix, shown)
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
    if "/AP" not in annotation and (look := _default_appearance(pdf, annotation, rect)) is not None:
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
    scale = math.sqrt(abs(matrix.a * matrix.d - matrix.b * matrix.c)) if is_box else 1
    x, y = centre(rect)
    return (shift(-x, -y) @ Matrix(scale, 0, 0, scale, *matrix.transform((x, y)))).transform(rect)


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
            slices = [one for quad in _quadrilaterals(annotation) for one in _sliced(quad)]
            annotation.QuadPoints = written(np.ravel(slices))

        if _stays_level(annotation):
            annotation.Rect = written(sides(_level_rectangle(annotation, rect, matrix)))
            continue
        annotation.Rect = written(sides(matrix.transform(rect)))
        for key in "/AP", "/RO":  # The second is what a redaction leaves in place of the content.
            if key in annotation:
                annotation[key] = _rotated_appearance(pdf, annotation[key], rect, matrix, shown)

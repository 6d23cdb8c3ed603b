"""Drawing the annotations that have no appearance of their own.

Viewers draw these level, to fill a rectangle, so they would swell when a page is deskewed. An
appearance is rotated with the page.
"""

import math
from typing import Any

import numpy as np
import pikepdf
from pikepdf import Array, Dictionary, Name, Rectangle, Stream

from affinet.io.formats.pdf.geometry import number, numbers, operands, sides, written

_TEXT_MARKUP = ("/Highlight", "/Underline", "/StrikeOut", "/Squiggly")
_COLOUR_OPERATORS = {1: b"g", 3: b"rg", 4: b"k"}
_BEZIER_REACH = 0.5523  # Of the radius, for a quarter of a circle.


def quadrilaterals(annotation: Any) -> list[np.ndarray]:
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


def default_appearance(pdf: pikepdf.Pdf, annotation: Any, rect: Rectangle) -> Stream | None:
    """What a viewer would draw for a square, a circle or text markup. None for other kinds."""
    kind = str(annotation.get("/Subtype"))
    if kind in ("/Square", "/Circle"):
        content = _shape(annotation, rect)
    elif kind in _TEXT_MARKUP and (quads := quadrilaterals(annotation)):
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

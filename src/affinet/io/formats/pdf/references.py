"""Updating what points into a page from elsewhere: destinations, articles and tags."""

from collections.abc import Mapping
from typing import Any

import pikepdf
from pikepdf import Array, Dictionary, Matrix, Name

from affinet.io.formats.pdf.geometry import (
    Frame,
    Move,
    centre,
    number,
    rectangle,
    sides,
    written,
)
from affinet.io.formats.pdf.opening import reachable

# The axes of the coordinates that follow each kind of destination.
_AXES = {"/XYZ": (0, 1), "/FitH": (1,), "/FitBH": (1,), "/FitV": (0,), "/FitBV": (0,)}
_NEAR_EDGE = 0.01  # Of the page's side.

Point = dict[int, float]  # By axis. A destination may leave either out.


def _corner(frame: Frame) -> tuple[float, float]:
    """Where the top left of the screen is."""
    return frame.from_screen.transform((0, 0))


def _is_start(point: Point, frame: Frame) -> bool:
    """Whether it means the page as a whole. Many programs write that without heeding /Rotate."""
    low, size = frame.box.lower_left, (frame.box.width, frame.box.height)

    def is_at(corner: tuple[float, float], axis: int) -> bool:
        inside = min(max(point[axis], low[axis]), low[axis] + size[axis])
        return abs(inside - corner[axis]) <= _NEAR_EDGE * size[axis]

    corners = _corner(frame), frame.box.upper_left
    return any(all(is_at(corner, axis) for axis in point) for corner in corners)


def _move_destination(destination: Any, move: Move) -> None:
    kind, values = str(destination[1]), list(destination)[2:]
    if kind == "/FitR" and move.shifts and (box := rectangle(Array(values))):
        for index, value in enumerate(written(sides(move.matrix.transform(box))), 2):
            destination[index] = value
    axes = _AXES.get(kind, ())
    given = zip(axes, map(number, values), strict=False)
    point = {axis: value for axis, value in given if value is not None}
    if not point:
        return
    if _is_start(point, move.before):
        # That corner of the content may now be at the bottom, where the next page fills the screen.
        target = _corner(move.after)
        if (move.after.rotate - move.before.rotate) % 180 or move.after.rotate % 180:
            point, axes = dict(enumerate(target)), (0, 1)
    elif move.shifts:
        x, y = centre(move.before.box)
        x, y = move.matrix.transform((point.get(0, x), point.get(1, y)))
        left, bottom, right, top = sides(move.after.box)
        target = min(max(x, left), right), min(max(y, bottom), top)
    else:
        return
    if len(axes) == 2:
        destination[1] = Name.XYZ
        destination.extend([None] * (5 - len(destination)))
    for index, axis in enumerate(axes, 2):
        if axis in point:
            destination[index] = written([target[axis]])[0]


def _with_moved_box(attributes: Any, matrix: Matrix) -> Any:
    """A tag's attributes, which other tags may share."""
    if isinstance(attributes, Array):
        return Array([_with_moved_box(one, matrix) for one in attributes])
    if isinstance(attributes, Dictionary) and (box := rectangle(attributes.get("/BBox"))):
        moved = written(sides(matrix.transform(box)))
        return Dictionary({**dict(attributes.items()), "/BBox": moved})
    return attributes


def move_references(pdf: pikepdf.Pdf, moves: Mapping[tuple[int, int], Move]) -> None:
    """Bookmarks, links, names and actions all hold destinations, so the whole file is searched.

    Args:
        moves: By the object number of the page.
    """

    def move_of(page: Any) -> Move | None:
        return moves.get(page.objgen) if isinstance(page, Dictionary) else None

    for part in reachable(pdf):
        if isinstance(part, Array):
            if len(part) > 2 and isinstance(part[1], Name) and (move := move_of(part[0])):
                _move_destination(part, move)
        elif (move := move_of(part.get("/Pg"))) and move.shifts and "/A" in part:
            part.A = _with_moved_box(part.A, move.matrix)
        elif (move := move_of(part.get("/P"))) and (box := rectangle(part.get("/R"))):
            part.R = written(sides(move.matrix.transform(box)))  # A bead of an article.

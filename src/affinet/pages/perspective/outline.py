"""Finding the sheet in a photo: four lines enclose what is marked, and each is refined."""

import math
from typing import NamedTuple

import numpy as np

from affinet.geometry.camera import is_clockwise_convex
from affinet.pages.perspective.edges import Edge, fit_edge
from affinet.pages.perspective.enclosing import (
    corners_of,
    enclosing_lines,
    line_through,
)
from affinet.pages.perspective.marks import LEAST_AREA, Marks, area_of, marks_around
from affinet.pages.perspective.photo import Photo

CLEAR = 0.55  # The support of an edge that is beyond doubt.
_LEAST_OVERLAP = 0.65  # The Jaccard index of the outline and what the network marked.
SETTLED = 0.7  # The support that each edge needs for an outline to be taken with no check.
_FURTHER_LOOKS = ((0.12, 72), (0.2, 96), (0.35, 88), (0.7, 96))  # The margin and the cells of each.
_STEPS_A_CELL = 8  # Of the search for an edge.
_AT_BORDER = 0.5  # Cells within which a line is the photo's border, and no edge of the paper.


class Outline(NamedTuple):
    """The sheet in a photo.

    Attributes:
        edges: Clockwise. Where the sheet runs out of the photo, there is None.
        corners: ``(4, 2)``, where the edges or the photo's borders meet; each starts its edge.
    """

    edges: list[Edge | None]
    corners: np.ndarray

    @property
    def supports(self) -> list[float]:
        """Of the edges that are in the photo, weakest first."""
        return sorted(edge.support for edge in self.edges if edge)

    @property
    def clear_edges(self) -> list[Edge]:
        return [edge for edge in self.edges if edge and edge.support > CLEAR]


def _in_photo(ends: np.ndarray, size: tuple[int, int], margin: float) -> np.ndarray | None:
    """The part of a side that is clear of the photo's borders, unless that is very little."""
    points = np.linspace(ends[0], ends[1], 65)
    clear = points[((points > margin) & (points < np.array(size[::-1]) - 1 - margin)).all(1)]
    return clear[[0, -1]] if len(clear) > 16 and np.hypot(*np.ptp(clear, axis=0)) > 4 else None


def _outline_in(photo: Photo, marks: Marks) -> Outline | None:
    contour = marks.sheet()
    if area_of(contour) < LEAST_AREA * math.prod(photo.size):
        return None
    if (lines := enclosing_lines(photo, marks, contour)) is None:
        return None
    corners, edges = corners_of(lines), []
    step = max(marks.cell / _STEPS_A_CELL, 0.7)
    for index, ends in enumerate(np.stack([corners, np.roll(corners, -1, 0)], 1)):
        part = _in_photo(ends, photo.size, _AT_BORDER * marks.cell)
        edges.append(edge := None if part is None else fit_edge(photo, part, step, marks))
        if edge is not None:
            lines[index] = line_through(edge.ends)
    if not is_clockwise_convex(corners := corners_of(lines)):
        return None
    fits = marks.overlaps(lines, np.arange(4)[None])[0] > _LEAST_OVERLAP
    return Outline(edges, corners) if fits else None


def _merit(outline: Outline, looks: list[Marks]) -> float:
    lines = line_through(np.stack([outline.corners, np.roll(outline.corners, -1, 0)], 1))
    overlap = np.mean([marks.overlaps(lines, np.arange(4)[None]) for marks in looks])
    return float(overlap) + 0.15 * sum(outline.supports) + 0.4 * min(outline.supports, default=0)


def find_outline(photo: Photo, marks: Marks) -> Outline | None:
    """None if nothing like a quadrilateral is marked.

    In clutter the network's errors differ from view to view. So a small sheet with a weak edge is
    looked at again, and the outline that suits all the looks best is kept.
    """
    first, core = _outline_in(photo, marks), marks.sheet(0.8)
    is_small = LEAST_AREA < area_of(core) / math.prod(photo.size) < 0.4
    if not is_small or (first and min(first.supports, default=0) > SETTLED):
        return first
    looks = [marks_around(photo, core, *look) for look in _FURTHER_LOOKS]
    found = filter(None, [first, *(_outline_in(photo, look) for look in looks)])
    return max(found, key=lambda outline: _merit(outline, [marks, *looks]), default=None)

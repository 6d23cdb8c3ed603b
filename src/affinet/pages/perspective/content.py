"""Finding a page's perspective from its lines, margins and rules, and from any edges that show."""

import math
from typing import NamedTuple

import cv2
import numpy as np

from affinet.geometry.camera import at_own_resolution, lifted, mapped, outline_of, resizing
from affinet.pages.perspective import cues
from affinet.pages.perspective.cues import Directions, joined
from affinet.pages.perspective.edges import Edge
from affinet.pages.perspective.framing import near_side
from affinet.pages.perspective.marks import Marks
from affinet.pages.perspective.photo import Photo, as_grey, framed, warped
from affinet.pages.perspective.plane import (
    STEEPEST,
    Evidence,
    Fit,
    Plane,
    fit_plane,
    misses,
    moved_through,
    rough_plane,
    usual_angles,
)

_PIXELS = 1_500_000  # That the print is examined at.
_MOST_ENLARGED = 2.5  # Times the middle of the print. What lies further away is too blurred.
_LOOKS = 3
_ENOUGH_ROWS = 10
_SETTLED = math.radians(1.0)  # A look that changes less than this is the last.


class Print(NamedTuple):
    """The marks on a page, without its shading.

    Attributes:
        ink: From 0 for paper to 1.
        inside: 1 where the page is seen, and otherwise 0.
        matrix: From the photo's pixels to those of both.
        hull: ``(N, 2)``, points of the photo around the marks.
    """

    ink: np.ndarray
    inside: np.ndarray
    matrix: np.ndarray
    hull: np.ndarray

    def hull_for(self, plane: Plane) -> np.ndarray:
        return near_side(plane.to_front, self.hull, _MOST_ENLARGED, self.hull.mean(0))


def _print_of(photo: Photo, marks: Marks | None) -> Print | None:
    around = marks.sheet(0.3) if marks else outline_of(photo.size)
    zoom = min(math.sqrt(_PIXELS / np.prod(np.ptp(around, axis=0))), 1.5)
    matrix, size = framed(np.eye(3), around, zoom)
    if min(size) < 64:
        return None
    grey = as_grey(photo.view(matrix, size))
    small = cv2.resize(grey, None, fx=1 / 8, fy=1 / 8, interpolation=cv2.INTER_AREA)
    paper = cv2.medianBlur(small, 11)
    is_dark = cv2.mean(small)[0] > cv2.mean(paper)[0] + 2
    inside: np.ndarray = np.zeros(small.shape, np.uint8)
    cv2.fillConvexPoly(
        inside, cv2.convexHull((mapped(matrix, around) / 8).round().astype(np.int32)), 1
    )
    # The sheet's own edges are measured apart. The photo's borders are not eroded.
    reach = 2 * round(marks.cell * zoom / 8) + 1 if marks else 1
    inside = cv2.erode(inside, np.ones((reach, reach)))
    grey = cv2.bitwise_not(grey) if is_dark else grey
    paper = cv2.resize(grey, small.shape[::-1], interpolation=cv2.INTER_NEAREST)
    paper = cv2.blur(
        cv2.morphologyEx(cv2.medianBlur(paper, 3), cv2.MORPH_CLOSE, np.ones((5, 5))), (3, 3)
    )
    paper, inside = (cv2.resize(plane, size[::-1]) for plane in (paper, inside))
    ink = cv2.divide(cv2.subtract(paper, grey) * inside, cv2.max(paper, 30), dtype=cv2.CV_32F)
    grain, full = np.quantile(ink[::5, ::5], (0.6, 0.995))
    ink = ((ink - np.float32(grain)) / np.float32(max(full - grain, 0.1))).clip(0, 1)
    inked = cv2.findNonZero((cv2.blur(ink[::4, ::4], (5, 5)) > 0.08).astype(np.uint8))
    if inked is None or cv2.contourArea(hull := cv2.convexHull(inked)) < 400:
        return None
    return Print(ink, inside, matrix, mapped(np.linalg.inv(matrix), 4.0 * hull.reshape(-1, 2)))


def _edge_directions(edges: list[Edge]) -> Directions:
    ends = np.array([edge.ends for edge in edges]).reshape(-1, 2, 2)
    angles = np.arctan2(*(ends[:, 1] - ends[:, 0]).T[::-1])
    errors = np.array([math.radians(0.4) + 2 * edge.bow for edge in edges])
    return cues.directions(ends.mean(1), angles, errors, 3)


def _evidence(print_: Print, plane: Plane, edges: Directions, is_first: bool) -> Evidence:
    """Measure in the front view that a plane gives. The first may be far from right."""
    hull = print_.hull_for(plane)
    front = at_own_resolution(plane.to_front, hull.mean(0))
    area = np.prod(np.ptp(mapped(front, hull), axis=0))
    around = hull + 0.08 * (hull - hull.mean(0))
    to_view, size = framed(front, around, min(math.sqrt(_PIXELS / area), print_.matrix[0, 0]))
    ink = warped(print_.ink, to_view @ np.linalg.inv(print_.matrix), size)
    strokes = moved_through(np.linalg.inv(to_view), cues.strokes(ink))

    pitch = cues.line_pitch(ink)
    zoom = np.clip(
        cues.PITCH / (pitch or 24), min(400 / math.sqrt(ink.size), 1), 1400 / math.sqrt(ink.size)
    )
    small = [max(round(side * zoom), 2) for side in size]
    ink = cv2.resize(
        ink, small[::-1], interpolation=cv2.INTER_AREA if zoom < 1 else cv2.INTER_LINEAR
    )
    to_view = resizing(np.divide(small, size)[::-1]) @ to_view
    inside = warped(print_.inside, to_view @ np.linalg.inv(print_.matrix), (small[0], small[1]))
    rows = cues.long_lines(ink, math.radians(6 if is_first else 3))
    rules = cues.long_lines(cv2.transpose(ink), math.radians(6 if is_first else 3)).transposed()
    columns = joined(rules, cues.margins(ink, inside, math.radians(32 if is_first else 8)))
    rows, columns = (moved_through(np.linalg.inv(to_view), seen) for seen in (rows, columns))
    is_row = np.abs(misses((plane.camera @ plane.axes)[:, 0], edges)) < 0.5
    rows, columns = joined(rows, edges.where(is_row)), joined(columns, edges.where(~is_row))
    spacing = cues.spacing(ink, 1.6 if is_first else 0.5) if pitch else None
    return Evidence(rows, columns, strokes, spacing, to_view)


class Content(NamedTuple):
    """The plane that fits the print, what it was fitted to, and points around the print."""

    fit: Fit
    evidence: Evidence
    hull: np.ndarray


def _settled(print_: Print, plane: Plane, edges: Directions) -> Content | None:
    """Measure and fit in turn, each time in the front view that the last fit gives."""
    content = None
    for look in range(_LOOKS):
        if plane.to_front[2] @ lifted(print_.hull.mean(0)) < 0.2:
            return None
        evidence = _evidence(print_, plane, edges, is_first=content is None)
        rows, columns = (len(seen.points) for seen in evidence[:2])
        if (
            look == 0 and columns > 1.2 * rows + 2
        ):  # Margins and strokes are sought across the text.
            plane = fit_plane(plane, evidence).plane.crosswise()
            continue
        if rows < 3 or (fit := fit_plane(plane, evidence)).plane.slant > STEEPEST:
            return None
        points = evidence.rows.points
        change = np.abs(np.sin(fit.plane.angles_at(points) - plane.angles_at(points))).max()
        plane, content = fit.plane, Content(fit, evidence, print_.hull_for(fit.plane))
        if change < _SETTLED:
            break
    return content


def find_content(
    photo: Photo, marks: Marks | None, edges: list[Edge], focal_length: float | None
) -> Content | None:
    """Within the marked sheet, or else in the whole photo. None if it shows no parallel lines."""
    if (print_ := _print_of(photo, marks)) is None:
        return None
    rough = moved_through(np.linalg.inv(print_.matrix), cues.rough_directions(print_.ink))
    if len(rough.points) < 4:
        return None
    sides = _edge_directions(edges)
    found: list[Content] = []
    for angle in usual_angles(rough):
        start = rough_plane(joined(rough, sides), angle, photo.size, focal_length)
        found += filter(None, [_settled(print_, start, sides)])
        if found and len(found[-1].evidence.rows.points) >= _ENOUGH_ROWS:
            break
    return max(found, key=lambda content: len(content.evidence.rows.points), default=None)

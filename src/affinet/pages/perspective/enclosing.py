"""Choosing the four lines that enclose the marked sheet.

The network's contour bulges around pale things that touch the paper, and recedes in shadows. So
straight edges of the photo compete with its sides. A line has the sheet on its right.
"""

import itertools
import math

import cv2
import numpy as np

from affinet.geometry.camera import (
    USUAL_FOCAL_LENGTH,
    focal_pixels,
    lifted,
    mapped,
    middle_of,
    resizing,
)
from affinet.pages.perspective.marks import Marks
from affinet.pages.perspective.photo import Photo, as_grey, as_rgb

_MOST_OF_CONTOUR, _MOST_OF_PHOTO = 8, 13
_ZOOM = 1.5  # Of the view in which edges are sought, over the marks.
_SAMPLES = 160  # Along each line.
_SHARPEST = math.radians(25)
_AT_BORDER = 0.45  # The support of a side where it cannot be seen.
_SUPPORT, _SKEW = 0.7, 0.4  # Their weights beside the overlap.


def line_through(ends: np.ndarray) -> np.ndarray:
    """Lines through ``(..., 2, 2)`` points. Times (x, y, 1), each gives a distance."""
    line = np.cross(lifted(ends[..., 0, :]), lifted(ends[..., 1, :]))
    return line / np.hypot(line[..., :1], line[..., 1:2])


def corners_of(lines: np.ndarray) -> np.ndarray:
    points = np.cross(np.roll(lines, 1, -2), lines)
    return points[..., :2] / np.where(np.abs(points[..., 2:]) < 1e-9, 1e-9, points[..., 2:])


def _straight_parts(contour: np.ndarray, cell: float) -> list[np.ndarray]:
    """Lines along the longest straight parts of a contour and of its hull."""
    points = contour.astype(np.float32)
    points = points if cv2.contourArea(points, True) > 0 else points[::-1].copy()
    shapes = (points, cv2.convexHull(points)[:, 0])
    polygons = [cv2.approxPolyDP(s, e * cell, True)[:, 0] for s in shapes for e in (0.7, 2.0)]
    sides = np.concatenate([np.stack([p, np.roll(p, -1, 0)], 1) for p in polygons]).astype(float)
    lengths = np.hypot(*(sides[:, 1] - sides[:, 0]).T)
    lines: list[np.ndarray] = []
    for ends, length in sorted(zip(sides, lengths, strict=True), key=lambda pair: -pair[1]):
        if length < 2 * cell or len(lines) == _MOST_OF_CONTOUR:
            break
        line = line_through(ends)
        along = (points - ends[0]) @ (ends[1] - ends[0]) / length**2
        # Corners are rounded, so only the middle of a side counts.
        near = points[(np.abs(lifted(points) @ line) < 1.5 * cell) & (np.abs(along - 0.5) < 0.42)]
        if len(near) > 4:
            dx, dy, x, y = cv2.fitLine(near, cv2.DIST_L1, 0, 0.01, 0.01)[:, 0].tolist()
            fitted = np.array([-dy, dx, dy * x - dx * y])
            line = fitted * np.sign(fitted[:2] @ line[:2])
        if all(np.abs(lifted(ends) @ (line - other)).max() > 0.5 * cell for other in lines):
            lines.append(line)
    return lines


def _photo_lines(
    view: np.ndarray, to_view: np.ndarray, marks: Marks, middle: np.ndarray
) -> list[np.ndarray]:
    """Lines along the straight edges that lie nearest the marked outline."""
    found = cv2.createLineSegmentDetector(cv2.LSD_REFINE_NONE, quant=1.0).detect(as_grey(view))[0]
    sides = mapped(np.linalg.inv(to_view), np.reshape([] if found is None else found, (-1, 2, 2)))
    sides = sides[np.hypot(*(sides[:, 1] - sides[:, 0]).T) > 3 * marks.cell]
    if not len(sides):
        return []
    candidates = line_through(sides)
    candidates *= np.where(candidates @ lifted(middle) < 0, -1, 1)[:, None]
    points, step = (
        np.linspace(sides[:, 0], sides[:, 1], 8, axis=1),
        candidates[:, None, :2] * marks.cell,
    )
    inside, outside = (marks.at(points + cells * step)[..., 0] for cells in (2, -3))
    likely = (marks.at(points)[..., 1] + inside * (1.1 - outside)).mean(1)
    merits = likely * np.hypot(*(sides[:, 1] - sides[:, 0]).T) / marks.cell
    lines: list[np.ndarray] = []
    for index in np.argsort(-merits)[: (merits > 1).sum()]:
        if all(np.abs(lifted(sides[index]) @ line).max() > 0.5 * marks.cell for line in lines):
            lines.append(candidates[index])
        if len(lines) == _MOST_OF_PHOTO:
            break
    return lines


def _profiles(
    view: np.ndarray, to_view: np.ndarray, marks: Marks, points: np.ndarray, normals: np.ndarray
) -> np.ndarray:
    """From 0 to 1, how much each of ``(N, S, 2)`` points on lines looks like the paper's edge."""
    smooth = cv2.GaussianBlur(np.sqrt(as_rgb(view) + 0.02), (5, 5), 1.0)
    places = mapped(to_view, points).astype(np.float32)
    dx, dy = (
        cv2.remap(cv2.Sobel(smooth, -1, *order, scale=1 / 8), places, None, cv2.INTER_LINEAR)
        for order in ((1, 0), (0, 1))
    )
    x, y = normals.T[..., None, None]
    across, along = np.square(dx * x + dy * y).mean(2), np.square(dx * y - dy * x).mean(2)
    return 0.6 * across / (across + 12 * along + 0.003**2) + 0.4 * marks.at(points)[..., 1]


def _supports(
    photo: Photo,
    view: np.ndarray,
    to_view: np.ndarray,
    marks: Marks,
    lines: np.ndarray,
    quadruples: np.ndarray,
) -> np.ndarray:
    """``(N, 4)``, the mean of that along each side."""
    middle = mapped(np.linalg.inv(to_view), middle_of(view.shape))
    reach = math.hypot(*view.shape[:2]) / to_view[0, 0] / 2
    normals, runs = lines[:, :2], lines[:, 1::-1] * [1, -1]
    starts = middle - normals * (lines @ lifted(middle))[:, None] - reach * runs
    points = starts[:, None] + np.linspace(0, 2 * reach, _SAMPLES)[:, None] * runs[:, None]
    in_photo = (
        np.abs(points - middle_of(photo.size)) < middle_of(photo.size) - marks.cell / 2
    ).all(2)
    profiles = np.where(in_photo, _profiles(view, to_view, marks, points, normals), _AT_BORDER)
    sums = np.pad(profiles.cumsum(1), ((0, 0), (1, 0)))
    corners = corners_of(lines[quadruples])
    first, last = (
        (((ends - starts[quadruples]) * runs[quadruples]).sum(2) / (2 * reach) * _SAMPLES)
        .clip(0, _SAMPLES)
        .astype(int)
        for ends in (corners, np.roll(corners, -1, 1))
    )
    return (
        (sums[quadruples, last] - sums[quadruples, first]) / (last - first).clip(1) * (last > first)
    )


def _skews(photo: Photo, sides: np.ndarray, cell: float) -> np.ndarray:
    """The cosine of the angle in space between the rows and columns of ``(N, 4, 3)`` lines."""
    middle = middle_of(photo.size)
    distances = sides @ lifted(middle)
    rays = np.dstack([sides[..., :2], distances / focal_pixels(USUAL_FOCAL_LENGTH, photo.size)])
    rows, columns = np.cross(rays[:, :2], rays[:, 2:]).transpose(1, 0, 2)
    lengths = np.linalg.norm(rows, axis=1) * np.linalg.norm(columns, axis=1)
    # The photo's own border is no side of the rectangle.
    is_border = (distances > np.abs(sides[..., :2]) @ middle - 2 * cell).any(1)
    return np.where(is_border, 0, np.abs((rows * columns).sum(1)) / (lengths + 1e-12))


def enclosing_lines(photo: Photo, marks: Marks, contour: np.ndarray) -> np.ndarray | None:
    """``(4, 3)``, clockwise, or None if the contour has no four sides."""
    to_view = resizing(_ZOOM) @ marks.matrix
    view = photo.view(to_view, (int(_ZOOM * marks.maps.shape[0]), int(_ZOOM * marks.maps.shape[1])))
    found = _straight_parts(contour, marks.cell) + _photo_lines(
        view, to_view, marks, contour.mean(0)
    )
    if len(found) < 4:
        return None
    lines = np.array(sorted(found, key=lambda line: math.atan2(line[1], line[0])))
    quadruples = np.array(list(itertools.combinations(range(len(lines)), 4)))
    x, y, _ = lines[quadruples].T
    quadruples = quadruples[
        (x * np.roll(y, -1, 0) - y * np.roll(x, -1, 0) > math.sin(_SHARPEST)).all(0)
    ]
    if not len(quadruples):
        return None
    scores = marks.overlaps(lines, quadruples)
    scores = scores + _SUPPORT * _supports(photo, view, to_view, marks, lines, quadruples).mean(1)
    scores -= _SKEW * (_skews(photo, lines[quadruples], marks.cell) - 0.1).clip(0)
    return lines[quadruples[scores.argmax()]]

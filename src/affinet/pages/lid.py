"""Finding paper under a scanner's lid of nearly its own colour, by its faint edges and shadows.

Lengths are in the cells that :mod:`affinet.pages.paper` surveys a scan in.
"""

import math
from typing import NamedTuple

import cv2
import numpy as np

_BLUR = 1.5
_FAINTEST = 0.0018  # Change from cell to cell, after the blur. A step of two grey levels has 0.002.
_DARKEST = 0.25  # A line that is darker than this, against the lid, is printed.
_BAND = 14  # Inside the outermost trace of an edge, in which the edge itself lies.
_SPECK = 11  # The size that the blur gives to a grain of dust.
_LEAST_SUPPORT = 0.75  # The share of a side that must show.


class Sheet(NamedTuple):
    """Masks of the paper, and of any marks beside it that are larger than dust."""

    paper: np.ndarray
    strays: np.ndarray


def _slopes(colours: np.ndarray) -> np.ndarray:
    smooth = cv2.GaussianBlur(colours, (0, 0), _BLUR)
    dx, dy = (cv2.Sobel(smooth, -1, *order, scale=1 / 8) for order in ((1, 0), (0, 1)))
    return np.sqrt(np.atleast_3d(dx * dx + dy * dy).mean(2))


def _traces(slopes: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Masks of all that stands out from the grain, of its long parts, and of all but its specks."""
    seen = slopes > max(_FAINTEST, 5 * np.quantile(slopes[::4, ::4], 0.3))
    rim = max(seen.shape) // 100 + 1  # The glass ends in a shadow of its own.
    seen[:rim] = seen[-rim:] = seen[:, :rim] = seen[:, -rim:] = False
    _, labels, boxes, _ = cv2.connectedComponentsWithStats(seen.view(np.uint8))
    lengths = np.r_[0, boxes[1:, 2:4].max(1)]
    return seen, (lengths > 0.05 * max(seen.shape))[labels], (lengths > _SPECK)[labels]


def _band(plane: np.ndarray, ends: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Samples along a side of a clockwise box, at these distances inside it."""
    start, end = ends
    along = (end - start) / np.hypot(*(end - start))
    points = np.linspace(start, end, 100)[2:-2] + rows[:, None, None] * [-along[1], along[0]]
    places = points.astype(np.float32)
    return cv2.remap(plane, places, None, cv2.INTER_LINEAR, None, cv2.BORDER_REPLICATE)


def _inset(
    grey: np.ndarray, slopes: np.ndarray, seen: np.ndarray, ends: np.ndarray
) -> float | None:
    """How far inside a side of the box the paper's edge lies, if one runs along it."""
    rows = np.arange(_BAND)
    if _band(seen.view(np.uint8), ends, rows[:7]).any(0).mean() < _LEAST_SUPPORT:
        return None
    shades = _band(grey, ends, np.arange(-3, _BAND))
    if np.quantile(np.abs(shades - shades[0]).max(0), 0.6) > _DARKEST:
        return None
    # A shadow lies outside the paper, so its inner flank is the edge.
    profile = np.median(_band(slopes, ends, rows), 1)
    is_crest = (profile[1:-1] >= profile[:-2]) & (profile[1:-1] > profile[2:])
    crests = np.flatnonzero(is_crest & (profile[1:-1] > 0.4 * profile.max())) + 1
    return float(crests[-1]) if len(crests) else None


def _ends_the_paper(grey: np.ndarray, ends: np.ndarray) -> bool:
    """Whether a lone edge crosses the whole scan, with a paler lid beyond it. A fold does not."""
    rim = 0.03 * max(grey.shape)
    crosses = ((ends < rim) | (ends > np.array(grey.shape[::-1]) - rim)).any(1).all()
    near, far, inside = np.median(_band(grey, ends, np.array([-4, -30, _BAND + 4])), 1)
    return bool(crosses and min(near, far) - inside > 0.012)


def sheet_under_lid(colours: np.ndarray) -> Sheet | None:
    """The sheet in ``(h, w, C)`` float32 cells, or None if it has no such edges.

    Two edges that meet are enough, since a scanner's lamp casts shadows to one side only.
    """
    if min(colours.shape[:2]) < 4 * _BAND:
        return None
    grey, slopes = colours.mean(2), _slopes(colours)
    seen, long, marks = _traces(slopes)
    if not long.any():
        return None
    box = cv2.boxPoints(cv2.minAreaRect(cv2.findNonZero(long.view(np.uint8)))).astype(float)
    sides = np.stack([box, np.roll(box, -1, 0)], 1)
    if np.hypot(*(sides[:, 1] - sides[:, 0]).T).min() < 3 * _BAND:
        return None
    insets = [_inset(grey, slopes, seen, ends) for ends in sides]
    shown = np.array([inset is not None for inset in insets])
    if not (shown & np.roll(shown, 1)).any():
        shown &= [_ends_the_paper(grey, ends) for ends in sides]
    if not shown.any():
        return None

    ys, xs = np.ogrid[: grey.shape[0], : grey.shape[1]]
    depth = np.full(grey.shape, math.inf, np.float32)
    for index, (start, end) in enumerate(sides):
        # A side that does not show lies where its neighbour ends, unless the scan ends there.
        middle = (start + end) / 2
        is_clear = min(*middle, *(grey.shape[::-1] - middle)) > max(grey.shape) / 100 + 4
        if shown[index] or (is_clear and (shown[index - 1] or shown[index - 3])):
            dx, dy = (end - start) / np.hypot(*(end - start))
            inwards = (ys - start[1]) * dx - (xs - start[0]) * dy
            np.minimum(depth, inwards - (insets[index] or 2 * _BLUR), out=depth)
    return Sheet(depth >= 0, marks & (depth < -_BAND - 2))

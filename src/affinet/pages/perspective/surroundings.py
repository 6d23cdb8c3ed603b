"""What lies around the paper: a scanner's plain background, a desk, or just more of the page."""

from typing import NamedTuple

import cv2
import numpy as np

from affinet.geometry.camera import mapped, outline_of
from affinet.pages.perspective.photo import Photo, as_rgb, framed

_SIDE = 400
_PLAIN = 0.015  # By which a scanner background's brightness varies.
_ALIKE = 0.07  # The difference of two colours, as a share of the paper's brightness.
_SHADED = 0.25  # And that of one paper in two lights.
_FEWEST_MARKS = 30  # Pixels, about a word.


class Surroundings(NamedTuple):
    """The photo outside a polygon.

    Attributes:
        is_plain: Most of it is of one even shade, or there is none of it.
        paper_share: How much of it has the colour of the paper inside.
        is_printed_paper: Nearly all of it may be that paper in another light, and it bears marks.
    """

    is_plain: bool
    paper_share: float
    is_printed_paper: bool


def surroundings_of(
    photo: Photo, paper: np.ndarray, part: np.ndarray | None = None
) -> Surroundings:
    """Of the paper's convex ``(N, 2)`` polygon, in all of the photo or in such a part of it."""
    matrix, size = framed(np.eye(3), outline_of(photo.size), _SIDE / max(photo.size))

    def mask_of(polygon: np.ndarray) -> np.ndarray:
        points = mapped(matrix, polygon).round().astype(np.int32)
        return cv2.fillConvexPoly(np.zeros(size, np.uint8), points, 1)

    view, inside = as_rgb(photo.view(matrix, size)), mask_of(paper)
    outside = cv2.dilate(inside, np.ones((11, 11))) == 0
    if part is not None:
        outside &= mask_of(part) > 0
    if not (outside.any() and inside.any()):
        return Surroundings(True, 0.0, False)
    # Closing removes the print.
    blank = cv2.morphologyEx(view, cv2.MORPH_CLOSE, np.ones((7, 7))) + 0.01
    is_mark = (view.mean(2) < 0.85 * blank.mean(2) - 0.01)[outside]
    shades = cv2.blur(view, (3, 3))[outside][::5].mean(1)
    spread = np.quantile(np.abs(shades - np.median(shades)), 0.7)
    ratios = blank[outside][::5] / np.quantile(blank[inside > 0][::5], 0.6, 0)
    alike = np.abs(ratios - 1).max(1) < _ALIKE
    shaded = (np.ptp(ratios, axis=1) < _ALIKE) & (np.abs(ratios.mean(1) - 1) < _SHADED)
    is_printed = shaded.mean() > 0.85 and is_mark.sum() > _FEWEST_MARKS
    return Surroundings(bool(spread < _PLAIN), float(alike.mean()), bool(is_printed))

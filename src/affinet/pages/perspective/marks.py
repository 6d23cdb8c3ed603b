"""Where the network sees the sheet, in the photo's own coordinates."""

import math
from typing import NamedTuple

import cv2
import numpy as np

from affinet.geometry.camera import lifted, mapped, outline_of, resizing
from affinet.pages.perspective.photo import Photo, as_rgb
from affinet.pages.perspective.segmenting import CELL, CELLS, segment

LEAST_AREA = 0.01  # Of the photo.
_MARGIN = 0.2  # Of the sheet's size, in a closer look.
_FINER = 4  # Times that the network's maps are enlarged, for smooth contours.


class Marks(NamedTuple):
    """What the network sees in a part of the photo.

    Attributes:
        maps: ``(h, w, 2)``, the chances of the sheet and of its outline.
        matrix: From the photo's pixels to the maps'.
    """

    maps: np.ndarray
    matrix: np.ndarray

    def sheet(self, least: float = 0.5) -> np.ndarray:
        """The ``(N, 2)`` contour of the largest marked area, in the photo. It may be empty."""
        mask = (self.maps[..., 0] > least).astype(np.uint8)
        contours, _ = cv2.findContours(mask, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_NONE)
        contour = max(contours, key=cv2.contourArea, default=np.zeros((0, 1, 2)))
        return mapped(np.linalg.inv(self.matrix), contour[:, 0].astype(float))

    @property
    def is_definite(self) -> bool:
        """Whether it marks one compact area. In an extreme close-up it marks patches."""
        contour = self.sheet(0.3).astype(np.float32)
        if len(contour) < 3:
            return False
        sure = (self.maps[..., 0] > 0.7).sum() * (self.cell / _FINER) ** 2
        return sure > 0.6 * cv2.contourArea(cv2.convexHull(contour))

    @property
    def cell(self) -> float:
        """The side of one of the network's cells, in the photo's pixels."""
        return _FINER / math.sqrt(self.matrix[0, 0] * self.matrix[1, 1])

    def at(self, points: np.ndarray) -> np.ndarray:
        """Both chances at ``(h, w, 2)`` points of the photo."""
        places = mapped(self.matrix, points).astype(np.float32)
        return cv2.remap(self.maps, places, None, cv2.INTER_LINEAR, None, cv2.BORDER_REPLICATE)

    def overlaps(self, lines: np.ndarray, quadruples: np.ndarray) -> np.ndarray:
        """The Jaccard index of the marked area with what each ``(N, 4)`` of the lines enclose."""
        chances = self.maps[_FINER // 2 :: _FINER, _FINER // 2 :: _FINER, 0]
        # Other sheets, and a faint doubt over all the background, do not count.
        _, labels, boxes, _ = cv2.connectedComponentsWithStats((chances > 0.3).view(np.uint8))
        chances = chances * (labels == 1 + boxes[1:, 4].argmax() if len(boxes) > 1 else 0)
        places = np.indices(chances.shape)[::-1].reshape(2, -1).T * _FINER + _FINER // 2
        points = lifted(mapped(np.linalg.inv(self.matrix), places.astype(float)))
        sides = (lines @ points.T / self.cell + 0.5).clip(0, 1).astype(np.float32)
        inside = sides[quadruples[:, 0]]
        for column in quadruples.T[1:]:
            inside *= sides[column]
        shared = inside @ chances.ravel()
        return shared / (inside.sum(1) + chances.sum() - shared + 1e-6)


def area_of(points: np.ndarray) -> float:
    return cv2.contourArea(points.astype(np.float32)) if len(points) else 0.0


def _marks_in(photo: Photo, low: np.ndarray, high: np.ndarray, cells: int) -> Marks:
    part, to_part = photo.part(low, high, CELL * cells / math.sqrt(np.prod(high - low)))
    maps = cv2.resize(segment(as_rgb(part), cells), None, fx=_FINER, fy=_FINER)
    return Marks(maps, resizing(np.divide(maps.shape[1::-1], part.shape[1::-1])) @ to_part)


def marks_around(photo: Photo, points: np.ndarray, margin: float, cells: int = CELLS) -> Marks:
    """A look at the box around points, with a margin that is a share of their size."""
    margin *= math.sqrt(area_of(points))
    frame = outline_of(photo.size)
    low, high = (
        np.maximum(points.min(0) - margin, frame[0]),
        np.minimum(points.max(0) + margin, frame[2]),
    )
    return _marks_in(photo, low, high, cells)


def mark_sheet(photo: Photo) -> Marks:
    """The network's view of the whole photo, or a closer one if the sheet is small."""
    marks = marks_around(photo, outline_of(photo.size), 0)
    for least in 0.3, 0.85:  # The second excludes a pale desk, about which it may be in doubt.
        around, seen = marks.sheet(least), marks.maps[..., 0].size * (marks.cell / _FINER) ** 2
        if (area := area_of(around)) < LEAST_AREA * math.prod(photo.size):
            break
        if np.prod(np.ptp(around, axis=0) + 2 * _MARGIN * math.sqrt(area)) < 0.75 * seen:
            marks = marks_around(photo, around, _MARGIN)
    return marks

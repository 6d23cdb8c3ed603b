"""Fitting one edge of the paper to the photo's pixels, given roughly where it lies.

The photo is read in a strip along the edge, whose rows run from the outside of the paper inwards.
"""

import math
from typing import NamedTuple

import cv2
import numpy as np

from affinet.geometry.camera import mapped
from affinet.pages.perspective.marks import Marks
from affinet.pages.perspective.photo import Photo, as_rgb

_PIECES = 48  # Along an edge. Each is averaged over its length.
_REACH = 22  # Steps that the search goes to each side.
_MARGIN = 8  # Steps inside an edge, which should be blank paper.
_FAINTEST = 0.007  # The change of colour over two steps that counts half.
_BOWS = (0, -1.5, 1.5, -3.5, 3.5, -6, 6)  # Steps by which an edge's middle may leave its chord.
_ALONG = (np.arange(_PIECES) + 0.5) / _PIECES
_ARCH = 4 * _ALONG * (1 - _ALONG)


class Edge(NamedTuple):
    """A straight edge, with the paper on its right.

    Attributes:
        ends: ``(2, 2)``, two points on it.
        support: From 0 to 1, how much of its length shows as an edge.
        darkness: From 0 to 1, how much darker it is than what lies outside, as a printed line is.
        bow: How far it is from straight, as a share of its length.
    """

    ends: np.ndarray
    support: float
    darkness: float
    bow: float


def _strip(photo: Photo, ends: np.ndarray, step: float, reach: int) -> tuple[np.ndarray, ...]:
    """``(2 reach + 1, pieces, 3)`` colours, and the matrix from (piece, row) to the photo."""
    run = ends[1] - ends[0]
    inwards = np.array([-run[1], run[0]]) / np.hypot(*run) * step
    each = max(round(np.hypot(*run) / step / _PIECES), 1)

    def to_photo(columns: int) -> np.ndarray:
        start = ends[0] + run / (2 * columns) - reach * inwards
        return np.vstack([np.stack([run / columns, inwards, start], 1), [0, 0, 1]])

    rows, columns = 2 * reach + 1, each * _PIECES
    view = as_rgb(photo.view(np.linalg.inv(to_photo(columns)), (rows, columns)))
    return cv2.resize(view, (_PIECES, rows), interpolation=cv2.INTER_AREA), to_photo(_PIECES)


def _changes(strip: np.ndarray) -> np.ndarray:
    """How much the colour changes across each row, in proportion to the brightness."""
    slopes = cv2.Sobel(np.sqrt(strip + 0.02), -1, 0, 1, ksize=1, borderType=cv2.BORDER_REPLICATE)
    grey = slopes.mean(2)
    return np.sqrt(grey**2 + 2 * np.square(slopes - grey[..., None]).mean(2))


def _edgeness(changes: np.ndarray) -> np.ndarray:
    """From 0 to 1. A faint edge beside blank paper counts as much as a strong one."""
    kernel = np.zeros((2 * _MARGIN + 1, 1), np.float32)
    kernel[_MARGIN + 3 :] = 1 / (_MARGIN - 2)
    busy = np.minimum(cv2.filter2D(changes, -1, kernel), changes)
    crest = changes / (cv2.dilate(changes, np.ones((5, 1), np.uint8)) + 1e-6)
    return changes**2 / (changes**2 + (2 * busy) ** 2 + (_FAINTEST / 2) ** 2) * crest**2


def _best_curve(scores: np.ndarray, middle: int) -> tuple[np.ndarray, float]:
    """The rows of the line or arc along which the scores add up to most, and its bow."""
    rows, best = len(scores), (-math.inf, _ALONG, 0.0)
    grid = np.arange(rows, dtype=np.float32)[:, None]
    columns = np.arange(_PIECES, dtype=np.float32)
    tilts = np.arange(-_REACH, _REACH + 1)[:, None, None]
    for bow in _BOWS:
        paths = (grid + tilts * (_ALONG - 0.5) + bow * (_ARCH - 2 / 3)).astype(np.float32)
        paths = paths[:, middle - _REACH : middle + _REACH + 1].reshape(-1, _PIECES)
        read = cv2.remap(scores, np.tile(columns, (len(paths), 1)), paths, cv2.INTER_LINEAR)
        totals = read.mean(1) * (1 - 0.02 * abs(bow))
        if totals.max() > best[0]:
            best = float(totals.max()), paths[totals.argmax()], bow
    return best[1:]


def _fitted(changes: np.ndarray, weights: np.ndarray, bowed: bool) -> tuple[np.ndarray, float]:
    """The rows at both ends of the curve through each piece's steepest row, and its bow."""
    peaks, pieces = changes[1:-1].argmax(0) + 1, np.arange(_PIECES)
    before, top, after = (changes[peaks + offset, pieces] for offset in (-1, 0, 1))
    rows = peaks + ((after - before) / (2 * (2 * top - before - after) + 1e-9)).clip(-0.5, 0.5)
    terms = np.stack([1 - _ALONG, _ALONG, _ARCH * bowed], 1)
    rows, trust = rows - len(changes) // 2, weights
    for spread in 0.4, 0.2, 0.1, 0.1:
        # The slight pull towards no change decides where there is nothing to see.
        fit = np.linalg.solve(terms.T * trust @ terms + 0.05 * np.eye(3), terms.T * trust @ rows)
        trust = weights / (1 + ((rows - terms @ fit) / (spread * len(changes) / 2)) ** 2) ** 2
    return fit[:2], float(fit[2])


def _sharpened(
    photo: Photo, chord: np.ndarray, bow: float, step: float, seen: np.ndarray
) -> np.ndarray:
    """The chord of an arc, fitted again within two steps of it at the photo's own resolution."""
    zoom = min(max(step, 1), 4)
    near, arch = math.ceil(2 * zoom), (bow * zoom * _ARCH).round().astype(int)
    reach = near + int(np.abs(arch).max()) + 2
    strip, to_photo = _strip(photo, chord, step / zoom, reach)
    changes = _changes(cv2.GaussianBlur(strip, (1, 5), 0.8))
    rows = np.arange(reach - near, reach + near + 1)[:, None] + arch
    offsets, _ = _fitted(np.take_along_axis(changes, rows, 0), seen, bool(bow))
    return mapped(to_photo, np.stack([[-0.5, _PIECES - 0.5], reach + offsets], 1))


def fit_edge(photo: Photo, ends: np.ndarray, step: float, marks: Marks) -> Edge:
    """The edge near a rough one.

    Args:
        ends: ``(2, 2)``, of the part of it that is in the photo, clockwise around the paper.
        step: The search's resolution, in pixels of the photo.
    """
    reach = _REACH + _MARGIN
    strip, to_photo = _strip(photo, ends, step, reach)
    edgeness = _edgeness(_changes(strip))
    places = mapped(to_photo, np.indices(edgeness.shape)[::-1].transpose(1, 2, 0).astype(float))
    scores = (edgeness + 0.15) * (marks.at(places)[..., 1] + 0.02) ** 0.4
    path, bow = _best_curve(scores.astype(np.float32), reach)
    rows = path.round().astype(int).clip(0, 2 * reach)
    seen = cv2.dilate(edgeness, np.ones((2, 1), np.uint8))[rows, np.arange(_PIECES)]
    line = np.polyval(np.polyfit(_ALONG, path - bow * _ARCH, 1), [0, 1])
    chord = mapped(to_photo, np.stack([[-0.5, _PIECES - 0.5], line], 1))
    bend = abs(bow) * step / float(np.hypot(*(ends[1] - ends[0])))
    across = np.take_along_axis(
        strip.mean(2), (rows + np.arange(-7, 4)[:, None]).clip(0, 2 * reach), 0
    )
    darkness = 1 - float(np.median(across[4:].min(0) / (across[:4].max(0) + 1e-3)))
    return Edge(_sharpened(photo, chord, bow, step, seen), float(seen.mean()), darkness, bend)

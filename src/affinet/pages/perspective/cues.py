"""Measuring the directions of a page's lines, strokes and margins, and the spacing of its lines.

Each function reads a map of the print, from 0 for paper to 1. All but the first take a view in
which the lines are nearly horizontal already. Angles are in radians.
"""

import math
from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import ArrayLike

PITCH = 16  # Pixels from one line to the next, in the views that lines and margins are found in.
_STRIP = 8


class Directions(NamedTuple):
    """Places at which the page's rows or columns are seen to run in some direction.

    Attributes:
        points: ``(N, 2)``.
        steps: ``(N, 2)``, a vector along the direction at each.
        errors: ``(N,)``, the standard error of each.
        weights: ``(N,)``, how many independent measurements each is worth.
    """

    points: np.ndarray
    steps: np.ndarray
    errors: np.ndarray
    weights: np.ndarray

    def transposed(self) -> "Directions":
        return self._replace(points=self.points[:, ::-1], steps=self.steps[:, ::-1])

    def where(self, mask: np.ndarray) -> "Directions":
        return Directions(*(column[mask] for column in self))


def joined(*parts: Directions) -> Directions:
    return Directions(*map(np.concatenate, zip(*parts, strict=True)))


def directions(
    points: np.ndarray, angles: np.ndarray, errors: ArrayLike, weights: ArrayLike
) -> Directions:
    """Angles run clockwise from the x axis. Errors and weights may be single numbers."""
    steps, ones = np.stack([np.cos(angles), np.sin(angles)], 1), np.ones(len(angles))
    return Directions(
        points.astype(float).reshape(-1, 2),
        steps,
        np.multiply(ones, errors),
        np.multiply(ones, weights),
    )


NO_DIRECTIONS = directions(np.zeros((0, 2)), np.zeros(0), 0, 0)


def _pooled(image: np.ndarray, across: int, down: int) -> np.ndarray:
    """Means over whole cells."""
    height, width = image.shape[0] // down, image.shape[1] // across
    whole = image[: height * down, : width * across]
    return cv2.resize(whole, (width, height), interpolation=cv2.INTER_AREA)


def _cell_middles(mask: np.ndarray, across: float, down: float) -> np.ndarray:
    return (np.argwhere(mask)[:, ::-1] + 0.5) * [across, down] - 0.5


def _peaks(curves: np.ndarray) -> np.ndarray:
    """The fractional index of the maximum along the first axis, away from its ends."""
    best = curves[1:-1].argmax(0)[None] + 1
    before, top, after = (np.take_along_axis(curves, best + i, 0)[0] for i in (-1, 0, 1))
    return best[0] + ((after - before) / (2 * (2 * top - before - after) + 1e-20)).clip(-1, 1)


def rough_directions(ink: np.ndarray) -> Directions:
    """Wherever the print is striped. Lines of text become stripes at some level of a pyramid."""
    found, zoom = [NO_DIRECTIONS], 1
    while min(ink.shape) >= 64:
        ink, zoom = cv2.pyrDown(ink), 2 * zoom
        if max(ink.shape) > 900:
            continue
        cell = min(max(max(ink.shape) // 14, 10), min(ink.shape))
        smooth = cv2.GaussianBlur(ink, (5, 5), 0.7)
        dx, dy = cv2.Scharr(smooth, -1, 1, 0), cv2.Scharr(smooth, -1, 0, 1)
        xx, yy, xy = (_pooled(product, cell, cell) for product in (dx * dx, dy * dy, dx * dy))
        coherence = np.hypot(xx - yy, 2 * xy) / (xx + yy + 0.02)
        striped = coherence > 0.45
        angles = np.arctan2(-2 * xy, yy - xx)[striped] / 2
        points = _cell_middles(striped, cell, cell) * zoom
        found.append(
            directions(points, angles, math.radians(2), coherence[striped] ** 2 * zoom**0.5 / 2)
        )
    return joined(*found)


def line_pitch(ink: np.ndarray) -> float | None:
    """The distance between lines, if there are several at regular distances."""
    profiles = _pooled(ink, max(ink.shape[1] // 10, 1), 1)
    profiles = profiles - cv2.blur(profiles, (1, max(len(ink) // 8, 3)))
    power = np.abs(np.fft.rfft(profiles, 2 * len(ink), 0)) ** 2
    likeness = np.fft.irfft(power.sum(1))[: len(ink) // 4]
    rise = likeness - np.minimum.accumulate(likeness)
    crests = np.flatnonzero((rise[1:-1] > rise[:-2]) & (rise[1:-1] >= rise[2:])) + 1
    crests = crests[
        (crests > 4) & (rise[crests] > max(0.7 * rise.max(initial=0), 0.08 * likeness[0]))
    ]
    return float(crests[0]) if len(crests) else None


def long_lines(ink: np.ndarray, widest: float) -> Directions:
    """The tilt of lines of text and of rules, up to ``widest``, in cells 12 pitches long."""
    length, band = min(12 * PITCH, ink.shape[1]) // _STRIP, 3 * PITCH
    if ink.shape[0] < band or length < 12:
        return NO_DIRECTIONS
    edges = cv2.Sobel(cv2.GaussianBlur(_pooled(ink, _STRIP, 1), (1, 7), 1.1), -1, 0, 1, ksize=1)
    height, width = edges.shape
    # No tilt is exactly 0, which alone would be spared the blur of interpolation.
    step = math.radians(0.5)
    tilts = (np.arange(-round(widest / step), round(widest / step)) + 0.5) * step
    starts = np.unique(np.linspace(0, width - length, 2 * width // length).round().astype(int))
    pieces = np.stack([edges[:, start : start + length] for start in starts], 2)
    spectra = np.fft.rfft(pieces, size := cv2.getOptimalDFTSize(height), 0).astype(np.complex64)
    shifts = _STRIP * (np.arange(length) - (length - 1) / 2) * np.tan(tilts)[:, None]
    phases = (2 * np.pi * np.fft.rfftfreq(size)[:, None, None] * shifts).astype(np.float32)
    sums = np.fft.irfft((np.cos(phases) + 1j * np.sin(phases)) @ spectra, size, 0)
    bands = height // band
    energy = np.square(sums[: bands * band]).reshape(bands, band, len(tilts), -1).mean(1)
    energy = energy.transpose(1, 0, 2) / length**2
    peaks, top = _peaks(energy), energy.max(0)
    # The share of the edges' energy that lines up, which is about 1 / length by chance.
    own = np.square(pieces[: bands * band]).reshape(bands, band, length, -1).mean((1, 2))
    aligned = top / (own + 2e-4)
    clear = (
        (aligned > 0.15)
        & (top > 1.3 * energy.min(0))
        & (np.abs(peaks - len(tilts) / 2 + 0.5) < len(tilts) / 2 - 1.2)
    )
    rows, columns = np.nonzero(clear)
    points = np.stack([(starts[columns] + length / 2) * _STRIP, (rows + 0.5) * band], 1) - 0.5
    errors = math.radians(0.15) / aligned[clear].clip(0, 0.8)
    return directions(points, tilts[0] + peaks[clear] * step, errors, 0.4)


def strokes(ink: np.ndarray) -> Directions:
    """The commonest slant of the nearly vertical strokes, in each of some large cells."""
    cell, bins = max(round(math.sqrt(ink.size) / 7), 16), 81
    smooth = cv2.GaussianBlur(ink, (7, 7), 1.0)
    dx, dy = cv2.Scharr(smooth, -1, 1, 0)[::2], cv2.Scharr(smooth, -1, 0, 1)[::2]
    ys, xs = np.nonzero((np.abs(dx) > 2) & (np.abs(dy) < 0.8 * np.abs(dx)))
    dx, dy = dx[ys, xs], dy[ys, xs]
    rows, columns = (-(-side // cell) for side in ink.shape)
    cells = 2 * ys // cell * columns + xs // cell
    slants = (np.degrees(np.arctan(dy / dx)) + bins / 2).astype(int)
    counts = np.bincount(cells * bins + slants, dx * dx, rows * columns * bins).reshape(-1, bins)
    sharp = cv2.GaussianBlur(counts, (21, 1), 3, borderType=cv2.BORDER_REPLICATE).T
    lead = sharp.max(0) / (np.median(sharp, 0) + 1e-9)
    number = np.bincount(cells, minlength=rows * columns)
    clear = (lead > 1.6) & (number > 250)
    middles = [
        np.bincount(cells, place, rows * columns)[clear] / number[clear] for place in (xs, 2 * ys)
    ]
    angles = np.radians(90 + _peaks(sharp)[clear] - bins // 2)
    errors = np.radians(0.4 + 60 / (np.sqrt(number[clear]) * (lead[clear].clip(0, 4) - 1)))
    return directions(np.stack(middles, 1), angles, errors, 0.5)


def _line_ends(ink: np.ndarray, inside: np.ndarray) -> list[np.ndarray]:
    """The points at which rows of print start, and those at which they end."""
    words = cv2.morphologyEx((ink > 0.3).astype(np.uint8), cv2.MORPH_CLOSE, np.ones((1, PITCH - 1)))
    words = cv2.dilate(words, np.ones((3, 1)))[::2]
    words = cv2.morphologyEx(words, cv2.MORPH_OPEN, np.ones((2, 3 * PITCH // 2 + 1)))
    # Where the photo cuts a line off, it does not end.
    clear = cv2.erode(inside[::2], np.ones((3, 2 * PITCH + 1)))[:, 1:] > 0
    changes = np.diff(words.astype(np.int8), axis=1) * clear
    return [np.argwhere(changes == sign)[:, ::-1] * [1.0, 2.0] for sign in (1, -1)]


def margins(ink: np.ndarray, inside: np.ndarray, widest: float) -> Directions:
    """The lines on which the starts or the ends of many lines of text lie."""
    found, tilts = [NO_DIRECTIONS], np.tan(np.arange(-widest, widest, math.radians(0.3)))
    for points in _line_ends(ink, inside):
        points = points[:: len(points) // 3000 + 1]
        for _ in range(3):
            if len(points) < 16:
                break
            offsets = points[:, 0] - tilts[:, None] * points[:, 1]
            bins = ((offsets - offsets.min(1, keepdims=True)) / 1.5).astype(int)
            width = bins.max() + 2
            counts = np.bincount((bins + width * np.arange(len(tilts))[:, None]).ravel())
            tilt, place = divmod(int(np.convolve(counts, [1, 1.2, 1], "same").argmax()), width)
            on = points[np.abs(bins[tilt] - place) <= 1]
            points = points[np.abs(bins[tilt] - place) > 4]
            rows = np.unique(on[:, 1] // PITCH)
            # A margin's lines follow one another. Ragged ends line up here and there by chance.
            if (np.diff(rows) == 1).sum() < 5 or len(on) < 18:
                break
            slope = np.polyfit(on[:, 1], on[:, 0], 1)[0]
            error = math.radians(0.15) + 1.2 / (on[:, 1].std() * math.sqrt(len(rows)))
            weight = min((np.diff(rows) == 1).sum() / 4, 4)
            found.append(directions(on.mean(0), np.arctan2([1], slope), error, weight))
    return joined(*found)


class Spacing(NamedTuple):
    """Lines are evenly spaced once ``y``, from ``middle``, becomes ``y / (1 + rate * y)``."""

    middle: np.ndarray
    rate: float
    error: float


def _gaps(ink: np.ndarray) -> np.ndarray:
    """``(N, 3)``: the (x, y) and height of each gap between lines, in vertical bands."""
    width = min(10 * PITCH, ink.shape[1])
    bands = _pooled(ink, width, 1)
    lines = cv2.GaussianBlur(bands, (1, 21), PITCH / 6) - cv2.GaussianBlur(
        bands, (1, 41), PITCH / 2.5
    )
    crest = (lines == cv2.dilate(lines, np.ones((PITCH // 2 + 1, 1)))) & (
        lines > 0.25 * lines.std() + 0.01
    )
    columns, rows = np.nonzero(crest[1:-1].T)
    ys = rows + _peaks(np.stack([lines[rows + i, columns] for i in range(3)]))
    gaps = np.stack([(columns[1:] + 0.5) * width, (ys[1:] + ys[:-1]) / 2, np.diff(ys)], 1)
    return gaps[(np.diff(columns) == 0) & (np.abs(gaps[:, 2] / PITCH - 1.2) < 0.7)]


def spacing(ink: np.ndarray, widest: float) -> Spacing | None:
    """The perspective under which most gaps between lines are equal, if most are.

    Args:
        widest: The most by which a gap's logarithm may change over the height of the view.
    """
    if len(gaps := _gaps(ink)) < 10:
        return None
    middle = gaps[:, :2].mean(0)
    ys, sizes = gaps[:, 1] - middle[1], np.log(gaps[:, 2])
    rates = np.linspace(-widest, widest, 61) / (2 * len(ink))
    even = sizes - 2 * np.log1p((rates[:, None] * ys).clip(-0.9))
    bins = ((even - even.min()) / 0.015).astype(int)
    width = bins.max() + 4
    counts = np.bincount((bins + width * np.arange(len(rates))[:, None]).ravel())
    best, place = divmod(int(np.convolve(counts, [1, 2, 3, 2, 1], "same").argmax()), width)
    rate, off = rates[best], even[best] - even.min() - 0.015 * (place + 0.5)
    for _ in range(3):
        if (on := np.abs(off) < 0.07).sum() < max(8, 0.45 * len(on)) or ys[on].std() < PITCH:
            return None
        slope, level = np.polyfit(ys[on], off[on], 1)
        rate, off = rate + slope / 2, off - slope * ys - level
    scatter = max(off[on].std(), 0.01) / on.mean() ** 2
    lines = len(np.unique(ys[on] // PITCH))
    return Spacing(middle, float(rate), float(scatter / (2 * ys[on].std() * math.sqrt(lines))))

"""Draws small photos of paper on desks, with the paper's outline, to train `page-outline`.

Images are float32 RGB in [0, 1]. At this size print is only a texture, so it is drawn roughly.
"""

import math
from collections.abc import Sequence
from itertools import pairwise
from random import Random

import cv2
import numpy as np

_LETTERS = "aaceeeimnnoorsstuhldpg"
_SKIN = (0.85, 0.62, 0.5)
_FINE = 4  # Bits of a polygon's coordinates that are fractions of a pixel.


def _colour(rng: Random, low: float = 0.0, high: float = 1.0, tint: float = 0.5) -> np.ndarray:
    shares = np.float32([1 - tint * rng.random() for _ in range(3)])
    return shares / shares.max() * rng.uniform(low, high)


def _crop(image: np.ndarray, size: Sequence[int], rng: Random, least: float = 0.3) -> np.ndarray:
    """A random part of a uint8 image, resized to (width, height)."""
    share = rng.uniform(least, 1)
    height, width = (max(2, int(side * share)) for side in image.shape[:2])
    top, left = rng.randint(0, image.shape[0] - height), rng.randint(0, image.shape[1] - width)
    return cv2.resize(image[top : top + height, left : left + width], size)


def _write(area: np.ndarray, rng: Random, pitch: float, ink: Sequence[int]) -> None:
    words = " ".join("".join(rng.choices(_LETTERS, k=rng.randint(2, 9))) for _ in range(60))
    ragged, weight = rng.choice((0, 0, 0.2, 0.8)), 1 + (pitch > 18 and rng.random() < 0.5)
    scale = pitch / rng.uniform(30, 55)
    for y in np.arange(0.8 * pitch, area.shape[0], pitch):
        if rng.random() < 0.9:
            line = area[:, : max(1, int(area.shape[1] * (1 - ragged * rng.random())))]
            text = words[rng.randrange(150) :][: int(line.shape[1] / (12 * scale)) + 1]
            cv2.putText(line, text, (0, int(y)), 0, scale, ink, weight, cv2.LINE_AA)


def _rule(area: np.ndarray, rng: Random, pitch: float, ink: Sequence[int], grid: bool) -> None:
    weight, (height, width) = rng.choice((1, 1, 1, 2, 3)), area.shape[:2]
    for y in [*np.arange(0, height, pitch).astype(int), height - weight]:
        area[y : y + weight] = ink
    step = rng.choice((pitch, width / rng.randint(1, 7)))
    for x in [*np.arange(0, width, step).astype(int), width - weight] if grid else ():
        area[:, x : x + weight] = ink


def _block(area: np.ndarray, rng: Random, pitch: float, photos: list[np.ndarray]) -> None:
    kind = rng.choices(("text", "table", "photo", "panel", "frame", "none"), (12, 3, 3, 2, 1, 4))[0]
    # From afar, small print is a pale grey.
    ink = (255 * _colour(rng, 0, rng.choice((0.3, 0.55, 0.75)), rng.choice((0, 0, 0.5)))).tolist()
    if kind == "photo":
        area[:] = _crop(rng.choice(photos), area.shape[1::-1], rng)
    elif kind == "panel":
        area[:] = 255 * _colour(rng, 0.05, 1, rng.random())
        ink = ink if area[0, 0].mean() > 110 else [240] * 3
    elif kind in ("table", "frame"):
        _rule(area, rng, len(area) if kind == "frame" else pitch * rng.uniform(1, 4), ink, True)
    if kind in ("text", "table") or (kind in ("panel", "frame") and rng.random() < 0.6):
        _write(area[3:, 3:], rng, pitch * rng.choice((1, 1, 1, 1.5, 2.5)), ink)


def draw_page(rng: Random, photos: list[np.ndarray], scans: list[np.ndarray]) -> np.ndarray:
    """A uint8 page: a document, a notebook's leaf, a receipt, a card or a magazine's cover."""
    kind = rng.choices(("print", "scan", "ruled", "receipt", "card"), (10, 4, 2, 3, 2.5))[0]
    aspect = {"receipt": rng.uniform(0.2, 0.6), "card": rng.uniform(0.6, 0.8)}.get(kind)
    height, width = 480, int(480 * (aspect or rng.uniform(0.62, 0.85)))
    height, width = (width, height) if kind != "receipt" and rng.random() < 0.2 else (height, width)
    if kind == "scan":
        scan = _crop(rng.choice(scans), (width, height), rng, 0.8)
        paper = np.quantile(scan[::8, ::8], 0.7, (0, 1))
        margins = [rng.randint(0, 60) for _ in range(4)]
        scan = cv2.copyMakeBorder(scan, *margins, cv2.BORDER_CONSTANT, value=paper.tolist())
        return cv2.convertScaleAbs(scan, alpha=rng.uniform(220, 255) / paper.max())
    paper = _colour(rng, 0.9, 1, rng.choice((0, 0.05, 0.1, 0.35)))
    page = np.full((height, width, 3), 255 * paper, np.uint8)
    pitch = rng.choice((rng.uniform(5, 9), rng.uniform(6, 12), rng.uniform(8, 22)))
    if kind == "card":
        page[:] = 255 * _colour(rng, 0.3, 1, rng.random())
        share = rng.choice((0, 0.2, 0.5, 1))
        cv2.addWeighted(
            page, 1 - share, _crop(rng.choice(photos), (width, height), rng), share, 0, page
        )
        pitch *= 1.6
    elif kind == "ruled":
        _rule(page, rng, pitch * 1.4, (255 * _colour(rng, 0.6, 0.9)).tolist(), rng.random() < 0.4)
    margin = int(min(height, width) * rng.uniform(0.02, 0.14))
    columns = np.linspace(margin, width - margin, rng.choice((2, 2, 2, 3, 4))).astype(int)
    bottom = int((height - margin) * rng.choice((1, 1, 1, rng.uniform(0.2, 1))))
    for left, right in pairwise(columns):
        top = margin
        while top < bottom - 16 and right - left > 24:
            end = min(bottom, top + rng.randint(24, rng.choice((100, 200, 480))))
            inset = rng.choice((0, 0, 0, rng.randint(0, (right - left) // 4)))
            _block(page[top:end, left + inset : right - inset - 5], rng, pitch, photos)
            top = end + rng.randint(2, 16)
    if rng.random() < 0.15:  # A band that is printed up to the edge.
        band = np.rot90(page, rng.randrange(4))[: rng.randint(10, 90)]
        band[:] = 255 * _colour(rng, 0.1, 0.9, 1)
    return page


class Scenes:
    """Draws scenes from uint8 photos and pages."""

    def __init__(self, photos: list[np.ndarray], pages: list[np.ndarray], seed: int) -> None:
        self.photos, self.rng = photos, Random(seed)
        self.pages = [[page, half := cv2.pyrDown(page), cv2.pyrDown(half)] for page in pages]
        self.noise = np.random.default_rng(seed).standard_normal((1024, 1024), np.float32)

    def __call__(self, height: int, width: int) -> tuple[np.ndarray, np.ndarray]:
        """An image, and the mask of its main sheet, with any part that is hidden."""
        rng, self.size = self.rng, (width, height)
        image = self._surface()
        if rng.random() < 0.3:  # The desk ends.
            self._lay(image, self._surface(), self._mask(self._quad(2, 1, rng.uniform(1.2, 1.6))))
        for _ in range(rng.choice((0, 0, 1, 3, 6))):
            self._thing(image)
        if rng.random() < 0.04:
            return self._photographed(image), np.zeros((height, width), np.float32)
        page = rng.choice(self.pages)
        corners = self._placement(page[0].shape[1] / page[0].shape[0])
        white = _colour(rng, 0.75, 1, 0.1)
        desk = np.median(image[::16, ::16], (0, 1))
        if desk.min() > 0.55 and rng.random() < 0.5:  # White on white.
            white = desk * _colour(rng, 0.98, 1.2, 0.08)
        self._other_sheets(image, corners, white)
        mask = self._sheet(image, page, corners, white)
        for _ in range(rng.choice((0, 0, 0, 0, 1, 1, 3))):
            self._occluder(image, corners)
        for _ in range(rng.choice((0, 0, 0, 0, 1, 2, 4))):
            self._litter(image, corners)
        return self._photographed(image), mask

    def _field(self, across: float, down: float) -> np.ndarray:
        """Smooth noise with about so many bumps in each direction."""
        top, left = self.rng.randrange(700), self.rng.randrange(700)
        bumps = self.noise[top : top + int(down) + 1, left : left + int(across) + 1]
        return cv2.resize(bumps, self.size, interpolation=cv2.INTER_CUBIC)

    def _surface(self) -> np.ndarray:
        rng = self.rng
        kind = rng.choices(("photo", "pale", "wood", "plain", "pattern"), (7, 7, 3, 3, 2))[0]
        if kind == "photo":
            photo = _crop(rng.choice(self.photos), self.size, rng, rng.choice((0.15, 0.7)))
            return photo * (_colour(rng, 0.6, 1, 0.2) / 255)
        colour = _colour(rng, 0.03, 0.85, rng.choice((0.1, 0.3, 0.9)))
        if kind == "pale":
            colour = _colour(rng, 0.65, 1, rng.choice((0.03, 0.1, 0.2)))
        bumps = 2 ** rng.uniform(2, 7.5)
        texture = self._field(bumps, bumps) * rng.choice((0.003, 0.01, 0.03, 0.15 * rng.random()))
        if kind == "wood":
            colour = np.float32([1, rng.uniform(0.6, 0.9), rng.uniform(0.25, 0.7)]) * rng.uniform(
                0.25, 0.95
            )
            texture += self._field(rng.uniform(2, 8), rng.uniform(20, 150)) * rng.uniform(
                0.02, 0.15
            )
        if kind == "pattern" or (kind == "wood" and rng.random() < 0.3):
            period, depth = rng.randint(5, 90), rng.uniform(-0.7, 0.5)
            thick = rng.choice((1, 2, period // 2))
            texture[np.arange(self.size[1]) % period < thick] += depth
            texture[:, np.arange(self.size[0]) % period < thick] += depth * rng.randrange(2)
        turn = cv2.getRotationMatrix2D((self.size[0] / 2, self.size[1] / 2), rng.uniform(0, 180), 1)
        texture = cv2.warpAffine(texture, turn, self.size, borderMode=cv2.BORDER_REFLECT)
        return cv2.merge([(texture + 1) * share for share in colour])

    def _quad(self, side: float, aspect: float, away: float, square: bool = False) -> np.ndarray:
        """A rectangle as a camera sees it. Its side and its distance are shares of the image's."""
        rng, unit = self.rng, math.sqrt(math.prod(self.size))
        turn = rng.gauss(0, 0.06) + (self.size[0] > self.size[1]) * (aspect < 1) * math.pi / 2
        turn = turn if square else rng.uniform(0, 2 * math.pi)
        slant, axis, heading = (
            rng.uniform(0, 0.35 if square else 0.95),
            *(rng.uniform(0, 6.3) for _ in "ab"),
        )
        points = np.array([[-1, -1, 0], [1, -1, 0], [1, 1, 0], [-1, 1, 0]]) * [aspect, 1, 0]
        points = points * side / (2 * math.sqrt(aspect))
        for vector in (0, 0, turn), (slant * math.cos(axis), slant * math.sin(axis), 0):
            points = points @ cv2.Rodrigues(np.array(vector, float))[0].T
        seen = points[:, :2] / (1 + points[:, 2:] / rng.uniform(0.9, 2)).clip(0.4)
        seen += away * np.array([math.cos(heading), math.sin(heading)])
        return seen * unit + np.array(self.size) / 2

    def _placement(self, aspect: float) -> np.ndarray:
        rng, size = self.rng, np.array(self.size)
        kind = rng.choices(("whole", "tight", "close", "scan"), (64, 20, 9, 7))[0]
        if kind == "close":
            return self._quad(
                rng.uniform(1.1, 2.2), aspect, rng.uniform(0, 0.3), rng.random() < 0.5
            )
        if kind == "scan":
            frame = np.array([[-0.03, -0.03], [1.03, -0.03], [1.03, 1.03], [-0.03, 1.03]]) * size
            return np.roll(frame, int((size[0] > size[1]) != (aspect > 1)), 0)
        corners = self._quad(0.6, aspect, 0, rng.random() < (0.8 if kind == "tight" else 0.35))
        corners -= (corners.min(0) + corners.max(0)) / 2
        fit = rng.uniform(0.9, 1.2) if kind == "tight" else rng.triangular(0.25, 1, 0.8)
        corners *= fit * (size / np.ptp(corners, axis=0)).min()
        room = np.abs(size - np.ptp(corners, axis=0)) / 2
        return corners + size / 2 + room * [rng.triangular(-1, 1) for _ in "xy"]

    def _mask(self, outline: np.ndarray) -> np.ndarray:
        mask = np.zeros(self.size[::-1], np.uint8)
        cv2.fillPoly(mask, [(outline * 2**_FINE).astype(np.int32)], 255, cv2.LINE_AA, _FINE)
        return mask * np.float32(1 / 255)

    def _lay(self, image: np.ndarray, layer: np.ndarray, mask: np.ndarray) -> None:
        image[:] = cv2.blendLinear(layer, image, mask, 1 - mask)

    def _flat(self, colour: np.ndarray) -> np.ndarray:
        return cv2.merge([np.full(self.size[::-1], value, np.float32) for value in colour])

    def _printed(self, levels: list[np.ndarray], corners: np.ndarray) -> np.ndarray:
        zoom = math.sqrt(cv2.contourArea(np.float32(corners)) / math.prod(levels[0].shape[:2]))
        page = levels[min(max(round(-math.log2(zoom + 1e-6) - 0.3), 0), len(levels) - 1)]
        own = np.float32([[0, 0], [1, 0], [1, 1], [0, 1]]) * np.float32(page.shape[1::-1])
        matrix = cv2.getPerspectiveTransform(own, np.float32(corners))
        return cv2.warpPerspective(page, matrix, self.size, borderMode=cv2.BORDER_REPLICATE)

    def _thing(self, image: np.ndarray) -> None:
        """A book, a phone or a keyboard towards the side of the picture."""
        rng = self.rng
        corners = self._quad(rng.uniform(0.1, 0.5), rng.uniform(0.3, 1), rng.uniform(0.35, 0.7))
        look = self._flat(_colour(rng, 0, 1, rng.random()))
        if rng.random() < 0.5:
            look = self._printed([rng.choice(self.photos)], corners) * np.float32(1 / 255)
        self._lay(image, look, self._mask(corners))

    def _other_sheets(self, image: np.ndarray, corners: np.ndarray, white: np.ndarray) -> None:
        rng = self.rng
        kind = rng.choices(("none", "around", "pile", "facing", "board"), (54, 15, 22, 4, 5))[0]
        middle, others = corners.mean(0), []
        if kind == "around":
            others = [
                self._quad(rng.uniform(0.35, 0.7), 0.7, rng.uniform(0.45, 0.8))
                for _ in range(rng.randint(1, 3))
            ]
        elif kind == "pile":
            spread = 0.04 * math.sqrt(cv2.contourArea(np.float32(corners)))
            for _ in range(rng.randint(1, 3)):
                turn = cv2.getRotationMatrix2D((0, 0), rng.gauss(0, 9), 1)[:, :2]
                offset = np.array([rng.gauss(0, spread) for _ in "xy"])
                others.append(middle + offset + (corners - middle) @ turn)
        elif kind == "facing":
            beyond = 2 * corners[[0, 3]] - corners[[1, 2]] + [rng.gauss(0, 10) for _ in "xy"]
            others = [np.array([beyond[0], corners[0], corners[3], beyond[1]])]
            if ((beyond > 0) & (beyond < self.size)).all(1).any():  # Neither would be the main one.
                others = []
        elif kind == "board":
            board = middle + (corners - middle) * rng.uniform(1.05, 1.4) + rng.gauss(0, 3)
            self._lay(image, self._flat(_colour(rng, 0.05, 0.6, rng.random())), self._mask(board))
        for other in others:
            self._sheet(image, rng.choice(self.pages), other, white * rng.uniform(0.9, 1.02))

    def _outline(self, corners: np.ndarray) -> np.ndarray:
        """Edges may be bowed or torn, and corners rounded."""
        rng, steps = self.rng, np.linspace(0, 1, 12)[:, None]
        bow, inset = rng.choice((0, 0, 0.004, 0.015)), rng.choice((0, 0, 0, 0.03))
        sides = []
        for start, end in zip(corners, np.roll(corners, -1, 0), strict=True):
            rise = rng.gauss(0, bow) * np.sin(steps * math.pi * rng.choice((1, 1, 2)))
            rise += self.noise[rng.randrange(999), :12, None] * 0.005 * (rng.random() < 0.06)
            along = inset + steps * (1 - 2 * inset)
            sides.append(start + along * (end - start) + rise * (end - start)[::-1] * [1, -1])
        return np.concatenate(sides)

    def _sheet(
        self, image: np.ndarray, page: list[np.ndarray], corners: np.ndarray, white: np.ndarray
    ) -> np.ndarray:
        rng, outline = self.rng, self._outline(corners)
        mask = self._mask(outline)
        if rng.random() < 0.8:
            shadow = self._mask(outline + np.array([rng.gauss(0, 0.9) for _ in "xy"]))
            shadow = cv2.GaussianBlur(shadow, (0, 0), rng.choice((0.5, 0.8, 1.5, 3)))
            image *= cv2.merge([1 - shadow * rng.uniform(0.05, 0.5)] * 3)
        look = cv2.transform(self._printed(page, corners).astype(np.float32), np.diag(white / 255))
        if rng.random() < 0.3:  # It is creased or crumpled.
            shade = 1 + self._field(*[rng.uniform(4, 30)] * 2) * rng.uniform(0, 0.04)
            share = rng.choice((1 / 2, 1 / 3, rng.random()))
            a, b, c, d = np.roll(corners, rng.randrange(4), 0)
            fold = np.array([a, a + share * (b - a), d + share * (c - d), d])
            look *= cv2.merge([shade - self._mask(fold) * rng.uniform(0, 0.15)] * 3)
        self._lay(image, look, mask)
        return mask

    def _occluder(self, image: np.ndarray, corners: np.ndarray) -> None:
        """A thumb, a pen or a cable across an edge."""
        rng, side = self.rng, self.rng.randrange(4)
        spot = corners[side] + rng.random() * (corners[side - 1] - corners[side])
        out = (spot - corners.mean(0)) * rng.uniform(0.05, 0.3)
        mask = np.zeros(self.size[::-1], np.uint8)
        if rng.random() < 0.5:
            colour = np.float32(_SKIN) * _colour(rng, 0.35, 1.1, 0.15)
            strokes = [
                (spot - out, spot + 2 * out, rng.randint(8, 22)),
                (spot + 3 * out, spot + 12 * out, 45),
            ]
        else:
            colour, reach = _colour(rng, 0, 0.9, rng.random()), [rng.gauss(0, 35) for _ in "xy"]
            strokes = [(spot - reach, spot + reach, rng.randint(1, 6))]
        for start, end, thickness in strokes:
            ends = np.array([start, end]).astype(int).tolist()
            cv2.line(mask, *ends, 255, thickness, cv2.LINE_AA)
        self._lay(image, self._flat(colour), mask * np.float32(1 / 255))

    def _litter(self, image: np.ndarray, corners: np.ndarray) -> None:
        """A long cable, a marker or something round, on the paper or beside it."""
        rng, side = self.rng, math.sqrt(cv2.contourArea(np.float32(corners)))
        side, mask = min(side, 150), np.zeros(self.size[::-1], np.uint8)
        spot = corners.mean(0) + side * np.array([rng.gauss(0, 0.45) for _ in "xy"])
        kind = rng.choice(("cable", "marker", "round"))
        length = side * {"cable": 3, "marker": rng.uniform(0.3, 0.6), "round": 0}[kind]
        width = side * {"cable": 0.02, "marker": 0.06, "round": 0.25}[kind] * rng.uniform(0.5, 1.5)
        along = np.linspace(-0.5, 0.5, 24)
        headings = rng.uniform(0, 6.3) + (kind == "cable") * rng.gauss(0, 0.5) * np.sin(7 * along)
        path = np.cumsum(np.c_[np.cos(headings), np.sin(headings)], 0) * length / 24
        points = (spot + path - path[12]).astype(np.int32)
        cv2.polylines(mask, [points], False, 255, max(round(width), 1), cv2.LINE_AA)
        colour = _colour(rng, 0, rng.choice((0.15, 0.15, 1)), rng.random())
        self._lay(image, self._flat(colour), mask * np.float32(1 / 255))

    def _photographed(self, image: np.ndarray) -> np.ndarray:
        rng = self.rng
        light = np.exp(self._field(*[rng.uniform(1, 3)] * 2) * rng.choice((0, 0.04, 0.1, 0.25)))
        if rng.random() < 0.3:  # The shadow of a hand or of the phone.
            cast = self._mask(
                self._quad(rng.uniform(0.3, 1), rng.uniform(0.4, 1), rng.uniform(0.3, 0.7))
            )
            light *= 1 - cv2.blur(cast, [rng.choice((3, 9, 21, 41))] * 2) * rng.uniform(0.1, 0.55)
        gains = _colour(rng, 0.6, 1.15, rng.choice((0.05, 0.15, 0.35)))
        image *= cv2.merge([light * gain for gain in gains])
        if rng.random() < 0.15:  # Glare.
            image += cv2.merge([(self._field(3, 3) - 0.7).clip(0) * rng.uniform(0.05, 0.3)] * 3)
        image = cv2.GaussianBlur(image, (5, 5), rng.choice((0.3, 0.45, 0.6, 0.9)))
        grain = self.noise[rng.randrange(700) :, rng.randrange(700) :][
            : self.size[1], : self.size[0]
        ]
        image += cv2.merge([grain * rng.choice((0, 0.001, 0.003, 0.008))] * 3)
        if rng.random() < 0.08:
            image = cv2.merge([cv2.cvtColor(image, cv2.COLOR_RGB2GRAY)] * 3)
        return image.clip(0, 1, image)

"""Proposes placements from SIFT keypoints, for a reference that has texture or print.

This works at any scale, and if little of the reference is in the frame. The reference is also
described as seen from the side, as in ASIFT (Morel and Yu, 2009), but the frame is described only
once. A match then gives a whole affine pose, and matches whose poses agree are grown to a fit.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import cv2
import numpy as np
import torch

from affinet.parts.placements import (
    FREEDOM,
    Array,
    Candidates,
    placed,
    project,
    rotations,
    scaled,
)
from affinet.parts.pyramid import Pyramid, blurred
from affinet.parts.template import Template


class _Effort(NamedTuple):
    """The most pixels and keypoints of a frame, and the same for each view of the reference."""

    frame_pixels: float
    frame_points: int
    pixels: float
    points: int


# A frame that one round does not settle gets the next. The last adds no views from the side.
ROUNDS = (
    _Effort(1e5, 700, 5e4, 300),
    _Effort(5e5, 2500, 2.5e5, 900),
    _Effort(2.5e6, 7000, 2e6, 7000),
)
Tilts = tuple[tuple[float, int], ...]  # Compressions, and the number of directions for each.
_TILTS: Tilts = ((1.5, 4), (2.3, 6), (3.5, 9))
_FRAME_TILTS: Tilts = ((2.0, 5), (4.0, 10))
_REGIONS = 8  # The reference's keypoints are grouped into this many regions along each axis.
_MOST_MATCHES, _SEEDS = 2000, 300
_LEAST_SUPPORT = 4
_ROWS_AT_ONCE = 512


class Keypoints(NamedTuple):
    """``(N, 2)`` points, their ``(N, 2, 2)`` local axes and their ``(N, 128)`` descriptors."""

    points: Array
    axes: Array
    descriptors: Array


def _joined(sets: list[Keypoints]) -> Keypoints:
    return Keypoints._make(map(np.concatenate, zip(*sets, strict=True)))


def _levelled(image: Array) -> Array:
    """The image around 128, with even contrast, so that faint parts get keypoints too."""
    small = cv2.resize(
        image, [-(-side // 8) for side in image.shape[::-1]], interpolation=cv2.INTER_AREA
    )
    sigma = max(small.shape) / 20

    def spread(plane: Array) -> Array:
        return cv2.resize(blurred(plane, sigma), image.shape[::-1])

    detail = image - spread(small)
    energy = cv2.resize(detail * detail, small.shape[::-1], interpolation=cv2.INTER_AREA)
    return 128 + 45 * detail / np.sqrt(spread(energy) + 0.2 * float(energy.mean()) + 1e-12)


def _detected(image: Array, mask: Array | None, most: int, back: Array) -> Keypoints:
    """The strongest keypoints of a levelled image, mapped by the affine matrix ``back``."""
    sift = cv2.SIFT.create(most, contrastThreshold=0.03, enable_precise_upscale=True)
    found, descriptors = sift.detectAndCompute(image.clip(0, 255).astype(np.uint8), mask)
    table = np.array([(*one.pt, one.size, one.angle) for one in found]).reshape(-1, 4)
    axes = back[:2, :2] @ rotations(np.radians(table[:, 3])) * table[:, 2, None, None]
    descriptors = np.zeros((0, 128), np.float32) if descriptors is None else descriptors
    # Square roots of the shares compare better than the counts (RootSIFT).
    roots = np.sqrt(descriptors / (descriptors.sum(1, keepdims=True) + 1e-6))
    return Keypoints(project(back, table[:, :2]), axes, roots)


def _view(image: Array, mask: Array, tilt: float, angle: float) -> tuple[Array, Array, Array]:
    """An image and its mask, compressed along a direction, and the matrix to their new pixels."""
    turn = rotations(np.array(angle))
    corners = np.array([[0, 0], [1, 0], [0, 1], [1, 1]]) * image.shape[::-1] @ turn.T
    matrix, sides = placed(turn, -corners.min(0)), np.ptp(corners, axis=0)
    turned = cv2.warpAffine(
        image, matrix[:2], np.ceil(sides).astype(int).tolist(), borderMode=cv2.BORDER_REPLICATE
    )
    turned = cv2.GaussianBlur(turned, (0, 1), 0.6 * math.sqrt(tilt**2 - 1))
    squeeze = scaled(np.array([1 / tilt, 1]))
    size = np.ceil(sides / [tilt, 1]).astype(int).tolist()
    matrix = squeeze @ matrix
    return cv2.warpAffine(turned, squeeze[:2], size), cv2.warpAffine(mask, matrix[:2], size), matrix


def _from_the_side(image: Array, mask: Array, tilts: Tilts, most: int, back: Array) -> Keypoints:
    views = (
        _view(image, mask, tilt, math.pi * n / count) for tilt, count in tilts for n in range(count)
    )
    return _joined(
        [_detected(view, shown, most, back @ np.linalg.inv(onto)) for view, shown, onto in views]
    )


class Matcher:
    """Holds the reference's keypoints for each round. They are found on first use."""

    def __init__(self, template: Template, stretch: float) -> None:
        self.template = template
        is_projective = template.freedom == FREEDOM["projective"]
        self._tilts = tuple(x for x in _TILTS if is_projective or x[0] < 1.35 * stretch)
        self._sets: dict[tuple[int, bool], Keypoints] = {}
        self._banks: dict[int, Keypoints] = {}
        x, y, width, height = cv2.boundingRect(template.inside[0].astype(np.uint8))
        margin = max(width, height) // 16
        self._corner = np.maximum([x - margin, y - margin], 0)
        self._box = np.s_[
            self._corner[1] : y + height + margin, self._corner[0] : x + width + margin
        ]

    @property
    def richness(self) -> int:
        """The number of keypoints that a small copy of the reference has."""
        return len(self._described(0, False).points)

    def _zoom(self, index: int) -> float:
        return min(1, math.sqrt(ROUNDS[index].pixels / self.template.image[0][self._box].size))

    def _described(self, index: int, from_the_side: bool) -> Keypoints:
        if (index, from_the_side) not in self._sets:
            template, most = self.template, ROUNDS[index].points
            image, back = Pyramid(template.image[0][self._box]).resized(self._zoom(index))
            inside = cv2.resize(
                template.inside[0][self._box], image.shape[::-1], interpolation=cv2.INTER_AREA
            )
            mask = blurred(inside, 3) > 0.02 if template.plain else inside > 0.5
            upright = _levelled(image), mask.view(np.uint8)
            back = template.to_part @ scaled(1, self._corner) @ back
            self._sets[index, from_the_side] = (
                _from_the_side(*upright, self._tilts, most, back)
                if from_the_side
                else _detected(*upright, most, back)
            )
        return self._sets[index, from_the_side]

    def _bank(self, index: int) -> Keypoints:
        """A round's keypoints, sorted into regions that have equally many."""
        if index not in self._banks:
            # A small reference is at its full size early, and then has no more to show.
            rounds = [n for n in range(index + 1) if n == 0 or self._zoom(n - 1) < 0.9]
            sets = [self._described(n, False) for n in rounds]
            if self._tilts:
                sets += [self._described(n, True) for n in rounds if n < len(ROUNDS) - 1]
            bank = _joined(sets)
            order: Array = np.resize(
                np.arange(count := len(bank.points)), count + -count % _REGIONS**2
            )
            order = order[np.argsort(bank.points[order, 0])].reshape(_REGIONS, -1)
            order = np.take_along_axis(order, np.argsort(bank.points[order, 1]), 1).ravel()
            self._banks[index] = Keypoints._make(part[order] for part in bank)
        return self._banks[index]

    def rounds(self, frame: Pyramid, is_picture: bool) -> Iterator[Iterator[Candidates]]:
        """For each round, the placements that several matches support, best first."""
        zoom, seen = 0.0, None
        for index, effort in enumerate(ROUNDS):
            before, zoom = zoom, min(1, math.sqrt(effort.frame_pixels / math.prod(frame.size)))
            if seen is None or zoom > 1.1 * before or len(seen.points) > effort.frame_points / 4:
                image, back = frame.resized(zoom)
                seen = _detected(_levelled(image), None, effort.frame_points, back)
            elif self._zoom(index - 1) >= 0.9:
                break
            yield self._matched(index, seen, zoom)
        if self.template.freedom == FREEDOM["projective"] and is_picture:
            # If the reference was itself taken from the side, both images must be compressed.
            zoom = min(1, math.sqrt(ROUNDS[1].pixels / math.prod(frame.size)))
            image, back = frame.resized(zoom)
            seen = _from_the_side(
                _levelled(image), np.ones_like(image, np.uint8), _FRAME_TILTS, 600, back
            )
            yield self._matched(1, seen, zoom)

    def _matched(self, index: int, seen: Keypoints, zoom: float) -> Iterator[Candidates]:
        if len(seen.points) >= _LEAST_SUPPORT:
            yield from _Matches(self._bank(index), seen, 1 / zoom, self.template).placements()


class _Matches:
    """Each keypoint of a frame with its nearest in the reference, the least ambiguous first.

    Args:
        pitch: The size of a pixel of the image in which the frame's keypoints were found.
    """

    def __init__(self, bank: Keypoints, seen: Keypoints, pitch: float, template: Template) -> None:
        known, nearest, ratios = torch.from_numpy(bank.descriptors), [], []
        for rows in torch.from_numpy(seen.descriptors).split(_ROWS_AT_ONCE):
            similarity = (rows @ known.T).view(len(rows), _REGIONS**2, -1)
            # The runner-up comes from another region, since each view may hold the same point.
            best, regions = similarity.amax(2).topk(2)
            within = similarity[torch.arange(len(rows)), regions[:, 0]].argmax(1)
            nearest.append(regions[:, 0] * similarity.shape[2] + within)
            ratios.append((1.01 - best[:, 0]) / (1.01 - best[:, 1]))
        order = torch.cat(ratios).argsort(stable=True)[:_MOST_MATCHES].numpy()
        partners = torch.cat(nearest).numpy()[order]
        self.sources, self.targets = bank.points[partners], seen.points[order]
        self.linear = seen.axes[order] @ np.linalg.inv(bank.axes[partners])
        self.pitch, self.freedom, self.radius = pitch, template.freedom, template.radius

    def _agreement(self) -> Array:
        """``(seeds, N)``: the matches that lie where each seed's pose puts them, in a like pose."""
        sources, targets, linear = (
            x.astype(np.float32) for x in (self.sources, self.targets, self.linear)
        )
        seeds = linear[:_SEEDS]
        expected = seeds @ sources.T - seeds @ sources[:_SEEDS, :, None]
        actual = targets.T - targets[:_SEEDS, :, None]
        distance = np.square(actual).sum(1)
        # A second keypoint in the same place is no further evidence.
        placed_alike = (np.square(expected - actual).sum(1) < 0.35**2 * distance) & (
            distance > (3 * self.pitch) ** 2
        )
        norms = np.square(linear).sum((1, 2))
        products = seeds.reshape(-1, 4) @ linear.reshape(-1, 4).T
        return placed_alike & (products > 0.43 * (norms[:_SEEDS, None] + norms))

    def _fitted(self, chosen: Array, tolerance: float, perspective: bool) -> Array | None:
        # The part's coordinates are scaled to pixels, for which OpenCV's tolerances are made.
        sources, targets = self.radius * self.sources[chosen], self.targets[chosen]
        options: dict[str, Any] = {"ransacReprojThreshold": tolerance * self.pitch, "maxIters": 300}
        if len(sources) < _LEAST_SUPPORT:
            return None
        if perspective and len(sources) >= 10:
            matrix, inliers = cv2.findHomography(sources, targets, cv2.RANSAC, **options)
            if matrix is not None:  # The sign tells which side of the horizon is seen.
                matrix /= matrix[2] @ np.append(sources[inliers.ravel() > 0].mean(0), 1)
        else:
            shears = self.freedom >= FREEDOM["affine"]
            fit = cv2.estimateAffine2D if shears else cv2.estimateAffinePartial2D
            matrix, _ = fit(sources, targets, **options)
            matrix = None if matrix is None else np.r_[matrix, [[0, 0, 1]]]
        if matrix is None or not np.isfinite(matrix).all() or not np.linalg.det(matrix) > 1e-6:
            return None
        return matrix @ scaled(self.radius)

    def _grown(self, members: Array) -> tuple[Array, Array] | None:
        """Fit a cluster, and then all the matches that the fit comes near."""
        perspective = self.freedom == FREEDOM["projective"]
        if (placement := self._fitted(members, 5, False)) is None:
            return None
        for reach in 20, 12, 6:
            errors = np.linalg.norm(project(placement, self.sources) - self.targets, axis=1)
            members = members * (reach == 20) | (errors < reach * self.pitch)
            if (placement := self._fitted(members, 2.5, perspective)) is None:
                return None
        errors = np.linalg.norm(project(placement, self.sources) - self.targets, axis=1)
        return placement, errors < 3 * self.pitch

    def placements(self) -> Iterator[Candidates]:
        """Batches of placements. Each batch is ordered by the number of matches that agree."""
        agreement = self._agreement()
        left = np.ones(len(self.sources), bool)
        while True:
            found = []
            for _ in range(4):
                support = (agreement & left).sum(1) * left[:_SEEDS]
                if support[seed := support.argmax()] < _LEAST_SUPPORT - 1:
                    break
                members = agreement[seed] & left
                members[seed] = True
                if (grown := self._grown(members)) is not None:
                    places = np.unique((self.targets[grown[1]] / self.pitch).round(), axis=0)
                    found.append((len(places), grown[0]))
                    left &= ~grown[1]
                left &= ~members
            most = max((count for count, _ in found), default=0)
            if most <= _LEAST_SUPPORT:
                return
            found.sort(key=lambda pair: -pair[0])
            found = [pair for pair in found if pair[0] > max(most / 3, _LEAST_SUPPORT)]
            counts, placements = map(np.array, zip(*found, strict=True))
            yield Candidates(placements, counts)

"""Simulated photos of real scans, for perspective.py. This shares no code with the training's."""

import math
from functools import cache
from pathlib import Path
from random import Random
from typing import NamedTuple

import cv2
import numpy as np
from real_pages import opened, own_skew

MOST_SLANT = 45.0
FOCAL_LENGTHS = (24, 40)  # The 35 mm equivalents of phones' main cameras, in photos and in video.
SIZES = {
    "whole": (2400, 1800),
    "frontal": (2400, 1800),
    "hidden": (2000, 1500),
    "close": (1600, 1200),
}


class Shot(NamedTuple):
    """A BGR photo, and where an upright rectangle of the page lies in it."""

    image: np.ndarray
    corners: np.ndarray
    aspect: float
    focal_length: float
    slant: float


def box(left: float, top: float, right: float, bottom: float) -> np.ndarray:
    return np.array([[left, top], [right, top], [right, bottom], [left, bottom]], float)


def through(matrix: np.ndarray, points: np.ndarray) -> np.ndarray:
    return cv2.perspectiveTransform(np.array([points], float), np.array(matrix, float))[0]


def about_z(degrees: float) -> np.ndarray:
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    return np.array([[cos, -sin, 0], [sin, cos, 0], [0, 0, 1]])


def _camera(
    kind: str, sheet: np.ndarray, frame: np.ndarray, rng: Random
) -> tuple[np.ndarray, float, float]:
    """The homography from the scan to the photo, the focal length and the slant."""
    focal_length, slant = (
        rng.uniform(*FOCAL_LENGTHS),
        rng.uniform(0, MOST_SLANT) * (kind != "frontal"),
    )
    cos, sin = math.cos(math.radians(slant)), math.sin(math.radians(slant))
    pose = (
        about_z(rng.uniform(0, 360))
        @ [[1, 0, 0], [0, cos, -sin], [0, sin, cos]]
        @ about_z(rng.uniform(0, 360))
    )
    focal = focal_length * math.hypot(*frame[2]) / 43.27
    lens = np.array([[focal, 0, frame[2, 0] / 2], [0, focal, frame[2, 1] / 2], [0, 0, 1]])
    target = sheet[2] * [rng.uniform(0.46, 0.54), rng.uniform(0.46, 0.54)]
    share = rng.uniform(1.0, 1.6) if kind == "hidden" else rng.uniform(0.7, 0.97)
    distances = np.hypot(*sheet[2]) * np.geomspace(0.02, 8, 600)
    # A close-up is taken from as far as stays within the scan, and the others as near as shows it.
    for distance in distances[:: -1 if kind == "close" else 1]:
        matrix = lens @ np.c_[pose[:, :2], [0, 0, distance] - pose[:, :2] @ target]
        if kind == "close":
            seen = through(np.linalg.inv(matrix), frame)
            fits = (np.abs(seen / sheet[2] - 0.5) < 0.49).all()
        else:
            fits = (np.abs(through(matrix, sheet) / frame[2] - 0.5) < share / 2).all()
        if fits:
            break
    return matrix, focal_length, slant


def _developed(image: np.ndarray, rng: Random) -> np.ndarray:
    """With uneven coloured light, blur and noise."""
    size = image.shape[1::-1]
    tint = np.array([rng.uniform(0.88, 1) for _ in range(3)]) * rng.uniform(0.8, 1)
    light = np.array([[rng.uniform(0.7, 1) * tint for _ in range(3)] for _ in range(3)])
    image = cv2.multiply(image, cv2.resize((255 * light).astype(np.uint8), size), scale=1 / 255)
    image = cv2.GaussianBlur(image, (5, 5), rng.uniform(0.5, 1.1))
    noise = np.random.default_rng(rng.getrandbits(32)).normal(0, rng.uniform(1, 4), (500, 600, 3))
    noise = np.tile(noise.round().astype(np.int8), (5, 4, 1))[: size[1], : size[0]]
    return cv2.add(image, noise, dtype=cv2.CV_8U)


@cache
def skew_of(path: Path) -> float:
    return own_skew(opened(path), vertical="vertical" in path.parent.name)


def photograph(path: Path, kind: str, backgrounds: list[Path]) -> Shot:
    """A scan at any rotation, and at a slant of up to 45 degrees.

    Args:
        kind: ``whole`` lays it on a photo, and ``frontal`` does so with no slant. For ``hidden``
            it overflows the picture, and its paper goes on to fill the rest. ``close`` shows only
            the largest part of the scan that fills the picture, and so seldom any margin.
    """
    rng, scan = Random(f"{kind} {path.name}"), cv2.imread(str(path))
    size = SIZES[kind][:: rng.choice((1, -1))]
    sheet, frame = box(0, 0, *scan.shape[1::-1]), box(0, 0, *size)
    matrix, focal_length, slant = _camera(kind, sheet, frame, rng)
    corners = through(matrix, sheet)
    zoom = min(1.3 * math.sqrt(cv2.contourArea(np.float32(corners)) / sheet[2].prod()), 1)
    small = cv2.resize(scan, None, fx=zoom, fy=zoom, interpolation=cv2.INTER_AREA)
    pitch = np.divide(scan.shape[1::-1], small.shape[1::-1])
    to_scan = np.array([[pitch[0], 0, pitch[0] / 2], [0, pitch[1], pitch[1] / 2], [0, 0, 1]])
    image = cv2.resize(cv2.imread(str(rng.choice(backgrounds))), size)
    if kind == "hidden":  # The scan fades into its own paper's colour.
        paper = np.quantile(small[::8, ::8], 0.7, (0, 1)).astype(np.uint8)
        ends = [np.minimum(np.arange(n), np.arange(n)[::-1]) / n for n in small.shape[:2]]
        share = np.float32(np.minimum.outer(*ends) * 40 - 0.6).clip(0, 1)
        small = cv2.blendLinear(small, np.full_like(small, paper), share, 1 - share)
        image = cv2.resize(paper[None, None], size)
    cv2.warpPerspective(
        small, matrix @ to_scan, size, image, cv2.INTER_LINEAR, cv2.BORDER_TRANSPARENT
    )
    if kind in ("hidden", "close"):
        # With no edge in view, upright means that the print is, and a scan has a skew of its own.
        level = about_z(skew_of(path))
        shown = through(np.linalg.inv(matrix), (frame + np.roll(frame, 1, 0)) / 2)
        shown, whole = through(level, shown), through(level, (sheet + np.roll(sheet, 1, 0)) / 2)
        sheet = box(
            *np.maximum(shown.min(0), whole.min(0)), *np.minimum(shown.max(0), whole.max(0))
        )
        corners = through(matrix @ level.T, sheet)
    width, height = sheet[2] - sheet[0]
    return Shot(_developed(image, rng), corners, width / height, focal_length, slant)

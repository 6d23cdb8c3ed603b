"""Tries a new model on synthetic frames of its own reference, to tell whether it will work."""

import math
from dataclasses import replace

import cv2
import numpy as np
import torch

from affinet.parts.canonicalizer import ReferenceCanonicalizer
from affinet.parts.placements import Array, placed, project, rotations
from affinet.parts.pyramid import blurred

FRAMES = 10
_LARGEST_RADIUS = {False: 120, True: 330}  # In a frame, for a part and for a detailed reference.
_NEAR = 0.03  # A pose is right if it is off by less than this share of the part's radius.


def _frame(
    canon: ReferenceCanonicalizer, placement: Array, side: int, rng: np.random.Generator
) -> Array:
    """The part on a blotchy background, unevenly lit, with noise."""
    template = canon.finder.template
    zoom = min(1, 1.5 * np.linalg.norm(placement[:2, :2], 2) / template.radius)
    image, to_reference = template.image.resized(zoom)
    inside, _ = template.inside.resized(zoom)
    if template.plain:
        inside = cv2.dilate(inside, np.ones((5, 5)))
    matrix = (placement @ template.to_part @ to_reference)[:2]
    part = cv2.warpAffine(image, matrix, (side, side), borderMode=cv2.BORDER_REPLICATE)
    cover = cv2.warpAffine(inside, matrix, (side, side))

    def blotches(cells: int) -> Array:
        return cv2.resize(rng.uniform(-1, 1, (cells, cells)).astype(np.float32), (side, side))

    around = image[inside < 0.5] if template.plain and (inside < 0.5).any() else image
    belt = np.median(around) + (0.03 if template.plain else 0.3) * blotches(24)
    scene = (belt + cover * (part - belt) + 0.2) * (1 + 0.3 * blotches(3))
    return blurred(scene, 0.5) + 0.01 * rng.standard_normal(scene.shape, np.float32)


def share_found(canon: ReferenceCanonicalizer, seed: int) -> float:
    """The share of synthetic frames in which the part is found, in the right pose."""
    finder, rng, right = canon.finder, np.random.default_rng(seed), 0
    template, symmetries = finder.template, finder.symmetries
    ((low, high),) = canon.request(1).scales
    # A large reference is tried at a lower resolution, and a wide range near its middle.
    middle, spread = math.sqrt(low * high), min(math.sqrt(high / low), 1.25)
    radius = min(middle * template.radius, _LARGEST_RADIUS[finder.is_detailed])
    scale = radius / template.radius
    request = replace(canon.request(1), scales=((scale / spread, scale * spread),))
    side = round(2.4 * radius * spread * math.sqrt(finder.stretch))
    for _ in range(FRAMES):
        turn, along = rotations(rng.uniform(0, math.tau, 2))
        stretch = finder.stretch ** (rng.uniform() / 2)
        linear = turn @ np.diag([stretch, 1 / stretch]) @ along * spread ** rng.uniform(-1, 1)
        truth = placed(radius * linear, side * rng.uniform(0.45, 0.55, 2))
        with torch.no_grad():
            matches = finder(_frame(canon, truth, side, rng), request)
        if not matches or matches[0].confidence < 0.5:
            continue
        move = np.linalg.inv(truth) @ matches[0].placement
        if canon.symmetry > 1 or symmetries.exact.sum() > 1:  # Any of the equal poses will do.
            points = symmetries.pivot[None]
        else:
            points = template.body
        right += np.linalg.norm(project(move, points) - points, axis=1).mean() < max(
            _NEAR, 1 / radius
        )
    return float(right) / FRAMES

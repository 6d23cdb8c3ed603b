"""Everything that is precomputed from a reference image before any frame is seen."""

import math

import cv2
import numpy as np

from affinet.parts.patches import Edges, Patches
from affinet.parts.placements import FREEDOM, Array, is_inside, project, scaled
from affinet.parts.pyramid import Pyramid, normalised

SMALLEST_RADIUS = 10  # All of these radii are in pixels.
_COARSEST_RADIUS, _DISTINCTIVE_RADIUS = 19, 80
_MOST_PATCHES = {"coarse": 70, "distinctive": 320, "fine": 240}
_PICTURE_PATCHES = 500
_BODY_POINTS = 400


def extent_of(mask: Array) -> tuple[Array, float, Array]:
    """Return the centroid, radius and covariance of a part, from its boolean mask."""
    pixels = mask.view(np.uint8)
    radius, centre = 0.0, np.zeros(2)
    if area := (moments := cv2.moments(pixels, True))["m00"]:
        centre = np.array([moments["m10"], moments["m01"]]) / area
        outlines, _ = cv2.findContours(pixels, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
        radius = np.linalg.norm(np.concatenate(outlines).reshape(-1, 2) - centre, axis=1).max()
    if radius < SMALLEST_RADIUS:
        raise ValueError(f"the part must be at least {2 * SMALLEST_RADIUS} pixels across")
    spread = [[moments["mu20"], moments["mu11"]], [moments["mu11"], moments["mu02"]]]
    return centre, float(radius), np.array(spread) / area


def level_for(radius: float, most: float) -> int:
    """The finest level of a pyramid at which a radius is at most so many pixels."""
    return max(0, math.ceil(math.log2(radius / most)))


class Template:
    """Holds the part's extent, and its patches at each level of the pyramid.

    Args:
        mask: True on the part.
        plain: The background is plain, so the pixels next to the part may be compared too.

    Attributes:
        top: The coarsest level, at which a search begins.
        distinctive: The level at which similar poses and similar parts can be told apart.
        body: ``(N, 2)`` points that are spread over the part, in its coordinates.
        area: That of its convex hull, in the same coordinates.
    """

    def __init__(self, grey: Array, mask: Array, plain: bool, group: str) -> None:
        self.centre, self.radius, self.covariance = extent_of(mask)
        self.plain, self.freedom = plain, FREEDOM[group]
        self.to_reference = scaled(self.radius, self.centre)
        self.to_part = np.linalg.inv(self.to_reference)
        self.top = level_for(self.radius, _COARSEST_RADIUS)
        self.distinctive = level_for(self.radius, _DISTINCTIVE_RADIUS)
        self.image, self.inside = Pyramid(normalised(grey)), Pyramid(mask.astype(np.float32))
        self._edges: dict[int, Edges] = {}
        self._patches: dict[tuple[int, bool], Patches] = {}
        self._pictures: dict[tuple[int, bool], Patches] = {}

        self._silhouette = self.inside[self.distinctive] > 0.05
        pixels = np.argwhere(self._silhouette)[:, ::-1]
        if not len(pixels):
            raise ValueError("the mask is too thin; it must cover the part")
        points = project(self.to_part, pixels * 2**self.distinctive)
        self.area = cv2.contourArea(cv2.convexHull(points.astype(np.float32)))
        self.body = np.random.default_rng(0).permutation(points)[:_BODY_POINTS]

    def edges(self, level: int) -> Edges:
        if level not in self._edges:
            to_part = self.to_part @ scaled(2**level)
            image, inside = self.image.smoothed(level), self.inside[level]
            self._edges[level] = Edges(image, inside, self.plain, to_part)
        return self._edges[level]

    def patches(self, level: int, strict: bool = False) -> Patches:
        """Patches over the whole part. ``strict`` is as for :meth:`Edges.patches`."""
        if (level, strict) not in self._patches:
            kind = "coarse" if level > self.distinctive else "fine"
            most = _MOST_PATCHES["distinctive" if level == self.distinctive else kind]
            self._patches[level, strict] = self.edges(level).patches(most, self.freedom, strict)
        return self._patches[level, strict]

    def picture_patches(self, level: int, strict: bool, shown: Array) -> Patches:
        """More patches, over those of the level's edges that a frame shows."""
        if shown.mean() < 0.9:
            return self.edges(level).patches(_PICTURE_PATCHES, self.freedom, strict, shown)
        if (level, strict) not in self._pictures:
            whole = self.edges(level).patches(_PICTURE_PATCHES, self.freedom, strict)
            self._pictures[level, strict] = whole
        return self._pictures[level, strict]

    def overlap(self, placement: Array, others: Array) -> Array:
        """The share of a placed part that lies on the part in each of ``K`` other placements."""
        to_level = scaled(2.0**-self.distinctive) @ self.to_reference
        pixels = project(to_level @ np.linalg.inv(others) @ placement, self.body)
        within = is_inside(pixels, self._silhouette.shape, 0.499)
        xs, ys = np.moveaxis((pixels * within[..., None]).round().astype(int), -1, 0)
        return (self._silhouette[ys, xs] & within).mean(-1)

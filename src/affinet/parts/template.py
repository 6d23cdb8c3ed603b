"""Everything that is precomputed from a reference image before any frame is seen."""

import math
from functools import cached_property

import cv2
import numpy as np

from affinet.parts.patches import SIDE, Edges, Patches
from affinet.parts.placements import FREEDOM, Array, is_inside, project, scaled
from affinet.parts.pyramid import Pyramid, normalised

SMALLEST_RADIUS = 10  # All of these radii are in pixels.
_COARSEST_RADIUS, _DISTINCTIVE_RADIUS = 19, 80
_MOST_PATCHES = {"coarse": 70, "distinctive": 320, "fine": 240}
_PICTURE_PATCHES = 500
_BODY_POINTS = 400
_FEW_EDGES = (16, 40)  # In cells of a patch's size. Set on templates that were cut from photos.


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
        self._edges: dict[tuple[int, bool], Edges] = {}
        self._patches: dict[tuple[int, bool], Patches] = {}
        self._pictures: dict[tuple[Edges, bool], Patches] = {}

        self._silhouette = self.inside[self.distinctive] > 0.05
        pixels = np.argwhere(self._silhouette)[:, ::-1]
        if not len(pixels):
            raise ValueError("the mask is too thin; it must cover the part")
        points = project(self.to_part, pixels * 2**self.distinctive)
        self.area = cv2.contourArea(cv2.convexHull(points.astype(np.float32)))
        self.body = np.random.default_rng(0).permutation(points)[:_BODY_POINTS]

    def edges(self, level: int, faint: bool = False) -> Edges:
        if (level, faint) not in self._edges:
            to_part = self.to_part @ scaled(2**level)
            image, inside = self.image.smoothed(level), self.inside[level]
            self._edges[level, faint] = Edges(image, inside, self.plain, to_part, level, faint)
        return self._edges[level, faint]

    def patches(self, level: int, strict: bool = False) -> Patches:
        """Patches over the whole part. ``strict`` is as for :meth:`Edges.patches`."""
        if (level, strict) not in self._patches:
            kind = "coarse" if level > self.distinctive else "fine"
            most = _MOST_PATCHES["distinctive" if level == self.distinctive else kind]
            self._patches[level, strict] = self.edges(level).patches(most, self.freedom, strict)
        return self._patches[level, strict]

    def picture_patches(self, edges: Edges, strict: bool, shown: Array) -> Patches:
        """More patches, over those of the edges that a frame shows."""
        if shown.mean() < 0.9:
            return edges.patches(_PICTURE_PATCHES, self.freedom, strict, shown)
        if (edges, strict) not in self._pictures:
            self._pictures[edges, strict] = edges.patches(_PICTURE_PATCHES, self.freedom, strict)
        return self._pictures[edges, strict]

    @cached_property
    def simplicity(self) -> float:
        """From 0 to 1. It is high if the part has so few edges that chance often matches them."""
        cells = np.unique(self.edges(self.distinctive).pixels // SIDE, axis=0)
        return float(np.interp(len(cells), _FEW_EDGES, (1, 0)))

    @cached_property
    def _whole(self) -> tuple[int, Array, Array, Array]:
        """A level, points all over the part, a basis for slopes of light, and the part's values."""
        level = min(self.distinctive + 1, self.top)
        inside = self.inside[level]
        inside = cv2.dilate(inside, np.ones((5, 5))) if self.plain else inside
        pixels = np.argwhere(inside >= inside.max() / 2)[:, ::-1]
        pixels = np.random.default_rng(0).permutation(pixels)[:_BODY_POINTS]
        points = np.c_[project(self.to_part, pixels * 2**level), np.ones(len(pixels))]
        own = self.image.smoothed(level)[pixels[:, 1], pixels[:, 0]]
        return level, points.T.astype(np.float32), np.linalg.qr(points).Q, own

    def likeness(self, frame: Pyramid, octave: int, placements: Array) -> Array:
        """The ``(K,)`` correlations of the whole part with a frame, apart from a slope of light.

        Unlike the patches, this sees flat areas, and how the contrasts of the edges compare.
        """
        level, points, light, own = self._whole
        values = np.r_[own[None], frame.sample(max(level + octave, 0), placements, points)]
        values = values - values @ light @ light.T
        values /= np.linalg.norm(values, axis=1, keepdims=True) + 1e-9
        return np.abs(values[1:] @ values[0]) if self.plain else values[1:] @ values[0]

    def overlap(self, placement: Array, others: Array) -> Array:
        """The share of a placed part that lies on the part in each of ``K`` other placements."""
        to_level = scaled(2.0**-self.distinctive) @ self.to_reference
        pixels = project(to_level @ np.linalg.inv(others) @ placement, self.body)
        within = is_inside(pixels, self._silhouette.shape, 0.499)
        xs, ys = np.moveaxis((pixels * within[..., None]).round().astype(int), -1, 0)
        return (self._silhouette[ys, xs] & within).mean(-1)

"""Represents the reference image as small patches on its edges, and fits them to a frame.

Fitting takes Gauss-Newton steps on one level of a pyramid. Each patch is compared up to its own
gain and offset, so shadows and uneven lighting do no harm. Occluded patches get zero weight.
"""

import math
from typing import NamedTuple

import cv2
import numpy as np

from affinet.parts.placements import MOTIONS, Array, is_inside, project, scaled
from affinet.parts.pyramid import Pyramid

SIDE, _SIGMA = 7, 3.0
_LIGHTING_TERMS = 3  # Lighting may add an offset to a patch, and a slope along each axis.
# Edges weaker than this share of the strong ones get no patch: on a part, and in a whole picture.
_FAINTEST = {False: 0.12, True: 0.04}
_MOST_EDGES = 20_000
_MOST_BOOST = 10
_MASK_SLACK = 3
_DAMPING = 5e-4
_SETTLED = 0.01  # Refinement stops at a step of this many pixels of the pyramid level.


class Patches(NamedTuple):
    """``N`` patches of ``n`` pixels, at one level of the pyramid.

    Attributes:
        centres: ``(N, 2)``, in the part's coordinates.
        points: ``(N, n, 3)``, all their pixels, in homogeneous coordinates.
        values: ``(N, n)``, the reference's grey levels there.
        window: ``(N, n)`` weights that add up to 1.
        filters: ``(N, n, 4 + D)``. They give a patch's lighting, its correlation with the
            reference, and that with the reference's derivative along each of the ``D`` motions.
        curvature: ``(N, D * D)``, the Gauss-Newton Hessian of its squared error in those motions.
        on_outline: ``(N,)``. A patch on the outline is inverted if the background's contrast with
            the part has the opposite sign.
        importance: ``(N,)``, lower for faint edges, which differ more from part to part.
        motions: ``(D, 3, 3)``, the group's generators.
    """

    centres: Array
    points: Array
    values: Array
    window: Array
    filters: Array
    curvature: Array
    on_outline: Array
    importance: Array
    motions: Array

    def only(self, chosen: Array) -> "Patches":
        return Patches._make([*(part[chosen] for part in self[:-1]), self.motions])

    def score(self, similarity: Array) -> Array:
        """A figure from 0 to 1 for each placement, from its ``(N, K)`` correlations."""
        return self.importance @ np.maximum(similarity, 0) ** 4 / self.importance.sum()

    def constraint(self, matched: Array) -> float:
        """The share of the evidence that the matched patches hold, for the motion with the least.

        It is near 0 if they all lie on one line, or if a ring's only notch is not among them.
        """
        shape = (len(self.motions),) * 2
        whole, held = (
            self.curvature.sum(0).reshape(shape),
            (matched @ self.curvature).reshape(shape),
        )
        floor = np.eye(shape[0]) * (_DAMPING * whole.diagonal().max() + 1e-9)
        return float(np.linalg.eigvals(np.linalg.solve(whole + floor, held + floor)).real.min())

    def seen(self, frame: Pyramid, level: int, placements: Array) -> Array:
        """The frame's ``(K, N, n)`` values under the patches."""
        values = frame.sample(level, placements, self.points.reshape(-1, 3).T)
        return values.reshape(-1, *self.window.shape)


def _thinned(pixels: Array, most: int) -> Array:
    """The index of the first (x, y) pixel in each cell, on the finest grid that gives ``most``."""
    cell, chosen = 2.0, np.arange(len(pixels))
    while len(chosen) > most:
        cells = (pixels / cell).astype(int)
        _, chosen = np.unique(cells[:, 0] * 2**20 + cells[:, 1], return_index=True)
        cell *= 1.04 * math.sqrt(len(chosen) / most)
    return chosen


class Edges:
    """The places at one level of the reference where a patch may lie, strongest first.

    Args:
        inside: The share of each pixel that belongs to the part.
        plain: The background is plain, so the pixels next to the part may be compared too.
        to_part: ``(3, 3)``, from the level's pixels to the part's coordinates.
        faint: Faint edges count too, since a picture's strong ones may all lie in one corner.
    """

    def __init__(
        self, image: Array, inside: Array, plain: bool, to_part: Array, level: int, faint: bool
    ) -> None:
        self.image, self.inside, self.plain, self.to_part = image, inside, plain, to_part
        # A mask is often too wide, by a few of the reference's pixels.
        self.core = cv2.erode(inside, np.ones((3, 3)), iterations=max(1, _MASK_SLACK >> level))
        near = cv2.blur(inside, (3, 3), borderType=cv2.BORDER_REPLICATE)
        slopes = [cv2.Sobel(image, -1, *axis, ksize=1) for axis in ((1, 0), (0, 1))]
        strength = cv2.magnitude(*slopes) * (near > (0.02 if plain else 0.95))
        if not strength.max() > 1e-4:
            raise ValueError("the part shows no edges, so it cannot be aligned")
        cell = max(2, math.isqrt(np.count_nonzero(strength) // _MOST_EDGES))
        rows, columns = (-(-side // cell) for side in image.shape)
        padding = [(0, -side % cell) for side in image.shape]
        blocks = np.pad(strength, padding).reshape(rows, cell, columns, cell).swapaxes(1, 2)
        cells = blocks.reshape(rows * columns, -1)
        peaks = cells.max(1)
        quiet, strong = np.percentile(peaks[peaks > 0], [10, 97])
        # Where much of the part is flat, its weakest gradients show the level of the noise.
        faintest = np.clip(3 * quiet, _FAINTEST[faint] * strong, 0.3 * strong)
        (kept,) = np.nonzero(peaks > faintest)
        kept = kept[np.argsort(-peaks[kept], kind="stable")]
        corner, within = np.divmod(kept, columns), np.divmod(cells[kept].argmax(1), cell)
        self.pixels = (cell * np.array(corner) + within).T[:, ::-1]
        self.centres = project(to_part, self.pixels)
        self.importance = np.minimum(peaks[kept] / ((0.15 if faint else 0.5) * strong), 1)

    def patches(self, most: int, freedom: int, strict: bool, among: Array | None = None) -> Patches:
        """At most so many patches, spread over all places or over those that ``among`` marks.

        Args:
            strict: Also ignore a change of blur, which scaling causes, and a lighting gradient, so
                that a shadow's soft edge is not mistaken for the part's. Such patches converge
                from a shorter distance.
        """
        chosen = np.arange(len(self.pixels)) if among is None else np.flatnonzero(among)
        chosen = chosen[_thinned(self.pixels[chosen], most)]
        centres, count = self.centres[chosen], len(chosen)
        # Two more pixels on each side are read for the derivatives.
        offsets = np.stack(np.meshgrid(*[np.arange(SIDE + 4) - SIDE // 2 - 2] * 2), -1)
        pixels = self.pixels[chosen, None, None] + offsets
        xs, ys = np.moveaxis(pixels.clip(0, np.array(self.image.shape[::-1]) - 1), -1, 0)
        image, inside = self.image[ys, xs], self.inside[ys, xs]
        dy, dx = np.gradient(image, axis=(1, 2))
        blur = np.gradient(dx, axis=2) + np.gradient(dy, axis=1)
        # Beside the border, smoothing lacked the pixels that a frame has.
        usable = 0.3 * is_inside(pixels, self.image.shape)
        usable += 0.7 * is_inside(pixels, self.image.shape, -0.5)
        image, inside, dx, dy, blur, usable, pixels, offsets = (
            x[:, 2:-2, 2:-2].reshape(len(x), SIDE**2, *x.shape[3:])
            for x in (image, inside, dx, dy, blur, usable, pixels, offsets[None])
        )
        window = np.exp(-np.square(offsets).sum(2) / (2 * _SIGMA**2)) * usable
        window *= 1 if self.plain else inside**4
        window /= window.sum(1, keepdims=True)
        places = project(self.to_part, pixels)
        points = np.dstack([places, np.ones_like(image)])

        # Motions about the middle of these patches are well conditioned, wherever they lie.
        middle = (centres.min(0) + centres.max(0)) / 2
        around = scaled(max(np.linalg.norm(centres - middle, axis=1).max(), 1e-2), middle)
        motions = around @ MOTIONS[:freedom] @ np.linalg.inv(around)
        slope = np.dstack([dx, dy, -(dx * places[..., 0] + dy * places[..., 1])])
        products = (slope[..., None] * points[..., None, :]).reshape(-1, 9) / self.to_part[0, 0]
        changes = (products @ motions.reshape(-1, 9).T).reshape(count, -1, freedom)

        ramps = np.broadcast_to(offsets * strict, places.shape)
        basis = np.dstack([np.ones_like(image), ramps, image, blur * strict, changes])
        filters, curvature = _filters(basis, window)
        energy = window * (dx**2 + dy**2)
        is_rim = self.core[ys[:, 2:-2, 2:-2], xs[:, 2:-2, 2:-2]].reshape(count, -1) < 0.97
        on_outline = self.plain & ((energy * is_rim).sum(1) > 0.5 * energy.sum(1))
        points, window, filters = (x.astype(np.float32) for x in (points, window, filters))
        importance = self.importance[chosen]
        return Patches(
            centres, points, image, window, filters, curvature, on_outline, importance, motions
        )


def _filters(values: Array, window: Array) -> tuple[Array, Array]:
    """A patch's filters and curvature, from its lighting terms, pixels, blur and derivatives."""
    # This is Gram-Schmidt. The derivatives are scaled like the reference.
    for done in range(_LIGHTING_TERMS + 2):
        column, rest = values[..., done : done + 1], values[..., done + 1 :]
        size = np.maximum(np.sqrt(window[:, None] @ column**2), 1e-5)
        column /= size
        rest -= column * ((window * column[..., 0])[:, None] @ rest)
        if done == _LIGHTING_TERMS:
            rest /= size
    changes = values[..., _LIGHTING_TERMS + 2 :]
    filters = window[..., None] * np.dstack([values[..., : _LIGHTING_TERMS + 1], changes])
    curvature = filters[..., _LIGHTING_TERMS + 1 :].swapaxes(1, 2) @ changes
    # Rare patches get more weight: only a ring's notch shows its rotation, and the noise of all the
    # other patches would drown it out.
    inverse = np.linalg.pinv(curvature.sum(0), rcond=1e-4, hermitian=True)
    leverage = (curvature * inverse).sum((1, 2), keepdims=True)
    boost = np.clip(leverage / (2 * leverage.mean() + 1e-30), 1, _MOST_BOOST)
    filters[..., _LIGHTING_TERMS + 1 :] *= boost
    return filters, (curvature * boost).reshape(len(values), -1)


def compare(patches: Patches, frame: Pyramid, level: int, placements: Array) -> Array:
    """``(N, K, 1 + D)``: the correlations under ``K`` placements, and their gradients."""
    seen = patches.seen(frame, level, placements)
    seen = (seen - seen[..., :1]).swapaxes(0, 1)
    sums = seen @ patches.filters
    lighting, sums = sums[..., :_LIGHTING_TERMS], sums[..., _LIGHTING_TERMS:]
    variance = (np.square(seen, out=seen) @ patches.window[..., None])[..., 0]
    variance -= np.einsum("nkl,nkl->nk", lighting, lighting)
    shown = is_inside(project(placements, patches.centres), frame.size, 2**level).T
    gain = shown / np.sqrt(np.maximum(variance, 1e-7))
    inverted = patches.on_outline @ (sums[..., 0] * gain) < 0
    gain[patches.on_outline[:, None] & inverted] *= -1
    return sums * gain[..., None]


def correlations(patches: Patches, frame: Pyramid, level: int, placements: Array) -> Array:
    """``(N, K)`` correlations with a level of the frame. They are 0 outside it."""
    return compare(patches, frame, level, placements)[..., 0]


def refined(
    patches: Patches, frame: Pyramid, level: int, placements: Array, steps: int, strictness: int
) -> tuple[Array, Array]:
    """Refine placements by at most ``steps`` Gauss-Newton steps.

    The correlations from before the last step are returned with them.

    Args:
        strictness: A patch's weight is its correlation to this power.
    """
    motions = patches.motions.reshape(-1, 9)
    damping = np.eye(len(motions)) * patches.curvature.max(1).mean() + 1e-9 * np.eye(len(motions))
    probes = patches.centres[:: max(1, len(patches.centres) // 8)]
    for _ in range(steps):
        compared = compare(patches, frame, level, placements)
        similarity = compared[..., 0]
        weights = np.maximum(similarity.T, 0) ** strictness
        curvature = (weights @ patches.curvature).reshape(-1, *damping.shape)
        pull = weights[:, None] @ compared[..., 1:].swapaxes(0, 1)
        floor = _DAMPING * (1 + weights.sum(1) / 10)[:, None, None] * damping
        amounts = np.linalg.solve(curvature + floor, pull.swapaxes(1, 2).astype(float))
        step = (amounts[..., 0].clip(-0.2, 0.2) @ motions).reshape(-1, 3, 3)
        # This is the exponential to second order, so that a rotation preserves lengths.
        before, placements = placements, placements @ (np.eye(3) - step + step @ step / 2)
        if np.abs(project(placements, probes) - project(before, probes)).max() < (
            _SETTLED * 2**level
        ):
            break
    return placements, similarity

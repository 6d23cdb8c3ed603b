"""The geometry of placements, in NumPy.

A placement is a ``(3, 3)`` matrix from the part's coordinates, in which it lies in the unit disc,
to a frame's pixels. It may be a homography.
"""

from typing import NamedTuple

import numpy as np

from affinet.geometry.camera import angle_of

Array = np.ndarray

# The generators of shifts, rotation, scale, two stretches and two tilts. Each group has the first
# few of them.
MOTIONS = np.array(
    [
        [0, 0, 1, 0, 0, 0, 0, 0, 0],
        [0, 0, 0, 0, 0, 1, 0, 0, 0],
        [0, -1, 0, 1, 0, 0, 0, 0, 0],
        [1, 0, 0, 0, 1, 0, 0, 0, 0],
        [1, 0, 0, 0, -1, 0, 0, 0, 0],
        [0, 1, 0, 1, 0, 0, 0, 0, 0],
        [0, 0, 0, 0, 0, 0, 1, 0, 0],
        [0, 0, 0, 0, 0, 0, 0, 1, 0],
    ],
    float,
).reshape(-1, 3, 3)
FREEDOM = {"rotation": 3, "similarity": 4, "affine": 6, "projective": 8}


class Candidates(NamedTuple):
    """``(K, 3, 3)`` rough placements, and for those from keypoints how many agree with each."""

    placements: Array
    support: Array | None = None


def placed(linear: Array, shift: Array | float = 0.0) -> Array:
    """The ``(..., 3, 3)`` matrices of ``x -> linear @ x + shift``."""
    matrices = np.zeros((*linear.shape[:-2], 3, 3))
    matrices[..., :2, :2], matrices[..., :2, 2], matrices[..., 2, 2] = linear, shift, 1
    return matrices


def scaled(factors: Array | float, shift: Array | float = 0.0) -> Array:
    """The matrix that scales both axes, or each by its own factor, and then shifts."""
    return placed(np.eye(2) * factors, shift)


def rotations(radians: Array) -> Array:
    cos, sin = np.cos(radians), np.sin(radians)
    return np.stack([cos, -sin, sin, cos], -1).reshape(*np.shape(radians), 2, 2)


def about(linear: Array, point: Array) -> Array:
    """The affine maps with these linear parts that leave ``point`` in place."""
    return placed(linear, point - linear @ point)


def project(matrices: Array, points: Array) -> Array:
    """Map ``(N, 2)`` points to ``(..., N, 2)``. Those beyond the horizon land very far away."""
    mapped = points @ matrices[..., :2].swapaxes(-1, -2) + matrices[..., None, :, 2]
    return mapped[..., :2] / np.maximum(mapped[..., 2:], 1e-9)


def size_of(linear: Array) -> Array:
    """The mean factor by which linear maps scale a length."""
    return np.sqrt(np.abs(np.linalg.det(linear)))


def stretch_of(linear: Array) -> Array:
    """The ratio of the longest to the shortest axis of the unit circle's image."""
    sides = np.linalg.svd(linear, compute_uv=False)
    return sides[..., 0] / np.maximum(sides[..., 1], 1e-12)


def in_group(placements: Array, freedom: int, radius: Array) -> Array:
    """The nearest placements that have so many degrees of freedom.

    Args:
        radius: ``(K, 1, 1)``, the part's in the frame, for the group that cannot scale it.
    """
    if freedom >= FREEDOM["affine"]:
        return placements
    linear = placements[..., :2, :2]
    size = size_of(linear)[..., None, None] if freedom == FREEDOM["similarity"] else radius
    return placed(size * rotations(angle_of(linear)), placements[..., :2, 2])


def is_inside(points: Array, size: tuple[int, ...], margin: float = 0.5) -> Array:
    """Which (x, y) points lie in an image of this (height, width), or within a margin of it."""
    x, y = points[..., 0], points[..., 1]
    return (np.minimum(x, y) >= -margin) & (x <= size[1] - 1 + margin) & (y <= size[0] - 1 + margin)

"""Tells whether the patches that match determine a part's pose, out to its corners.

An edge or stripes match wherever they slide. The normal equations name the motion that moves some
point most for the least evidence. That motion is then tried in the frame, since the reference's
noise alone would give it some curvature.
"""

import numpy as np

from affinet.parts.patches import Patches, correlations
from affinet.parts.placements import MOTIONS, Array
from affinet.parts.pyramid import Pyramid

_NEAR, _FAR = 4, 8  # In the patches' pixels. One alone may be the pitch of a gear's teeth.
_HARMS = (0.08, 0.16)  # A pose goes from free to determined between these losses of correlation.
_WITNESSES = 3  # So many patches must notice a motion.
_NEIGHBOURS, _MATCHING_NEIGHBOURS = 8, (1, 2.5)
_BEST_CORRELATION = 0.995  # Resampling leaves this much noise, even between clean images.


def _covariance(patches: Patches, weights: Array) -> Array:
    """Of the amounts of the ``D`` motions, from the normal equations."""
    curvature = (weights @ patches.curvature).reshape(len(patches.motions), -1)
    return np.linalg.inv(curvature + 1e-9 * (1 + np.trace(curvature)) * np.eye(len(curvature)))


def _speeds(motions: Array, points: Array, placement: Array) -> Array:
    """``(P, 2, D)``: how fast each motion moves each point, once it is placed."""
    homogeneous = np.c_[points, np.ones(len(points))].T
    placed, moved = placement @ homogeneous, placement @ motions @ homogeneous
    return ((moved[:, :2] - moved[:, 2:] * placed[:2] / placed[2]) / placed[2]).T


def _variances(speeds: Array, covariance: Array) -> Array:
    return ((speeds @ covariance) * speeds).sum((1, 2))


def _corroborated(centres: Array, matched: Array) -> Array:
    """From 0 to 1 for each patch, and 0 for a lone match, which is likely to be chance."""
    xs, ys = (column - column[:, None] for column in centres.T.astype(np.float32))
    count = min(_NEIGHBOURS, len(centres) - 1)
    nearest = np.argpartition(xs * xs + ys * ys, count)[:, : count + 1]
    return matched * np.interp(matched[nearest].sum(1) - matched, _MATCHING_NEIGHBOURS, (0, 1))


def expected_error(
    patches: Patches, placement: Array, compared: Array, matched: Array, points: Array
) -> float:
    """A cautious root mean square error of the least certain point, in the frame's pixels.

    Each patch counts as one measurement, weighted by its ratio of signal to noise. The patches must
    be strict, since a smooth slope would otherwise match, and vouch for its noise's curvature.

    Args:
        compared: ``(N, 1 + D)``, their correlations and the gradients of those.
    """
    explained = compared[:, 0].clip(0, _BEST_CORRELATION).astype(float) ** 2
    weights = _corroborated(patches.centres, matched) * explained / (1 - explained)
    covariance, speeds = _covariance(patches, weights), _speeds(patches.motions, points, placement)
    # Damping stops the refinement short where the evidence is weak. This is the rest of its way.
    bias = speeds @ covariance @ (weights @ compared[:, 1:])
    return float(np.sqrt((_variances(speeds, covariance) + (bias**2).sum(1)).max()))


def _loosest_motion(patches: Patches, matched: Array, points: Array) -> Array:
    """The generator of the least certain motion. It moves the farthest of the points by 1."""
    motions, covariance = patches.motions, _covariance(patches, matched)
    speeds = _speeds(motions, points, np.eye(3))
    worst = speeds[_variances(speeds, covariance).argmax()]
    direction = np.linalg.eigh(worst @ covariance @ worst.T).eigenvectors[:, -1]
    amounts = covariance @ worst.T @ direction
    return np.tensordot(amounts, motions, 1) / np.linalg.norm(speeds @ amounts, axis=1).max()


def determined(
    patches: Patches,
    frame: Pyramid,
    level: int,
    placement: Array,
    similarity: Array,
    matched: Array,
    points: Array,
    pixel: float,
) -> float:
    """From 0 to 1, by how much the least certain motion harms the match.

    Args:
        placement: ``(1, 3, 3)``.
        similarity: ``(N,)``, the patches' correlations there.
        matched: ``(N,)``, from 0 to 1 for each patch.
        points: ``(P, 2)``, where the pose must hold, in the part's coordinates.
        pixel: The size of the patches' pixels in those coordinates.
    """

    def harm(motion: Array, reach: float) -> float:
        step = motion * reach * pixel
        moves = np.stack([np.eye(3) + way * step + step @ step / 2 for way in (1, -1)])
        # A patch may run into something else in one direction, which is no evidence.
        after = correlations(patches, frame, level, placement @ moves).max(1)
        return float(np.sort(matched * (similarity - after))[-_WITNESSES:].mean())

    loosest = _loosest_motion(patches, matched, points)
    if (far := harm(loosest, _FAR)) >= _HARMS[1]:
        return 1.0
    # A blurred part changes little under any motion, so plain shifts set the scale.
    usual = max(harm(shift, _FAR) for shift in MOTIONS[:2])
    return float(
        np.interp(max(far, harm(loosest, _NEAR)) / np.clip(usual, 0.01, 1), _HARMS, (0, 1))
    )

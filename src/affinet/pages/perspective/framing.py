"""The region that is shown of a photo whose perspective is corrected."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from affinet.canonical.proposal import Decision, Proposal, decide
from affinet.geometry.camera import front_view, lifted, mapped
from affinet.geometry.canvas import expanded_region, rectangle

_MOST_GROWTH = 3.0  # Of the number of pixels. A rotation alone can double it.
MOST_ENLARGED = 4.0  # Times the middle of the print. Paper that lies further away may be cut off.


def near_side(
    matrix: np.ndarray, points: np.ndarray, most: float, middle: np.ndarray
) -> np.ndarray:
    """Points, moved towards ``middle`` where a homography enlarges ``most`` times as much."""
    share = lifted(points) @ matrix[2] / (lifted(middle) @ matrix[2])
    pull = (1 / most - share).clip(0) / (1 - share).clip(1 - 1 / most)
    return points + pull[:, None] * (middle - points)


def affordable(matrix: np.ndarray, subject: np.ndarray, size: Sequence[int]) -> np.ndarray:
    """The homography, scaled down if the ``(N, 2)`` subject would take too many pixels."""
    pixels = np.ptp(mapped(matrix, subject), axis=0).prod()
    zoom = min(math.sqrt(_MOST_GROWTH * math.prod(size) / pixels), 1)
    return np.diag([zoom, zoom, 1]) @ matrix


def region_around(matrix: np.ndarray, subject: np.ndarray, size: Sequence[int]) -> Tensor:
    """The ``(4, 2)`` upright corners of the whole photo, or of as much as is affordable.

    The far background grows without bound, so it is cut off. The subject never is.

    Args:
        subject: ``(N, 2)`` points in the photo, around the paper or its content.
    """
    whole = expanded_region(torch.from_numpy(matrix), size).numpy()
    points = mapped(matrix, subject)
    low, high = points.min(0), points.max(0)
    # Margins are whole pixels, so that the paper lies on the same grid on every canvas.
    before, after = (np.ceil(gap - 1e-6).clip(0) for gap in (low - whole[0], whole[2] - high))
    margins = np.arange(max(*before, *after) + 1)[:, None]
    sides = high - low + np.minimum(before, margins) + np.minimum(after, margins)
    margin = max((sides.prod(1) <= _MOST_GROWTH * math.prod(size)).sum() - 1, 0)
    low, high = low - np.minimum(before, margin), high + np.minimum(after, margin)
    return rectangle(torch.from_numpy((low + high) / 2), torch.from_numpy(high - low))


def decision_on_corners(image: Tensor, corners: Tensor, focal_length: float | None) -> Decision:
    """The decision for a ``(C, H, W)`` image whose paper's corners are given.

    Args:
        corners: ``(4, 2)`` in its pixels, clockwise from the top left of the upright page.
        focal_length: The 35 mm equivalent, if it is known.
    """
    size, points = image.shape[1:], corners.double().numpy()
    matrix = affordable(front_view(points, size, focal_length), points, size)
    middle = points.mean(0)
    inside = (middle + np.linspace(0, 0.9, 64)[:, None, None] * (points - middle)).round()
    xs, ys = torch.from_numpy(inside.clip(0, (size[1] - 1, size[0] - 1))).long().flatten(0, 1).T
    proposal = Proposal(
        torch.from_numpy(matrix)[None],
        torch.ones(1),
        region_around(matrix, points, size),
        fill=image[:, ys, xs].median(1).values[None],
        corners=corners[None],
        rotation_only=torch.tensor([False]),
    )
    return decide(proposal, image[None], torch.tensor([True]), None, 0)

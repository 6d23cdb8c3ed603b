"""Everything that is precomputed from a reference image before any frame is seen."""

import math
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from affinet.geometry.groups import Group
from affinet.geometry.matrices import (
    affine,
    distances,
    eye_like,
    inverse2,
    inverse_root2,
    invert_affine,
    multiply,
    rotation,
)
from affinet.parts.patches import Patches, correlations, patches_of, pyramid_of, refined, smoothed

SMALLEST_RADIUS = 10  # All of these radii are in pixels.
_COARSEST_RADIUS, _DISTINCTIVE_RADIUS = 19, 80
_MOST_PATCHES = {"coarse": 70, "distinctive": 320, "fine": 240}
_ROTATIONS_TRIED, _DISTINCTIVE_PATCHES = 120, 24
_MIN_SIMILARITY, _APART = 0.5, 0.035


def score_of(similarity: Tensor) -> Tensor:
    return similarity.clamp_min(0).pow(4).mean(0)


class NearSymmetries(NamedTuple):
    """Near symmetries of the part, such as the rotation of a gear by one tooth.

    Attributes:
        moves: ``(K, 3, 3)``, the identity first.
        exact: ``(K,)``, true where the move cannot be distinguished from the identity.
        coarsely: ``(K,)``, the same at the pose network's resolution.
        distinctive: The patches that distinguish the other moves.
    """

    moves: Tensor
    exact: Tensor
    coarsely: Tensor
    distinctive: Patches


def extent_of(mask: Tensor) -> tuple[Tensor, float, Tensor]:
    """Return a part's centroid, radius and covariance."""
    points = (mask > 0.5).cpu().nonzero().flip(1).double()  # MPS has no float64.
    offsets = points - points.mean(0)
    radius = float(offsets.norm(dim=1).max()) if len(points) else 0.0
    if radius < SMALLEST_RADIUS:
        raise ValueError(f"the part must be at least {2 * SMALLEST_RADIUS} pixels across")
    centre, covariance = points.mean(0).float(), (offsets.T @ offsets / len(points)).float()
    return centre.to(mask.device), radius, covariance.to(mask.device)


class Template:
    """Holds the part's patches at each level of the pyramid, and its near symmetries.

    Args:
        plain: The background is plain, so the pixels next to the part may be compared too.
        stretch: The largest factor by which two poses can differ in aspect ratio.
    """

    def __init__(self, grey: Tensor, mask: Tensor, plain: bool, group: Group, stretch: float):
        self.centre, self.radius, covariance = extent_of(mask)
        self.shears = group.shears
        self.to_reference = affine(self.radius * eye_like(covariance), self.centre)
        self.top, self.distinctive = (
            max(0, math.ceil(math.log2(self.radius / radius)))
            for radius in (_COARSEST_RADIUS, _DISTINCTIVE_RADIUS)
        )
        images = [smoothed(image) for image in pyramid_of(grey, self.top + 1)]
        self.rough: dict[int, Patches] = {}
        self.strict: dict[int, Patches] = {}
        for level, inside in enumerate(pyramid_of(mask, self.top + 1)):
            pitch = 2**level * eye_like(covariance)
            to_pixels = affine(pitch, (pitch.diagonal() - 1) / 2)
            to_part = multiply(invert_affine(self.to_reference), to_pixels)
            usable = torch.ones_like(inside) if plain else smoothed(inside).square()
            kind = "coarse" if level > self.distinctive else "fine"
            most = _MOST_PATCHES["distinctive" if level == self.distinctive else kind]
            cut = partial(patches_of, images[level], inside, usable, to_part, group, most)
            if level >= self.distinctive:
                self.rough[level] = cut(strict=False)
            if level <= self.distinctive:
                self.strict[level] = cut(strict=True)
        self.near_symmetries = self._near_symmetries(
            images, covariance if group.shears else None, stretch
        )
        # No gear's tooth angle divides all of these angles.
        rotations = rotation(self.centre.new_tensor([0.37, 1.0, 2.1]))
        placements = multiply(
            self.to_reference, affine(rotations, torch.zeros_like(rotations[..., 0]))
        )
        on_level = self.rough[self.distinctive], images[self.distinctive], 2**self.distinctive
        self._is_round = bool(correlations(*on_level, placements).min() > 0.7)

    def _near_symmetries(
        self, images: list[Tensor], covariance: Tensor | None, stretch: float
    ) -> NearSymmetries:
        angles = torch.arange(_ROTATIONS_TRIED, device=self.centre.device) * (
            math.tau / _ROTATIONS_TRIED
        )
        rotations = rotation(angles)
        if covariance is not None:  # After whitening, a rectangle has the symmetries of a square.
            whitening = inverse_root2(covariance[None])
            rotations = torch.cat(
                [rotations, multiply(inverse2(whitening), multiply(rotations, whitening))]
            )
        placements = multiply(
            self.to_reference, affine(rotations, torch.zeros_like(rotations[..., 0]))
        )
        for level in range(min(self.top, self.distinctive + 1), self.distinctive - 1, -1):
            on_level = self.rough[level], images[level], 2**level
            placements, similarity = refined(*on_level, placements, 5, 2)
            promising = (
                score_of(similarity) > (0.6 if level > self.distinctive else 1) * _MIN_SIMILARITY
            )
            placements, similarity = placements[promising], similarity[:, promising]
        moves = multiply(invert_affine(self.to_reference), placements)
        sides = _stretches(moves)
        possible = (sides[:, 0] < 1.05 * stretch * sides[:, 1]) & (sides.prod(1).log().abs() < 0.1)
        apart = max(_APART, 1.5 / self.radius)
        close = (distances(moves.flatten(1), moves.flatten(1)) < apart * math.sqrt(2)).tolist()
        kept = [0]
        for index in score_of(similarity).argsort(descending=True).tolist():
            if possible[index] and not any(close[index][other] for other in kept):
                kept.append(index)

        misfit = (0.9 - correlations(*on_level, placements[kept])).clamp(0, 0.5)
        exact = (misfit > 0.2).sum(0) == 0
        coarse = correlations(self.rough[self.top], images[-1], 2**self.top, placements[kept])
        distinctive = self.rough[self.distinctive].only(_covering(misfit[:, ~exact]))
        return NearSymmetries(moves[kept], exact, score_of(coarse) > 0.7, distinctive)

    @property
    def symmetry(self) -> int:
        """The order of the part's rotational symmetry, which is 360 for a round part."""
        moves, exact, *_ = self.near_symmetries
        rigid = _stretches(moves)[:, 0] < 1.02
        return 360 if self._is_round else int((exact.cpu() & rigid).sum())


def _stretches(moves: Tensor) -> Tensor:
    """Return the moves' singular values. They are computed on the CPU, since MPS has no SVD."""
    return torch.linalg.svdvals(moves[:, :2, :2].cpu())


def _covering(misfit: Tensor) -> Tensor:
    """Greedily choose a few rows so that every column has some large entries among them."""
    misfit, chosen = misfit.clone(), []
    covered = torch.zeros_like(misfit[0])
    for _ in range(min(_DISTINCTIVE_PATCHES, len(misfit))):
        chosen.append(best := (misfit @ (-3 * covered).softmax(0)).argmax())
        covered += misfit[best]
        misfit[best] = -1
    return torch.stack(chosen)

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

SMALLEST_RADIUS = 10  # In pixels, as is the next.
_COARSEST_RADIUS, _TELLING_RADIUS = 19, 80
_MOST_PATCHES = {"coarse": 70, "telling": 320, "fine": 240}
_TURNS_TRIED, _TELLING_PATCHES = 120, 24
_ALIKE, _APART = 0.5, 0.035


def score_of(alike: Tensor) -> Tensor:
    return alike.clamp_min(0).pow(4).mean(0)


class LookAlikes(NamedTuple):
    """Placements of the part on itself that nearly fit, as a gear's next tooth does.

    Attributes:
        moves: ``(K, 3, 3)``, the identity first.
        exact: ``(K,)``: nothing tells it from the identity.
        coarsely: ``(K,)``: nothing does at the pose network's size.
        telling: The patches that tell the others apart.
    """

    moves: Tensor
    exact: Tensor
    coarsely: Tensor
    telling: Patches


def extent_of(mask: Tensor) -> tuple[Tensor, float, Tensor]:
    """A part's centroid, its radius, and its covariance."""
    points = (mask > 0.5).cpu().nonzero().flip(1).double()  # MPS has no float64.
    offsets = points - points.mean(0)
    radius = float(offsets.norm(dim=1).max()) if len(points) else 0.0
    if radius < SMALLEST_RADIUS:
        raise ValueError(f"the part must be at least {2 * SMALLEST_RADIUS} pixels across")
    centre, covariance = points.mean(0).float(), (offsets.T @ offsets / len(points)).float()
    return centre.to(mask.device), radius, covariance.to(mask.device)


class Template:
    """The part's patches by level of the pyramid, and its look-alikes.

    Args:
        plain: The background beside the part may be compared too.
        stretch: The most that two poses can differ in their ratio of sides.
    """

    def __init__(self, grey: Tensor, mask: Tensor, plain: bool, group: Group, stretch: float):
        self.centre, self.radius, covariance = extent_of(mask)
        self.shears = group.shears
        self.to_reference = affine(self.radius * eye_like(covariance), self.centre)
        self.top, self.telling = (
            max(0, math.ceil(math.log2(self.radius / radius)))
            for radius in (_COARSEST_RADIUS, _TELLING_RADIUS)
        )
        images = [smoothed(image) for image in pyramid_of(grey, self.top + 1)]
        self.rough: dict[int, Patches] = {}
        self.exacting: dict[int, Patches] = {}
        for level, inside in enumerate(pyramid_of(mask, self.top + 1)):
            pitch = 2**level * eye_like(covariance)
            to_pixels = affine(pitch, (pitch.diagonal() - 1) / 2)
            to_part = multiply(invert_affine(self.to_reference), to_pixels)
            usable = torch.ones_like(inside) if plain else smoothed(inside).square()
            kind = "coarse" if level > self.telling else "fine"
            most = _MOST_PATCHES["telling" if level == self.telling else kind]
            cut = partial(patches_of, images[level], inside, usable, to_part, group, most)
            if level >= self.telling:
                self.rough[level] = cut(exacting=False)
            if level <= self.telling:
                self.exacting[level] = cut(exacting=True)
        self.look_alikes = self._look_alikes(images, covariance if group.shears else None, stretch)
        # No gear's pitch divides all of these.
        turns = rotation(self.centre.new_tensor([0.37, 1.0, 2.1]))
        placements = multiply(self.to_reference, affine(turns, torch.zeros_like(turns[..., 0])))
        on_level = self.rough[self.telling], images[self.telling], 2**self.telling
        self._is_round = bool(correlations(*on_level, placements).min() > 0.7)

    def _look_alikes(
        self, images: list[Tensor], covariance: Tensor | None, stretch: float
    ) -> LookAlikes:
        angles = torch.arange(_TURNS_TRIED, device=self.centre.device) * (math.tau / _TURNS_TRIED)
        turns = rotation(angles)
        if covariance is not None:  # A rectangle is a turned copy of itself once it is stretched.
            whitening = inverse_root2(covariance[None])
            turns = torch.cat([turns, multiply(inverse2(whitening), multiply(turns, whitening))])
        placements = multiply(self.to_reference, affine(turns, torch.zeros_like(turns[..., 0])))
        for level in range(min(self.top, self.telling + 1), self.telling - 1, -1):
            on_level = self.rough[level], images[level], 2**level
            placements, alike = refined(*on_level, placements, 5, 2)
            promising = score_of(alike) > (0.6 if level > self.telling else 1) * _ALIKE
            placements, alike = placements[promising], alike[:, promising]
        moves = multiply(invert_affine(self.to_reference), placements)
        sides = _stretches(moves)
        possible = (sides[:, 0] < 1.05 * stretch * sides[:, 1]) & (sides.prod(1).log().abs() < 0.1)
        apart = max(_APART, 1.5 / self.radius)
        close = (distances(moves.flatten(1), moves.flatten(1)) < apart * math.sqrt(2)).tolist()
        kept = [0]
        for index in score_of(alike).argsort(descending=True).tolist():
            if possible[index] and not any(close[index][other] for other in kept):
                kept.append(index)

        misfit = (0.9 - correlations(*on_level, placements[kept])).clamp(0, 0.5)
        exact = (misfit > 0.2).sum(0) == 0
        coarse = correlations(self.rough[self.top], images[-1], 2**self.top, placements[kept])
        telling = self.rough[self.telling].only(_covering(misfit[:, ~exact]))
        return LookAlikes(moves[kept], exact, score_of(coarse) > 0.7, telling)

    @property
    def symmetry(self) -> int:
        """How many turns leave the part looking the same; 360 for one that is round."""
        moves, exact, *_ = self.look_alikes
        rigid = _stretches(moves)[:, 0] < 1.02
        return 360 if self._is_round else int((exact.cpu() & rigid).sum())


def _stretches(moves: Tensor) -> Tensor:
    """Their singular values, on the CPU, since MPS has no SVD."""
    return torch.linalg.svdvals(moves[:, :2, :2].cpu())


def _covering(misfit: Tensor) -> Tensor:
    """A few of the rows, among which every column has some large entries."""
    misfit, chosen = misfit.clone(), []
    covered = torch.zeros_like(misfit[0])
    for _ in range(min(_TELLING_PATCHES, len(misfit))):
        chosen.append(best := (misfit @ (-3 * covered).softmax(0)).argmax())
        covered += misfit[best]
        misfit[best] = -1
    return torch.stack(chosen)

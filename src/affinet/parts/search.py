"""Refines the network's votes on one frame to a part's exact placement and a confidence."""

import math
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from affinet.geometry.matrices import affine, distances, multiply
from affinet.geometry.poses import rotation_degrees, symmetry_correction
from affinet.parts.patches import correlations, refined, smoothed
from affinet.parts.template import Template, score_of

_CANDIDATES = 8
_BANDWIDTH = 0.22  # Votes for one placement may differ by this share of the part's radius.
# The confidence rises from 0 to 1 between these two shares of matching patches.
_NO_MATCH, _FULL_MATCH = 0.45, 0.85
_SHARP = 0.82  # This share of the edges must also be sharp, or some may belong to a shadow.
# This scales the confidence if too few are sharp, or if a near symmetry may be right.
_AMBIGUOUS = 0.75


class Votes(NamedTuple):
    """``(N, 3, 3)`` placements and their ``(N,)`` weights."""

    placements: Tensor
    weights: Tensor

    def away_from(self, placement: Tensor) -> "Votes":
        """Return the votes with zero weight for those near ``placement``."""
        gaps = (self.placements[:, :2, 2] - placement[:2, 2]).norm(dim=1)
        return self._replace(weights=self.weights * (gaps > 0.3 * placement[:2, :2].norm()))


class Match(NamedTuple):
    placement: Tensor
    confidence: float


def candidates_of(votes: Votes) -> Tensor:
    """Return the means of the densest clusters of votes, best first."""
    weights, best = votes.weights.topk(min(96, len(votes.weights)))
    placements = votes.placements[best].flatten(1)
    # With these weights, a distance is about the typical displacement of the part's points.
    places = placements[:, :6] * placements.new_tensor([0.5, 0.5, 1] * 2)
    radius = placements[:, [0, 1, 3, 4]].norm(dim=1).median() / math.sqrt(2)
    near = (
        (distances(places, places) / (_BANDWIDTH * radius)).square_().clamp_max_(30).neg_().exp_()
    )
    clusters, left = [], weights + 1e-12
    for _ in range(_CANDIDATES):
        members = near[(left * (near @ left)).argmax()]
        clusters.append(members * (weights + 1e-12))
        left = left * (1 - members.sqrt())
    shares = torch.stack(clusters)
    return (multiply(shares, placements) / shares.sum(1, keepdim=True)).view(-1, 3, 3)


class Search:
    """Searches one frame's pyramid for a part of about ``2 ** octave`` times the reference size."""

    def __init__(
        self, template: Template, pyramid: list[Tensor], octave: int, symmetry: int
    ) -> None:
        self.template, self.octave, self.symmetry = template, octave, symmetry
        self._smoothed = cache(lambda level: smoothed(pyramid[level]))
        self.finest = min(max(0, -octave), template.top)
        self.distinctive = max(template.distinctive, self.finest)

    def _frame(self, level: int) -> tuple[Tensor, int]:
        level = max(level + self.octave, 0)
        return self._smoothed(level), 2**level

    def _refined(self, level: int, placements: Tensor, *how: int) -> tuple[Tensor, Tensor]:
        return refined(self.template.rough[level], *self._frame(level), placements, *how)

    def __call__(self, placements: Tensor) -> Match:
        top = self.template.top
        for level in range(top, self.distinctive - 1, -1):
            steps = 5 if level == top else 3 if level > self.distinctive else 2
            placements, similarity = self._refined(
                level, placements, steps, 1 if level == top else 2
            )
            scores, order = score_of(similarity).sort(descending=True)
            keep = 1 if level == self.distinctive else 4 if level == top else 2
            placements = placements[order[:keep][scores[:keep] >= 0.7 * scores[0]]]
        placement, is_clear = self._resolve_near_symmetry(placements)
        placement, similarity = self._refined(
            self.distinctive, self._reduce_by_symmetry(placement), 3, 2
        )
        matched = float(((similarity - 0.75) / 0.04).sigmoid().mean())
        confidence = min(max((matched - _NO_MATCH) / (_FULL_MATCH - _NO_MATCH), 0), 1)
        if not confidence > 0:
            return Match(placement[0], 0.0)
        placement, sharp = self._refine_finely(placement)
        if (
            sharp < _SHARP
            and self.template.shears
            and self.distinctive == self.template.distinctive
        ):
            placement, sharp = max(
                (placement, sharp), self._refit_without_shadows(placement), key=lambda x: x[1]
            )
        return Match(placement[0], confidence * (1 if is_clear and sharp >= _SHARP else _AMBIGUOUS))

    def _refine_finely(self, placement: Tensor) -> tuple[Tensor, float]:
        """Refine to the finest level, and also return the share of edges that match sharp ones."""
        similarity = torch.ones(1)
        for level in range(self.template.distinctive, self.finest - 1, -1):
            steps = 8 if level == self.finest else 3
            patches = self.template.strict[level]
            placement, similarity = refined(patches, *self._frame(level), placement, steps, 4)
        return placement, float((similarity > 0.6).float().mean())

    def _refit_without_shadows(self, placement: Tensor) -> tuple[Tensor, float]:
        """Retry with each side pulled in, as a dark part can be stretched over its shadow."""
        angles = torch.arange(12).to(placement) * (math.tau / 12)
        sides = torch.stack([angles.cos(), angles.sin()], 1).repeat(3, 1)
        pulls = placement.new_tensor([0.025, 0.05, 0.08]).repeat_interleave(12)[:, None] * sides
        stretches = torch.eye(2).to(placement) - pulls[:, :, None] * sides[:, None]
        starts = multiply(placement, affine(stretches, -0.75 * pulls))
        patches = self.template.strict[self.distinctive]
        starts, similarity = refined(patches, *self._frame(self.distinctive), starts, 4, 2)
        return self._refine_finely(starts[score_of(similarity).argmax()][None])

    def _resolve_near_symmetry(self, placement: Tensor) -> tuple[Tensor, bool]:
        """Choose among the near symmetries, and also return whether the choice is unambiguous."""
        moves, exact, _, distinctive = self.template.near_symmetries
        rotations = rotation_degrees(moves[:, :2, :2]).abs()
        is_declared = (rotations * self.symmetry / 360 + 0.5).frac().sub(0.5).abs() * 360
        is_declared = is_declared < 1.5 * self.symmetry
        is_clear = bool((is_declared | ~exact).all())
        if (exact | is_declared).all() or self.distinctive != self.template.distinctive:
            return placement, is_clear
        options = multiply(placement, moves)
        scores = score_of(correlations(distinctive, *self._frame(self.distinctive), options))
        options, _ = self._refined(self.distinctive, options[scores.topk(2).indices], 2, 2)
        scores = score_of(correlations(distinctive, *self._frame(self.distinctive), options))
        return options[scores.argmax()][None], is_clear and float(scores.max()) > 0.6

    def _reduce_by_symmetry(self, placement: Tensor) -> Tensor:
        back = symmetry_correction(placement[0, :2, :2], self.symmetry)
        return multiply(placement, affine(back, back.new_zeros(2)))

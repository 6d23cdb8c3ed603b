"""From the network's votes on one frame to a part's exact placement, and how sure that is."""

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
_BANDWIDTH = 0.22  # Radii by which votes for one placement may differ.
# Shares of the patches that match, at which the confidence starts to rise and reaches 1.
_HOPELESS, _CERTAIN = 0.45, 0.85
_SHARP = 0.82  # The share of edges that must be sharp too, or some may be a shadow's.
_AMBIGUOUS = 0.75  # The factor of confidence where that fails, or a look-alike may be right.


class Votes(NamedTuple):
    """``(N, 3, 3)`` placements and their ``(N,)`` weights."""

    placements: Tensor
    weights: Tensor

    def away_from(self, placement: Tensor) -> "Votes":
        """Without those for the part that lies there."""
        gaps = (self.placements[:, :2, 2] - placement[:2, 2]).norm(dim=1)
        return self._replace(weights=self.weights * (gaps > 0.3 * placement[:2, :2].norm()))


class Match(NamedTuple):
    placement: Tensor
    confidence: float


def candidates_of(votes: Votes) -> Tensor:
    """The means of the densest clusters, best first."""
    weights, best = votes.weights.topk(min(96, len(votes.weights)))
    placements = votes.placements[best].flatten(1)
    # Then a distance is about the typical displacement of the part's points.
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
    """On one frame's pyramid, for a part that is about ``2 ** octave`` times the reference's."""

    def __init__(
        self, template: Template, pyramid: list[Tensor], octave: int, symmetry: int
    ) -> None:
        self.template, self.octave, self.symmetry = template, octave, symmetry
        self._smoothed = cache(lambda level: smoothed(pyramid[level]))
        self.finest = min(max(0, -octave), template.top)
        self.telling = max(template.telling, self.finest)

    def _frame(self, level: int) -> tuple[Tensor, int]:
        level = max(level + self.octave, 0)
        return self._smoothed(level), 2**level

    def _refined(self, level: int, placements: Tensor, *how: int) -> tuple[Tensor, Tensor]:
        return refined(self.template.rough[level], *self._frame(level), placements, *how)

    def __call__(self, placements: Tensor) -> Match:
        top = self.template.top
        for level in range(top, self.telling - 1, -1):
            steps = 5 if level == top else 3 if level > self.telling else 2
            placements, alike = self._refined(level, placements, steps, 1 if level == top else 2)
            scores, order = score_of(alike).sort(descending=True)
            keep = 1 if level == self.telling else 4 if level == top else 2
            placements = placements[order[:keep][scores[:keep] >= 0.7 * scores[0]]]
        placement, is_clear = self._among_look_alikes(placements)
        placement, alike = self._refined(self.telling, self._least_turned(placement), 3, 2)
        matched = float(((alike - 0.75) / 0.04).sigmoid().mean())
        confidence = min(max((matched - _HOPELESS) / (_CERTAIN - _HOPELESS), 0), 1)
        if not confidence > 0:
            return Match(placement[0], 0.0)
        placement, sharp = self._exactly(placement)
        if sharp < _SHARP and self.template.shears and self.telling == self.template.telling:
            placement, sharp = max(
                (placement, sharp), self._off_shadows(placement), key=lambda x: x[1]
            )
        return Match(placement[0], confidence * (1 if is_clear and sharp >= _SHARP else _AMBIGUOUS))

    def _exactly(self, placement: Tensor) -> tuple[Tensor, float]:
        """The last steps, and the share of the part's edges that then lie on sharp ones."""
        alike = torch.ones(1)
        for level in range(self.template.telling, self.finest - 1, -1):
            steps = 8 if level == self.finest else 3
            patches = self.template.exacting[level]
            placement, alike = refined(patches, *self._frame(level), placement, steps, 4)
        return placement, float((alike > 0.6).float().mean())

    def _off_shadows(self, placement: Tensor) -> tuple[Tensor, float]:
        """A dark part can be stretched over its own shadow. So pull in each side in turn."""
        angles = torch.arange(12).to(placement) * (math.tau / 12)
        sides = torch.stack([angles.cos(), angles.sin()], 1).repeat(3, 1)
        pulls = placement.new_tensor([0.025, 0.05, 0.08]).repeat_interleave(12)[:, None] * sides
        stretches = torch.eye(2).to(placement) - pulls[:, :, None] * sides[:, None]
        starts = multiply(placement, affine(stretches, -0.75 * pulls))
        patches = self.template.exacting[self.telling]
        starts, alike = refined(patches, *self._frame(self.telling), starts, 4, 2)
        return self._exactly(starts[score_of(alike).argmax()][None])

    def _among_look_alikes(self, placement: Tensor) -> tuple[Tensor, bool]:
        """The one that the telling patches favour, and whether they leave no doubt."""
        moves, exact, _, telling = self.template.look_alikes
        turns = rotation_degrees(moves[:, :2, :2]).abs()
        is_declared = (turns * self.symmetry / 360 + 0.5).frac().sub(0.5).abs() * 360
        is_declared = is_declared < 1.5 * self.symmetry
        is_clear = bool((is_declared | ~exact).all())
        if (exact | is_declared).all() or self.telling != self.template.telling:
            return placement, is_clear
        options = multiply(placement, moves)
        scores = score_of(correlations(telling, *self._frame(self.telling), options))
        options, _ = self._refined(self.telling, options[scores.topk(2).indices], 2, 2)
        scores = score_of(correlations(telling, *self._frame(self.telling), options))
        return options[scores.argmax()][None], is_clear and float(scores.max()) > 0.6

    def _least_turned(self, placement: Tensor) -> Tensor:
        back = symmetry_correction(placement[0, :2, :2], self.symmetry)
        return multiply(placement, affine(back, back.new_zeros(2)))

"""Turning a score that only ranks poses into the chance that a pose is right."""

import math
from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor

from affinet.store.architecture import Configured

_MOST_GROUPS, _FEWEST_IMAGES = 12, 15
_CAUTION = 1.28  # Standard errors: the true share is lower one time in ten.
_RANKING = 0.005  # The raw score's part in the result, so that no two scores become one.


def _at_least(share: float, count: float) -> float:
    """The lower end of Wilson's interval."""
    pull = _CAUTION**2 / count
    spread = math.sqrt(pull * share * (1 - share) + pull**2 / 4)
    return max(share + pull / 2 - spread, 0) / (1 + pull)


class Calibration(Configured):
    """A rising map of confidences: straight lines from (0, 0) through some points, then level.

    Args:
        scores: Rising raw confidences, above 0.
        shares: The share of poses that were right at each.

    Example:
        >>> round(Calibration([0.5, 0.9], [0.1, 0.3])(torch.tensor([0.7])).item(), 2)
        0.2
    """

    def __init__(self, scores: Sequence[float], shares: Sequence[float]) -> None:
        super().__init__()
        self.scores, self.shares = list(map(float, scores)), list(map(float, shares))
        if not (
            0 < len(self.scores) == len(self.shares) <= 100
            and all(a < b <= 1 for a, b in pairwise([0, *self.scores]))
            and all(a <= b <= 1 for a, b in pairwise([0, *self.shares]))
        ):
            raise ValueError(
                "scores and shares must be 1 to 100 pairs that rise from 0 to 1, got "
                f"{self.scores[:5]} and {self.shares[:5]}"
            )

    @classmethod
    def measured(cls, scores: Tensor, right: Tensor, images: int) -> "Calibration":
        """From held-out trials, on so many distinct images. It errs low where they are few."""
        groups: list[Tensor] = []
        count = min(max(images // _FEWEST_IMAGES, 1), _MOST_GROUPS)

        def point(group: Tensor) -> tuple[float, float]:
            share = right[group].float().mean().item()
            # An equivariant network answers alike for every pose of an image, so those count once.
            evidence = images * len(group) / len(scores)
            score = max(round(scores[group].median().item(), 5), 1e-5)
            return score, round(_at_least(share, evidence), 4)

        def rises(before: Tensor, after: Tensor) -> bool:
            return all(a < b for a, b in zip(point(before), point(after), strict=True))

        for group in scores.argsort().tensor_split(count):
            while groups and not rises(groups[-1], group):
                group = torch.cat([groups.pop(), group])
            groups.append(group)
        return cls(*zip(*map(point, groups), strict=True))

    def forward(self, confidence: Tensor) -> Tensor:
        xs, ys = (confidence.new_tensor([0, *values]) for values in (self.scores, self.shares))
        ramps = ((confidence[:, None] - xs[:-1]) / (xs[1:] - xs[:-1])).clamp(0, 1)
        return (1 - _RANKING) * (ramps * (ys[1:] - ys[:-1])).sum(1) + _RANKING * confidence

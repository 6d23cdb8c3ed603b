"""Teaching every place on a part to vote for its pose and centre, and to say how well it can."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import adaptive_avg_pool2d, binary_cross_entropy_with_logits

from affinet.geometry.matrices import distances, multiply, rotation
from affinet.parts.canonicalizer import ReferenceCanonicalizer
from affinet.parts.training.scenes import Stage
from affinet.parts.votes import WORKING_RADIUS, without_lighting
from affinet.training.loop import Task

_GOOD = 0.3  # Radii by which a vote may displace the part, and the refinement still bring it in.


class PartTask(Task):
    model: ReferenceCanonicalizer

    def __init__(self, model: ReferenceCanonicalizer, identity: dict[str, Any]) -> None:
        super().__init__()
        self.model, self.examples, self.identity, self.stage = model, 1, identity, Stage(model)
        symmetries = model.finder.symmetries
        moves = model.reference.new_tensor(symmetries.moves[symmetries.coarsely, :2, :2])
        turns = torch.arange(model.symmetry, device=moves.device) * (math.tau / model.symmetry)
        # The network is not asked what it cannot see. The refinement tells those poses apart.
        self.alike = torch.cat([moves, rotation(turns)])

    def _votes(self, count: int) -> tuple[Tensor, Tensor, Tensor]:
        """Each vote's logit, its error in radii, and whether it lies on a copy of the part."""
        scenes, (under, over) = self.stage(count)
        assert self.model.network is not None
        field = self.model.network(without_lighting(scenes))
        side = math.isqrt(field.logits.shape[1])
        lower, upper = (adaptive_avg_pool2d(copy.cover, side).flatten(1) for copy in (under, over))
        on_top = (upper >= lower)[..., None]
        linear = torch.where(on_top[..., None], over.linear[:, None], under.linear[:, None])
        centre = torch.where(on_top, over.centre[:, None], under.centre[:, None])

        left_over = multiply(field.poses, linear)
        gaps = distances(left_over.detach().flatten(2), self.alike.flatten(1))
        miss = (left_over - self.alike[gaps.argmin(2)]).square().sum((2, 3)) / 2
        miss = miss + ((field.centres - centre) / WORKING_RADIUS).square().sum(2)
        return field.logits, (miss + 1e-6).sqrt(), torch.maximum(lower, upper) > 0.05

    def forward(self, indices: Tensor) -> Tensor:
        logits, errors, on_part = self._votes(len(indices))
        worth = (-(errors.detach() / _GOOD).square()).exp() * on_part
        # Under the logarithm, places that can know the pose count for more than those that guess.
        fit = ((errors + _GOOD).log() * on_part).sum() / on_part.sum().clamp_min(1)
        return fit + binary_cross_entropy_with_logits(logits, worth)

    def validate(self) -> dict[str, float]:
        logits, errors, on_part = self._votes(64)
        surest = errors.where(on_part, math.inf).gather(1, logits.argmax(1, keepdim=True))
        return {
            "near": (surest < _GOOD).float().mean().item(),
            "median_miss": surest.median().clamp_max(9).item(),
        }

"""The optional stages after pooling: they rerank poses, reject unknown objects and calibrate."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from affinet.canonical.pooling import Pooled, largest
from affinet.geometry.matrices import det2, entries, matrix2
from affinet.geometry.warp import between, centre_of, warp
from affinet.objects.centring import Centred
from affinet.store.architecture import Configured
from affinet.store.migrations import keep_weights_if_absent


def _nearest_rotation(poses: Tensor) -> Tensor:
    a, b, c, d = entries(poses)
    # The offset keeps the zero pose of a blank image finite.
    cos, sin = a + d + 1e-12, c - b
    return matrix2(cos, -sin, sin, cos) / (cos * cos + sin * sin).sqrt()[..., None, None]


class Judge(Configured):
    """Chooses among a pose network's likeliest poses, by classifying the image in each.

    The candidates rotate with the image, so the choice is invariant for any network. An ordinary
    CNN then sees only aligned images, and learns the details that tell a 6 from a rotated 9.

    The confidence becomes the probability that the view shows the right class of object. It is low
    for an ambiguous 6, and high for a 0 that may be upside down.

    Args:
        network: Maps the centred copy, rotated to a candidate, to ``(B, kinds)`` logits. One
            softmax over all candidates and kinds says which is upright, and what it shows.
        modes: How many of the pooling's poses are candidates.
        half_turns: How many of those are also tried upside down.
        trust: The weight of the pooling's own confidence; with 0 the network decides alone.
    """

    _HALF_TURN_ODDS = 0.02

    def __init__(
        self, network: nn.Module, modes: int = 2, half_turns: int = 1, trust: float = 0.6
    ) -> None:
        super().__init__()
        if modes < 1 or not 0 <= half_turns <= modes:
            raise ValueError(
                f"modes must be 1 or more, and half_turns from 0 to that; got {modes}, {half_turns}"
            )
        self.network, self.modes, self.half_turns, self.trust = network, modes, half_turns, trust

    def read(self, image: Tensor, poses: Tensor, centres: Tensor | None = None) -> Tensor:
        """Return ``(B, K, kinds)`` logits for the image, rotated by ``(B, K, 2, 2)`` poses."""
        size, count = image.shape[-2:], poses.shape[1]
        middle = centre_of(size, image)
        about = middle if centres is None else middle + centres.flatten(0, 1)
        matrix = between(_nearest_rotation(poses).flatten(0, 1), about, middle)
        copies = image[:, None].expand(-1, count, -1, -1, -1).flatten(0, 1)
        rotated = warp(copies, matrix, size, mode="bicubic", antialias=False)
        weight = next(self.network.parameters(), image)
        return self.network(rotated.to(weight.dtype)).to(image.dtype).unflatten(0, (-1, count))

    def forward(self, image: Tensor, modes: list[Pooled], count: int = 1) -> list[Pooled]:
        """Return the best ``count`` candidates. There must be at least that many modes."""
        opposites = [
            Pooled(-mode.pose, mode.centre, mode.confidence * self._HALF_TURN_ODDS)
            for mode in modes[: self.half_turns]
        ]
        poses, centres, prior = (torch.stack(x, 1) for x in zip(*modes, *opposites, strict=True))
        logits = self.read(image.detach(), poses.detach(), centres.detach())
        logits = logits + self.trust * (prior + 1e-4).log()[..., None]
        joint = logits.flatten(1).softmax(1).reshape(logits.shape)
        # Each kind's whole probability goes to the candidate that shows it best.
        shows_best = largest(logits) > 0
        support = torch.where(shows_best, joint.sum(1, keepdim=True), joint).amax(2).clamp(0, 1)

        chosen, left = [], support
        for _ in range(count):
            choice = largest(left)
            pose = (choice[..., None, None] * poses).sum(1)
            chosen.append(
                Pooled(pose, (choice[..., None] * centres).sum(1), (choice * support).sum(1))
            )
            left = left - 2 * choice
        return chosen

    def extra_repr(self) -> str:
        return f"modes={self.modes}, half_turns={self.half_turns}, trust={self.trust}"


class Screen(Configured):
    """Estimates the probability that an image shows a known kind of object.

    A pose network and a judge only choose among poses, so they can be confident about any image. A
    screen is trained against other objects. It multiplies the confidence and changes no pose.

    Args:
        network: Maps the centred copy, with one more channel, to ``(B, 1)`` log odds. That channel
            is constant, and says how much centring stretched the image: once they are whitened, a
            stroke and a square look alike.
    """

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def log_odds(self, centred: Centred) -> Tensor:
        image, linear = centred.image.detach(), centred.linear.detach()
        stretch = (linear.square().sum((1, 2)) / (2 * det2(linear).abs())).log()
        inputs = torch.cat([image, stretch[:, None, None, None].expand_as(image[:, :1])], 1)
        weight = next(self.network.parameters(), image)
        return self.network(inputs.to(weight.dtype))[:, 0].to(image.dtype)

    def forward(self, centred: Centred) -> Tensor:
        return self.log_odds(centred).sigmoid()

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        keep_weights_if_absent(self, state, prefix)
        super()._load_from_state_dict(state, prefix, *rest)


_MOST_GROUPS, _FEWEST_IMAGES = 12, 15
_Z_SCORE = 1.28  # This is in standard errors. The true share is lower one time in ten.
_RANKING = 0.005  # This much of the raw score is mixed in, so that distinct scores stay distinct.


def _wilson_lower_bound(share: float, count: float) -> float:
    """Return the lower end of Wilson's interval."""
    pull = _Z_SCORE**2 / count
    spread = math.sqrt(pull * share * (1 - share) + pull**2 / 4)
    return max(share + pull / 2 - spread, 0) / (1 + pull)


class Calibration(Configured):
    """Maps a raw confidence to the probability that the pose is right.

    The map is increasing and piecewise linear, from (0, 0) through the given points, and is
    constant after the last one.

    Args:
        scores: Increasing raw confidences, above 0.
        shares: The share of poses that were right at each score.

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
        """Fit held-out trials on ``images`` distinct images. It is conservative if few."""
        groups: list[Tensor] = []
        count = min(max(images // _FEWEST_IMAGES, 1), _MOST_GROUPS)

        def point(group: Tensor) -> tuple[float, float]:
            share = right[group].float().mean().item()
            # An equivariant network gives the same answer for all poses of an image, so they count
            # once.
            evidence = images * len(group) / len(scores)
            score = max(round(scores[group].median().item(), 5), 1e-5)
            return score, round(_wilson_lower_bound(share, evidence), 4)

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

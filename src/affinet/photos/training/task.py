"""Fitting the head to features that were gathered once, and trying it on held-out photos."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from affinet._progress import counting
from affinet.data.source import ImageSource
from affinet.photos.backbone import central_square, turned
from affinet.photos.canonicalizer import PhotoCanonicalizer
from affinet.photos.head import TurnHead, peaks_of
from affinet.photos.training.examples import Examples
from affinet.training.loop import Task

_DROPOUT = 0.3
_NO_UP = 0.03  # The share of photos that are taken to show nothing of their turn.
_HEAD_DEGREES, _EDGE_DEGREES = 4.0, 0.75  # How near each is asked to come.
_TRUSTS = torch.logspace(-1, 0.5, 61)


def _about(angles: Tensor, degrees: float) -> Tensor:
    gaps = (torch.arange(360).to(angles) - angles[:, None] + 180) % 360 - 180
    return (-((gaps / degrees) ** 2) / 2).softmax(1)


def _surprise(scores: Tensor, target: Tensor) -> Tensor:
    """Bounded, so that a few photos with a misleading up cannot steer the rest."""
    return -((scores.softmax(-1) * target).sum(-1) + _NO_UP / scores.shape[-1]).log().mean(-1)


def _loss(scores: Tensor, target: Tensor) -> Tensor:
    return (_surprise(scores, target) + torch.nn.functional.cross_entropy(scores, target)) / 2


def _upright(frames: Tensor) -> tuple[Tensor, Tensor]:
    quarters = frames[..., ::90]
    return quarters, torch.eye(4).to(frames)[0].expand_as(quarters)


class HeadTask(Task):
    model: TurnHead

    def __init__(self, model: TurnHead, gathered: Examples, identity: dict[str, Any]) -> None:
        super().__init__()
        self.model, self.gathered, self.identity = model, gathered, identity
        self.examples = len(gathered.angles)
        model.standardise_on(torch.cat([gathered.discs[:2000], gathered.frames[:2000]]).float())

    def forward(self, indices: Tensor) -> Tensor:
        discs, edges, angles, frames = (x[indices].float() for x in self.gathered)
        # Apart: the head soon knows its training photos by heart, and would leave edges nothing.
        return (
            _loss(self.model(discs, _DROPOUT), _about(angles, _HEAD_DEGREES))
            + _loss(*_upright(self.model(frames, _DROPOUT)))
            + _surprise(self.model.edges(edges), _about(angles, _EDGE_DEGREES))
        )

    def validate(self) -> dict[str, float]:
        return {}


class HeldOut(NamedTuple):
    """The scores of held-out photos: turned by ``angles`` and seen as discs, and upright."""

    angles: Tensor
    discs: Tensor
    edges: Tensor
    frames: Tensor

    def trust(self) -> Tensor:
        """The factors that suit these best. A few photos cannot move them far from 1."""
        factors, target = _TRUSTS[:, None, None], _about(self.angles, 2 * _HEAD_DEGREES)
        losses = torch.stack(
            [
                _surprise(factors * self.discs + self.edges, target),
                _surprise(*_upright(factors * self.frames)),
            ]
        )
        return _TRUSTS[(len(self.angles) * losses + 2 * _TRUSTS.log() ** 2).argmin(1)]

    def scores(self, trust: Tensor) -> dict[str, float]:
        found = [peaks_of(one, 1)[0].angle for one in trust[0] * self.discs + self.edges]
        errors = ((torch.tensor(found) - self.angles + 180) % 360 - 180).abs()
        return {
            "within_15_degrees": (errors <= 15).float().mean().item(),
            "median_degrees": errors.median().item(),
            "quarter_turns_right": (self.frames[:, ::90].argmax(1) == 0).float().mean().item(),
        }


@torch.no_grad()
def try_out(
    canon: PhotoCanonicalizer, source: ImageSource, indices: list[int], quiet: bool
) -> HeldOut:
    side, rows, device = canon.backbone.side, [], canon.network.weight.device
    with counting("Trying held-out photos", len(indices), quiet) as advance:
        for index in indices:
            if (image := source.read(index)) is not None:
                angle = torch.tensor(index * 360 / math.e % 360)  # Spread evenly, with no seed.
                square = central_square(image := image[None].to(device), 1, 2 * side)
                discs = canon.disc_scores(turned(square, angle[None].to(device), 2 * side))
                rows.append((angle, *discs, canon.frame_scores(image)))
            advance(1)
    if not rows:
        raise ValueError(f"no held-out photo can be read: {next(iter(source.broken.values()))}")
    return HeldOut(*map(torch.stack, zip(*rows, strict=True)))

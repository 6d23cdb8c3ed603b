"""The last step of a canonicalizer: from many votes to one pose, or to the best few."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from affinet.geometry.matrices import adjugate2, det2, eye_like, multiply
from affinet.models.pose_field import PoseField
from affinet.store.architecture import Configured


class Pooled(NamedTuple):
    """One pose for each image. A pooling step, called as ``step(field, count)``, returns a list.

    Attributes:
        pose: ``(B, 2, 2)``, not yet moved into the group.
        centre: ``(B, 2)``, in pixels from the middle of the network's input.
        confidence: ``(B,)`` in [0, 1], invariant.
    """

    pose: Tensor
    centre: Tensor
    confidence: Tensor


def _distance(poses: Tensor, reference: Tensor) -> Tensor:
    """``|P R^-1 - I|^2``, which no warp of the image changes. Large where ``R`` is singular."""
    det = det2(reference)
    scaled = multiply(poses, adjugate2(reference))
    return (scaled - det[..., None, None] * eye_like(scaled)).square().sum((-2, -1)) / (
        det.square().clamp_min(1e-16)
    )


def _blend(field: PoseField, weights: Tensor) -> tuple[Tensor, Tensor]:
    pose = (weights[..., None, None] * field.poses).sum(1)
    if field.centres is None:
        return pose, torch.zeros_like(pose[:, 0])
    return pose, (weights[..., None] * field.centres).sum(1)


def largest(scores: Tensor) -> Tensor:
    """1 at the maximum along axis 1, and 0 elsewhere."""
    places = torch.arange(scores.shape[1], device=scores.device)[:, *[None] * (scores.ndim - 2)]
    return (places == scores.argmax(1, keepdim=True)).to(scores.dtype)


class ModePooling(Configured):
    """Take the pose with most weight near it, and average its neighbours.

    A mean over all votes would fall between "a 6" and "a rotated 9". The weight within the mode is
    the confidence.

    Args:
        bandwidth: Votes count by ``exp(-|P Q^-1 - I|^2 / bandwidth)``.
    """

    _SHIFTS = 3

    def __init__(self, bandwidth: float = 0.5) -> None:
        super().__init__()
        self.bandwidth = bandwidth

    def _nearness(self, poses: Tensor, reference: Tensor) -> Tensor:
        return torch.exp(-(_distance(poses, reference) / self.bandwidth).clamp_max(40))

    def forward(self, field: PoseField, count: int = 1) -> list[Pooled]:
        poses = field.poses
        logits = torch.zeros_like(poses[..., 0, 0]) if field.logits is None else field.logits
        weights = logits.softmax(1)
        pairs = self._nearness(poses.detach()[:, None], poses.detach()[:, :, None])
        modes = []
        for _ in range(count):
            pose, centre = _blend(field, largest((pairs * weights[:, None]).sum(2)))
            # Climbing to the top makes the result independent of which of two close votes led.
            for _ in range(self._SHIFTS):
                nearness = self._nearness(poses, pose[:, None])
                share = (weights * nearness).sum(1)
                pose, centre = _blend(field, weights * nearness / share[:, None].clamp_min(1e-18))
            modes.append(Pooled(pose, centre, share.clamp(0, 1)))
            weights = weights * (1 - nearness.pow(0.25))
        return modes


class DetPooling(Configured):
    """Take the vote of largest ``|det|`` (Li et al., ICLR 2025).

    A warp scales all determinants alike, so the same point wins. A symmetric image has tied
    winners, and then a small change of input can change the choice. In training, gradients also
    reach the other votes, through ``softmax(sharpness * |det|)``. The confidence is 1 when all
    large votes agree, and 1/5 for two opposite ones.
    """

    def __init__(self, sharpness: float = 10.0) -> None:
        super().__init__()
        self.sharpness = sharpness

    def forward(self, field: PoseField, count: int = 1) -> list[Pooled]:
        areas = det2(field.poses).abs()
        # A power of the areas is invariant once normalised; their softmax is not.
        weights = (areas / areas.amax(1, keepdim=True).clamp_min(1e-18)).square()
        weights = weights / weights.sum(1, keepdim=True).clamp_min(1)
        winners = []
        for _ in range(count):
            choice = largest(areas)
            if self.training:
                soft = (self.sharpness * areas).softmax(1)
                choice = choice + (soft - soft.detach())
            pose, centre = _blend(field, choice)
            distance = _distance(field.poses, pose[:, None])
            winners.append(Pooled(pose, centre, 1 / (1 + (weights * distance).sum(1))))
            areas = areas * (distance > 1)
        return winners


def votes_of(network: nn.Module, inputs: Tensor) -> PoseField:
    """Run a pose network in its own dtype, and return its votes in that of the inputs."""
    field = network(inputs.to(next(network.parameters(), inputs).dtype))
    if not isinstance(field, PoseField):
        raise TypeError(f"a pose network must return a PoseField, got {type(field).__name__}")
    return PoseField._make(None if x is None else x.to(inputs.dtype) for x in field)

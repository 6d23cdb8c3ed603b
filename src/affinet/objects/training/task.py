"""Teaching a canonicalizer from upright images, with no labels."""

from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from affinet.geometry.matrices import apply, det2, eye_like, multiply
from affinet.geometry.poses import reduce_by_symmetry, rotation_degrees
from affinet.geometry.warp import centre_of
from affinet.models.pose_field import PoseField
from affinet.objects.canonicalizer import Canonicalizer
from affinet.objects.training.examples import pose_images
from affinet.training.loop import Task
from affinet.training.losses import mixture_loss

NEAR = 15  # Degrees within which a pose counts as right.


class HeldOut(NamedTuple):
    """Trials: the ``(N, 2, 2)`` warps, what straightening left of them, and its confidence."""

    warps: Tensor
    left_over: Tensor
    confidence: Tensor


def are_near(left_over: Tensor) -> Tensor:
    return (rotation_degrees(left_over).abs() <= NEAR) & (det2(left_over) > 0)


def scores_of(left_over: Tensor) -> dict[str, float]:
    # Capped, since a pose that is upside down is no worse than one that is sideways.
    errors = torch.linalg.matrix_norm(left_over - eye_like(left_over)).clamp_max(1)
    return {
        "within_15_degrees": are_near(left_over).float().mean().item(),
        "median_degrees": rotation_degrees(left_over).abs().median().item(),
        "pose_error": errors.mean().item(),
    }


class Bank(Protocol):
    """Float images ``(B, C, s, s)`` by their places, as an ``ImageBank`` gives them."""

    def __len__(self) -> int: ...

    def __getitem__(self, places: Tensor) -> Tensor: ...


class PoseTask(Task):
    """Warps each image at random and asks for the warp.

    Args:
        zoom: View pixels for each pixel of the banks' images.
        extent: As :func:`pose_images` takes it; ``distortion`` likewise.
    """

    model: Canonicalizer

    def __init__(
        self,
        model: Canonicalizer,
        training: Bank,
        validation: Bank,
        zoom: float,
        extent: float | None,
        distortion: float,
        identity: dict[str, Any],
    ) -> None:
        super().__init__()
        self.model, self.examples = model, len(training)
        self.identity = {**identity, "distortion": distortion}
        self.training_bank, self.validation_bank, self.zoom = training, validation, zoom
        self.extent, self.distortion = extent, distortion

    def forward(self, indices: Tensor) -> Tensor:
        model = self.model
        upright = self.training_bank[indices]
        posed = pose_images(
            upright, model.ranges, model.group, extent=self.extent, distortion=self.distortion
        )
        centred, field = model.vote(posed.images)
        truth = multiply(centred.linear, posed.linear) * (centred.unit * centred.resize / self.zoom)
        middle = centre_of(posed.images.shape[-2:], upright) + posed.shift
        centre = apply(centred.linear, middle - centred.centre)
        return self.loss(field, truth, centre, radius=centred.image.shape[-1] / 4)

    def loss(self, field: PoseField, truth: Tensor, centre: Tensor, radius: float) -> Tensor:
        return mixture_loss(field, truth, centre, radius, self.model.symmetry)

    def held_out(self, least: int = 256) -> HeldOut:
        """A few images are each shown in several poses, up to ``least``, to steady the scores."""
        model, bank = self.model, self.validation_bank
        places = torch.arange(max(len(bank), min(8 * len(bank), least))) % len(bank)
        parts = []
        for batch in places.split(128):
            posed = pose_images(bank[batch], model.ranges, model.group, extent=self.extent)
            found = model.estimate(posed.images)
            left_over = multiply(found.matrix[:, :2, :2], posed.linear) / self.zoom
            parts.append(
                (posed.linear, reduce_by_symmetry(left_over, model.symmetry), found.confidence)
            )
        return HeldOut(*map(torch.cat, zip(*parts, strict=True)))

    def validate(self) -> dict[str, float]:
        return scores_of(self.held_out().left_over)

"""The canonicalizer: find each image's pose, and undo it."""

import os
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from affinet.canonical.centring import Centred
from affinet.canonical.inputs import Size, as_float_images
from affinet.canonical.judge import Judge
from affinet.canonical.limits import Limits
from affinet.canonical.pooling import ModePooling, Pooled
from affinet.canonical.view import View
from affinet.geometry.groups import Group, as_group
from affinet.geometry.matrices import apply, det2, eye_like, inverse2, multiply
from affinet.geometry.poses import PoseRanges, turn_of
from affinet.geometry.transform import Transform
from affinet.geometry.warp import as_size, between, centre_of, warp
from affinet.models.pose_field import PoseField
from affinet.store.architecture import save_model


class Estimate(NamedTuple):
    """A pose that has not been applied. Fields that :class:`View` has too mean the same.

    Attributes:
        matrix: ``(B, 3, 3)``, from input pixels to those of a view of ``size``.
        fill: ``(B, C)``, the background's colour.
    """

    matrix: Tensor
    size: tuple[int, int]
    angle: Tensor
    confidence: Tensor
    valid: Tensor
    changed: Tensor
    fill: Tensor


def _where(mask: Tensor, chosen: Tensor, other: Tensor) -> Tensor:
    return torch.where(mask[:, None, None], chosen, other)


class Canonicalizer(nn.Module):
    """Straightens images. ``affinet.load`` and ``affinet.fit`` return trained ones.

    The pose is found on a small copy, and applied once to the image itself, anti-aliased.

    Args:
        network: Maps the centred ``(B, c, s, s)`` copy to a :class:`PoseField`.
        centring: Makes that copy: :class:`Whitening`, :class:`CentreCrop`, or your own.
        pooling: Turns votes into a pose: :class:`ModePooling` (the default), :class:`DetPooling`,
            or your own.
        judge: A :class:`Judge`, to choose among the pooling's likeliest poses.
        group: The poses that are corrected. The result never leaves it.
        reflections: Correct mirror images too.
        size: Of the view: a side, or (height, width).
        ranges: The poses that it was trained on, for the record.
        limits: Leave an image alone if its turn, zoom or shear lies beyond these.
        min_confidence: Leave an image alone if the confidence is lower. Like ``limits``, this is
            an attribute that may be set later. An image left alone is only resized to the view.
    """

    def __init__(
        self,
        network: nn.Module,
        centring: nn.Module,
        pooling: nn.Module | None = None,
        *,
        judge: Judge | None = None,
        group: str | Group = "affine",
        reflections: bool = False,
        size: Size = 28,
        ranges: PoseRanges | None = None,
        limits: Limits | None = None,
        min_confidence: float = 0.0,
    ) -> None:
        super().__init__()
        self.network = network
        self.centring = centring
        self.pooling = ModePooling() if pooling is None else pooling
        self.group = as_group(group, reflections)
        if judge is not None and (self.group.reflections or not self.group.rotates):
            raise ValueError(f"a judge compares turns, without mirrors; the group is {self.group}")
        self.judge = judge
        self.size = as_size(size)
        self.ranges = ranges or PoseRanges()
        self.limits = limits
        self.min_confidence = min_confidence
        self.card: dict[str, Any] = {}

    @property
    def config(self) -> dict[str, Any]:
        steps = ("network", "centring", "pooling", "judge")
        settings = ("group", "size", "ranges", "limits", "min_confidence")
        return {name: getattr(self, name) for name in steps + settings}

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a safetensors file that ``affinet.load`` opens."""
        save_model(self, path)

    def forward(self, images: Tensor, size: Size | None = None) -> View:
        """Straighten ``(B, C, H, W)`` images of any size, float in [0, 1] or uint8.

        Another ``size`` shows the same field of view with more or fewer pixels. A blank or
        non-finite image gets the identity, ``valid`` false and confidence 0.
        """
        return self.views(images, 1, size)[0]

    def views(self, images: Tensor, count: int, size: Size | None = None) -> list[View]:
        """The views of the ``count`` likeliest poses, best first, each with its own confidence."""
        if count < 1:
            raise ValueError(f"count must be at least 1, got {count}")
        pixels, estimates = self._estimates(images, count, size)
        dtype = images.dtype if images.is_floating_point() else pixels.dtype
        with torch.autocast(pixels.device.type, enabled=False):
            return [
                View(
                    image=warp(pixels, found.matrix, found.size, fill=found.fill).to(dtype),
                    transform=Transform(found.matrix, as_size(pixels.shape[-2:]), found.size),
                    confidence=found.confidence,
                    valid=found.valid,
                    angle=found.angle,
                    changed=found.changed,
                )
                for found in estimates
            ]

    def estimate(self, images: Tensor, size: Size | None = None) -> Estimate:
        """Find the pose, and resample nothing."""
        return self._estimates(images, 1, size)[1][0]

    def vote(self, images: Tensor) -> tuple[Centred, PoseField]:
        """The steps before pooling, on finite float images. Training takes its loss from these."""
        centred = self.centring(images, self.size)
        weight = next(self.network.parameters(), images)
        if weight.device != images.device:
            raise ValueError(f"the model is on {weight.device}, the images on {images.device}")
        field = self.network(centred.image.to(weight.dtype))
        if not isinstance(field, PoseField):
            raise TypeError(f"a pose network must return a PoseField, got {type(field).__name__}")
        return centred, PoseField._make(None if x is None else x.to(images.dtype) for x in field)

    def _estimates(
        self, images: Tensor, count: int, size: Size | None
    ) -> tuple[Tensor, list[Estimate]]:
        pixels = as_float_images(images)
        size = self.size if size is None else as_size(size)
        finite = (pixels.detach().abs().amax((1, 2, 3)) < torch.inf) & ~(
            pixels.detach().sum((1, 2, 3)).isnan()
        )
        pixels = torch.where(finite[:, None, None, None], pixels, 0.0)
        # Half precision would cost whole pixels, and the network is small.
        with torch.autocast(pixels.device.type, enabled=False):
            centred, field = self.vote(pixels)
            if self.judge is None:
                modes = self.pooling(field, count)
            else:
                candidates = self.pooling(field, max(count, self.judge.modes))
                modes = self.judge(centred.image, candidates, count)
            found = [self._place(mode, centred, pixels.shape[-2:], size) for mode in modes]
        return pixels, found

    def _place(
        self, mode: Pooled, centred: Centred, input_size: torch.Size, size: tuple[int, int]
    ) -> Estimate:
        """Move a pooled vote into the group, and from centred coordinates into pixels."""
        identity = eye_like(mode.pose)
        magnitude = mode.pose.square().sum((1, 2))
        valid = (centred.clarity > 0) & (det2(mode.pose).abs() > 1e-6 * magnitude + 1e-20)
        vote = multiply(_where(valid, mode.pose, identity), centred.linear) * centred.unit
        valid = valid & (det2(self.group.project(vote.detach())).abs() < torch.inf)
        pose = self.group.project(_where(valid, vote, identity))
        confidence = torch.where(valid, mode.confidence * centred.clarity, 0.0)

        zoom = min(size[0] / self.size[0], size[1] / self.size[1])
        middle = centre_of(size, pose)
        anchor = torch.stack([middle[axis] + zoom * centred.anchor[axis] for axis in (0, 1)])
        centre = centred.centre + apply(inverse2(centred.linear), mode.centre)
        matrix = between(pose * (zoom * centred.resize), centre, anchor)

        changed = valid & (confidence >= self.min_confidence)
        if self.limits is not None:
            changed = changed & self.limits.allow(pose)
        shrink = min(size[0] / input_size[0], size[1] / input_size[1])
        resized = between(identity * shrink, centre_of(input_size, pose), middle)
        matrix = _where(changed, matrix, _where(valid, resized, eye_like(matrix)))
        # The pose turns the content back, clockwise by as much as it was turned the other way.
        return Estimate(matrix, size, turn_of(pose), confidence, valid, changed, centred.fill)

    def extra_repr(self) -> str:
        return f"group={self.group}, size={self.size}"

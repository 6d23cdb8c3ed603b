"""The canonicalizer: find each image's pose, and undo it."""

from typing import Any

import torch
from torch import Tensor, nn

from affinet.canonical.base import BaseCanonicalizer, Proposal
from affinet.canonical.inputs import Size
from affinet.canonical.limits import Limits
from affinet.canonical.pooling import ModePooling, Pooled, largest
from affinet.canonical.reasons import Reason
from affinet.geometry.devices import smaller
from affinet.geometry.groups import Group, as_group
from affinet.geometry.matrices import adjugate2, apply, det2, eye_like, inverse2, multiply
from affinet.geometry.poses import (
    PoseRanges,
    check_symmetry,
    reduce_by_symmetry,
    rotation_degrees,
    symmetry_correction,
)
from affinet.geometry.warp import as_size, between, centre_of
from affinet.models.pose_field import PoseField
from affinet.objects.centring import CentreCrop, Centred
from affinet.objects.verification import Calibration, Judge, Screen
from affinet.store.architecture import without_defaults

_MOST_ZOOM = 1000.0  # Of a vote, on an image that centring has brought near the right size.
# The least confidence for a file, chosen on validation digits by benchmarks/file_confidence.py.
_FILE_CONFIDENCE, _LOWEST_FILE_CONFIDENCE = 0.5, 0.2


def _where(mask: Tensor, chosen: Tensor, other: Tensor) -> Tensor:
    return torch.where(mask[:, None, None], chosen, other)


def _folded(field: PoseField, symmetry: int) -> PoseField:
    """Each vote as whichever of its equals is nearest to the strongest vote."""
    strengths = det2(field.poses).abs() if field.logits is None else field.logits
    strongest = (largest(strengths)[..., None, None] * field.poses).sum(1, keepdim=True).detach()
    relative = multiply(
        field.poses.detach(), adjugate2(strongest) * det2(strongest)[..., None, None].sign()
    )
    return field._replace(poses=multiply(symmetry_correction(relative, symmetry), field.poses))


class Canonicalizer(BaseCanonicalizer):
    """Straightens images. ``affinet.load`` and ``affinet.fit`` return trained ones.

    The pose is found on a small copy, and applied once to the image itself, anti-aliased.
    A canonicalizer of any other family is an instance of this class too.

    Args:
        network: Maps the centred ``(B, c, s, s)`` copy to a :class:`PoseField`.
        centring: Makes that copy: :class:`Whitening`, :class:`CentreCrop`, or your own.
        pooling: Turns votes into a pose: :class:`ModePooling` (the default), :class:`DetPooling`,
            or your own.
        judge: A :class:`Judge`, to choose among the pooling's likeliest poses.
        screen: A :class:`Screen`, to lower the confidence for objects of another kind.
        group: The poses that are corrected. The result never leaves it.
        reflections: Correct mirror images too.
        size: Of the view: a side, or (height, width).
        ranges: The poses that it was trained on, for the record.
        limits: Leave an image alone if its turn, zoom or shear lies beyond these.
        min_confidence: Leave an image alone if the confidence is lower. Like ``limits``, this is
            an attribute that may be set later. An image left alone is only resized to the view.
        calibration: Makes the confidence a probability; ``affinet.fit`` measures one. Set it to
            ``None`` if you change the pooling or add a judge.
        symmetry: So many turns leave an upright object the same. Votes are pooled modulo those,
            and the smallest turn is returned.
    """

    def __init__(
        self,
        network: nn.Module,
        centring: nn.Module,
        pooling: nn.Module | None = None,
        *,
        judge: Judge | None = None,
        screen: Screen | None = None,
        group: str | Group = "affine",
        reflections: bool = False,
        size: Size = 28,
        ranges: PoseRanges | None = None,
        limits: Limits | None = None,
        min_confidence: float = 0.0,
        calibration: Calibration | None = None,
        symmetry: int = 1,
    ) -> None:
        super().__init__(network, limits, min_confidence)
        self.centring = centring
        self.pooling = ModePooling() if pooling is None else pooling
        self.group = as_group(group, reflections)
        if judge is not None and (self.group.reflections or not self.group.rotates):
            raise ValueError(f"a judge compares turns, without mirrors; the group is {self.group}")
        self.judge, self.screen, self.calibration = judge, screen, calibration
        self.size = as_size(size)
        self.ranges, self.symmetry = ranges or PoseRanges(), check_symmetry(symmetry, self.group)

    @property
    def config(self) -> dict[str, Any]:
        return without_defaults(super().config, symmetry=1)

    @classmethod
    def __subclasshook__(cls, other: type) -> Any:
        return BaseCanonicalizer in other.__mro__ if cls is Canonicalizer else NotImplemented

    @property
    def crops(self) -> bool:
        return isinstance(self.centring, CentreCrop)

    def file_defaults(self) -> dict[str, Any]:
        """While ``min_confidence`` is 0, a file needs half of the highest possible confidence.

        A calibration on few images is cautious, so its highest confidence can be far below 1.
        """
        highest = 1.0 if self.calibration is None else self.calibration.shares[-1]
        least = max(_FILE_CONFIDENCE * highest, _LOWEST_FILE_CONFIDENCE)
        return {"min_confidence": self.min_confidence or least}

    def vote(self, images: Tensor) -> tuple[Centred, PoseField]:
        """The steps before pooling, on finite float images. Training takes its loss from these."""
        centred = self.centring(images, self.size)
        return centred, self._votes(centred.image.to(images.dtype))

    def propose(self, images: Tensor, count: int) -> list[Proposal]:
        centred, field = self.vote(images)
        field = _folded(field, self.symmetry) if self.symmetry > 1 else field
        if self.judge is None:
            modes = self.pooling(field, count)
        else:
            candidates = self.pooling(field, max(count, self.judge.modes))
            modes = self.judge(centred.image, candidates, count)
        if self.screen is not None:
            known = self.screen(centred)
            modes = [mode._replace(confidence=mode.confidence * known) for mode in modes]
        return [self._in_pixels(mode, centred) for mode in modes]

    def _in_pixels(self, mode: Pooled, centred: Centred) -> Proposal:
        """Move a pooled vote into the group, and from centred coordinates into pixels."""
        identity = eye_like(mode.pose)
        area, blank = det2(mode.pose).abs(), ~(centred.clarity > 0)
        valid = ~blank & (area > 1e-6 * mode.pose.square().sum((1, 2)) + 1e-20)
        valid = valid & ((mode.centre.abs().sum(1) + mode.confidence.abs()) < torch.inf)
        if self.group.scales:
            valid = valid & (area > _MOST_ZOOM**-2) & (area < _MOST_ZOOM**2)
        vote = multiply(_where(valid, mode.pose, identity), centred.linear) * centred.unit
        valid = valid & (det2(self.group.project(vote.detach())).abs() < torch.inf)
        pose = reduce_by_symmetry(self.group.project(_where(valid, vote, identity)), self.symmetry)
        confidence = torch.where(valid, mode.confidence * centred.clarity, 0.0)
        if self.calibration is not None:
            confidence = self.calibration(confidence)
        offset = torch.where(valid[:, None], mode.centre, 0.0)
        centre = centred.centre + apply(inverse2(centred.linear), offset)
        reasons = {Reason.BLANK: blank, Reason.DEGENERATE: ~valid}
        placing = (centre, centred.anchor, centred.resize)
        # The pose turns the content back, clockwise by as much as it was turned the other way.
        return Proposal(
            pose, rotation_degrees(pose), confidence, valid, centred.fill, reasons, placing
        )

    def frame(
        self, found: Proposal, changed: Tensor, given: torch.Size, size: tuple[int, int] | None
    ) -> tuple[Tensor, tuple[int, int]]:
        pose, (centre, anchor, resize), size = found.pose, found.placing, size or self.size
        zoom = min(size[0] / self.size[0], size[1] / self.size[1])
        middle = centre_of(size, pose)
        target = torch.stack([middle[axis] + zoom * anchor[axis] for axis in (0, 1)])
        matrix = between(pose * (zoom * resize), centre, target)
        shrink = smaller(size[0] / given[0], size[1] / given[1])
        resized = between(eye_like(pose) * shrink, centre_of(given, pose), middle)
        return _where(changed, matrix, _where(found.valid, resized, eye_like(matrix))), size

    def extra_repr(self) -> str:
        return f"group={self.group}, size={self.size}"

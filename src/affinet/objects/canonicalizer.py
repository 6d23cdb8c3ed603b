"""The canonicalizer for one object in each image."""

from typing import Any

import torch
from torch import Tensor, nn

from affinet.canonical.base import BaseCanonicalizer
from affinet.canonical.files import PageImage
from affinet.canonical.inputs import Size
from affinet.canonical.limits import Limits
from affinet.canonical.pooling import ModePooling, Pooled, largest, votes_of
from affinet.canonical.proposal import Proposal, Reason
from affinet.canonical.staging import FullFrameStaging, Staging
from affinet.geometry.canvas import rectangle
from affinet.geometry.groups import Group, as_group
from affinet.geometry.matrices import adjugate2, apply, det2, eye_like, inverse2, multiply
from affinet.geometry.poses import (
    PoseRanges,
    check_symmetry,
    reduce_by_symmetry,
    symmetry_correction,
)
from affinet.geometry.warp import as_size, between, centre_of
from affinet.io.picture import Picture
from affinet.models.pose_field import PoseField
from affinet.objects.centring import CentreCrop, Centred
from affinet.objects.verification import Calibration, Judge, Screen
from affinet.pictures import to_tensor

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
        limits: Leave an image alone if its rotation, scale or shear lies beyond these.
        min_confidence: Leave an image alone if the confidence is lower. Like ``limits``, this is
            an attribute that may be set later. An image left alone is only resized to the view.
        calibration: Makes the confidence a probability; ``affinet.fit`` measures one. Set it to
            ``None`` if you change the pooling or add a judge.
        symmetry: So many rotations leave an upright object the same. Votes are pooled modulo
            those, and the smallest rotation is returned.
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
        super().__init__(
            group=as_group(group, reflections),
            size=as_size(size),
            ranges=ranges,
            limits=limits,
            min_confidence=min_confidence,
        )
        self.network, self.centring = network, centring
        self.pooling = ModePooling() if pooling is None else pooling
        if judge is not None and (self.group.reflections or not self.group.rotates):
            raise ValueError(f"a judge compares rotations, not mirrors; the group is {self.group}")
        self.judge, self.screen, self.calibration = judge, screen, calibration
        self.symmetry = check_symmetry(symmetry, self.group)

    @property
    def crops(self) -> bool:
        """Whether it looks at the middle of a picture, and does not search for the foreground."""
        return isinstance(self.centring, CentreCrop)

    def staging(self, ranges: PoseRanges, mask: bool, seed: int) -> Staging:
        return (FullFrameStaging if self.crops else Staging)(self.group, ranges, mask, seed)

    def read_page(self, page: Picture) -> PageImage:
        """The pixels as they are stored, since the view has no physical size."""
        return PageImage(to_tensor(page))

    def file_defaults(self, canvas: str = "grow", turn_pixels: bool = False) -> dict[str, Any]:
        """While ``min_confidence`` is 0, a file needs half of the highest possible confidence.

        A calibration on few images is cautious, so its highest confidence can be far below 1.
        """
        highest = 1.0 if self.calibration is None else self.calibration.shares[-1]
        least = max(_FILE_CONFIDENCE * highest, _LOWEST_FILE_CONFIDENCE)
        return {"min_confidence": self.min_confidence or least}

    def vote(self, images: Tensor) -> tuple[Centred, PoseField]:
        """The steps before pooling, on finite float images. Training takes its loss from these."""
        centred = self.centring(images, self.size)
        return centred, votes_of(self.network, centred.image.to(images.dtype))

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
        # The region's middle is the origin. The view resizes it, which is no part of the pose.
        anchor = torch.stack([pose.new_full((), offset) for offset in centred.anchor])
        sides = (2 * centre_of(self.size, pose) + 1) / centred.resize
        region = rectangle(torch.zeros_like(sides), sides)
        matrix = between(pose, centre, anchor / centred.resize)
        return Proposal(matrix, confidence, region, reasons, fill=centred.fill)

    def extra_repr(self) -> str:
        return f"group={self.group}, size={self.size}"

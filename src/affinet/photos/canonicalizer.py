"""The canonicalizer that finds the orientation of photos."""

import math
from typing import Any

import torch
from torch import Tensor

from affinet._modes import evaluating
from affinet.canonical.base import BaseCanonicalizer
from affinet.canonical.files import Canvas, PageImage, UprightPage, grow, keep, on_square_pixels
from affinet.canonical.limits import Limits
from affinet.canonical.options import CORRECT, TOLERANCE, Between
from affinet.canonical.proposal import Decision, Proposal, Reason
from affinet.canonical.staging import FullFrameStaging, Staging
from affinet.geometry.canvas import bounds, rectangle
from affinet.geometry.foreground import background_of
from affinet.geometry.matrices import affine, apply, inverse2, rotation
from affinet.geometry.poses import PoseRanges
from affinet.geometry.resampling import resample
from affinet.io.picture import Picture
from affinet.photos.backbone import (
    WIDEST,
    Backbone,
    central_square,
    features_of,
    has_bfloat16,
    turned,
)
from affinet.photos.head import Peak, TurnHead, edge_directions, peaks_of, quarter_peaks, tilt_of

_EDGES = 0.5  # The backbone has seen them too, so they count for half.
_BEYOND_DOUBT = 0.995
# Margins in log odds. On real photos, bfloat16's error has a standard deviation of 0.11. The first
# look needs less, since a closer one seldom overturns it near its threshold.
_FIRST_MARGIN, _CLOSER_MARGIN = 0.3, 0.5
_ENOUGH_PIXELS = 1e6  # Larger files are downsampled to about this many before estimation.
_FLAT = 1 / 255
_NOTHING = Peak(0.0, 0.0, True)


class PhotoCanonicalizer(BaseCanonicalizer):
    """Rotates photos upright. ``affinet.load("photos")`` and ``fit(backbone=...)`` return one.

    The backbone sees the disc in the photo's middle at four quarter turns, and then again at the
    tilt that this suggests. Straight edges sharpen the result. The photo keeps its resolution, on a
    canvas that loses nothing; with ``size=``, it fills that size as a classifier's crop does.
    Gradients reach the images through the resampling, but not the head.

    Args:
        backbone: A :class:`Backbone`.
        network: A :class:`TurnHead` for its features.
        correct: ``all``; ``skew``, the part of the rotation within 45 degrees; or
            ``quarter-turns``, which looks at the whole frame of a photo that lies on one side. For
            ``affinet.straighten``, ``all`` means quarter turns unless its own options say more.
        tolerance: A photo within this many degrees of a quarter turn is rotated by exactly that.
            Unless it is 0, it widens where the photo shows its tilt less clearly.
        limits: As for :class:`Canonicalizer`, and so is ``min_confidence``.
        file_confidence: What ``affinet.straighten`` asks for while ``min_confidence`` is 0. So a
            model behind it gets the best guess, and a file in doubt is left alone.
    """

    OPTIONS = BaseCanonicalizer.OPTIONS | {
        "tolerance": TOLERANCE,
        "correct": CORRECT,
        "file_confidence": Between(0, 1),
    }
    network: TurnHead

    def __init__(
        self,
        backbone: Backbone,
        network: TurnHead,
        *,
        correct: str = "all",
        tolerance: float = 2.0,
        limits: Limits | None = None,
        min_confidence: float = 0.0,
        file_confidence: float = 0.88,
    ) -> None:
        ranges = PoseRanges(scale=(1.0, 1.0), shear=0.0)
        super().__init__(
            group="rotation", ranges=ranges, limits=limits, min_confidence=min_confidence
        )
        self.network, self.backbone = network, backbone
        self.correct, self.tolerance, self.file_confidence = correct, tolerance, file_confidence

    def file_defaults(self, canvas: str = "grow", turn_pixels: bool = False) -> dict[str, Any]:
        """A file gets only quarter turns, by its orientation tag, and is left alone if in doubt."""
        # A canvas makes a difference only to a tilted photo.
        any_angle = turn_pixels or canvas != "grow" or self.correct != "all"
        return {
            "min_confidence": self.min_confidence or self.file_confidence,
            "correct": self.correct if any_angle else "quarter-turns",
            "turn_pixels": turn_pixels,
        }

    def read_page(self, page: Picture) -> PageImage:
        return on_square_pixels(page, _ENOUGH_PIXELS)

    def canvases(self) -> dict[str, Canvas]:
        return {"grow": grow, "keep": keep, "crop": _without_added_corners}

    def wrapper_defaults(self, output: str) -> dict[str, Any]:
        """A view of a given size cuts off content, which a map of the input would then lack."""
        return {"whole": output == "equivariant"}

    def staging(self, ranges: PoseRanges, mask: bool, seed: int) -> Staging:
        return FullFrameStaging(self.group, ranges, mask, seed)

    def resample(
        self, images: Tensor, matrix: Tensor, size: tuple[int, int], fill: Tensor
    ) -> Tensor:
        """Bicubic, and lossless for quarter turns."""
        return resample(images, matrix, size, fill, sharp=True)

    def propose(self, images: Tensor, count: int) -> list[Proposal]:
        if torch.compiler.is_exporting() or torch.jit.is_tracing():
            raise ValueError(
                "a PhotoCanonicalizer cannot be exported or traced: its second look, and the size "
                "of its view, depend on the image"
            )
        with evaluating(self):
            found = [self._peaks(image[None], count) for image in images.detach()]
        fill = background_of(images.detach()[..., :: _step(images), :: _step(images)])
        return [self._proposal([peaks[rank] for peaks in found], fill) for rank in range(count)]

    def visible_region(
        self, decision: Decision, given: tuple[int, int], size: tuple[int, int] | None
    ) -> Tensor:
        """With a ``size``, the largest crop of that shape that the nearest quarter turn fills."""
        matrix, whole = decision.matrix, super().visible_region(decision, given, size)
        if size is None:
            return whole
        sides, shape = matrix.new_tensor(given[::-1]), matrix.new_tensor(size[::-1])
        sideways = matrix[:, 0, 1].abs() > matrix[:, 0, 0].abs()
        zoom = (shape / torch.where(sideways[:, None], sides.flip(0), sides)).amax(1, keepdim=True)
        return rectangle(bounds(whole)[0], shape / zoom)

    def disc_scores(self, square: Tensor) -> tuple[Tensor, Tensor]:
        """Of one ``(1, 3, s, s)`` square, for 360 degrees: the head's, before trust, and edges'."""
        side, head = self.backbone.side, self.network

        def look(picture: Tensor) -> Tensor:
            return head(features_of(self.backbone, picture, round=True))[0]

        picture = turned(square, square.new_zeros(1), side)
        first = look(picture)
        edges = _EDGES * head.edges(edge_directions(picture))[0]
        tilt = tilt_of((first + edges).cpu())
        # The backbone knows untilted pictures best. Mirroring makes the second look differ at 0.
        second = look(turned(square, square.new_tensor([-tilt]), side).flip(-1))
        return (first + _mirrored(second).roll(tilt)).cpu() / 2, edges.cpu()

    def frame_scores(self, image: Tensor, small: Tensor | None = None) -> Tensor:
        """The head's for one image, before trust. Only those of quarter turns mean anything.

        Args:
            small: Its frame at the backbone's size, if that is at hand.
        """
        small = central_square(image, WIDEST, self.backbone.side) if small is None else small
        first = self._frame_look(small, _BEYOND_DOUBT, _FIRST_MARGIN)
        if first[::90].softmax(0).max() > _BEYOND_DOUBT:
            return first
        # Alone, the closer look is right more often than when the first is averaged in.
        closer = central_square(image, WIDEST, self.backbone.closer_side(image.device))
        trust = float(self.network.trust[1])
        scores = self._frame_look(closer.flip(-1), self.min_confidence, _CLOSER_MARGIN, trust)
        return _mirrored(scores)

    def _frame_look(
        self, frame: Tensor, threshold: float, margin: float, trust: float = 1.0
    ) -> Tensor:
        """In bfloat16, unless rounding could carry the confidence across the threshold."""

        def look(rough: bool) -> Tensor:
            return self.network(features_of(self.backbone, frame, round=False, rough=rough))[0]

        # Under a lower threshold the best guess counts too, and any near tie could change that.
        if threshold > 0.5 and frame.is_cpu and has_bfloat16():
            scores = look(rough=True)
            lead = (trust * scores[::90]).softmax(0).max().logit() - torch.tensor(threshold).logit()
            if lead.abs() > trust * margin:
                return scores
        return look(rough=False).cpu()

    def _peaks(self, image: Tensor, count: int) -> list[Peak]:
        side, whole = self.backbone.side, self.correct == "quarter-turns"
        small = central_square(image, WIDEST, side) if whole else central_square(image, 1, 2 * side)
        if (small.amax((2, 3)) - small.amin((2, 3))).max() < _FLAT:
            return [_NOTHING] * count
        for_discs, for_frames = self.network.trust.tolist()
        if whole:
            return quarter_peaks(for_frames * self.frame_scores(image, small), count)
        scores, edges = self.disc_scores(small)
        return peaks_of(for_discs * scores + edges, count, 90 if self.correct == "skew" else 360)

    def _turn(self, peak: Peak) -> float:
        """The part of the angle that is to be corrected."""
        tilt = math.remainder(peak.angle, 90)
        level = abs(tilt) <= self.tolerance or (peak.may_be_level and self.tolerance > 0)
        quarters = 0 if self.correct == "skew" else round((peak.angle - tilt) / 90)
        return 90 * quarters + (0 if level else tilt)

    def _proposal(self, peaks: list[Peak], fill: Tensor) -> Proposal:
        turns = torch.tensor([self._turn(peak) for peak in peaks], dtype=torch.float64)
        pose = rotation(turns.deg2rad())
        pose = torch.where((turns % 90 == 0)[:, None, None], pose.round(), pose)
        angle, confidence = (fill.new_tensor([peak[i] for peak in peaks]) for i in (0, 1))
        blank = fill.new_tensor([peak is _NOTHING for peak in peaks], dtype=torch.bool)
        reasons = {Reason.BLANK: blank, Reason.STRAIGHT: (turns == 0).to(fill.device)}
        matrix = affine(pose, pose.new_zeros(len(pose), 2))
        return Proposal(matrix, confidence, None, reasons, angle, fill)

    def extra_repr(self) -> str:
        return f"correct={self.correct!r}, tolerance={self.tolerance}"


def _without_added_corners(page: UprightPage) -> Tensor | None:
    """The largest upright rectangle of the photo's own shape that lies inside the rotated photo."""
    if not page.decision.changed:
        return None
    linear, shape = page.matrix[:2, :2], page.sides
    if torch.allclose(linear, linear.round(), rtol=0, atol=1e-9):
        return page.centred(shape)
    # Resampling blends the fill into the outer two pixels.
    inner = (linear.new_tensor(page.size[::-1]) - 4).clamp_min(0)
    zoom = (inner / apply(inverse2(linear).abs(), shape)).min()
    return page.centred((shape * zoom).floor().clamp_min(1))


def _mirrored(scores: Tensor) -> Tensor:
    return scores.flip(0).roll(1)


def _step(images: Tensor) -> int:
    """Between the pixels that are read for the background's colour."""
    return max(images.shape[-2:]) // 512 + 1

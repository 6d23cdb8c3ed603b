"""The canonicalizer that knows which way is up in photos."""

import math
from typing import Any

import torch
from torch import Tensor

from affinet._modes import evaluating
from affinet.canonical.base import BaseCanonicalizer, Proposal
from affinet.canonical.framing import check_correct, check_tolerance, filling, losing_nothing
from affinet.canonical.limits import Limits
from affinet.canonical.reasons import Reason
from affinet.geometry.foreground import background_of
from affinet.geometry.groups import as_group
from affinet.geometry.matrices import eye_like, rotation
from affinet.geometry.poses import PoseRanges
from affinet.photos.backbone import WIDEST, Backbone, central_square, features_of, turned
from affinet.photos.head import Peak, TurnHead, edge_directions, peaks_of, quarter_peaks, tilt_of

_EDGES = 0.5  # The backbone has seen them too, so they count for half.
_BEYOND_DOUBT = 0.995
_FLAT = 1 / 255
_NOTHING = Peak(0.0, 0.0, True)


class PhotoCanonicalizer(BaseCanonicalizer):
    """Turns photos upright. ``affinet.load("photos")`` and ``fit(backbone=...)`` return one.

    The backbone sees the disc in the photo's middle at four quarter turns, and then again at the
    tilt that this suggests. Straight edges sharpen the result. The photo keeps its resolution, on a
    canvas that loses nothing; with ``size=``, it fills that size as a classifier's crop does.
    Gradients reach the images through the resampling, but not the head.

    Args:
        backbone: A :class:`Backbone`.
        network: A :class:`TurnHead` for its features.
        correct: ``all``; ``skew``, the part of the turn within 45 degrees; or ``quarter-turns``,
            for photos that lie on one of their sides, whose whole frame is then looked at. For
            ``affinet.straighten``, ``all`` means quarter turns unless its own options say more.
        tolerance: A photo within this many degrees of a quarter turn is turned by exactly that.
            Unless it is 0, it widens where the photo shows its tilt less clearly.
        limits: As for :class:`Canonicalizer`, and so is ``min_confidence``.
        file_confidence: What ``affinet.straighten`` asks for while ``min_confidence`` is 0. So a
            model behind it gets the best guess, and a file in doubt is left alone.
    """

    SETTINGS = ("tolerance", "correct", "limits", "min_confidence")
    SHARP = FILLS_ITS_VIEW = True
    ENOUGH_PIXELS = 1e6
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
        super().__init__(network, limits, min_confidence)
        self.backbone, self.file_confidence = backbone, file_confidence
        self.correct, self.tolerance = check_correct(correct), check_tolerance(tolerance)
        self.group, self.size = as_group("rotation"), None
        self.ranges = PoseRanges(scale=(1.0, 1.0), shear=0.0)

    @property
    def crops(self) -> bool:
        return True

    def file_defaults(self) -> dict[str, Any]:
        """A file gets only quarter turns, by its orientation tag, and is left alone if in doubt."""
        return {
            "min_confidence": self.min_confidence or self.file_confidence,
            "correct": "quarter-turns" if self.correct == "all" else self.correct,
            "turn_pixels": False,
        }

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

    def frame(
        self, found: Proposal, changed: Tensor, given: torch.Size, size: tuple[int, int] | None
    ) -> tuple[Tensor, tuple[int, int]]:
        linear = torch.where(changed.cpu()[:, None, None], found.pose, eye_like(found.pose))
        if size is not None:
            return filling(linear, given, size).to(found.fill), size
        matrix, size = losing_nothing(linear, given, None)
        return matrix.to(found.fill), size

    def disc_scores(self, square: Tensor) -> tuple[Tensor, Tensor]:
        """Of one ``(1, 3, s, s)`` square, for 360 degrees: the head's, before trust, and edges'."""
        side, head = self.backbone.side, self.network

        def look(picture: Tensor) -> Tensor:
            return head(features_of(self.backbone, picture, round=True))[0]

        picture = turned(square, square.new_zeros(1), side)
        first = look(picture)
        edges = _EDGES * head.edges(edge_directions(picture))[0]
        tilt = tilt_of((first + edges).cpu())
        # The backbone knows level pictures best. Mirrored, they are news even if they were level.
        second = look(turned(square, square.new_tensor([-tilt]), side).flip(-1))
        return (first + _mirrored(second).roll(tilt)).cpu() / 2, edges.cpu()

    def frame_scores(self, image: Tensor) -> Tensor:
        """The head's for one image, before trust. Only those of quarter turns mean anything."""

        def look(frame: Tensor) -> Tensor:
            return self.network(features_of(self.backbone, frame, round=False))[0].cpu()

        first = look(central_square(image, WIDEST, self.backbone.side))
        if first[::90].softmax(0).max() > _BEYOND_DOUBT:
            return first
        # Alone, the closer look is right more often than when the first is averaged in.
        closer = central_square(image, WIDEST, self.backbone.closer_side(image.device))
        return _mirrored(look(closer.flip(-1)))

    def _peaks(self, image: Tensor, count: int) -> list[Peak]:
        side, whole = self.backbone.side, check_correct(self.correct) == "quarter-turns"
        small = central_square(image, WIDEST, side) if whole else central_square(image, 1, 2 * side)
        if (small.amax((2, 3)) - small.amin((2, 3))).max() < _FLAT:
            return [_NOTHING] * count
        for_discs, for_frames = self.network.trust.tolist()
        if whole:
            return quarter_peaks(for_frames * self.frame_scores(image), count)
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
        return Proposal(pose, angle, confidence, ~blank, fill, reasons)

    def extra_repr(self) -> str:
        return f"correct={self.correct!r}, tolerance={self.tolerance}"


def _mirrored(scores: Tensor) -> Tensor:
    return scores.flip(0).roll(1)


def _step(images: Tensor) -> int:
    """Between the pixels that are read for the background's colour."""
    return max(images.shape[-2:]) // 512 + 1

"""The canonicalizer for large images, such as pages, that show their pose all over."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from affinet._modes import evaluating
from affinet.canonical.base import BaseCanonicalizer, Proposal
from affinet.canonical.limits import Limits
from affinet.canonical.pages.judge import TileJudge
from affinet.canonical.pages.tiling import Tiling
from affinet.canonical.pages.votes import Candidate, background_at, confidences, judged, pool_tiles
from affinet.canonical.pooling import ModePooling
from affinet.canonical.reasons import Reason
from affinet.geometry.groups import as_group
from affinet.geometry.poses import PoseRanges, turn_of
from affinet.geometry.warp import as_size, between, centre_of

_CORRECTIONS = ("all", "skew", "quarter-turns")
_LEAST_SHEAR = 1.0  # Degrees. Margins that are set by hand or by eye are no straighter.


class _Found(NamedTuple):
    """One pose of one image. ``linear`` is the correction; it is on the CPU, in float64."""

    linear: Tensor
    angle: float = 0.0
    confidence: float = 0.0
    valid: bool = False
    straight: bool = True
    up_confidence: float = 0.0
    levelled_only: bool = False


def _linear(turn: float, shear: float) -> Tensor:
    cos, sin = math.cos(math.radians(turn)), math.sin(math.radians(turn))
    if turn % 90 == 0:
        cos, sin = round(cos), round(sin)
    k = math.tan(math.radians(shear))
    return torch.tensor([[cos + k * sin, k * cos - sin], [sin, cos]], dtype=torch.float64)


class TiledCanonicalizer(BaseCanonicalizer):
    """Straightens pages, and other large images whose every part shows the pose.

    The network votes on small tiles at whatever scale it can read, the votes are pooled, and a
    second stage may refine the result. The image keeps its resolution. Its view is just large
    enough to lose nothing; a batch shares the largest, with each image at the top left. With
    ``size=``, that view is resized to fit.

    An image in which nothing is readable has ``valid`` false, angle 0 and confidence 0. Gradients
    reach the images through the resampling, but not the network.

    Args:
        network: Maps ``(N, 1, s, s)`` tiles to a :class:`PoseField`. The mean of ``exp(logits)``
            is the odds that a tile is readable.
        centring: Finds the tiles: a :class:`Tiling`.
        pooling: As for :class:`Canonicalizer`, and so are ``limits`` and ``min_confidence``.
        judge: A :class:`TileJudge`, to say which way up the lines are; else the votes decide.
        refining: The second stage: :class:`LineAlignment`, your own, or ``None``.
        shear: Correct shear as well as rotation.
        tolerance: An image within this many degrees of upright is left alone, and one within it
            of a quarter turn is turned by exactly that. It widens where lines are too short to
            tell.
        correct: ``all``; ``skew``, the part of the turn within 45 degrees; or ``quarter-turns``,
            the rest. This, ``shear`` and ``tolerance`` are attributes that may be set later.
    """

    SETTINGS = ("shear", "tolerance", "correct", "limits", "min_confidence")
    SHARP = True
    _correct = "all"  # For older pickles.

    def __init__(
        self,
        network: nn.Module,
        centring: Tiling | None = None,
        pooling: nn.Module | None = None,
        *,
        judge: TileJudge | None = None,
        refining: nn.Module | None = None,
        shear: bool = False,
        tolerance: float = 0.1,
        correct: str = "all",
        limits: Limits | None = None,
        min_confidence: float = 0.75,
    ) -> None:
        super().__init__(network, limits, min_confidence)
        if not 0 <= tolerance <= 45:
            raise ValueError(f"tolerance must be from 0 to 45 degrees, got {tolerance}")
        self.centring = Tiling() if centring is None else centring
        self.pooling = ModePooling() if pooling is None else pooling
        self.size, self.ranges = None, PoseRanges(scale=(1.0, 1.0))
        self.judge, self.refining = judge, refining
        self.shear, self.tolerance, self.correct = shear, tolerance, correct

    @property
    def config(self) -> dict[str, Any]:
        config = super().config
        # Saved runs are matched by their config, and older ones do not name it.
        if self.correct == "all":
            del config["correct"]
        return config

    @property
    def correct(self) -> str:
        return self._correct

    @correct.setter
    def correct(self, wanted: str) -> None:
        if wanted not in _CORRECTIONS:
            raise ValueError(f"correct must be one of {', '.join(_CORRECTIONS)}; got {wanted!r}")
        self._correct = wanted

    @property
    def shear(self) -> bool:
        return self.group.shears

    @shear.setter
    def shear(self, wanted: bool) -> None:
        self.group = as_group("equiaffine" if wanted else "rotation")

    def propose(self, images: Tensor, count: int) -> list[Proposal]:
        if torch.compiler.is_exporting() or torch.jit.is_tracing():
            raise ValueError(
                "a TiledCanonicalizer cannot be exported or traced: which tiles it reads, and the "
                "size of its view, depend on the image"
            )
        # No gradient reaches the networks, so their batch statistics must stay as they are too.
        with evaluating(self):
            results = [self._search(image, count) for image in images.detach()]
        fill = images.new_zeros(images.shape[:2])
        for index, (_, colour) in enumerate(results):
            fill[index] = colour
        return [_batched([poses[rank] for poses, _ in results], fill) for rank in range(count)]

    def frame(
        self, found: Proposal, changed: Tensor, given: torch.Size, size: tuple[int, int] | None
    ) -> tuple[Tensor, tuple[int, int]]:
        linear = torch.where(changed.cpu()[:, None, None], found.pose, _linear(0, 0))
        extents = (linear.abs() @ linear.new_tensor(given[::-1]) - 1e-6).ceil()
        middle = (extents - 1) / 2
        if size is None:
            size = as_size(extents.amax(0).long().tolist()[::-1] if len(linear) else given)
        else:
            linear = linear * (linear.new_tensor(size[::-1]) / extents).amin(1)[:, None, None]
            middle = centre_of(size, linear)
        return between(linear, centre_of(given, linear), middle).to(found.fill), size

    def _search(self, image: Tensor, count: int) -> tuple[list[_Found], Tensor]:
        """The likeliest poses of one ``(C, H, W)`` image, and its background's colour."""
        pyramid = self.centring.pyramid((image[0] if len(image) == 1 else image.mean(0)).float())
        tiles = self.centring(pyramid, self._votes)
        candidates = [] if tiles is None else pool_tiles(tiles, self.pooling)
        if self.judge is not None:
            candidates = judged(candidates, self.judge, pyramid)
        ranked = list(zip(candidates, confidences(candidates), strict=True))[:count]
        found = [self._decide(*pair, pyramid) for pair in ranked]
        found += [_Found(_linear(0, 0), valid=bool(found))] * (count - len(found))
        if not candidates:
            return found, background_at(image)
        best = candidates[0]
        return found, background_at(
            image, best.places, self.centring.side / float(best.zooms.median())
        )

    def _decide(self, candidate: Candidate, confidence: float, pyramid: list[Tensor]) -> _Found:
        found = candidate.alignment
        if self.refining is not None:
            ideal = math.floor(0.3 - math.log2(candidate.zooms.median()))
            level = min(max(ideal, 0), len(pyramid) - 1)
            places = (candidate.places + 0.5) / 2**level - 0.5
            found = self.refining(pyramid[level], places, found, self.shear)
        turn, shear = found.turn, found.shear if self.shear else 0.0
        angle = float(turn_of(_linear(turn, shear)))
        if abs(turn - (quarter := 90 * round(turn / 90))) <= max(self.tolerance, found.turn_slack):
            turn = quarter
        if abs(shear) <= max(self.tolerance, found.shear_slack, _LEAST_SHEAR):
            shear = 0
        if self.correct == "skew":
            turn -= quarter
        elif self.correct == "quarter-turns":
            turn, shear = quarter, 0
        straight = (turn % 360, shear) == (0, 0)
        return _Found(_linear(turn, shear), angle, confidence, True, straight, confidence)

    def extra_repr(self) -> str:
        return f"shear={self.shear}, tolerance={self.tolerance}"


def _batched(found: list[_Found], fill: Tensor) -> Proposal:
    def column(name: str, dtype: torch.dtype = fill.dtype) -> Tensor:
        return fill.new_tensor([getattr(one, name) for one in found], dtype=dtype)

    poses = torch.stack([_linear(0, 0), *(one.linear for one in found)])[1:]
    valid = column("valid", torch.bool)
    reasons = {Reason.NO_TEXT: ~valid, Reason.STRAIGHT: column("straight", torch.bool)}
    way_up = column("up_confidence"), column("levelled_only", torch.bool)
    return Proposal(
        poses, column("angle"), column("confidence"), valid, fill, reasons, None, *way_up
    )

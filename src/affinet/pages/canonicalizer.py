"""The canonicalizer for large images, such as pages, that show their pose all over."""

import torch
from torch import Tensor, nn

from affinet._modes import evaluating
from affinet.canonical.base import BaseCanonicalizer, Proposal
from affinet.canonical.framing import check_correct, check_tolerance, losing_nothing
from affinet.canonical.limits import Limits
from affinet.canonical.pooling import ModePooling
from affinet.geometry.groups import as_group
from affinet.geometry.poses import PoseRanges
from affinet.pages.corrections import Scope, batched, linear_of
from affinet.pages.judge import TileJudge
from affinet.pages.search import PageSearch, Steps
from affinet.pages.tiling import Tiling


class TiledCanonicalizer(BaseCanonicalizer):
    """Straightens pages, and other large images whose every part shows the pose.

    The network votes on small tiles at whatever scale it can read, the votes are pooled, and a
    second stage may refine the result. The image keeps its resolution. Its view is just large
    enough to lose nothing; a batch shares the largest, with each image at the top left. With
    ``size=``, that view is resized to fit.

    The angle of the lines and the way up are answered apart. Where ``up_confidence`` is under
    ``min_confidence``, the lines are levelled by the smallest turn and ``levelled_only`` is true.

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
        self.centring = Tiling() if centring is None else centring
        self.pooling = ModePooling() if pooling is None else pooling
        self.size, self.ranges = None, PoseRanges(scale=(1.0, 1.0))
        self.judge, self.refining = judge, refining
        self.shear, self.tolerance, self.correct = shear, check_tolerance(tolerance), correct

    @property
    def correct(self) -> str:
        return self._correct

    @correct.setter
    def correct(self, wanted: str) -> None:
        self._correct = check_correct(wanted)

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
            scope = Scope(self.correct, self.shear, self.tolerance)
            steps = Steps(self.centring, self._votes, self.pooling, self.judge, self.refining)
            results = [
                PageSearch(steps, image).poses(count, scope, self.min_confidence)
                for image in images.detach()
            ]
        fill = images.new_zeros(images.shape[:2])
        for index, (_, colour) in enumerate(results):
            fill[index] = colour
        return [batched([poses[rank] for poses, _ in results], fill) for rank in range(count)]

    def frame(
        self, found: Proposal, changed: Tensor, given: torch.Size, size: tuple[int, int] | None
    ) -> tuple[Tensor, tuple[int, int]]:
        linear = torch.where(changed.cpu()[:, None, None], found.pose, linear_of(0, 0))
        matrix, size = losing_nothing(linear, given, size)
        return matrix.to(found.fill), size

    def extra_repr(self) -> str:
        return f"shear={self.shear}, tolerance={self.tolerance}"

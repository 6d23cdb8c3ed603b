"""The canonicalizer for large images, such as pages, that show their pose all over."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from affinet._modes import evaluating
from affinet.canonical.base import BaseCanonicalizer, with_options
from affinet.canonical.files import Canvas, PageImage, grow, keep, unconverted
from affinet.canonical.limits import Limits
from affinet.canonical.options import CORRECT, FLAG, FOCAL_LENGTH, TOLERANCE
from affinet.canonical.pooling import ModePooling, votes_of
from affinet.canonical.proposal import Proposal
from affinet.geometry.groups import as_group
from affinet.geometry.poses import PoseRanges
from affinet.geometry.resampling import resample
from affinet.geometry.warp import as_size
from affinet.io.picture import Picture
from affinet.pages.corrections import Found, Scope, batched, typeset_proposal
from affinet.pages.judge import TileJudge
from affinet.pages.perspective.cropping import cropped_region
from affinet.pages.perspective.lens import focal_length_of
from affinet.pages.perspective.proposing import batched_poses
from affinet.pages.perspective.search import PerspectiveSearch
from affinet.pages.search import PageSearch, Steps
from affinet.pages.tiling import Tiling


class TiledCanonicalizer(BaseCanonicalizer):
    """Straightens pages, and other large images whose every part shows the pose.

    The network votes on small tiles at whatever scale it can read, the votes are pooled, and a
    second stage may refine the result. The image keeps its resolution. Its view is just large
    enough to lose nothing; a batch shares the largest, with each image at the top left. With
    ``size=``, that view is resized to fit.

    Skew and orientation are estimated separately. Where ``up_confidence`` is under
    ``min_confidence``, the page is deskewed by the smallest rotation and ``levelled_only`` is true.

    An image in which nothing is readable has ``valid`` false, angle 0 and confidence 0. Gradients
    reach the images through the resampling, but not the network.

    Args:
        network: Maps ``(N, 1, s, s)`` tiles to a :class:`PoseField`. The mean of ``exp(logits)``
            is the odds that a tile is readable.
        centring: Finds the tiles: a :class:`Tiling`.
        pooling: As for :class:`Canonicalizer`, and so are ``limits`` and ``min_confidence``.
        judge: A :class:`TileJudge`, which finds the orientation. Otherwise the votes decide.
        refining: The second stage: :class:`LineAlignment`, your own, or ``None``.
        shear: Correct shear as well as rotation.
        tolerance: An image within this many degrees of upright is left alone, and one within it
            of a quarter turn is rotated by exactly that. It widens where the lines are too short
            for a precise angle.
        correct: ``all``; ``skew``, the part of the rotation within 45 degrees; or
            ``quarter-turns``, the rest.
        perspective: Correct the perspective of a photographed page, from the paper's edges or
            else from its content. The view's transform is then a homography.
        focal_length: The camera's, in mm, as the 35 mm equivalent. It makes the page's aspect ratio
            more exact. This and the four options before it may be set later.
    """

    READS_UINT8 = True
    OPTIONS = BaseCanonicalizer.OPTIONS | {
        "shear": FLAG,
        "tolerance": TOLERANCE,
        "correct": CORRECT,
        "perspective": FLAG,
        "focal_length": FOCAL_LENGTH,
    }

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
        perspective: bool = False,
        focal_length: float | None = None,
        limits: Limits | None = None,
        min_confidence: float = 0.75,
    ) -> None:
        ranges = PoseRanges(scale=(1.0, 1.0))
        super().__init__(ranges=ranges, limits=limits, min_confidence=min_confidence)
        self.network = network
        self.centring = Tiling() if centring is None else centring
        self.pooling = ModePooling() if pooling is None else pooling
        self.judge, self.refining = judge, refining
        self.shear, self.tolerance, self.correct = shear, tolerance, correct
        self.perspective, self.focal_length = perspective, focal_length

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
            votes = partial(votes_of, self.network)
            steps = Steps(self.centring, votes, self.pooling, self.judge, self.refining)

            def read(image: Tensor, scope: Scope) -> tuple[list[Found], Tensor]:
                return PageSearch(steps, image).poses(count, scope, self.min_confidence)

            results: list[tuple[list[Any], Tensor]] = [
                PerspectiveSearch(read, image, scope, self.focal_length).poses()
                if self.perspective
                else read(image, scope)
                for image in images.detach()
            ]
        fill = images.new_zeros(
            images.shape[:2], dtype=torch.promote_types(images.dtype, torch.float32)
        )
        for index, (_, colour) in enumerate(results):
            fill[index] = colour
        ranked = [[poses[rank] for poses, _ in results] for rank in range(count)]
        if self.perspective:
            return [batched_poses(poses, fill, as_size(images.shape[2:])) for poses in ranked]
        return [batched(poses, fill) for poses in ranked]

    def for_page(self, page: Picture) -> BaseCanonicalizer:
        wanted = self.perspective and self.focal_length is None
        return with_options(self, focal_length=focal_length_of(page)) if wanted else self

    def read_page(self, page: Picture) -> PageImage:
        return unconverted(page)

    def propose_typeset(self, turns: int) -> Proposal:
        """Typeset text has no skew, and its orientation is certain."""
        return typeset_proposal(turns, self.correct)

    def canvases(self) -> dict[str, Canvas]:
        return {"grow": grow, "keep": keep, "crop": cropped_region}

    def resample(
        self, images: Tensor, matrix: Tensor, size: tuple[int, int], fill: Tensor
    ) -> Tensor:
        """Bicubic, and lossless for quarter turns."""
        return resample(images, matrix, size, fill, sharp=True)

    def extra_repr(self) -> str:
        return f"shear={self.shear}, tolerance={self.tolerance}"

"""The canonicalizer that finds a part in a frame, and shows it as its reference image does."""

import copy
import math
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import cv2
import numpy as np
import torch
from torch import Tensor, nn

from affinet._modes import evaluating
from affinet.canonical.base import BaseCanonicalizer
from affinet.canonical.files import PageImage
from affinet.canonical.limits import Limits
from affinet.canonical.options import Between, Option
from affinet.canonical.proposal import Proposal, Reason
from affinet.geometry.camera import resizing
from affinet.geometry.canvas import corners_of
from affinet.geometry.foreground import background_of
from affinet.geometry.groups import Group, as_group
from affinet.geometry.poses import PoseRanges, check_symmetry
from affinet.geometry.resampling import resample
from affinet.geometry.warp import as_size
from affinet.io.picture import Picture
from affinet.parts.placements import FREEDOM, Array
from affinet.parts.refinement import Match
from affinet.parts.search import Finder, Request
from affinet.parts.template import Template
from affinet.parts.window import Window
from affinet.pictures import to_tensor

RANGES = PoseRanges(scale=(0.8, 1.25), shear=30)
_FLAT = 1e-6  # A frame whose values differ by less than this share of their size is blank.
_MOST_DPI_RATIO = 16


class _Pose(NamedTuple):
    matrix: Array  # From the frame's pixels to the reference's.
    confidence: float


class _Cache:
    """Shallow copies of a model share this, and deep copies and pickles start with an empty one."""

    state: tuple = ()
    finder: Finder

    def __reduce__(self) -> tuple:
        return _Cache, ()


class ReferenceCanonicalizer(BaseCanonicalizer):
    """Aligns frames to one reference image. ``affinet.fit_reference`` returns one.

    Edge directions, keypoints and a network's votes propose placements of the part. The likeliest
    are fitted to the reference, patch by patch, and the share of patches that match gives the
    confidence. The view is the reference's own frame, and ``instances`` gives every part in a
    frame. The search runs on the CPU. Gradients reach the images through the resampling alone.

    Args:
        network: Maps ``(B, 1, H, W)`` to a :class:`PoseField` with centres. It may be None.
        size: The reference's (height, width). Its pixels, its mask and the mix of colours that
            makes grey are the buffers ``reference``, ``mask`` and ``colours``.
        group: ``rotation``, ``similarity``, ``affine`` or ``projective``, each with any shift. For
            the last, the attribute ``group`` is the affine group, and ``projective`` is true.
        symmetry: So many rotations leave the part the same. The smallest of them is returned.
        plain: The reference's background is plain, so the part's outline is compared too.
        ranges: The poses to look for.
        limits: As for :class:`Canonicalizer`, and so is ``min_confidence``.
        max_overlap: Of several parts in a frame, one is dropped if more than this share of it lies
            on a better one.
        dpi: The reference's resolution. A file that states another is also searched at that scale.
        window: For a large reference, what ``reference`` holds of it: the left and top of a piece,
            its width and height as stored, and the factor by which it was reduced.
    """

    OPTIONS: ClassVar[dict[str, Option]] = BaseCanonicalizer.OPTIONS | {
        "max_overlap": Between(0, 1)
    }
    reference: Tensor
    mask: Tensor
    colours: Tensor

    def __init__(
        self,
        network: nn.Module | None,
        size: Sequence[int],
        *,
        group: str | Group = "similarity",
        symmetry: int = 1,
        plain: bool = True,
        ranges: PoseRanges | None = None,
        limits: Limits | None = None,
        min_confidence: float = 0.5,
        max_overlap: float = 0.5,
        dpi: float | None = None,
        window: Sequence[int] | None = None,
    ) -> None:
        super().__init__(
            group=linear_group(group),
            size=as_size(size),
            ranges=ranges or RANGES,
            limits=limits,
            min_confidence=min_confidence,
        )
        self.network, self.plain, self.projective = network, plain, group == "projective"
        self.symmetry = check_symmetry(symmetry, self.group)
        self.max_overlap, self.dpi = max_overlap, dpi
        self.window = Window.checked(window, self.size)
        self.register_buffer("reference", torch.zeros(self.window.height, self.window.width))
        self.register_buffer("mask", self.window.pasted(self.reference.byte(), self.size))
        self.register_buffer("colours", torch.ones(3) / 3)
        self._cache = _Cache()
        self._zoom, self._aspect = 1.0, 1.0  # What a file's resolution says about its page.

    @property
    def config(self) -> dict[str, Any]:
        return super().config | ({"group": "projective"} if self.projective else {})

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination[f"{prefix}mask"] = self.window.cut(self.mask)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *others: Any) -> None:
        mask = state_dict.get(key := f"{prefix}mask")
        if mask is not None and mask.shape == self.reference.shape:
            state_dict[key] = self.window.pasted(mask, self.size)
        super()._load_from_state_dict(state_dict, prefix, *others)

    @property
    def finder(self) -> Finder:
        """Made on first use, and again if the buffers or the settings change."""
        group = "projective" if self.projective else self.group.name
        state: tuple = (group, self.plain, self.ranges.shear)
        for buffer in self.reference, self.mask:
            state += (buffer.data_ptr(), buffer.is_inference() or buffer._version)
        if self._cache.state != state:
            mask = self.window.cut(self.mask).cpu().numpy() > 127
            template = Template(self.reference.float().cpu().numpy(), mask, self.plain, group)
            sides = self.size[0] / self.window.step, self.size[1] / self.window.step
            self._cache.finder = Finder(template, self.ranges.shear, sides)
            self._cache.state = state
        return self._cache.finder

    def grey_of(self, image: Tensor) -> Tensor:
        """``(H, W)`` float32 from ``(C, H, W)``."""
        if len(image) != 3:
            return image[0].float() if len(image) == 1 else image.float().mean(0)
        (red, green, blue), weights = image.float(), self.colours.float().to(image.device)
        grey = (red * weights[0]).addcmul_(green, weights[1]).addcmul_(blue, weights[2])
        return grey.sub_(weights.clamp_max(0).sum())

    def request(self, count: float, zooms: Sequence[float] = (1.0,)) -> Request:
        """What to look for in a frame with one of these multiples of the reference's DPI."""
        low, high = self.ranges.scale if self.group.scales else (1.0, 1.0)
        step = self.window.step
        scales = tuple((low * step * zoom, high * step * zoom) for zoom in zooms)
        return Request(count, scales, self.max_overlap, self.symmetry, self.network)

    def propose(self, images: Tensor, count: int) -> list[Proposal]:
        found = self._search(images, count)
        fill = background_of(images.detach()[..., ::4, ::4])
        return [self._proposal(found, rank, fill) for rank in range(count)]

    def propose_instances(self, image: Tensor) -> list[Proposal]:
        (found,) = self._search(image, math.inf)
        fill = background_of(image.detach()[..., ::4, ::4])
        return [self._proposal([found], rank, fill) for rank in range(max(len(found or ()), 1))]

    def _search(self, images: Tensor, count: float) -> list[list[_Pose] | None]:
        if torch.compiler.is_exporting() or torch.jit.is_tracing():
            raise ValueError(
                "a ReferenceCanonicalizer cannot be exported or traced: which placements it "
                "refines depends on the image"
            )
        is_compiling = torch.compiler.is_compiling()
        poses = torch.compiler.disable(self._poses) if is_compiling else self._poses
        return [poses(image, count) for image in images.detach()]

    def _poses(self, image: Tensor, count: float) -> list[_Pose] | None:
        """Best first, or None for a blank frame."""
        grey = np.ascontiguousarray(self.grey_of(image).cpu().numpy())
        darkest, brightest, *_ = cv2.minMaxLoc(grey)
        if not brightest - darkest > _FLAT * max(abs(darkest), abs(brightest)):
            return None
        # Many files state a resolution that they do not have, so the usual scales are tried too.
        low, high = self.ranges.scale if self.group.scales else (1.0, 1.0)
        request = self.request(count, [1.0] if low <= self._zoom <= high else [1.0, self._zoom])
        poses: list[_Pose] = []
        # The reference's pixels may be as oblong as the frame's.
        for aspect in dict.fromkeys([self._aspect, 1.0]):
            square = grey if aspect == 1 else cv2.resize(grey, None, fx=1, fy=aspect)
            with evaluating(self), torch.no_grad():
                found = [self._pose(match, aspect) for match in self.finder(square, request)]
            poses = max(poses, found, key=lambda each: each[0].confidence if each else -1)
        return poses

    def _pose(self, match: Match, aspect: float) -> _Pose:
        placement = match.placement / (match.placement[2] @ np.append(match.middle, 1))
        matrix = self.window.to_whole @ self.finder.template.to_reference @ np.linalg.inv(placement)
        if not self.projective:
            matrix[2] = 0, 0, 1
        return _Pose(matrix @ resizing(np.array([1, aspect])), match.confidence)

    def _proposal(self, found: list[list[_Pose] | None], rank: int, fill: Tensor) -> Proposal:
        """The pose of each image's part of this rank. A part that is lacking has no confidence."""
        matrices, confidence = np.tile(np.eye(3), (len(found), 1, 1)), fill.new_zeros(len(found))
        for index, poses in enumerate(found):
            if poses:
                pose = poses[min(rank, len(poses) - 1)]
                matrices[index] = pose.matrix
                confidence[index] = pose.confidence * (rank < len(poses))
        blank = fill.new_tensor([poses is None for poses in found], dtype=torch.bool)
        region, reasons = corners_of(self.size, fill), {Reason.BLANK: blank}
        return Proposal(fill.new_tensor(matrices), confidence, region, reasons, fill=fill)

    def resample(
        self, images: Tensor, matrix: Tensor, size: tuple[int, int], fill: Tensor
    ) -> Tensor:
        """Bicubic, and lossless for quarter turns."""
        return resample(images, matrix, size, fill, sharp=True)

    def for_page(self, page: Picture) -> "ReferenceCanonicalizer":
        """A twin that expects the scale which the resolutions of the two files imply."""
        twin = copy.copy(self)
        twin._aspect = page.aspect
        zoom = page.dpi[0] / self.dpi if page.dpi and self.dpi else 1.0
        is_telling = 1 / _MOST_DPI_RATIO <= zoom <= _MOST_DPI_RATIO and abs(zoom - 1) > 2e-3
        twin._zoom = zoom if is_telling else 1.0
        return twin

    def read_page(self, page: Picture) -> PageImage:
        """The pixels as they are stored, since the view has no physical size."""
        return PageImage(to_tensor(page))

    def extra_repr(self) -> str:
        return f"group={self.config['group']}, size={self.size}, symmetry={self.symmetry}"


def linear_group(group: str | Group) -> Group:
    """The group that holds near each point of a frame, if a reference can have this one."""
    if str(group) not in (*FREEDOM, "rotation-scale"):
        raise ValueError(f"a reference needs one of the groups {', '.join(FREEDOM)}; got {group}")
    return as_group("affine" if group == "projective" else group)

"""The contract of every canonicalizer: a family proposes poses, and the base does the rest."""

import copy
import os
from abc import ABC, abstractmethod
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any, ClassVar, NoReturn

import torch
from torch import Tensor, nn

from affinet.canonical.files import Canvas, PageImage, grow, on_square_pixels
from affinet.canonical.inputs import Images, Size, as_batches, as_float_images, device_of
from affinet.canonical.limits import Limits, LimitsOrNone
from affinet.canonical.options import CONFIDENCE, OPTIONAL, Option, OptionError
from affinet.canonical.proposal import Decision, Proposal, decide
from affinet.canonical.staging import Staging
from affinet.canonical.view import Estimate, View, concatenated, traceable
from affinet.geometry.canvas import corners_of, expanded_region, onto_canvas, showing_all
from affinet.geometry.devices import is_eager_cpu, is_traced, without_autocast
from affinet.geometry.groups import Group, as_group
from affinet.geometry.poses import PoseRanges
from affinet.geometry.transform import Transform
from affinet.geometry.transform.inputs import plain
from affinet.geometry.transform.transform import joined
from affinet.geometry.warp import as_size, warp
from affinet.io.picture import Picture
from affinet.store.architecture import Configured, save_model


class BaseCanonicalizer(Configured, ABC):
    """The abstract base of every family. A subclass implements :meth:`propose`.

    The base reads the inputs, applies the limits, computes the canvas and resamples. A subclass
    that keeps each argument of its constructor as an attribute of the same name can be saved.

    Args:
        group: The poses that the family corrects. ``affinet.evaluate`` tests only those.
        size: The view's default size: a side, or (height, width). With ``None`` the image keeps
            its resolution, on a canvas that is just large enough for the proposed region.
        ranges: The poses that it was trained on, which ``affinet.evaluate`` uses by default.
        limits: Leave an image alone if its rotation, scale or shear lies beyond these.
        min_confidence: Leave an image alone if the confidence is lower. It runs from 0 to 1, and
            ``math.inf`` leaves every image alone.

    Attributes:
        OPTIONS: The attributes that a user may set later, each with its range. Every assignment
            is validated against it.
        READS_UINT8: Whether :meth:`propose` also takes uint8 images on the CPU as they are, which
            spares converting the whole of a large one. It must then give ``angle`` and ``fill``.
    """

    OPTIONS: ClassVar[dict[str, Option]] = {"limits": LimitsOrNone(), "min_confidence": CONFIDENCE}
    READS_UINT8: ClassVar[bool] = False
    size: Any
    symmetry: int = 1

    def __init__(
        self,
        *,
        group: str | Group = "affine",
        size: Size | None = None,
        ranges: PoseRanges | None = None,
        limits: Limits | None = None,
        min_confidence: float = 0.0,
    ) -> None:
        super().__init__()
        self.group, self.ranges = as_group(group), ranges or PoseRanges()
        self.size = None if size is None else as_size(size)
        self.limits, self.min_confidence = limits, min_confidence
        self.card: dict[str, Any] = {}

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self.OPTIONS:
            value = self.OPTIONS[name].checked(name, value)
        elif name in OPTIONAL:
            raise OptionError(
                f"{name} is not an option of this model, which always corrects its whole group. "
                f"The options of a {type(self).__name__} are {', '.join(self.OPTIONS)}"
            )
        super().__setattr__(name, value)

    @property
    def config(self) -> dict[str, Any]:
        """What is saved: the constructor's arguments, and any further options."""
        return super().config | {name: getattr(self, name) for name in self.OPTIONS}

    # What a family decides. Only `propose` has no default.

    @abstractmethod
    def propose(self, images: Tensor, count: int) -> list[Proposal]:
        """Up to ``count`` poses of finite float ``(B, C, H, W)`` images, likeliest first."""

    def visible_region(
        self, decision: Decision, given: tuple[int, int], size: tuple[int, int] | None
    ) -> Tensor:
        """The ``(B, 4, 2)`` corners, in upright pixels, of what a view of ``size`` should show.

        The default is the proposed region. An image that is left alone is shown whole.
        """
        matrix = decision.matrix
        if decision.region is None:
            return expanded_region(matrix, given)
        changed, valid = (x.to(matrix.device) for x in (decision.changed, decision.valid))
        # Without a pose, the region is the canvas itself, so that the matrix stays the identity.
        whole, canvas = corners_of(given, matrix), corners_of(size or given, matrix)
        alone = torch.where(valid[:, None, None], whole, canvas)
        return torch.where(changed[:, None, None], decision.region.to(matrix), alone)

    def resample(
        self, images: Tensor, matrix: Tensor, size: tuple[int, int], fill: Tensor
    ) -> Tensor:
        """Warp images onto their canvas. The default is bilinear, anti-aliased and exportable."""
        return warp(images, matrix, size, fill=fill)

    def read_page(self, page: Picture) -> PageImage:
        """The image in which the pose of a file's page is found. By default, pixels are square."""
        return on_square_pixels(page)

    def for_page(self, page: Picture) -> "BaseCanonicalizer":
        """The canonicalizer for a page of a file, whose metadata may give a scale or a lens."""
        return self

    def propose_instances(self, image: Tensor) -> list[Proposal]:
        """A pose for every copy of the subject in a ``(1, C, H, W)`` image, likeliest first.

        If there is none, the list holds the best guess alone.
        """
        raise OptionError("instances needs a model of one reference, from fit --reference")

    def propose_typeset(self, turns: int) -> Proposal | None:
        """The pose of a PDF page whose text needs so many clockwise quarter turns.

        With the default, ``None``, the page's pixels decide.
        """
        return None

    def canvases(self) -> dict[str, Canvas]:
        """The values that ``affinet.straighten`` accepts for ``canvas``, each with its region."""
        return {"grow": grow}

    def file_defaults(self, canvas: str = "grow", turn_pixels: bool = False) -> dict[str, Any]:
        """The options that ``affinet.straighten`` uses where its caller sets none.

        A wrapped model needs the best guess, but a file in doubt is better left alone. The keys
        are those of ``OPTIONS``, and ``turn_pixels``, which is true unless it is given here.
        """
        return {}

    def wrapper_defaults(self, output: str) -> dict[str, Any]:
        """The keywords of :meth:`forward` that a model with this kind of ``output`` needs."""
        return {}

    def staging(self, ranges: PoseRanges, mask: bool, seed: int) -> Staging:
        """How ``affinet.evaluate`` warps test images. By default they are on a plain background."""
        return Staging(self.group, ranges, mask, seed)

    # What all families share.

    def forward(self, images: Images, size: Size | None = None, *, whole: bool = False) -> View:
        """Straighten images of any size. One image is a batch of one.

        Args:
            images: A tensor, ``(B, C, H, W)`` or ``(C, H, W)``; an array, ``(H, W)``, ``(H, W, C)``
                or a batch of those; a PIL image; or a list of these, whose sizes may differ.
                Floats run from 0 to 1; uint8, uint16 and bool are scaled to that.
            size: Shows the same field of view with more or fewer pixels.
            whole: Zoom out and shift as far as it takes for the view to show every input pixel.

        Returns:
            A view whose image is float. A blank or non-finite image gets the identity, ``valid``
            false and confidence 0.
        """
        view = self.views(images, 1, size, whole=whole)[0]
        return traceable(view) if torch.jit.is_tracing() else view

    def views(
        self, images: Images, count: int, size: Size | None = None, *, whole: bool = False
    ) -> list[View]:
        """The views of the ``count`` likeliest poses, best first, each with its own confidence."""
        if count < 1:
            raise ValueError(f"count must be at least 1, got {count}")
        batches = as_batches(images, device_of(self))
        with _gradients_for(batches):
            found = [self._estimates(batch, count, size, whole) for batch in batches]
            pixels = [one for one, _ in found]
            return [
                self._view(batches, pixels, [ranked[rank] for _, ranked in found])
                for rank in range(count)
            ]

    def estimate(
        self, images: Images, size: Size | None = None, *, whole: bool = False
    ) -> Estimate:
        """Find the pose, and resample nothing."""
        batches = as_batches(images, device_of(self))
        with _gradients_for(batches):
            return concatenated([self._estimates(x, 1, size, whole)[1][0] for x in batches])

    def instances(self, image: Images, size: Size | None = None) -> list[View]:
        """A view of every copy of the part in one image, best first. The list may be empty."""
        batch, *others = as_batches(image, device_of(self))
        if others or len(batch) != 1:
            raise ValueError("instances takes one image, since each has its own number of parts")
        with _gradients_for([batch]):
            pixels, found = self._estimates(batch, None, size, False)
            return [self._view([batch], [pixels], [one]) for one in found if one.changed]

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a safetensors file that ``affinet.load`` opens."""
        save_model(self, path)

    def __prepare_scriptable__(self) -> NoReturn:
        refuse_scripting(self)

    def _view(self, given: list[Tensor], pixels: list[Tensor], estimates: list[Estimate]) -> View:
        found = concatenated(estimates)
        images, transforms = [], []
        for batch, seen, own in zip(given, pixels, estimates, strict=True):
            floats = seen if seen.is_floating_point() else as_float_images(seen)
            with without_autocast(floats.device):
                image = self.resample(floats, own.matrix, found.size, own.fill)
            images.append(image.to(batch.dtype) if batch.is_floating_point() else image)
            transforms.append(Transform(own.matrix, as_size(floats.shape[-2:]), found.size))
        if len(given) > 1:
            images, transforms = [torch.cat(images)], [joined(transforms)]
        return View(images[0], transforms[0], **_facts(found))

    def _estimates(
        self, images: Tensor, count: int | None, size: Size | None, whole: bool
    ) -> tuple[Tensor, list[Estimate]]:
        """The images as :func:`decisions_on` gives them, and an estimate for each rank."""
        size = self.size if size is None else as_size(size)
        pixels, decisions = decisions_on(self, images, count)
        given, estimates = as_size(pixels.shape[-2:]), []
        size = size or (None if len(pixels) else given)  # An empty batch has no region to fit.
        for decision in decisions:
            region = self.visible_region(decision, given, size)
            matrix, shown = onto_canvas(decision.matrix, region, size)
            matrix = showing_all(matrix, given, shown) if whole else matrix
            matrix = matrix.to(pixels.device, torch.promote_types(pixels.dtype, torch.float32))
            estimates.append(Estimate(matrix, shown, fill=decision.fill, **_facts(decision)))
        return pixels, estimates


def _finite(images: Tensor) -> tuple[Tensor, Tensor]:
    """The images as finite floats, and which of them were finite."""
    pixels = as_float_images(images)
    seen = pixels.detach()
    finite = (seen.amax((1, 2, 3)) < torch.inf) & (seen.amin((1, 2, 3)) > -torch.inf)
    finite = finite & ~seen.sum((1, 2, 3)).isnan()
    if not (is_eager_cpu(finite) and finite.all()):
        pixels = torch.where(finite[:, None, None, None], pixels, 0.0)
    return pixels, finite


def decisions_on(
    canon: BaseCanonicalizer, images: Tensor, count: int | None = 1
) -> tuple[Tensor, list[Decision]]:
    """A batch as ``propose`` saw it, and the decisions on its ``count`` likeliest poses.

    With a count of ``None``, there is one for each copy of the subject.
    """
    if canon.READS_UINT8 and images.dtype == torch.uint8 and is_eager_cpu(images):
        pixels, finite = plain(images, "images"), torch.ones(len(images), dtype=torch.bool)
    else:
        pixels, finite = _finite(images)
    if (device := device_of(canon)) not in (None, pixels.device):
        raise ValueError(f"the model is on {device}, the images on {pixels.device}")
    # Half precision would cost whole pixels, and the network is small.
    with without_autocast(pixels.device):
        proposals = canon.propose(pixels, count) if count else canon.propose_instances(pixels)
        if not (isinstance(proposals, list | tuple) and proposals):
            got = type(proposals).__name__
            raise TypeError(f"propose must return a list of one or more Proposal, got a {got}")
        decisions = [
            decide(one, pixels, finite, canon.limits, canon.min_confidence) for one in proposals
        ]
    # A family with too few poses repeats its last, which then has no weight among the others.
    while len(decisions) < (count or 0):
        decisions.append(replace(decisions[-1], confidence=0 * decisions[-1].confidence))
    return pixels, decisions[:count]


def decision_on_typeset(canon: BaseCanonicalizer, turns: int | None) -> Decision | None:
    """None if the page is not typeset, or if the family needs to see its pixels."""
    if turns is None or (proposal := canon.propose_typeset(turns)) is None:
        return None
    paper, finite = torch.ones(1, 1, 1, 1), torch.tensor([True])
    return decide(proposal, paper, finite, canon.limits, canon.min_confidence)


def with_options(canon: BaseCanonicalizer, **options: Any) -> BaseCanonicalizer:
    """``canon`` with the options that are not None. The weights are shared with the original."""
    options = {name: value for name, value in options.items() if value is not None}
    twin = copy.copy(canon) if options else canon
    for name, value in options.items():
        setattr(twin, name, value)
    return twin


def _facts(found: Decision | Estimate) -> dict[str, Any]:
    """The fields that a decision, an estimate and a view have in common."""
    names = ("confidence", "valid", "angle", "changed", "codes")
    of_pages = ("up_confidence", "levelled_only", "corners", "rotation_only")
    return {name: getattr(found, name) for name in (*names, *of_pages)}


def _gradients_for(batches: list[Tensor]) -> AbstractContextManager:
    """A DataLoader's worker cannot hand on a tensor that tracks the weights' gradients."""
    in_worker = not is_traced() and torch.utils.data.get_worker_info() is not None
    unwanted = in_worker and not any(batch.requires_grad for batch in batches)
    return torch.no_grad() if unwanted else nullcontext()


def check_canonicalizer(canon: Any, hint: str = "") -> None:
    if not isinstance(canon, BaseCanonicalizer):
        raise TypeError(
            "canon must be a canonicalizer, from affinet.load or affinet.fit, got "
            f"{type(canon).__name__}{hint}"
        )


def refuse_scripting(module: nn.Module) -> NoReturn:
    raise RuntimeError(
        f"torch.jit.script cannot compile a {type(module).__name__}; use torch.export.export, "
        "affinet.export or torch.jit.trace"
    )

"""The contract of every canonicalizer. A family proposes poses and frames its view."""

import copy
import os
from abc import ABC, abstractmethod
from contextlib import AbstractContextManager, nullcontext
from typing import Any, ClassVar, NamedTuple, NoReturn

import torch
from torch import Tensor, nn

from affinet.canonical.inputs import Images, Size, as_batches, as_float_images, device_of
from affinet.canonical.limits import Limits
from affinet.canonical.reasons import Reason, coded
from affinet.canonical.view import Estimate, View, traceable
from affinet.geometry.devices import is_eager_cpu, is_traced, without_autocast
from affinet.geometry.groups import Group
from affinet.geometry.poses import PoseRanges
from affinet.geometry.resampling import resample
from affinet.geometry.transform import Transform
from affinet.geometry.transform.transform import joined
from affinet.geometry.warp import as_size, showing_all
from affinet.models.pose_field import PoseField
from affinet.store.architecture import Configured, save_model


class Proposal(NamedTuple):
    """A pose for each image, before limits and thresholds. Other fields are an estimate's.

    Attributes:
        pose: ``(B, 2, 2)``, the correction.
        reasons: Where each of the family's own reasons to leave an image alone applies.
        placing: Whatever else the family's ``frame`` needs.
    """

    pose: Tensor
    angle: Tensor
    confidence: Tensor
    valid: Tensor
    fill: Tensor
    reasons: dict[Reason, Tensor]
    placing: Any = None
    up_confidence: Tensor | None = None
    levelled_only: Tensor | None = None


class BaseCanonicalizer(Configured, ABC):
    """What all families share. A family implements :meth:`propose` and :meth:`frame`."""

    SETTINGS: ClassVar[tuple[str, ...]] = ("limits", "min_confidence")
    """The arguments that a user may set later."""
    SHARP: ClassVar[bool] = False
    """Whether the view keeps the image's resolution, and so is resampled as files are."""
    FILLS_ITS_VIEW: ClassVar[bool] = False
    """Whether a view of a given size cuts off content, which a map of the input would miss."""
    READS_TEXT: ClassVar[bool] = False
    """Whether upright means that text is level, so that a typeset page's own text decides."""
    ENOUGH_PIXELS: ClassVar[float] = torch.inf
    """Of a file, it needs to see no more than these."""
    group: Group
    ranges: PoseRanges
    size: Any  # None where it depends on the image.
    symmetry: int = 1

    def __init__(self, network: nn.Module, limits: Limits | None, min_confidence: float) -> None:
        super().__init__()
        self.network, self.limits, self.min_confidence = network, limits, min_confidence
        self.card: dict[str, Any] = {}

    @abstractmethod
    def propose(self, images: Tensor, count: int) -> list[Proposal]:
        """The ``count`` likeliest poses of finite float images, best first."""

    @abstractmethod
    def frame(
        self, found: Proposal, changed: Tensor, given: torch.Size, size: tuple[int, int] | None
    ) -> tuple[Tensor, tuple[int, int]]:
        """The matrices from images of the ``given`` size to their view, and the view's size."""

    @property
    def crops(self) -> bool:
        """Whether it looks at the middle of a picture, and not for its ink."""
        return False

    def file_defaults(self) -> dict[str, Any]:
        """What ``affinet.straighten`` uses for the options that its caller leaves unset.

        A model behind a canonicalizer needs its best guess, but a file is safer left alone. The
        keys are among ``SETTINGS``, and ``turn_pixels``. For any other option, the attribute of
        the same name counts, and ``turn_pixels`` is true.
        """
        return {}

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a safetensors file that ``affinet.load`` opens."""
        save_model(self, path)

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
        view = self.views(images, 1, size, **({"whole": True} if whole else {}))[0]
        return traceable(view) if torch.jit.is_tracing() else view

    def views(
        self, images: Images, count: int, size: Size | None = None, *, whole: bool = False
    ) -> list[View]:
        """The views of the ``count`` likeliest poses, best first, each with its own confidence."""
        if count < 1:
            raise ValueError(f"count must be at least 1, got {count}")
        batches = as_batches(images, device_of(self.network))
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
        batches = as_batches(images, device_of(self.network))
        with _gradients_for(batches):
            *fields, notes = _joined([self._estimates(x, 1, size, whole)[1][0] for x in batches])
        estimate = Estimate(*fields)
        vars(estimate).update(notes)
        return estimate

    def __prepare_scriptable__(self) -> NoReturn:
        refuse_scripting(self)

    def _view(self, given: list[Tensor], pixels: list[Tensor], estimates: list[tuple]) -> View:
        _, shown, angle, confidence, valid, changed, _, notes = _joined(estimates)
        images, transforms = [], []
        for batch, floats, (matrix, *_, fill, _) in zip(given, pixels, estimates, strict=True):
            with without_autocast(floats.device):
                image = resample(floats, matrix, shown, fill, sharp=self.SHARP)
            images.append(image.to(batch.dtype) if batch.is_floating_point() else image)
            transforms.append(Transform(matrix, as_size(floats.shape[-2:]), shown))
        if len(given) > 1:
            images, transforms = [torch.cat(images)], [joined(transforms)]
        return View(images[0], transforms[0], confidence, valid, angle, changed, **notes)

    def _estimates(
        self, images: Tensor, count: int, size: Size | None, whole: bool
    ) -> tuple[Tensor, list[tuple]]:
        """Finite float pixels; and for each pose the fields of an estimate, and then its notes."""
        pixels, size = as_float_images(images), None if size is None else as_size(size)
        if (device := device_of(self.network)) not in (None, pixels.device):
            raise ValueError(f"the model is on {device}, the images on {pixels.device}")
        seen = pixels.detach()
        finite = (seen.abs().amax((1, 2, 3)) < torch.inf) & ~seen.sum((1, 2, 3)).isnan()
        if not (is_eager_cpu(finite) and finite.all()):
            pixels = torch.where(finite[:, None, None, None], pixels, 0.0)
        estimates = []
        # Half precision would cost whole pixels, and the network is small.
        with without_autocast(pixels.device):
            for found in self.propose(pixels, count):
                reasons = {**found.reasons, Reason.NOT_FINITE: ~finite}
                reasons[Reason.UNSURE] = found.confidence < self.min_confidence
                if self.limits is not None:
                    reasons[Reason.PAST_LIMIT] = ~self.limits.allow(found.pose).to(finite.device)
                codes = coded(reasons)
                matrix, shown = self.frame(found, codes == 0, pixels.shape[-2:], size)
                matrix = showing_all(matrix, pixels.shape[-2:], shown) if whole else matrix
                facts = (found.angle, found.confidence, found.valid, codes == 0, found.fill)
                notes = {"codes": codes}
                if found.up_confidence is not None and found.levelled_only is not None:
                    notes["up_confidence"] = found.up_confidence
                    notes["levelled_only"] = found.levelled_only
                estimates.append((matrix, shown, *facts, notes))
        return pixels, estimates

    def _votes(self, inputs: Tensor) -> PoseField:
        field = self.network(inputs.to(next(self.network.parameters(), inputs).dtype))
        if not isinstance(field, PoseField):
            raise TypeError(f"a pose network must return a PoseField, got {type(field).__name__}")
        return PoseField._make(None if x is None else x.to(inputs.dtype) for x in field)


def _gradients_for(batches: list[Tensor]) -> AbstractContextManager:
    """A DataLoader's worker cannot hand on a tensor that tracks the weights' gradients."""
    in_worker = not is_traced() and torch.utils.data.get_worker_info() is not None
    unwanted = in_worker and not any(batch.requires_grad for batch in batches)
    return torch.no_grad() if unwanted else nullcontext()


def _joined(estimates: list[tuple]) -> tuple:
    """Several batches' estimates as one. They share the largest view, each at its top left."""
    if len(estimates) == 1:
        return estimates[0]
    matrices, sizes, *facts, notes = zip(*estimates, strict=True)
    noted = {name: torch.cat([each[name] for each in notes]) for name in notes[0]}
    return torch.cat(matrices), tuple(map(max, *sizes)), *map(torch.cat, facts), noted


def check_canonicalizer(canon: Any, hint: str = "") -> None:
    if not (isinstance(canon, nn.Module) and hasattr(canon, "views")):
        raise TypeError(
            "canon must be a canonicalizer, from affinet.load or affinet.fit, got "
            f"{type(canon).__name__}{hint}"
        )


def refuse_scripting(module: nn.Module) -> NoReturn:
    raise RuntimeError(
        f"torch.jit.script cannot compile a {type(module).__name__}; use torch.export.export, "
        "affinet.export or torch.jit.trace"
    )


def with_settings(canon: Any, **settings: Any) -> Any:
    """``canon`` with the settings that are not None. Fine-tuning either one trains both."""
    settings = {name: value for name, value in settings.items() if value is not None}
    if not isinstance(limits := settings.get("limits", Limits()), Limits):
        raise TypeError(f"limits must be a Limits, as affinet.Limits(angle=30), got {limits!r}")
    if not 0 <= settings.get("min_confidence", 0) <= 1:
        raise ValueError(f"min_confidence must be from 0 to 1, got {settings['min_confidence']}")
    twin = copy.copy(canon) if settings else canon
    for name, value in settings.items():
        setattr(twin, name, value)
    return twin

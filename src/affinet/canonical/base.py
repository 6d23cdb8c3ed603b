"""The contract of every canonicalizer. A family proposes poses and frames its view."""

import copy
import os
from abc import ABC, abstractmethod
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from affinet.canonical.inputs import Size, as_float_images
from affinet.canonical.limits import Limits
from affinet.canonical.reasons import Reason, coded
from affinet.canonical.view import Estimate, View
from affinet.geometry.devices import can_look_at
from affinet.geometry.groups import Group
from affinet.geometry.poses import PoseRanges
from affinet.geometry.resampling import resample
from affinet.geometry.transform import Transform
from affinet.geometry.warp import as_size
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


class BaseCanonicalizer(Configured, ABC):
    """What all families share. A family implements :meth:`propose` and :meth:`frame`."""

    SETTINGS: ClassVar[tuple[str, ...]] = ("limits", "min_confidence")
    """The arguments that a user may set later."""
    SHARP: ClassVar[bool] = False
    """Whether the view keeps the image's resolution, and so is resampled as files are."""
    group: Group
    ranges: PoseRanges
    size: Any  # None where it depends on the image.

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

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a safetensors file that ``affinet.load`` opens."""
        save_model(self, path)

    def forward(self, images: Tensor, size: Size | None = None) -> View:
        """Straighten ``(B, C, H, W)`` images of any size, float in [0, 1] or uint8.

        Another ``size`` shows the same field of view with more or fewer pixels. A blank or
        non-finite image gets the identity, ``valid`` false and confidence 0.
        """
        return self.views(images, 1, size)[0]

    def views(self, images: Tensor, count: int, size: Size | None = None) -> list[View]:
        """The views of the ``count`` likeliest poses, best first, each with its own confidence."""
        if count < 1:
            raise ValueError(f"count must be at least 1, got {count}")
        pixels, estimates = self._estimates(images, count, size)
        dtype = images.dtype if images.is_floating_point() else pixels.dtype
        views = []
        for (matrix, shown, angle, confidence, valid, changed, fill), codes in estimates:
            with torch.autocast(pixels.device.type, enabled=False):
                image = resample(pixels, matrix, shown, fill, sharp=self.SHARP).to(dtype)
            transform = Transform(matrix, as_size(pixels.shape[-2:]), shown)
            views.append(View(image, transform, confidence, valid, angle, changed, codes))
        return views

    def estimate(self, images: Tensor, size: Size | None = None) -> Estimate:
        """Find the pose, and resample nothing."""
        fields, codes = self._estimates(images, 1, size)[1][0]
        estimate = Estimate(*fields)
        estimate.codes = codes
        return estimate

    def _estimates(self, images: Tensor, count: int, size: Size | None) -> tuple[Tensor, list]:
        pixels, size = as_float_images(images), None if size is None else as_size(size)
        weight = next(self.network.parameters(), pixels)
        if weight.device != pixels.device:
            raise ValueError(f"the model is on {weight.device}, the images on {pixels.device}")
        seen = pixels.detach()
        finite = (seen.abs().amax((1, 2, 3)) < torch.inf) & ~seen.sum((1, 2, 3)).isnan()
        if not (can_look_at(finite) and finite.all()):
            pixels = torch.where(finite[:, None, None, None], pixels, 0.0)
        estimates = []
        # Half precision would cost whole pixels, and the network is small.
        with torch.autocast(pixels.device.type, enabled=False):
            for found in self.propose(pixels, count):
                reasons = {**found.reasons, Reason.NOT_FINITE: ~finite}
                reasons[Reason.UNSURE] = found.confidence < self.min_confidence
                if self.limits is not None:
                    reasons[Reason.PAST_LIMIT] = ~self.limits.allow(found.pose).to(finite.device)
                codes = coded(reasons)
                framed = self.frame(found, codes == 0, pixels.shape[-2:], size)
                facts = (found.angle, found.confidence, found.valid, codes == 0, found.fill)
                estimates.append(((*framed, *facts), codes))
        return pixels, estimates

    def _votes(self, inputs: Tensor) -> PoseField:
        field = self.network(inputs.to(next(self.network.parameters(), inputs).dtype))
        if not isinstance(field, PoseField):
            raise TypeError(f"a pose network must return a PoseField, got {type(field).__name__}")
        return PoseField._make(None if x is None else x.to(inputs.dtype) for x in field)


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

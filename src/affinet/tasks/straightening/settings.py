"""From the model and the options that a caller gives to what straightens a file."""

import copy
import os
from dataclasses import dataclass, replace
from typing import Any, Self

import torch

from affinet.canonical.base import BaseCanonicalizer, with_options
from affinet.canonical.limits import Limits
from affinet.canonical.options import LIMITS, TOLERANCE, OneOf, OptionError
from affinet.tasks.loading import load_canonicalizer
from affinet.tasks.straightening.file import FileCorrector
from affinet.tasks.straightening.page import PageCorrector
from affinet.tasks.straightening.selection import Selection
from affinet.zoo.loading import shipped_names

Place = str | os.PathLike[str]

# These values ask for nothing special, so they suit a model that lacks the option.
_NEUTRAL = {"shear": False, "perspective": False, "correct": "all"}


def _given(options: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}


@dataclass(frozen=True)
class Settings:
    """The arguments of ``straighten`` that another machine needs, to do a file in the same way.

    Attributes:
        options: Those that are the model's, and ``limits`` those of its :class:`Limits`. A value
            of None leaves the model's own.
    """

    model: Place | BaseCanonicalizer
    backbone: Place | None
    device: str | torch.device | None
    options: dict[str, Any]
    limits: dict[str, float | None]
    size: tuple[int, int] | None
    canvas: str
    max_skew: float | None
    instances: bool
    selection: Selection
    keep_format: bool
    turn_pixels: bool
    format: str | None
    in_place: bool
    max_pixels: int
    previews: bool

    def absolute(self) -> Self:
        """For a process with another working folder."""

        def found(place: Any) -> Any:
            is_path = isinstance(place, str | os.PathLike) and os.path.exists(place)
            return os.path.abspath(place) if is_path and place not in shipped_names() else place

        return replace(self, model=found(self.model), backbone=found(self.backbone))

    def corrector(self) -> FileCorrector:
        canon = self._loaded()
        OneOf(tuple(canon.canvases())).checked("canvas", self.canvas)
        if self.max_skew is not None:
            TOLERANCE.checked("max_skew", self.max_skew)
            if "correct" not in canon.OPTIONS:
                raise OptionError("max_skew needs a model of pages or photos; try max_angle")
        if self.instances and "max_overlap" not in canon.OPTIONS:
            raise OptionError("instances needs a model of one reference, from fit --reference")
        asked = {
            name: value
            for name, value in _given(self.options).items()
            if name in canon.OPTIONS or name not in _NEUTRAL or value != _NEUTRAL[name]
        }
        if limits := _given(self.limits):
            limits = {name: LIMITS[name].checked(f"max_{name}", x) for name, x in limits.items()}
            asked["limits"] = replace(canon.limits or Limits(), **limits)
        options = canon.file_defaults(self.canvas, self.turn_pixels) | asked
        turn_pixels = options.pop("turn_pixels", True)
        canon = with_options(canon, **options)
        return FileCorrector(
            PageCorrector(canon, self.size, self.canvas, self.max_skew, self.instances),
            self.selection,
            self.keep_format,
            turn_pixels,
            self.format,
            self.in_place,
            self.max_pixels,
            self.previews,
        )

    def _loaded(self) -> BaseCanonicalizer:
        model: Any = self.model
        if isinstance(model, str | os.PathLike):
            return load_canonicalizer(os.fspath(model), self.backbone).to(self.device)
        if self.backbone is not None:
            raise ValueError("this model is loaded already; give backbone to affinet.load")
        if not isinstance(model, BaseCanonicalizer):
            raise TypeError(
                f"model must be a name such as 'text', a file or a canonicalizer, got "
                f"{type(model).__name__}"
            )
        if self.device is None and not any(part.training for part in model.modules()):
            return model
        return copy.deepcopy(model).to(self.device).eval()

"""Any model, behind a canonicalizer."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from affinet.canonical.base import with_settings
from affinet.canonical.limits import Limits
from affinet.canonical.view import View
from affinet.geometry.devices import can_look_at
from affinet.geometry.fields import FieldType, as_field_type
from affinet.geometry.warp import as_size
from affinet.nn._arguments import positive_int
from affinet.wrapping.combining import combine, pose_weights
from affinet.wrapping.preprocessing import Levels, Preprocessing, find_needs, input_channels


class Canonicalized(nn.Module):
    """Straighten images, run a model on them, and if asked map its answer back.

    It takes ``(B, C, H, W)`` images, float in [0, 1] or uint8, or a list of ``(C, H, W)`` images
    of any sizes. Further arguments go to the model, with any masks and boxes in them moved into
    the view. Gradients reach the model, the canonicalizer and the images.

    Args:
        canon: A canonicalizer. Its weights are shared, and its settings are never changed.
        model: A module or a function of a batch of images.
        size: The side, or (height, width), of what the model sees. The default is the size that
            a timm or Hugging Face model names, and otherwise the canonicalizer's.
        output: ``"invariant"`` returns the model's answer, as a classifier needs.
            ``"equivariant"`` puts it back on the input's grid with :meth:`View.restore`.
        mean: Subtracted from the [0, 1] images. The default is a timm or Hugging Face model's.
        std: Divides them after that, likewise.
        channels: How many channels the model takes; grey and RGB are converted to each other. The
            default is read from its first layer.
        limits: In place of the canonicalizer's own limits on the correction.
        min_confidence: In place of its own threshold, below which an image is left alone.
        poses: Run the model on this many of the likeliest poses, and merge its answers,
            weighted by each pose's confidence.
        combine: How to merge them. ``"logits"`` averages the probabilities along axis 1 and returns
            logits; ``"mean"`` averages the outputs. Labels are voted on, and detections pooled.
        field_type: What the channels of an equivariant output mean, if they are not scalars.
    """

    def __init__(
        self,
        canon: nn.Module,
        model: Callable[..., Any],
        size: int | Sequence[int] | None = None,
        output: str = "invariant",
        *,
        mean: Levels | None = None,
        std: Levels | None = None,
        channels: int | None = None,
        limits: Limits | None = None,
        min_confidence: float | None = None,
        poses: int = 1,
        combine: str = "logits",
        field_type: str | FieldType | None = None,
    ) -> None:
        super().__init__()
        _check_parts(canon, model)
        _check_choice("output", output, ("invariant", "equivariant"))
        _check_choice("combine", combine, ("logits", "mean"))
        channels = None if channels is None else positive_int("channels", channels)
        if field_type is not None and output != "equivariant":
            raise ValueError('field_type describes a restored output: pass output="equivariant"')
        needs = find_needs(model, levels_given=mean is not None and std is not None)
        given: dict[str, Any] = {"size": size, "mean": mean, "std": std}
        needs = needs._replace(**{key: value for key, value in given.items() if value is not None})

        self.canon: Any = with_settings(canon, limits=limits, min_confidence=min_confidence)
        self.preprocessing = Preprocessing(channels or input_channels(model), needs)
        self.model = model
        self.size = None if needs.size is None else as_size(needs.size)
        self.output, self.poses, self.combine = output, positive_int("poses", poses), combine
        self.field_type = None if field_type is None else as_field_type(field_type)
        self.training = self.preprocessing.training = getattr(model, "training", canon.training)
        if (weight := next(self.parameters(), None)) is not None:
            self.preprocessing.to(weight.device)

    def forward(self, images: Tensor | Sequence[Tensor], *args: Any, **kwargs: Any) -> Any:
        if isinstance(images, list | tuple):
            return self._one_by_one(images, args, kwargs)
        if self.poses == 1:
            views = [self.canon(images, size=self.size)]
        else:
            views = self.canon.views(images, self.poses, size=self.size)
        if self.preprocessing.normalises:
            _warn_if_normalised(views[0].image)
        answers = [self._answer(view, args, kwargs) for view in views]
        if len(answers) == 1:
            return answers[0]
        seen = None
        if self.output == "equivariant":
            seen = torch.stack([view.transform.inverse().valid_mask()[:, 0] for view in views])
        weights = pose_weights([view.confidence for view in views])
        return combine(answers, weights, seen, self.combine == "logits" and not self.field_type)

    def _answer(self, view: View, args: tuple, kwargs: dict[str, Any]) -> Any:
        inputs = self.preprocessing(view.image)
        weights = self.model.parameters() if isinstance(self.model, nn.Module) else ()
        dtype = next((w.dtype for w in weights if w.is_floating_point()), inputs.dtype)
        if args or kwargs:
            args, kwargs = (
                tuple(view.transform(dict(enumerate(args))).values()),
                view.transform(kwargs),
            )
        answer = self.model(inputs.to(dtype), *args, **kwargs)
        if self.output == "invariant" or (isinstance(answer, Tensor) and answer.ndim == 0):
            return answer
        return view.restore(answer, field_type=self.field_type)

    def _one_by_one(self, images: Sequence[Tensor], args: tuple, kwargs: dict[str, Any]) -> Any:
        """Scores come back as one batch, losses as their mean, and the rest as a list."""
        if not images or not all(isinstance(x, Tensor) and x.ndim == 3 for x in images):
            got = [tuple(x.shape) if isinstance(x, Tensor) else type(x).__name__ for x in images]
            raise ValueError(f"a list must hold one or more (C, H, W) tensors, got {got[:5]}")

        def share(x: Any, index: int) -> Any:
            has_length = isinstance(x, list | tuple) or (isinstance(x, Tensor) and x.ndim > 0)
            return x[index : index + 1] if has_length and len(x) == len(images) else x

        answers = [
            self.forward(
                image[None],
                *(share(value, index) for value in args),
                **{key: share(value, index) for key, value in kwargs.items()},
            )
            for index, image in enumerate(images)
        ]
        if isinstance(answers[0], list) and len(answers[0]) == 1:
            return [answer[0] for answer in answers]
        only_losses = all(getattr(x, "ndim", 0) == 0 for x in pytree.tree_leaves(answers[0]))
        if self.output == "invariant" or only_losses:
            return pytree.tree_map(_join, *answers)
        return pytree.tree_map_only(Tensor, lambda x: x.squeeze(0), answers)

    def extra_repr(self) -> str:
        return f"size={self.size}, output={self.output!r}, poses={self.poses}"


def _join(*parts: Any) -> Any:
    if not isinstance(parts[0], Tensor):
        return parts[0]
    return torch.cat(parts) if parts[0].ndim else torch.stack(parts).mean()


def _check_parts(canon: Any, model: Any) -> None:
    if not (isinstance(canon, nn.Module) and hasattr(canon, "views")):
        raise TypeError(
            f"canon must be a canonicalizer, from affinet.load or affinet.fit, got "
            f"{type(canon).__name__}; it comes first, and the model second"
        )
    if not callable(model):
        raise TypeError(f"model must be a module or a function, got {type(model).__name__}")


def _check_choice(name: str, value: str, choices: tuple[str, str]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be {choices[0]!r} or {choices[1]!r}, got {value!r}")


def _warn_if_normalised(images: Tensor) -> None:
    if can_look_at(images) and ((images < -0.5) | (images > 1.5)).any():
        warnings.warn(
            "these images are not in [0, 1]. Canonicalized normalises them for the model, so leave "
            "that step out of your own preprocessing",
            stacklevel=3,
        )

"""Any model, behind a canonicalizer."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from affinet.canonical.base import (
    BaseCanonicalizer,
    check_canonicalizer,
    refuse_scripting,
    with_options,
)
from affinet.canonical.inputs import SURELY_0_TO_255, Images, as_batch, as_singles, device_of
from affinet.canonical.limits import Limits
from affinet.canonical.restoring import LAYOUT_ADVICE
from affinet.canonical.view import View
from affinet.geometry.devices import is_eager_cpu, is_traced
from affinet.geometry.fields import FieldType, as_field_type
from affinet.geometry.transform.coordinates import as_layouts, layout_for, map_table
from affinet.geometry.transform.inputs import walk, warn_of_unmapped
from affinet.geometry.transform.transform import Transform, map_tensor
from affinet.geometry.warp import as_size
from affinet.nn._arguments import positive_int
from affinet.wrapping.combining import check_mergeable, combine, pose_weights
from affinet.wrapping.distributed import visiting
from affinet.wrapping.preprocessing import Levels, Preprocessing, find_needs, input_channels


class Canonicalized(nn.Module):
    """Straighten images, run a model on them, and if asked map its answer back.

    It takes whatever a canonicalizer takes, or a Hugging Face processor's output as keywords. A
    list's images are run one at a time. Further arguments go to the model, with any masks and boxes
    in them moved into the view. Gradients reach the model, the images, and the pose network of a
    canonicalizer of objects.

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
        whole: Zoom out as far as it takes for the model to see every input pixel. Behind a
            canonicalizer of photos, an equivariant model always does.
        layout: The columns of an equivariant output that is a table, as for :meth:`View.restore`:
            ``"xyxy score label"`` for YOLO's rows.
    """

    def __init__(
        self,
        canon: BaseCanonicalizer,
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
        whole: bool = False,
        layout: str | Mapping[str, str] | None = None,
    ) -> None:
        super().__init__()
        check_canonicalizer(canon, "; it comes first, and the model second")
        if not callable(model):
            raise TypeError(f"model must be a module or a function, got {type(model).__name__}")
        _check_choice("output", output, ("invariant", "equivariant"))
        _check_choice("combine", combine, ("logits", "mean"))
        channels = None if channels is None else positive_int("channels", channels)
        for name, value in (("field_type", field_type), ("layout", layout)):
            if value is not None and output != "equivariant":
                raise ValueError(f'{name} describes a restored output: pass output="equivariant"')
        needs = find_needs(model, levels_given=mean is not None and std is not None)
        given: dict[str, Any] = {"size": size, "mean": mean, "std": std}
        needs = needs._replace(**{key: value for key, value in given.items() if value is not None})

        self.canon = with_options(canon, limits=limits, min_confidence=min_confidence)
        self.preprocessing = Preprocessing(channels or input_channels(model), needs)
        self.model = model
        self.size = None if needs.size is None else as_size(needs.size)
        self.output, self.poses, self.combine = output, positive_int("poses", poses), combine
        self.field_type = None if field_type is None else as_field_type(field_type)
        self.whole = whole or canon.wrapper_defaults(output).get("whole", False)
        self.layouts = as_layouts(layout)
        if self.poses > 1 and None in self.layouts:
            check_mergeable(self.layouts[None])
        self.training = self.preprocessing.training = getattr(model, "training", canon.training)
        if (weight := next(self.parameters(), None)) is not None:
            self.preprocessing.to(weight.device)

    def forward(self, images: Images | None = None, *args: Any, **kwargs: Any) -> Any:
        if images is None:
            return self._processed(kwargs)
        if isinstance(images, list | tuple):
            return self._one_by_one(as_singles(images, device_of(self.canon)), args, kwargs)
        return self._run(as_batch(images, device_of(self.canon)), self.model, args, kwargs)

    def __prepare_scriptable__(self) -> NoReturn:
        refuse_scripting(self)

    def _processed(self, kwargs: dict[str, Any]) -> Any:
        if "pixel_values" not in kwargs:
            raise TypeError(f"expected images, or a processor's pixel_values, got {list(kwargs)}")
        images: Any = self.preprocessing.undo(kwargs.pop("pixel_values"))
        # The view has no padding, so the model needs no mask.
        mask = kwargs.pop("pixel_mask", None)
        if mask is not None and not is_traced() and not mask.all():
            if kwargs or self.poses > 1:
                raise ValueError(
                    "a padded batch takes no further arguments, and only poses=1; "
                    "pass a list of the images themselves, as robust(images, ...)"
                )
            pairs = zip(images, mask.bool(), strict=True)
            images = [image[:, real.any(1)][:, :, real.any(0)] for image, real in pairs]

        def by_name(x: Tensor, **others: Any) -> Any:
            return self.model(pixel_values=x, **others)

        # A model of text and images, such as CLIP, takes the text first.
        model = by_name if hasattr(self.model, "main_input_name") else self.model
        return self._run(images, model, (), kwargs)

    def _run(self, images: Images, model: Callable, args: tuple, kwargs: dict[str, Any]) -> Any:
        if self.poses == 1:
            views = [self.canon(images, size=self.size, whole=self.whole)]
        else:
            views = self.canon.views(images, self.poses, size=self.size, whole=self.whole)
        if self.preprocessing.normalises:
            _warn_if_normalised(views[0].image)
        answers = [self._answer(view, model, args, kwargs) for view in views]
        if len(answers) == 1:
            return answers[0]
        seen = None
        if self.output == "equivariant":
            seen = torch.stack([view.transform.inverse().valid_mask()[:, 0] for view in views])
        weights = pose_weights([view.confidence for view in views])
        logits = self.combine == "logits" and not self.field_type
        return combine(answers, weights, seen, logits, self.layouts)

    def _answer(self, view: View, model: Callable, args: tuple, kwargs: dict[str, Any]) -> Any:
        inputs = visiting(self.preprocessing(view.image), self.canon)
        weights = self.model.parameters() if isinstance(self.model, nn.Module) else ()
        dtype = next((w.dtype for w in weights if w.is_floating_point()), inputs.dtype)
        if args or kwargs:
            args = tuple(self._into(view, dict(enumerate(args))).values())
            kwargs = self._into(view, kwargs)
        answer = model(inputs.to(dtype), *args, **kwargs)
        if self.output == "invariant" or (isinstance(answer, Tensor) and answer.ndim == 0):
            return answer
        layout: Any = self.layouts
        return view.restore(answer, field_type=self.field_type, layout=layout)

    def _into(self, view: View, arguments: dict[Any, Any]) -> dict[Any, Any]:
        def leaf(transform: Transform, x: Tensor, key: str | None) -> Tensor:
            layout = layout_for(self.layouts, x, key) if key else None
            if layout is None:
                return map_tensor(transform, x, key)
            return map_table(transform, x, layout, clip=False)

        moved = walk(view.transform, arguments, leaf)
        warn_of_unmapped(arguments, moved, self.layouts, "input", LAYOUT_ADVICE)
        return moved

    def _one_by_one(self, images: list[Tensor], args: tuple, kwargs: dict[str, Any]) -> Any:
        """Scores come back as one batch, losses as their mean, and the rest as a list."""

        def share(x: Any, index: int) -> Any:
            has_length = isinstance(x, list | tuple) or (isinstance(x, Tensor) and x.ndim > 0)
            return x[index : index + 1] if has_length and len(x) == len(images) else x

        answers = [
            self.forward(
                image,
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
        least = 3 if self.layouts else 0  # A table of one row has no batch axis to lose.
        return pytree.tree_map_only(
            Tensor, lambda x: x.squeeze(0) if x.ndim >= least else x, answers
        )

    def extra_repr(self) -> str:
        return f"size={self.size}, output={self.output!r}, poses={self.poses}"


def _join(*parts: Any) -> Any:
    if not isinstance(parts[0], Tensor):
        return parts[0]
    return torch.cat(parts) if parts[0].ndim else torch.stack(parts).mean()


def _check_choice(name: str, value: str, choices: tuple[str, str]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be {choices[0]!r} or {choices[1]!r}, got {value!r}")


def _warn_if_normalised(images: Tensor) -> None:
    # Of larger values the canonicalizer has warned.
    if (
        is_eager_cpu(images)
        and ((images < -0.5) | (images > 1.5)).any()
        and images.max() <= SURELY_0_TO_255
    ):
        warnings.warn(
            "these images are not in [0, 1]. Canonicalized normalises them for the model, so leave "
            "that step out of your own preprocessing",
            stacklevel=4,
        )

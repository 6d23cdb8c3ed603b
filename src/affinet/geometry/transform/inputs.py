"""Reading the tensors that a Transform is given, torchvision's tv_tensors among them."""

import sys
from dataclasses import dataclass
from typing import Any

from torch import Tensor

_TV_KINDS = ("Image", "Video", "Mask", "BoundingBoxes", "KeyPoints")


@dataclass(frozen=True, eq=False)
class Maps:
    """The fields of a ``Transform``, which is built on these modules."""

    matrix: Tensor
    input_size: tuple[int, int]
    output_size: tuple[int, int]


def tv_kind(x: Any) -> str | None:
    """The name of the tv_tensor class of ``x``, if it has one."""
    # Whoever holds a tv_tensor has imported torchvision, so it is never imported here.
    module = sys.modules.get("torchvision.tv_tensors")
    return next((kind for kind in _TV_KINDS if isinstance(x, getattr(module, kind, ()))), None)


def plain(x: Any, what: str) -> Tensor:
    if not isinstance(x, Tensor):
        raise TypeError(
            f"{what} must be a tensor, or a list with one for each image, got "
            f"{type(x).__name__}; torch.as_tensor converts arrays and nested numbers"
        )
    return x.as_subclass(Tensor) if tv_kind(x) else x


def rewrap(result: Tensor, like: Tensor, transform: Maps) -> Tensor:
    """Give ``result`` the tv_tensor type of ``like``, on the output's canvas."""
    if tv_kind(like) is None:
        return result
    canvas = {"canvas_size": transform.output_size} if hasattr(like, "canvas_size") else {}
    return sys.modules["torchvision.tv_tensors"].wrap(result, like=like, **canvas)


def check_batch(transform: Maps, x: Tensor, item_dims: int, what: str) -> None:
    """Refuse ``x`` unless it has a batch axis before its last ``item_dims``, or needs none."""
    count, kind = transform.matrix.shape[0], tv_kind(x)
    item_dims = {"Image": 3, "Video": 4, "BoundingBoxes": x.ndim, "KeyPoints": x.ndim}.get(
        kind or "", item_dims
    )
    if not ((x.ndim > item_dims and x.shape[0] == count) or count == 1):
        raise ValueError(
            f"this transform holds {count} maps, so {what} need a batch axis of {count}, or a "
            f"list of {count} items; got {kind or 'a tensor'} of shape {tuple(x.shape)}. "
            "For one image's use transform[i]"
        )
    canvas = getattr(x, "canvas_size", None)
    if canvas is not None and tuple(canvas) != transform.input_size:
        raise ValueError(
            f"this transform starts from size {transform.input_size}, but the {kind} have "
            f"canvas_size {tuple(canvas)}; to map from its output use transform.inverse()"
        )

"""What a canonicalizer returns, and the way from it back to the input."""

from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor

from affinet.geometry.matrices import affine
from affinet.geometry.transform import Transform
from affinet.geometry.transform_dispatch import declared_kind, map_tensor, walk
from affinet.geometry.transform_inputs import plain, rewrap

# Keys under which torchvision's and Hugging Face's models give maps that have no channel axis.
_MAP_KEYS = ("out", "aux", "depth", "predicted_depth", "segmentation")


@dataclass(frozen=True, eq=False)
class View:
    """A batch of straightened images.

    Attributes:
        image: ``(B, C, h, w)``.
        transform: The maps from input pixels to those of ``image``.
        confidence: ``(B,)`` in [0, 1]; higher is surer.
        valid: ``(B,)``; false for a blank or non-finite image.
        angle: ``(B,)`` degrees by which the content was turned counter-clockwise from upright.
        changed: ``(B,)``; false where the image was passed through uncorrected.
    """

    image: Tensor
    transform: Transform
    confidence: Tensor
    valid: Tensor
    angle: Tensor
    changed: Tensor

    def restore(self, output: Any, *, fill: float | Literal["edge"] = 0) -> Any:
        """Put what a model made of ``image`` back on the input's grid, in the same form.

        Float maps, ``(B, C, h', w')``, are interpolated, and integer or bool masks keep their
        labels. Either may be coarser or finer than the view, whose whole area it is taken to
        cover. Boxes and points are in the view's pixels, and boxes are clipped to the input.
        tv_tensors, detectors' dicts, Hugging Face's outputs, and lists and tuples of all these
        are searched for such things; scores and labels in them are kept.

        Args:
            fill: The value of input pixels that the view does not show, or ``"edge"`` for that of
                the nearest pixel it shows.
        """
        count = self.transform.matrix.shape[0]
        if type(output) is Tensor and output.ndim < 3 and output.shape[:1] == (count,):
            raise ValueError(
                f"an output of shape {tuple(output.shape)} has no place in the image. Class scores "
                'need no restoring; name coordinates, as in restore({"boxes": output})'
            )
        return walk(self.transform.inverse(), output, partial(_restore_tensor, fill=fill))


torch.export.register_dataclass(View, serialized_type_name="affinet.View")


def _resize(source: tuple[int, int], target: tuple[int, int], like: Tensor) -> Transform:
    """The map that lays one grid's outer edges on another's."""
    zoom = torch.stack([like.new_full((), target[axis] / source[axis]) for axis in (1, 0)])
    eye = torch.eye(2, dtype=like.dtype, device=like.device)
    return Transform(affine(eye * zoom, (zoom - 1) / 2), source, target)


def _is_map(x: Tensor, key: str | None, size: tuple[int, int]) -> bool:
    if x.ndim < 2 or "attention" in (key or ""):
        return False
    (h, w), (height, width) = x.shape[-2:], size
    if (h, w) == size or key in _MAP_KEYS or (x.ndim > 3 and key in (None, "", "logits")):
        return key not in _MAP_KEYS or x.ndim > 2 or (h, w) == size or not x.is_floating_point()
    if x.ndim < 4 and x.is_floating_point() and (key or w in (2, 4)):
        return False  # tokens, class scores or coordinates
    # A stride rounds each side by less than a pixel.
    same_shape = (h - 1) * width < (w + 1) * height and (w - 1) * height < (h + 1) * width
    return same_shape and (x.ndim > 2 or key is None)


def _restore_map(back: Transform, x: Tensor, labels: bool, fill: Any) -> Tensor:
    size = (x.shape[-2], x.shape[-1])
    back = back.to(x.device)
    if size != back.input_size:
        back = back @ _resize(size, back.input_size, back.matrix)
    if labels:
        return back.masks(x, fill=fill)
    # Blending with the fill would fade a coarse map over half a cell along its border.
    out = plain(back.images(x, fill="edge"), "maps")
    if fill != "edge":
        if not isinstance(fill, int | float):
            raise ValueError(f'fill must be a number or "edge", got {fill!r}')
        inside = back.valid_mask()[:, 0]
        inside = inside[0] if x.ndim == 2 else inside[:, *[None] * (x.ndim - 3)]
        out = torch.where(inside, out, fill)
    return rewrap(out, x, back)


def _restore_relative_boxes(back: Transform, x: Tensor) -> Tensor:
    """Hugging Face's detectors give (cx, cy, w, h) as shares of the image's sides."""
    unit, like = (1, 1), back.matrix
    whole = _resize(back.output_size, unit, like) @ back @ _resize(unit, back.input_size, like)
    return whole.boxes(x, format="cxcywh", clip=True)


def _restore_tensor(back: Transform, x: Tensor, key: str | None, fill: Any) -> Tensor:
    kind = declared_kind(x, key)
    if key == "pred_boxes" and kind is None:
        return _restore_relative_boxes(back, x)
    if kind in ("images", "masks") or (kind is None and _is_map(x, key, back.input_size)):
        labels = declared_kind(x, None) == "masks" or not (
            x.is_floating_point() or kind == "images"
        )
        return _restore_map(back, x, labels, fill)
    if kind is None and (key is not None and (key or x.ndim < 3)):
        return x
    if kind is None and x.shape[-1:] not in ((2,), (4,)):
        if key is not None:
            return x
        raise ValueError(
            f"expected maps with the proportions of the view, {back.input_size}, (..., 2) points "
            f"or (..., 4) boxes, got shape {tuple(x.shape)}"
        )
    if kind == "boxes" or (kind is None and x.shape[-1] == 4):
        return back.boxes(x, clip=not hasattr(x, "clamping_mode"))
    return map_tensor(back, x, key)

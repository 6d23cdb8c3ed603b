"""What a canonicalizer returns, and the way from it back to the input."""

from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from affinet.canonical.reasons import Reason, decoded
from affinet.canonical.restoring import restore_tensor
from affinet.geometry.fields import FieldType
from affinet.geometry.transform import Transform
from affinet.geometry.transform.inputs import tv_kind
from affinet.geometry.transform.nesting import walk


class _Estimated(NamedTuple):
    matrix: Tensor
    size: tuple[int, int]
    angle: Tensor
    confidence: Tensor
    valid: Tensor
    changed: Tensor
    fill: Tensor


class _Explained:
    codes: Tensor | None = None

    @property
    def reason(self) -> list[Reason | None]:
        """For each image, why it was left alone; None where it was corrected."""
        if self.codes is None:
            raise AttributeError("only what a canonicalizer returned has reasons")
        return decoded(self.codes)


class Estimate(_Estimated, _Explained):
    """A pose that has not been applied. Fields that :class:`View` has too mean the same.

    Attributes:
        matrix: ``(B, 3, 3)``, from input pixels to those of a view of ``size``.
        fill: ``(B, C)``, the background's colour.
    """


@dataclass(frozen=True, eq=False)
class View(_Explained):
    """A batch of straightened images.

    Attributes:
        image: ``(B, C, h, w)``.
        transform: The maps from input pixels to those of ``image``.
        confidence: ``(B,)`` in [0, 1]; higher is surer.
        valid: ``(B,)``; false for a blank or non-finite image.
        angle: ``(B,)`` degrees by which the content was turned counter-clockwise from upright.
        changed: ``(B,)``; false where the image was passed through uncorrected.
        codes: ``(B,)``; :attr:`reason` as numbers, which can be traced and moved.
    """

    image: Tensor
    transform: Transform
    confidence: Tensor
    valid: Tensor
    angle: Tensor
    changed: Tensor
    codes: Tensor | None = None

    def restore(
        self,
        output: Any,
        *,
        fill: float | Literal["edge"] = 0,
        field_type: str | FieldType | None = None,
    ) -> Any:
        """Put what a model made of ``image`` back on the input's grid, in the same form.

        Float maps, ``(B, C, h', w')``, are interpolated, and integer or bool masks keep their
        labels. Either may be coarser or finer than the view, whose whole area it is taken to
        cover. Boxes and points are in the view's pixels, and boxes are clipped to the input.
        tv_tensors, detectors' dicts, Hugging Face's outputs, and lists and tuples of all these
        are searched for such things; scores and labels in them are kept.

        Args:
            fill: The value of input pixels that the view does not show, or ``"edge"`` for that of
                the nearest pixel it shows.
            field_type: What the channels of float maps mean, if not scalars: ``"1 vector"`` for
                optical flow. Components are taken to be in the view's pixels.
        """
        is_table = isinstance(output, Tensor) and not tv_kind(output) and output.ndim < 3
        if is_table and output.shape[:1] == self.transform.matrix.shape[:1]:
            raise ValueError(
                f"an output of shape {tuple(output.shape)} has no place in the image. Class scores "
                'need no restoring (use output="invariant"); name coordinates: {"boxes": output}'
            )
        leaf = partial(restore_tensor, fill=fill, field_type=field_type)
        return walk(self.transform.inverse(), output, leaf)


torch.export.register_dataclass(View, serialized_type_name="affinet.View")

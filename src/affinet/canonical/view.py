"""What a canonicalizer returns, and the way from it back to the input."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from affinet.canonical.proposal import Reason, decoded
from affinet.canonical.restoring import restore
from affinet.geometry.fields import FieldType
from affinet.geometry.transform import Transform
from affinet.geometry.transform.coordinates import as_layouts


@dataclass(frozen=True, eq=False)
class Estimate:
    """A pose that has not been applied. Fields that :class:`View` has too mean the same.

    It unpacks into its first seven fields.

    Attributes:
        matrix: ``(B, 3, 3)``, from input pixels to those of a view of ``size``.
        fill: ``(B, C)``, the background's colour.
    """

    matrix: Tensor
    size: tuple[int, int]
    angle: Tensor
    confidence: Tensor
    valid: Tensor
    changed: Tensor
    fill: Tensor
    codes: Tensor | None = None
    up_confidence: Tensor | None = None
    levelled_only: Tensor | None = None
    corners: Tensor | None = None
    rotation_only: Tensor | None = None

    @property
    def reason(self) -> list[Reason | None]:
        """For each image, why it was left alone; None where it was corrected."""
        return decoded(self.codes)


def concatenated(estimates: list[Estimate]) -> Estimate:
    """Several batches' estimates as one. They share the largest view, each at its top left."""
    if len(estimates) == 1:
        return estimates[0]
    columns = {name: [vars(one)[name] for one in estimates] for name in vars(estimates[0])}
    height, width = map(max, *columns.pop("size"))
    tensors = {name: torch.cat(parts) for name, parts in columns.items() if parts[0] is not None}
    return Estimate(size=(height, width), **tensors)


@dataclass(frozen=True, eq=False)
class View:
    """A batch of straightened images.

    Attributes:
        image: ``(B, C, h, w)``, float.
        transform: The maps from input pixels to those of ``image``. After a list of mixed sizes
            its ``input_size`` is None, and ``transform[i]`` has each image's.
        confidence: ``(B,)`` in [0, 1]; higher is surer.
        valid: ``(B,)``; false for a blank or non-finite image.
        angle: ``(B,)`` degrees by which the content was rotated counter-clockwise from upright.
        changed: ``(B,)``; false where the image was passed through uncorrected.
        codes: ``(B,)``; :attr:`reason` as numbers, which can be traced and moved.
        up_confidence: ``(B,)`` in [0, 1], for pages: the confidence in the orientation, given the
            angle of the lines. It is None for other families, and so is ``levelled_only``.
        levelled_only: ``(B,)``; true where the lines were found but not the orientation. Then
            ``angle`` is the smallest rotation that deskews them, and ``confidence`` is about that.
        corners: ``(B, 4, 2)``, for pages with ``perspective``: the paper's corners in input pixels,
            clockwise from the upright page's top left, or NaN where they were not found.
        rotation_only: ``(B,)``, for pages with ``perspective``; true where neither the paper nor
            its content showed any, so that the result is the same as without that option.
    """

    image: Tensor
    transform: Transform
    confidence: Tensor
    valid: Tensor
    angle: Tensor
    changed: Tensor
    codes: Tensor | None = None
    up_confidence: Tensor | None = None
    levelled_only: Tensor | None = None
    corners: Tensor | None = None
    rotation_only: Tensor | None = None

    @property
    def reason(self) -> list[Reason | None]:
        """For each image, why it was left alone; None where it was corrected."""
        return decoded(self.codes)

    def restore(
        self,
        output: Any,
        *,
        fill: float | Literal["edge"] = 0,
        field_type: str | FieldType | None = None,
        layout: str | Mapping[str, str] | None = None,
    ) -> Any:
        """Put what a model made of ``image`` back on the input's grid, in the same form.

        Float maps, ``(B, C, h', w')``, are interpolated, and integer or bool masks keep their
        labels. Either may be coarser or finer than the view, whose whole area it is taken to
        cover. Boxes and points are in the view's pixels, and boxes are clipped to the input.
        tv_tensors, detectors' dicts, Hugging Face's outputs, and lists and tuples of all these
        are searched for such things; scores and labels in them are kept. Where the inputs' sizes
        differ, a batch of maps comes back as a list.

        Args:
            fill: The value of input pixels that the view does not show, or ``"edge"`` for that of
                the nearest pixel it shows.
            field_type: What the channels of float maps mean, if not scalars: ``"1 vector"`` for
                optical flow. Components are taken to be in the view's pixels.
            layout: The columns of a table, ``(B, N, k)`` or a list with an ``(N, k)`` for each
                image: ``"xyxy score label"`` for YOLO's rows. A dict gives the layouts of some of
                the output's keys, as in ``{"landmarks": "xy"}``.
        """
        return restore(self.transform.inverse(), output, fill, field_type, as_layouts(layout))


class _Tensors(NamedTuple):
    image: Tensor
    matrix: Tensor
    confidence: Tensor
    valid: Tensor
    angle: Tensor
    changed: Tensor


class _TracedView(_Tensors):
    view: View

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "view"), name)


def traceable(view: View) -> Any:
    """The tuple that ``torch.jit.trace`` needs. To the code being traced it is still a view."""
    facts = (view.confidence, view.valid, view.angle, view.changed)
    traced = _TracedView(view.image, view.transform.matrix, *facts)
    traced.view = view
    return traced


torch.export.register_dataclass(View, serialized_type_name="affinet.View")
torch.export.register_dataclass(Estimate, serialized_type_name="affinet.Estimate")

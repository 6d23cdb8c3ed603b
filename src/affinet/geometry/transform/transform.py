"""A batch of maps between two pixel grids, which applies to images and annotations."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from affinet.geometry.devices import is_eager_cpu, on_device
from affinet.geometry.fields import FieldType, as_field_type
from affinet.geometry.homographies import check_not_transposed, det3, invert
from affinet.geometry.matrices import affine, multiply
from affinet.geometry.transform import coordinates, grids
from affinet.geometry.transform.inputs import (
    Maps,
    coordinate_kind,
    declared_kind,
    plain,
    rewrap,
    walk,
)
from affinet.geometry.warp import as_size

Data = TypeVar("Data", Tensor, list)
Colour = float | Sequence[float] | Tensor | Literal["edge"]


@dataclass(frozen=True, eq=False)
class Transform(Maps):
    """One affine map or homography for each image of a batch.

    Every method takes a tensor whose first axis is the batch, or a list with one item per image. A
    transform of length 1 applies to everything it is given, with or without a batch axis. Arguments
    are never changed.

    Args:
        matrix: ``(B, 3, 3)``, taking input pixel (x, y, 1) to output pixel as OpenCV does: x runs
            right, y down, and the top-left pixel's centre is (0, 0). The batch axis, and the last
            row of an affine map, may be left out.
        input_size: ``(H, W)``.
        output_size: ``(h, w)``.

    Example:
        >>> quarter_turn = Transform(torch.tensor([[0.0, -1, 1], [1, 0, 0]]), (2, 3), (3, 2))
        >>> quarter_turn.masks(torch.tensor([[1, 2, 3], [4, 5, 6]])).tolist()
        [[4, 1], [5, 2], [6, 3]]
        >>> quarter_turn.inverse().points(torch.tensor([1.0, 2.0])).tolist()
        [2.0, 0.0]
    """

    def __post_init__(self) -> None:
        object.__setattr__(self, "matrix", _as_matrices(self.matrix))
        object.__setattr__(self, "input_size", as_size(self.input_size, "input_size"))
        object.__setattr__(self, "output_size", as_size(self.output_size, "output_size"))

    def __len__(self) -> int:
        return self.matrix.shape[0]

    def __getitem__(self, index: int | slice | Sequence[int] | Tensor) -> "Transform":
        """Select the maps of some of the images. An integer gives a transform of length 1."""
        chosen = self.matrix[list(index) if isinstance(index, Sequence) else index]
        return Transform(chosen, self.input_size, self.output_size)

    def __iter__(self) -> Iterator["Transform"]:
        return (self[index] for index in range(len(self)))

    def __matmul__(self, first: "Transform") -> "Transform":
        """``second @ first`` does ``first``, then ``second``, and resamples only once.

        If one of them is on the CPU, the result is on the other's device.
        """
        if not isinstance(first, Transform):
            return NotImplemented
        if first.output_size != self.input_size:
            raise ValueError(
                f"in `second @ first`, first makes images of size {first.output_size}, "
                f"but second takes {self.input_size}; the right-hand transform is applied first"
            )
        counts = self.matrix.shape[0], first.matrix.shape[0]
        if counts[0] != counts[1] and 1 not in counts:
            raise ValueError(f"composing needs equal batch sizes, or one of 1, got {counts}")
        device = (first if self.matrix.is_cpu else self).matrix.device
        matrix = multiply(on_device(self.matrix, device), on_device(first.matrix, device))
        return Transform(matrix, first.input_size, self.output_size)

    def inverse(self) -> "Transform":
        """Return the transform from the output's grid back to the input's."""
        return Transform(invert(self.matrix), self.output_size, self.input_size)

    def to(self, *args: Any, **kwargs: Any) -> "Transform":
        """Return a copy on another device or in another precision, which is never below float32."""
        return Transform(self.matrix.to(*args, **kwargs), self.input_size, self.output_size)

    def __call__(self, x: Any) -> Any:
        """Map ``x`` according to what it holds, and return it in the same structure.

        torchvision's tv_tensors are recognised by their type. Other tensors on the input's grid are
        images if float or uint8, and otherwise masks; ``(..., 2)`` are points and ``(..., 4)``
        boxes. A list holds one item per image, and a tuple several things for the whole batch. In a
        dict, ``masks``, ``boxes``, ``points``, ``keypoints`` and ``polygons`` are recognised by
        name, and entries without a position, such as labels, are kept.
        """
        return walk(self, x, map_tensor)

    def images(
        self, x: Data, *, mode: str = "bilinear", fill: Colour = 0.0, antialias: bool = True
    ) -> Data:
        """Resample float or uint8 images, ``(B, C, H, W)``, keeping their dtype.

        Args:
            mode: ``bilinear``, ``bicubic`` or ``nearest``.
            fill: What lies outside the input, in the images' own range: a number, ``(C,)`` or
                ``(B, C)`` colours, or ``"edge"`` for the nearest pixel.
            antialias: Where the image shrinks, average over each output pixel's footprint.
        """
        if not isinstance(x, list):
            return grids.map_images(self, x, mode, fill, antialias)
        each_its_own = isinstance(fill, Tensor) and fill.ndim == 2 and len(fill) == len(x)
        fills = list(fill) if isinstance(fill, Tensor) and each_its_own else [fill] * len(x)
        return [
            one.images(image, mode=mode, fill=colour, antialias=antialias)
            for one, image, colour in zip(self._for_each(x), x, fills, strict=True)
        ]

    def masks(self, x: Data, *, fill: float | Literal["edge"] = 0) -> Data:
        """Move label masks, ``(B, ..., H, W)`` of any dtype, without blending any two labels.

        Args:
            fill: The label outside the input, or ``"edge"`` for the nearest pixel's.
        """
        return self._each(x, grids.map_masks, fill)

    def fields(self, x: Data, field_type: str | FieldType = "1 vector", **options: Any) -> Data:
        """Resample ``(B, C, H, W)`` fields, and map their components as the image is there.

        Args:
            field_type: What the channels mean. Optical flow, (x, y) in pixels, is ``"1 vector"``;
                an image's gradient is ``"1 covector"``.
            options: As for :meth:`images`.
        """
        mixed = self._each(x, grids.mix_components, as_field_type(field_type))
        return self.images(mixed, **options)

    def valid_mask(self) -> Tensor:
        """Return bool ``(B, 1, h, w)``, true where a pixel's centre comes from the input."""
        return grids.valid_mask(self)

    def points(self, x: Data, *, origin: str | None = None) -> Data:
        """Map ``(B, ..., 2)`` points, (x, y). A third column, such as visibility, is kept.

        Args:
            origin: Whether (0, 0) is the top-left pixel's ``centre`` or its outer ``corner``.
                The default is the centre, but the corner for torchvision's ``KeyPoints``.
        """
        return self._each(x, coordinates.map_points, origin)

    def keypoints(self, x: Data) -> Data:
        """Map points that count from pixel corners, as boxes and torchvision's detectors do."""
        return self.points(x, origin="corner")

    def polygons(self, x: Data, *, origin: str | None = None) -> Data:
        """Map polygons, each ``(K, 2)`` or flat, ``(2 K,)``: a list of them for each image.

        Vertices keep their order. COCO's polygons need ``origin="corner"``.
        """
        return self._each(x, coordinates.map_polygons, origin)

    def boxes(self, x: Data, *, format: str = "xyxy", clip: bool = False) -> Data:
        """Return the axis-aligned boxes around the mapped corners of ``(B, ..., 4)`` boxes.

        Boxes count from pixel corners, so ``(0, 0, W, H)`` is the whole image. A box grows under an
        oblique rotation, and mapping it back makes it grow again.

        Args:
            format: ``xyxy``, ``xywh`` or ``cxcywh``. A ``BoundingBoxes`` knows its own, rotated
                formats included, and is clipped as its ``clamping_mode`` says.
            clip: Cut boxes at the output's border. One wholly outside stays, with no area.
        """
        return self._each(x, coordinates.map_boxes, format, clip)

    def _for_each(self, items: Sequence[Any]) -> list["Transform"]:
        if len(self) == 1:
            return [self] * len(items)
        if len(items) != len(self):
            raise ValueError(
                f"a list needs one item for each of the {len(self)} images, but has {len(items)}; "
                "for one image's items use transform[i]"
            )
        return list(self)

    def _each(self, x: Any, function: Callable[..., Tensor], *options: Any) -> Any:
        if not isinstance(x, list):
            return function(self, x, *options)
        pairs = zip(self._for_each(x), x, strict=True)
        return [one._each(item, function, *options) for one, item in pairs]


def _grid_kind(transform: Transform, x: Tensor) -> str | None:
    if tuple(x.shape[-2:]) != transform.input_size:
        return None
    if x.dtype == torch.uint8 and (x.ndim == 2 or (x.ndim == 3 and len(x) == len(transform))):
        raise ValueError(
            f"uint8 of shape {tuple(x.shape)} could be grey images or label masks; "
            'call transform.images or transform.masks, or name it, as in {"masks": x}'
        )
    return "images" if x.is_floating_point() or x.dtype == torch.uint8 else "masks"


def map_kind(transform: Transform, x: Tensor, kind: str) -> Tensor:
    if kind == "relative":
        return coordinates.map_relative_boxes(transform, x)
    return getattr(transform, kind)(x)


def map_tensor(transform: Transform, x: Tensor, key: str | None) -> Tensor:
    kind = declared_kind(x, key) or _grid_kind(transform, x) or coordinate_kind(x, key)
    if kind is not None:
        return map_kind(transform, x, kind)
    if key is None or (not key and x.ndim > 1):
        raise ValueError(
            f"expected images or masks of size {transform.input_size}, (..., 2) points or "
            f"(..., 4) boxes, got shape {tuple(x.shape)}; in a dict, names say what is what"
        )
    return x


def _as_matrices(matrix: Any) -> Tensor:
    matrix = matrix if isinstance(matrix, Tensor) else torch.as_tensor(matrix)
    if matrix.ndim not in (2, 3) or tuple(matrix.shape[-2:]) not in ((3, 3), (2, 3)):
        raise ValueError(f"matrix must be (B, 3, 3) or (B, 2, 3), got {tuple(matrix.shape)}")
    matrix = matrix.to(torch.promote_types(matrix.dtype, torch.float32))
    matrix = matrix[None] if matrix.ndim == 2 else matrix
    if matrix.shape[-2] == 2:
        matrix = affine(matrix[..., :2], matrix[..., 2])
    check_not_transposed(matrix)
    if is_eager_cpu(matrix):
        singular = det3(matrix.detach()) == 0
        if singular.any():
            raise ValueError(f"matrix must be invertible, got {matrix[singular][0].tolist()}")
    return matrix


def _unflatten(leaves: Any, sizes: Any) -> Transform:
    # Pytrees may hold anything in place of a tensor, so the checks are skipped.
    transform = object.__new__(Transform)
    (matrix,) = leaves
    vars(transform).update(matrix=matrix, input_size=sizes[0], output_size=sizes[1])
    return transform


pytree.register_pytree_node(
    Transform,
    lambda t: ([t.matrix], (t.input_size, t.output_size)),
    _unflatten,
    serialized_type_name="affinet.Transform",
    to_dumpable_context=lambda sizes: [list(size) for size in sizes],
    from_dumpable_context=lambda sizes: tuple(tuple(size) for size in sizes),
    flatten_with_keys_fn=lambda t: (
        [(pytree.GetAttrKey("matrix"), t.matrix)],
        (t.input_size, t.output_size),
    ),
)


def _shared(sizes: list[tuple[int, int]]) -> tuple[int, int] | None:
    return sizes[0] if all(size == sizes[0] for size in sizes) else None


def joined(transforms: Iterable[Transform]) -> Transform:
    """Concatenate transforms into one for all of their images, in order."""
    mixed = MixedTransform([one for transform in transforms for one in transform])
    if mixed.input_size is None or mixed.output_size is None:
        return mixed
    return Transform(mixed.matrix, mixed.input_size, mixed.output_size)


class MixedTransform(Transform):
    """The transform of a list of images whose sizes differ.

    A size that the images do not share is ``None``. Results that cannot be stacked are returned as
    a list.
    """

    parts: list[Transform]

    def __init__(self, parts: list[Transform]) -> None:
        vars(self).update(
            parts=parts,
            matrix=torch.cat([one.matrix for one in parts]),
            input_size=_shared([one.input_size for one in parts]),
            output_size=_shared([one.output_size for one in parts]),
        )

    def __getitem__(self, index: int | slice | Sequence[int] | Tensor) -> Transform:
        if isinstance(index, int):
            return self.parts[index]
        places = torch.arange(len(self), device=index.device if isinstance(index, Tensor) else None)
        chosen = places[list(index) if isinstance(index, Sequence) else index].reshape(-1).tolist()
        return joined(self.parts[i] for i in chosen) if chosen else self.parts[0][:0]

    def __matmul__(self, first: Transform) -> Transform:
        if not isinstance(first, Transform):
            return NotImplemented
        return joined(a @ b for a, b in zip(self.parts, first._for_each(self.parts), strict=True))

    def __rmatmul__(self, second: Transform) -> Transform:
        if not isinstance(second, Transform):
            return NotImplemented
        return joined(a @ b for a, b in zip(second._for_each(self.parts), self.parts, strict=True))

    def inverse(self) -> Transform:
        return MixedTransform([one.inverse() for one in self.parts])

    def to(self, *args: Any, **kwargs: Any) -> Transform:
        return MixedTransform([one.to(*args, **kwargs) for one in self.parts])

    def images(self, x: Any, **options: Any) -> Any:
        if isinstance(x, list):
            return super().images(x, **options)
        return self._gathered(super().images(self._split(x), **options), x)

    def valid_mask(self) -> Any:
        return self._gathered([one.valid_mask() for one in self.parts], self.matrix)

    def _each(self, x: Any, function: Callable[..., Tensor], *options: Any) -> Any:
        if isinstance(x, list):
            return super()._each(x, function, *options)
        if not self._is_batch(x) and function(self.parts[0], x, *options) is x:
            return x
        items = self._split(x)
        results = super()._each(items, function, *options)
        kept = all(result is item for result, item in zip(results, items, strict=True))
        return x if kept else self._gathered(results, x)

    def _is_batch(self, x: Tensor) -> bool:
        return plain(x, "data").shape[:1] == (len(self),) and not hasattr(x, "canvas_size")

    def _split(self, x: Tensor) -> list[Tensor]:
        if not self._is_batch(x):
            raise ValueError(
                f"this transform holds {len(self)} maps, so it needs a batch axis of {len(self)}, "
                f"or a list of {len(self)} items; got shape {tuple(x.shape)}"
            )
        return [rewrap(item, x, self) for item in plain(x, "data").split(1)]

    def _gathered(self, results: list[Tensor], like: Tensor) -> Any:
        if all(result.shape == results[0].shape for result in results):
            return rewrap(torch.cat(results), like, self)
        return [rewrap(result[0], like, self) for result in results]

"""A canonicalizer as a step of a data pipeline."""

import copy
from typing import Any, Self

import numpy as np
import torch
from PIL import ExifTags, Image
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from affinet.canonical.base import BaseCanonicalizer, check_canonicalizer
from affinet.canonical.inputs import WHITE, Size, as_batch, as_stored, device_of
from affinet.geometry.transform import Transform
from affinet.geometry.transform.inputs import declared_kind, tv_kind, warn_of_unmapped
from affinet.geometry.transform.transform import map_kind
from affinet.geometry.warp import as_size
from affinet.wrapping.kinds import Pixels, orientation_of

_SURVEY_SIDE = 256
_ADVICE = 'Make it a tv_tensor, or a tensor under "boxes", "keypoints", "points" or "polygons"'


class Upright(nn.Module):
    """A transform for torchvision's ``v2.Compose`` that straightens a sample's image.

    The sample is an image, or a tuple, list or dict that holds one. The first image gives the
    pose, and comes back of the same kind and dtype: PIL, array, tensor or tv_tensor. Boxes, masks,
    keypoints and further images on its grid move with it, and labels are kept.

    Args:
        canon: A canonicalizer. The step keeps a frozen copy on the CPU, so it tracks no gradients
            and suits a DataLoader's workers, and ``canon`` is never changed.
        size: Of the result, as for the canonicalizer; and so is ``whole``.
        mask_fill: The label of a mask's pixels that lie outside the input.
    """

    def __init__(
        self,
        canon: BaseCanonicalizer,
        size: Size | None = None,
        *,
        whole: bool = False,
        mask_fill: int = 0,
    ) -> None:
        super().__init__()
        check_canonicalizer(canon)
        self.canon = copy.deepcopy(canon).cpu().eval().requires_grad_(False)
        self.size = None if size is None else as_size(size)
        self.whole, self.mask_fill = whole, mask_fill

    def train(self, mode: bool = True) -> Self:
        self.training = mode
        return self

    @torch.no_grad()
    def forward(self, *inputs: Any) -> Any:
        sample = inputs[0] if len(inputs) == 1 else inputs
        found, spec = pytree.tree_flatten_with_path(sample)
        leaves = [(x, declared_kind(x, _key(path))) for path, x in found]
        first = _first_image(leaves)
        image, device = leaves[first][0], device_of(self.canon)
        looks = as_batch(image, None)
        estimate = self.canon.estimate(looks.to(device), self.size, whole=self.whole)
        transform = Transform(estimate.matrix, as_size(looks.shape[-2:]), estimate.size)
        spot = None
        if isinstance(image, Image.Image):
            # Its pixels, and so its annotations, lie as they were before EXIF's rotation.
            turn = orientation_of(image.getexif().get(ExifTags.Base.Orientation), image.size[::-1])
            transform = transform @ turn
            spot = turn.inverse().points(_most_like(looks[0], estimate.fill[0])).long().tolist()

        def move(index: int, x: Any, kind: str | None) -> Any:
            if kind not in (None, "images", "masks") and isinstance(x, Tensor | np.ndarray):
                moved = map_kind(transform, as_stored(x), kind)
                return moved if isinstance(x, Tensor) else moved.numpy()
            pixels = Pixels.of(x, transform.input_size, is_declared=kind is not None)
            if pixels is None:
                return x
            is_image = index == first or kind == "images"
            if kind == "masks" or (pixels.may_be_labels and not is_image):
                return pixels.moved_as_labels(transform, self.mask_fill)
            if isinstance(x, Image.Image):
                fill = pixels.colour_at(*spot or (0, 0))
            elif is_image and pixels.channels == estimate.fill.shape[1]:
                fill = estimate.fill * WHITE.get(pixels.planes.dtype, 1)
            else:
                fill = torch.zeros(1, 1)
            return pixels.resampled(transform, fill, self.canon.resample)

        result = spec.unflatten(move(index, *leaf) for index, leaf in enumerate(leaves))
        warn_of_unmapped(sample, result, (), "input", _ADVICE)
        return result

    def extra_repr(self) -> str:
        return f"size={self.size}, whole={self.whole}"


def _key(path: tuple) -> str | None:
    names = [getattr(step, "key", getattr(step, "name", None)) for step in path]
    return next((str(name) for name in reversed(names) if name is not None), None)


def _first_image(leaves: list[tuple[Any, str | None]]) -> int:
    """One whose type or key says so; failing that, the first thing that has pixels."""
    found = [(kind, i) for i, (x, kind) in enumerate(leaves) if _may_be_an_image(x)]
    places = [i for wanted in ("images", None) for kind, i in found if kind == wanted]
    if not places:
        kinds = [type(x).__name__ for x, _ in leaves]
        raise TypeError(f"expected a PIL image, array or tensor in the sample, got {kinds[:8]}")
    return places[0]


def _may_be_an_image(x: Any) -> bool:
    if not isinstance(x, Tensor | np.ndarray):
        return isinstance(x, Image.Image)
    is_table = x.ndim < 2 or (x.ndim == 2 and x.shape[1] <= 4)
    return not is_table and tv_kind(x) != "Video"


def _most_like(image: Tensor, colour: Tensor) -> Tensor:
    """The (x, y) of a pixel of that colour, or as near to it as any."""
    step = max(image.shape[1:]) // _SURVEY_SIDE + 1
    distance = (image[:, ::step, ::step] - colour.to(image)[:, None, None]).abs().sum(0)
    return step * torch.tensor(divmod(int(distance.argmin()), distance.shape[1])[::-1])

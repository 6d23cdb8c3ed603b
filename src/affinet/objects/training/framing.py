"""How a survey's images are centred by the canonicalizer, and stored for training."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from affinet.geometry.foreground import (
    background_of,
    clean_background,
    find_foreground,
    foreground_moments,
)
from affinet.geometry.groups import Group
from affinet.geometry.matrices import det2
from affinet.geometry.poses import PoseRanges
from affinet.geometry.warp import centre_of
from affinet.objects.centring import CentreCrop, Whitening, with_channels
from affinet.objects.training.examples import safe_window
from affinet.objects.training.survey import Survey, resized

_LARGEST_STORED = 64


class Framing(NamedTuple):
    """A centring step, and the training images that suit it.

    Attributes:
        shrink: Brings a ``(C, H, W)`` image to the small square that training keeps.
        zoom: View pixels for each pixel of that square.
        extent: For objects, the width of the central disc that holds them, over its side.
    """

    centring: Whitening | CentreCrop
    shrink: Callable[[Tensor], Tensor]
    zoom: float
    extent: float | None


def _stored_side(natural: float, working_size: int | None) -> int:
    return max(min(round(natural), max(_LARGEST_STORED, 2 * (working_size or 0))), 8)


def _ink(image: Tensor) -> Tensor:
    return find_foreground(image[None], background_of(image[None])).mass


def _reach(ink: Tensor, point: Tensor) -> Tensor:
    """How far the ink lies from an (x, y) pixel, at most."""
    ys, xs = (torch.arange(side) for side in ink.shape[2:])
    return (torch.hypot(xs - point[0], ys[:, None] - point[1]) * (ink > 0)).max()


def frame_objects(
    survey: Survey, view_size: tuple[int, int], group: Group, working_size: int | None
) -> Framing:
    """Whitening whose view puts a typical object where, and as large as, it was."""

    def to_view(image: Tensor) -> float:
        return min(view / side for view, side in zip(view_size, image.shape[1:], strict=True))

    measures = []
    for image in survey.thumbnails:
        ink = _ink(image)
        (centroid,), (covariance,) = foreground_moments(ink)
        offset = centroid - centre_of(image.shape[1:], image)
        lengths = [*offset, det2(covariance) ** 0.25, 2 * _reach(ink, centroid)]
        measures.append(to_view(image) * torch.stack(lengths))
    x, y, spread, _ = torch.stack(measures).median(0).values.tolist()

    # Small objects on a large canvas are cut out, or storing would leave them a few pixels.
    width = 1.2 * torch.stack(measures)[:, 3].quantile(0.95).item()
    cut_out = max(survey.size) > _LARGEST_STORED and 0 < width < max(view_size)
    span = width if cut_out else max(view_size)
    side = _stored_side(span * max(survey.size) / max(view_size), working_size)

    def shrink(image: Tensor) -> Tensor:
        image = clean_background(image[None])[0].clamp(0, 1) if survey.isolated else image
        about = foreground_moments(_ink(image))[0][0] if cut_out else None
        image = with_channels(image[None], survey.channels)[0]
        return resized(image, to_view(image) * side / span, (side, side), pad=True, about=about)

    middle = centre_of((side, side), measures[0])
    extent = max(2 * _reach(_ink(shrink(x)), middle).item() / side for x in survey.thumbnails)
    whitening = Whitening(
        working_size or (28 if side <= 40 else 32),
        survey.channels,
        view_spread=round(spread, 2),
        anchor=(round(x, 2), round(y, 2)),
        isotropic=not (group.shears and group.rotates),
    )
    return Framing(whitening, shrink, span / side, extent)


def frame_pictures(
    survey: Survey,
    view_size: tuple[int, int],
    group: Group,
    working_size: int | None,
    ranges: PoseRanges,
) -> Framing:
    """A crop to the disc that no training pose brings a border into."""
    window = round(safe_window(ranges, group), 3)
    if window < 0.2:
        raise ValueError(
            f"these poses can leave almost none of a cluttered picture in view ({ranges}); "
            "raise the smallest scale, or lower shear or shift"
        )
    side = _stored_side(min(survey.size), working_size)

    def shrink(image: Tensor) -> Tensor:
        image = with_channels(image[None], survey.channels)[0]
        return resized(image, side / min(image.shape[1:]), (side, side))

    working_size = working_size or min(max(4 * round(side * window / 4), 24), 32)
    crop = CentreCrop(working_size, survey.channels, window=window)
    return Framing(crop, shrink, min(view_size) / side, None)

"""Examining a sample of the user's images, to choose their centring and find their symmetry."""

import hashlib
import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import avg_pool2d

from affinet._progress import counting
from affinet.data.source import ImageSource
from affinet.geometry.devices import sample_border
from affinet.geometry.foreground import (
    are_isolated,
    background_of,
    clean_background,
    find_foreground,
    foreground_moments,
)
from affinet.geometry.groups import Group
from affinet.geometry.matrices import det2
from affinet.geometry.poses import PoseRanges
from affinet.geometry.warp import between, centre_of, warp
from affinet.objects.centring import CentreCrop, Whitening, with_channels
from affinet.objects.training.examples import safe_window

_SAMPLE = 200
_LARGEST_VIEW, _THUMBNAIL = 512, 128


def resized(
    image: Tensor,
    zoom: float,
    size: tuple[int, int],
    pad: bool = False,
    about: Tensor | None = None,
) -> Tensor:
    """Zoom ``(C, H, W)`` onto ``size``, about its middle or a pixel. ``pad`` adds background."""
    if zoom == 1 and image.shape[1:] == size and about is None:
        return image
    about = centre_of(image.shape[1:], image) if about is None else about
    matrix = between(zoom * torch.eye(2), about, centre_of(size, image))
    fill = background_of(image[None]) if pad else None
    return warp(image[None], matrix[None], size, fill="edge" if fill is None else fill)[0]


def _are_mostly_bare(images: list[Tensor]) -> bool:
    """Clearing can flatten the border of a cluttered picture too, but not most of its pixels."""
    bare = [(x - background_of(x[None])[0, :, None, None]).abs().amax(0) < 0.04 for x in images]
    return sum(bool(pixels.float().mean() > 0.6) for pixels in bare) >= 0.7 * len(bare)


@dataclass(frozen=True)
class Survey:
    """Thumbnails of images spread through a source, and what they have in common."""

    thumbnails: list[Tensor]
    size: tuple[int, int]
    channels: int
    isolated: bool
    digest: str

    @classmethod
    def of(cls, source: ImageSource, quiet: bool) -> "Survey":
        thumbnails, sizes, digest = [], [], hashlib.sha256()
        indices = torch.linspace(0, len(source) - 1, min(len(source), _SAMPLE)).round().long()
        with counting("Looking", len(indices), quiet) as advance:
            for index in indices.tolist():
                advance(1)
                if (image := source.read(index)) is None:
                    continue
                digest.update(image[:, ::3, ::3].contiguous().numpy().tobytes())
                sizes.append(image.shape[1:])
                zoom = min(_THUMBNAIL / max(sizes[-1]), 1)
                height, width = (max(round(zoom * side), 1) for side in sizes[-1])
                thumbnails.append(resized(image, zoom, (height, width)))
        if not thumbnails:
            raise ValueError(f"no image could be read: {next(iter(source.broken.values()))}")
        thumbnails = [x for x in thumbnails if (x.amax((1, 2)) - x.amin((1, 2))).max() > 1e-4]
        if not thumbnails:
            raise ValueError("the images are blank, so they have no pose to learn")
        height, width = (statistics.median_low(sides) for sides in zip(*sizes, strict=True))
        zoom = min(_LARGEST_VIEW / max(height, width), 1)
        coloured = sum(bool((x - x.mean(0)).abs().max() > 0.03) for x in thumbnails)
        clear = [clean_background(x[None])[0] for x in thumbnails]
        isolated = are_isolated(thumbnails) or (are_isolated(clear) and _are_mostly_bare(clear))
        return cls(
            clear if isolated else thumbnails,
            size=(max(round(zoom * height), 1), max(round(zoom * width), 1)),
            channels=3 if coloured >= 0.1 * len(thumbnails) else 1,
            isolated=isolated,
            digest=digest.hexdigest()[:16],
        )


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


_IMAGES, _HIGHEST, _STEPS, _RINGS = 15, 24, 360, 40
_ALIKE = 0.12  # Of the difference that a turn half as large makes.


def _rings(image: Tensor, isolated: bool) -> Tensor:
    """``(C, rings, steps)``, about the object's centroid or else the picture's middle."""
    centre, radius = centre_of(image.shape[1:], image), min(image.shape[1:]) / 2
    if isolated:
        (centre,), (covariance,) = foreground_moments(
            find_foreground(image[None], background_of(image[None])).mass
        )
        radius = 2 * float(covariance.trace().sqrt())
    angles, radii = torch.arange(_STEPS) * (math.tau / _STEPS), torch.linspace(0.1, 1, _RINGS)
    points = centre + radius * radii[:, None, None] * torch.stack([angles.cos(), angles.sin()], 1)
    grid = (2 * points + 1) / points.new_tensor(image.shape[:0:-1]) - 1
    soft = avg_pool2d(image[None], 3, 1, 1, count_include_pad=False)
    return sample_border(soft, grid[None])[0]


def symmetry_of(images: Sequence[Tensor], isolated: bool) -> int:
    """The most turns, up to 24, under which most of the ``(C, H, W)`` images stay the same."""
    orders, frequencies = torch.arange(2, _HIGHEST + 1), torch.arange(_STEPS // 2 + 1)
    phases = math.tau * frequencies[:, None] / orders
    found = []
    for image in images[:_IMAGES]:
        power = torch.fft.rfft(_rings(image, isolated)).abs().square().sum((0, 1))
        whole, half = (power @ (1 - (share * phases).cos()) for share in (1, 0.5))
        found.append(whole < _ALIKE * half)
    return int(max(orders[torch.stack(found).float().mean(0) > 0.7], default=1))

"""Looking at a sample of the user's images, to choose a canonicalizer that suits them."""

import hashlib
import statistics
from dataclasses import dataclass

import torch
from torch import Tensor

from affinet._progress import counting
from affinet.canonical.centring import CentreCrop, Whitening, with_channels
from affinet.canonical.ink import background_of, find_ink, ink_moments
from affinet.data.source import ImageSource
from affinet.geometry.groups import Group
from affinet.geometry.matrices import det2
from affinet.geometry.poses import PoseRanges
from affinet.geometry.warp import between, centre_of, warp
from affinet.training.pose_examples import safe_window

_SAMPLE = 200
_LARGEST_VIEW, _LARGEST_STORED, _THUMBNAIL = 512, 64, 128


def _resized(image: Tensor, zoom: float, size: tuple[int, int], pad: bool = False) -> Tensor:
    """Zoom ``(C, H, W)`` about its middle onto ``size``; ``pad`` fills with the background."""
    if zoom == 1 and image.shape[1:] == size:
        return image
    matrix = between(zoom * torch.eye(2), centre_of(image.shape[1:], image), centre_of(size, image))
    fill = background_of(image[None]) if pad else None
    return warp(image[None], matrix[None], size, fill="edge" if fill is None else fill)[0]


def _is_isolated(image: Tensor) -> bool:
    """Whether most of the border is one colour, next to the contrast of what lies inside."""
    difference = (image - background_of(image[None])[0, :, None, None]).abs().mean(0)
    border = torch.cat([difference[0], difference[-1], difference[:, 0], difference[:, -1]])
    return bool(border.quantile(0.75) <= 0.06 * difference.max())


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
                thumbnails.append(_resized(image, zoom, (height, width)))
        if not thumbnails:
            raise ValueError(f"no image could be read: {next(iter(source.broken.values()))}")
        thumbnails = [x for x in thumbnails if (x.amax((1, 2)) - x.amin((1, 2))).max() > 1e-4]
        if not thumbnails:
            raise ValueError("the images are blank, so they have no pose to learn")
        height, width = (statistics.median_low(sides) for sides in zip(*sizes, strict=True))
        zoom = min(_LARGEST_VIEW / max(height, width), 1)
        coloured = sum(bool((x - x.mean(0)).abs().max() > 0.03) for x in thumbnails)
        return cls(
            thumbnails,
            size=(max(round(zoom * height), 1), max(round(zoom * width), 1)),
            channels=3 if coloured >= 0.1 * len(thumbnails) else 1,
            isolated=sum(map(_is_isolated, thumbnails)) >= 0.7 * len(thumbnails),
            digest=digest.hexdigest()[:16],
        )


@dataclass(frozen=True)
class Framing:
    """How images are stored for training: an object whole, a picture by its central square."""

    isolated: bool
    channels: int
    side: int
    view_size: tuple[int, int]

    @classmethod
    def of(
        cls, survey: Survey, isolated: bool, size: tuple[int, int], work: int | None
    ) -> "Framing":
        natural = max(survey.size) if isolated else min(survey.size)
        side = min(natural, max(_LARGEST_STORED, 2 * (work or 0)))
        return cls(isolated, survey.channels, max(side, 8), size)

    @property
    def zoom(self) -> float:
        """View pixels for each stored pixel."""
        return (max if self.isolated else min)(self.view_size) / self.side

    def shrink(self, image: Tensor) -> Tensor:
        image = with_channels(image[None], self.channels)[0]
        zoom = self.side / min(image.shape[1:])
        if self.isolated:
            zoom = (
                min(v / n for v, n in zip(self.view_size, image.shape[1:], strict=True)) / self.zoom
            )
        return _resized(image, zoom, (self.side, self.side), pad=self.isolated)

    def _ink(self, survey: Survey) -> Tensor:
        images = torch.stack([self.shrink(image) for image in survey.thumbnails])
        return find_ink(images, background_of(images)).mass

    def extent(self, survey: Survey) -> float:
        """The width of the central disc that holds the objects, as a share of the side."""
        squares = (torch.arange(self.side) - (self.side - 1) / 2) ** 2
        radii = (squares + squares[:, None]).sqrt() * (self._ink(survey) > 0)
        return 2 * radii.max().item() / self.side

    def whitening(self, survey: Survey, group: Group, work: int | None) -> Whitening:
        """Whitening whose view puts a typical object where, and as large as, it was."""
        centroid, covariance = ink_moments(self._ink(survey))
        anchor = self.zoom * (centroid - (self.side - 1) / 2).median(0).values
        return Whitening(
            work or (28 if self.side <= 40 else 32),
            self.channels,
            view_spread=round(self.zoom * det2(covariance).median().item() ** 0.25, 2),
            anchor=[round(offset, 2) for offset in anchor.tolist()],
            isotropic=not (group.shears and group.rotates),
        )

    def crop(self, ranges: PoseRanges, group: Group, work: int | None) -> CentreCrop:
        window = round(safe_window(ranges, group), 3)
        if window < 0.2:
            raise ValueError(
                f"these poses can leave almost none of a cluttered picture in view ({ranges}); "
                "raise the smallest scale, or lower shear or shift"
            )
        side = work or min(max(4 * round(self.side * window / 4), 24), 32)
        return CentreCrop(side, self.channels, window=window)

"""Looking at a sample of the user's images, to choose a canonicalizer that suits them."""

import hashlib
import statistics
from dataclasses import dataclass

import torch
from torch import Tensor

from affinet._progress import counting
from affinet.data.source import ImageSource
from affinet.geometry.foreground import are_isolated, background_of, clean_background
from affinet.geometry.warp import between, centre_of, warp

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

"""Moving the pixels of a PIL image, array or tensor, and giving back one of the same kind."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from affinet.canonical.inputs import as_stored
from affinet.geometry.devices import finest_dtype, on_device
from affinet.geometry.transform import Transform
from affinet.geometry.transform.inputs import plain, rewrap
from affinet.geometry.warp import between, centre_of


def orientation_of(tag: object, stored: tuple[int, int]) -> Transform:
    """From an image's pixels as they are stored to where EXIF's orientation puts them."""
    linear, shown = torch.eye(2), stored
    if tag in (5, 6, 7, 8):
        linear, shown = linear.flip(0), (stored[1], stored[0])
    signs = [[-1 if tag in flips else 1] for flips in ((2, 3, 6, 7), (3, 4, 7, 8))]
    linear = linear * torch.tensor(signs)
    matrix = between(linear, centre_of(stored, linear), centre_of(shown, linear))
    return Transform(matrix, stored, shown)


@dataclass(frozen=True)
class Pixels:
    """``planes`` holds the values of ``source`` as they are, with rows and columns last."""

    source: Any
    planes: Tensor
    channels_last: bool

    @staticmethod
    def of(x: Any, grid: tuple[int, int], is_declared: bool) -> "Pixels | None":
        """None for what has no pixels, or none on that grid and need not have."""
        is_pil = isinstance(x, Image.Image)
        data = np.asarray(x) if is_pil else x
        is_array = isinstance(data, np.ndarray) and data.dtype.kind in "biuf"
        if not (is_array or isinstance(data, Tensor)) or data.ndim < 2:
            return None
        last = is_array and data.shape[-3:-1] == grid and data.shape[-1] <= 4
        if not last and tuple(data.shape[-2:]) != grid:
            if is_pil or is_declared:
                raise ValueError(
                    f"a sample's images and masks must all have the first image's size, {grid}, "
                    f"got shape {tuple(data.shape)}"
                )
            return None
        planes = plain(as_stored(data), "pixels")
        return Pixels(x, planes.movedim(-1, -3) if last else planes, last)

    @property
    def mode(self) -> str | None:
        return self.source.mode if isinstance(self.source, Image.Image) else None

    @property
    def channels(self) -> int:
        has_channels = self.channels_last or isinstance(self.source, Tensor) or self.planes.ndim > 3
        return self.planes.shape[-3] if has_channels and self.planes.ndim > 2 else 1

    @property
    def may_be_labels(self) -> bool:
        return not (self.planes.is_floating_point() or (self.mode and self.channels > 1))

    def colour_at(self, x: int, y: int) -> Tensor:
        return self.planes[..., y, x].reshape(1, -1).to(finest_dtype(self.planes.device))

    def moved_as_labels(self, transform: Transform, fill: float) -> Any:
        fill = bool(fill) if self.planes.dtype == torch.bool else fill
        return self._like_source(transform.masks(self.planes, fill=fill), transform)

    def resampled(self, transform: Transform, fill: Tensor, resample: Callable[..., Tensor]) -> Any:
        """``fill`` is ``(B, C)``, or broadcasts to that, in the source's own range."""
        if self.mode in ("P", "PA"):  # A palette's indices cannot be blended.
            return self.moved_as_labels(transform, int(fill[0, 0]))
        dtype, has_alpha = self.planes.dtype, self.mode in ("LA", "RGBA")
        wide = dtype in (torch.float64, torch.int32)
        work = self.planes.to(finest_dtype(self.planes.device) if wide else torch.float32)
        work = work.reshape(-1, self.channels, *transform.input_size)
        fill = fill.to(work).expand(work.shape[:2])
        if has_alpha:  # Premultiplied, so that the colours of clear pixels do not bleed.
            work, fill = (
                torch.cat([x[:, :-1] * x[:, -1:] / 255, x[:, -1:]], 1) for x in (work, fill)
            )
        matrix = on_device(transform.matrix, work.device).expand(len(work), 3, 3)
        out = resample(work, matrix, transform.output_size, fill)
        if has_alpha:
            out[:, :-1] *= 255 / out[:, -1:].clamp_min(0.5)
        if dtype == torch.bool:
            out = out > 0.5
        elif not dtype.is_floating_point:
            out = out.round_().clamp_(torch.iinfo(dtype).min, torch.iinfo(dtype).max)
        out = out.to(dtype).reshape(*self.planes.shape[:-2], *transform.output_size)
        return self._like_source(out, transform)

    def _like_source(self, planes: Tensor, transform: Transform) -> Any:
        if isinstance(self.source, Tensor):
            return rewrap(planes, self.source, transform)
        array = (planes.movedim(-3, -1) if self.channels_last else planes).numpy()
        array = array.astype(np.asarray(self.source).dtype, order="C")
        if self.mode is None:
            return array
        if self.mode == "1":
            return Image.fromarray(array)
        image = Image.frombytes(self.mode, transform.output_size[::-1], array.tobytes())
        if self.source.palette is not None:
            image.putpalette(self.source.palette)
        kept = ("transparency", "icc_profile")
        image.info = {key: value for key, value in self.source.info.items() if key in kept}
        return image

"""One page of an image file, in the file's own channels and depth."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from affinet.io.metadata import Metadata
from affinet.io.orientation import Placement, flips

_LUMA = np.array([0.299, 0.587, 0.114], np.float32)
_SAMPLED_PIXELS = 1 << 18
_SQUARE = 1.002  # Resolutions as near as this differ by rounding.
_MOST_ASPECT = 5  # A fax has up to 408 x 98 dpi. A higher ratio is a mistake in the header.


def _range_of(samples: np.ndarray) -> tuple[float, float]:
    if samples.dtype in (np.uint8, np.uint16):
        return 0.0, float(np.iinfo(samples.dtype).max)
    return float(samples.min(initial=0)), float(samples.max(initial=1))


def unpremultiplied(samples: np.ndarray) -> np.ndarray:
    """Samples whose colours were stored times their alpha, with that undone."""
    colours, alpha = samples[..., :-1], samples[..., -1:]
    straight = colours / np.where(alpha > 0, alpha / _range_of(alpha)[1], 1)
    if samples.dtype.kind != "f":
        straight = straight.round().clip(None, np.iinfo(samples.dtype).max)
    return np.dstack([straight.astype(samples.dtype), alpha])


def widened(samples: np.ndarray, bits: int) -> np.ndarray:
    """Samples of up to 16 bits, stretched over the whole range of uint8 or uint16."""
    dtype = np.uint8 if bits <= 8 else np.uint16
    steps = np.linspace(0, np.iinfo(dtype).max, 1 << bits).round().astype(dtype)
    return steps[np.minimum(samples, len(steps) - 1)]


@dataclass(frozen=True, eq=False)
class Picture:
    """Samples as stored, after EXIF orientation, with what is needed to save them alike.

    Attributes:
        samples: ``(H, W, C)`` of any integer or float type. Alpha comes last, and is not
            premultiplied. 1-bit images hold 0 and 255; palettes are looked up.
        mode: ``L``, ``LA``, ``RGB``, ``RGBA``, ``CMYK`` or ``CMYKA``.
        format: The name of the file's format.
        palette: ``(N, C)`` colours in use, if the file has a palette.
        options: What else its format needs to save it alike, such as a TIFF's compression.
        extra_bands: ``(H, W, N)`` samples that are neither colour nor alpha, such as infrared.
        no_data: The value of samples that hold no measurement, as in a GeoTIFF. It may be NaN.
        subsampled: Its file holds colour at half the resolution each way, as most JPEGs do.
        transposed: Its rows were the file's columns.
        typeset_turns: For a typeset PDF page, the clockwise quarter turns that make it upright.
    """

    samples: np.ndarray
    mode: str
    format: str
    bilevel: bool = False
    palette: np.ndarray | None = None
    dpi: tuple[float, float] | None = None
    icc: bytes | None = None
    options: dict[str, object] = field(default_factory=dict)
    metadata: Metadata = field(default_factory=Metadata)
    extra_bands: np.ndarray | None = None
    no_data: float | None = None
    transposed: bool = False
    typeset_turns: int | None = None
    subsampled: bool = False

    @property
    def size(self) -> tuple[int, int]:
        return self.samples.shape[0], self.samples.shape[1]

    @property
    def has_alpha(self) -> bool:
        return self.mode.endswith("A")

    @property
    def is_plain(self) -> bool:
        """Whether it is 8-bit grey or RGB that looks as it is stored."""
        return self.mode in ("L", "RGB") and self.samples.dtype == np.uint8 and self.no_data is None

    @property
    def profile(self) -> bytes | None:
        """The ICC profile, or else one made from the code points, if it can express them."""
        codes = self.metadata.code_points
        return self.icc or (codes.icc_profile(self.mode.startswith("L")) if codes else None)

    @property
    def aspect(self) -> float:
        """A pixel's height over its width, on paper: about 2 in a fax."""
        ratio = self.dpi[0] / self.dpi[1] if self.dpi else 1.0
        return ratio if _SQUARE < max(ratio, 1 / ratio) <= _MOST_ASPECT else 1.0

    @cached_property
    def levels(self) -> tuple[float, float]:
        """The sample values that stand for 0 and 1. Only uint8 and uint16 have a fixed range."""
        colours = self.samples[..., : -1 if self.has_alpha else None]
        return _range_of(colours if self.no_data is None else colours[self.has_data(colours)])

    @cached_property
    def opaque(self) -> float:
        """The value of alpha that hides what is behind."""
        return _range_of(self.samples[..., -1])[1]

    def has_data(self, samples: np.ndarray) -> np.ndarray:
        """Which of some of its samples differ from the no-data value, which it must have."""
        blank = samples.dtype.type(self.no_data)
        return ~np.isnan(samples) if np.isnan(blank) else samples != blank

    def oriented(self, orientation: int) -> "Picture":
        """Stored pixels, rotated and mirrored as a value of EXIF's orientation tag asks."""
        if orientation == 1:
            return self
        down, across = flips(orientation)

        def turned(samples: np.ndarray) -> np.ndarray:
            return (samples.swapaxes(0, 1) if orientation > 4 else samples)[::down, ::across]

        return self.moved(turned, Placement(orientation), sideways=orientation > 4)

    def moved(
        self, move: Callable[[np.ndarray], np.ndarray], placement: Placement, *, sideways: bool
    ) -> "Picture":
        """With ``move`` applied to the samples and to any extra bands.

        Args:
            sideways: Its rows become columns. The two resolutions are then swapped.
        """
        return replace(
            self,
            samples=move(self.samples),
            extra_bands=None if self.extra_bands is None else move(self.extra_bands),
            metadata=replace(self.metadata, placement=placement),
            dpi=(self.dpi[1], self.dpi[0]) if self.dpi and sideways else self.dpi,
            transposed=self.transposed != sideways,
        )

    def to_array(self) -> np.ndarray:
        """How the page looks: float ``(1 or 3, H, W)`` in [0, 1]."""
        return self.appearance(self.samples).transpose(2, 0, 1)

    def sample_like(self, colour: np.ndarray) -> np.ndarray:
        """The ``(C,)`` samples of the pixel that looks most like a colour of :meth:`appearance`."""
        pixels = self._sampled_pixels()
        gaps = np.abs(self.appearance(pixels) - np.float32(colour))
        distance = sum(gaps.T[1:], gaps.T[0])  # NumPy is slow to reduce a short axis.
        if self.has_alpha:  # Among equals, a transparent pixel is the background.
            distance += 1e-3 * self._coverage(pixels[:, -1])
        return pixels[distance.argmin()]

    def _coverage(self, alpha: np.ndarray) -> np.ndarray:
        return (alpha.astype(np.float32) / self.opaque).clip(0, 1)

    def _colours(self, samples: np.ndarray) -> np.ndarray:
        """Grey or RGB in [0, 1], whatever the alpha."""
        low, high = self.levels
        stored = samples[..., : -1 if self.has_alpha else None]
        exact = stored.astype(np.promote_types(stored.dtype, np.float32))
        if self.no_data is not None:  # It may be NaN, or so far out of range that it overflows.
            exact = np.nan_to_num(exact, nan=low).clip(low, high)
        unit = ((exact - low) / (high - low)).clip(0, 1).astype(np.float32, copy=False)
        return (1 - unit[..., :3]) * (1 - unit[..., 3:]) if self.mode.startswith("CMYK") else unit

    def appearance(self, samples: np.ndarray) -> np.ndarray:
        """How some of its samples look: float grey or RGB in [0, 1], with channels last."""
        colours = self._colours(samples)
        if not self.has_alpha:
            return colours
        alpha = self._coverage(samples[..., -1:])
        return (colours * alpha + self._background * (1 - alpha)).clip(0, 1)

    def _sampled_pixels(self) -> np.ndarray:
        step = max(1, int((self.size[0] * self.size[1] / _SAMPLED_PIXELS) ** 0.5))
        return self.samples[::step, ::step].reshape(-1, self.samples.shape[-1])

    @cached_property
    def _background(self) -> np.ndarray:
        """The colour behind transparent pixels, which contrasts with the foreground."""
        alpha = self.samples[..., -1]
        shown = self.samples[alpha > alpha.max() / 2]
        if len(shown) == 0:
            return np.ones(1, np.float32)
        colours = self._colours(shown[:: max(1, len(shown) // _SAMPLED_PIXELS)])
        luma = colours @ _LUMA if colours.shape[1] == 3 else colours[:, 0]
        contrast = np.abs(luma - np.median(luma))
        is_paper = (contrast < 0.1).mean() > 0.6 and (contrast > 0.3).mean() > 0.002
        if is_paper and len(shown) > 0.45 * alpha.size:
            # An opaque page with transparent corners, as an editor leaves it after rotating.
            return np.median(colours, axis=0)
        return np.full(1, luma.mean() < 0.5, np.float32)

"""Scores every angle of a photo from its features and edges, and picks the likeliest angles.

Edges give the precise angle, because long straight ones tend to be horizontal or, above all,
vertical.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import conv2d

from affinet.store.architecture import Configured

BINS = 180  # There is one bin for each degree of a line's direction.
_BLUR_SIGMA = (
    1.0  # This blur, in pixels, removes the directions of the pixel grid and of JPEG blocks.
)
# An edge must be straight within windows of these standard deviations, in pixels.
_LENGTHS = (1.5, 4.0)
_FAINT = 0.01  # Edges with a smaller gradient per pixel get less weight.
_SPREADS = (0.7, 2.0, 6.0)  # These are in degrees.


def _gaussian(deviation: float, like: Tensor) -> tuple[Tensor, Tensor]:
    reach = math.ceil(3.5 * deviation)
    steps = torch.arange(-reach, reach + 1).to(like)
    weights = (-((steps / deviation) ** 2) / 2).exp()
    return steps, weights / weights.sum()


def _filtered(planes: Tensor, across: Tensor, down: Tensor) -> Tensor:
    flat, reach = planes.flatten(0, 1)[:, None], len(across) // 2
    flat = conv2d(flat, across.view(1, 1, 1, -1), padding=(0, reach))
    return conv2d(flat, down.view(1, 1, -1, 1), padding=(reach, 0)).view_as(planes)


def edge_directions(pictures: Tensor) -> Tensor:
    """Return ``(B, 2, 180)`` histograms of straight edges in the disc inside ``(B, C, s, s)``.

    Bin ``k`` is ``k`` degrees counter-clockwise from horizontal. Row 0 counts short edges, and row
    1 long ones.
    """
    grey, side = pictures.mean(1, keepdim=True), pictures.shape[-1]
    steps, gaussian = _gaussian(_BLUR_SIGMA, grey)
    slope = steps * gaussian / _BLUR_SIGMA**2
    places = torch.arange(side).to(grey) - (side - 1) / 2
    inside = (side / 2 - len(gaussian) / 2 - torch.hypot(places[:, None], places)).clamp(0, 1)
    x, y = (inside * _filtered(grey, *pair) for pair in ((slope, gaussian), (gaussian, slope)))
    moments, histograms = torch.cat([y * y - x * x, 2 * x * y, x * x + y * y], 1), []
    for length in _LENGTHS:
        window = _gaussian(length, grey)[1]
        cos, sin, energy = _filtered(moments, window, window).flatten(2).unbind(1)
        straightness = torch.hypot(cos, sin) / (energy + _FAINT**2 / 4)
        weights = straightness**8 * (x * x + y * y).flatten(1).pow(0.25)
        place = torch.atan2(sin, cos) * (BINS / math.tau)
        lower, counts = place.floor(), grey.new_zeros(len(grey), BINS)
        for step, share in ((0, 1 - (place - lower)), (1, place - lower)):
            counts = counts.scatter_add(1, (lower.long() + step) % BINS, weights * share)
        histograms.append(counts)
    return torch.stack(histograms, 1) * (BINS / side**2)


class EdgeScores(nn.Module):
    """Maps :func:`edge_directions` to the log odds of each of a photo's 360 possible rotations."""

    def __init__(self) -> None:
        super().__init__()
        features = 4 * len(_LENGTHS) * len(_SPREADS)
        self.layers = nn.Sequential(
            nn.Linear(features, 11), nn.SiLU(), nn.Linear(11, 1, bias=False)
        )

    def forward(self, directions: Tensor) -> Tensor:
        bins = torch.arange(BINS).to(directions)
        gaps = (bins[:, None] - bins + BINS / 2) % BINS - BINS / 2
        blurs = torch.stack([(-((gaps / spread) ** 2) / 2).softmax(0) for spread in _SPREADS])
        amounts = torch.einsum("bli,sij->bjls", directions, blurs).flatten(2)
        shares = amounts / (amounts.mean(1, keepdim=True) + 1e-3)
        level = torch.cat([(30 * amounts).log1p(), shares.log1p()], 2)
        scores = self.layers(torch.cat([level, level.roll(BINS // 2, 1)], 2))[..., 0]
        return (scores - scores.mean(1, keepdim=True)).repeat(1, 2)


_HARMONICS = 4  # Eight or sixteen fitted the training photos better, and others worse.
_GAIN = 4.8


class TurnHead(Configured):
    """Scores each of the 360 whole degrees by which a photo may be rotated.

    One linear map takes the features at each multiple of 90 degrees to a Fourier series in the
    angle. The four series are rotated back and added, so rotating the photo by 90 degrees shifts
    the scores exactly.

    Args:
        features: The number of features that the backbone gives for one image.

    Attributes:
        edges: Scores the same angles by the photo's straight edges.
        trust: Inverse temperatures for the scores of discs and of whole frames. They are set on
            held-out photos, so that the softmax is calibrated.
    """

    centre: Tensor
    spreads: Tensor
    trust: Tensor

    def __init__(self, features: int) -> None:
        super().__init__()
        self.features, self.edges = features, EdgeScores()
        self.weight = nn.Parameter(torch.zeros(features, 2 * _HARMONICS))
        self.register_buffer("centre", torch.zeros(features))
        self.register_buffer("spreads", torch.ones(2, features))
        self.register_buffer("trust", torch.ones(2))

    def standardise_on(self, features: Tensor) -> None:
        shared = features.mean(1, keepdim=True)
        self.centre = shared.mean((0, 1))
        parts = shared - self.centre, features - shared
        self.spreads = torch.stack([part.square().mean((0, 1)).sqrt() + 1e-4 for part in parts])

    def forward(self, features: Tensor, dropout: float = 0.0) -> Tensor:
        """Map ``(B, 4, F)`` features to ``(B, 360)`` scores."""
        # The mean over rotations gives the angle modulo 90 degrees, and the rest gives the
        # quadrant.
        shared = features.mean(1, keepdim=True)
        parts = (shared - self.centre) / self.spreads[0] + (features - shared) / self.spreads[1]
        series = nn.functional.dropout(parts, dropout) @ self.weight.to(parts)
        degrees = torch.arange(360) + 90 * torch.arange(4)[:, None, None]
        phases = (torch.arange(1, _HARMONICS + 1)[:, None] * degrees % 360) * (math.tau / 360)
        waves = torch.cat([phases.cos(), phases.sin()], 1).to(series)
        return _GAIN / self.features**0.5 * torch.einsum("bkm,kma->ba", series, waves)


NEAR = 20  # A rotation counts as right within this many degrees.
_HAND_HELD = 2.0  # A hand-held photo that is meant to be level usually tilts by this many degrees.


class Peak(NamedTuple):
    """One candidate rotation of one photo.

    Attributes:
        angle: Degrees counter-clockwise, from -180 to 180.
        may_be_level: The nearest multiple of 90 degrees explains the scores as well as all the
            angles around this one together.
    """

    angle: float
    confidence: float
    may_be_level: bool


def _offsets(centre: float | Tensor, period: int = 360) -> Tensor:
    return (torch.arange(360) - centre + period / 2) % period - period / 2


def _smoothed(probabilities: Tensor, degrees: float) -> Tensor:
    gaps = _offsets(torch.arange(360)[:, None]).to(probabilities)
    return probabilities @ (-((gaps / degrees) ** 2) / 2).softmax(0)


def _signed(angle: float) -> float:
    return 180 - (180 - angle) % 360


def tilt_of(scores: Tensor) -> int:
    """Return the likeliest rotation modulo 90 degrees, from -45 to 44."""
    folded = _smoothed(scores.softmax(0), 3).view(4, 90).sum(0)
    return (int(folded.argmax()) + 45) % 90 - 45


def quarter_peaks(scores: Tensor, count: int) -> list[Peak]:
    """Return the likeliest rotations of a photo that is known to be off by a multiple of 90."""
    probabilities, quarters = scores[::90].softmax(0).sort(descending=True, stable=True)
    pairs = zip(quarters.tolist(), probabilities.tolist(), strict=True)
    peaks = [Peak(_signed(90.0 * quarter), probability, True) for quarter, probability in pairs]
    return (peaks + [Peak(0.0, 0.0, True)] * count)[:count]


def peaks_of(scores: Tensor, count: int, period: int = 360) -> list[Peak]:
    """Return the likeliest rotations. With ``period=90``, the confidence ignores the quadrant."""
    left, peaks = scores.double().softmax(0), []
    for _ in range(count):
        near = left * (_offsets(int(_smoothed(left, NEAR / 2).argmax())).abs() <= NEAR)
        # Only the top of the peak is interpolated, because its flanks are often asymmetric.
        offsets = _offsets(top := int(_smoothed(near, 1.5).argmax()))
        crest = near * (offsets.abs() <= 3)
        angle = top + float((crest * offsets).sum() / crest.sum().clamp_min(1e-300))
        confidence = float(left[_offsets(angle, period).abs() <= NEAR].sum())
        level = float(_smoothed(left, _HAND_HELD)[90 * round(angle / 90) % 360])
        # The prior is that half of all photos are level, and the rest are at any angle.
        may_be_level = 90 * level > float(near.sum()) and abs(math.remainder(angle, 90)) <= NEAR
        peaks.append(Peak(_signed(angle), min(confidence, 1.0), may_be_level))
        left = left * (_offsets(angle).abs() > 2 * NEAR)
    return peaks

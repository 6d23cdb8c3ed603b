"""From scores for 360 degrees to the likeliest turns, and the chance that each is right."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

NEAR = 20  # Degrees within which a turn counts as right.
_HAND_HELD = 2.0  # Degrees by which a photo that is meant to be level usually tilts.


class Peak(NamedTuple):
    """One turn of one photo.

    Attributes:
        angle: Degrees counter-clockwise, from -180 to 180.
        may_be_level: The nearest quarter turn explains the scores as well as all the angles
            about this one together.
    """

    angle: float
    confidence: float
    may_be_level: bool


def _offsets(centre: float | Tensor, period: int = 360) -> Tensor:
    return (torch.arange(360) - centre + period / 2) % period - period / 2


def _smoothed(chances: Tensor, degrees: float) -> Tensor:
    gaps = _offsets(torch.arange(360)[:, None]).to(chances)
    return chances @ (-((gaps / degrees) ** 2) / 2).softmax(0)


def _signed(angle: float) -> float:
    return 180 - (180 - angle) % 360


def tilt_of(scores: Tensor) -> int:
    """The likeliest turn, less its quarter turns: from -45 to 44 degrees."""
    folded = _smoothed(scores.softmax(0), 3).view(4, 90).sum(0)
    return (int(folded.argmax()) + 45) % 90 - 45


def quarter_peaks(scores: Tensor, count: int) -> list[Peak]:
    """For a photo that is known to lie on one of its four sides."""
    chances, quarters = scores[::90].softmax(0).sort(descending=True, stable=True)
    pairs = zip(quarters.tolist(), chances.tolist(), strict=True)
    peaks = [Peak(_signed(90.0 * quarter), chance, True) for quarter, chance in pairs]
    return (peaks + [Peak(0.0, 0.0, True)] * count)[:count]


def peaks_of(scores: Tensor, count: int, period: int = 360) -> list[Peak]:
    """With a ``period`` of 90, a turn counts as right whichever quarter it is in."""
    left, peaks = scores.double().softmax(0), []
    for _ in range(count):
        near = left * (_offsets(int(_smoothed(left, NEAR / 2).argmax())).abs() <= NEAR)
        # The top of the peak, between the whole degrees. Its flanks are often lopsided.
        offsets = _offsets(top := int(_smoothed(near, 1.5).argmax()))
        crest = near * (offsets.abs() <= 3)
        angle = top + float((crest * offsets).sum() / crest.sum().clamp_min(1e-300))
        confidence = float(left[_offsets(angle, period).abs() <= NEAR].sum())
        level = float(_smoothed(left, _HAND_HELD)[90 * round(angle / 90) % 360])
        # Half of all photos are taken to lie level, and the rest at any angle.
        may_be_level = 90 * level > float(near.sum()) and abs(math.remainder(angle, 90)) <= NEAR
        peaks.append(Peak(_signed(angle), min(confidence, 1.0), may_be_level))
        left = left * (_offsets(angle).abs() > 2 * NEAR)
    return peaks

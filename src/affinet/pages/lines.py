"""A fine second stage for images that are made of parallel lines: print, rulings, staves."""

import math
from functools import cache
from itertools import pairwise
from typing import NamedTuple

import cv2
import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import avg_pool1d, max_pool2d, pad

from affinet.geometry.matrices import apply, distances
from affinet.pages.pyramid import sampled
from affinet.store.architecture import Configured

# Lengths are in pixels of a level at which a tile shows a few lines.
_STRIP, _BAND = 8, 48
_FREQUENCIES = slice(2, 17)  # Periods from 24 px down to 3, short of where the grid interferes.
_REACH = 768
_ENOUGH_PIECES = 40  # For each half of them to give an angle of its own.
_MOST_SHEAR = 30
DISAGREEMENT = 1.0  # Degrees by which two halves of a page may each differ from its angle.


class Alignment(NamedTuple):
    """A pose as a rotation that deskews the lines, then a shear along them. Angles are in degrees.

    Attributes:
        turn: Clockwise on screen.
        shear: ``x`` then grows by ``y`` times the tangent of this.
        turn_slack: An angle that differs by less fits about as well; ``shear_slack`` likewise.
    """

    turn: float
    shear: float
    turn_slack: float = 0.0
    shear_slack: float = 0.0


class _Tilt(NamedTuple):
    """In degrees. ``least`` and ``most`` are the extremes among the image's four halves."""

    turn: float
    slack: float
    least: float
    most: float


def _deskewed(
    image: Tensor, places: Tensor, turn: float, pitch: int = 1
) -> tuple[np.ndarray, np.ndarray, Tensor]:
    """The part about ``places``, turned; where it lies on the image; and the places in it.

    Columns are ``pitch`` pixels apart.
    """
    cos, sin = math.cos(math.radians(turn)), math.sin(math.radians(turn))
    turned = apply(places.new_tensor([[cos, -sin], [sin, cos]]), places)
    middle = turned.median(0).values
    low = torch.maximum(turned.amin(0) - 2 * _BAND, middle - _REACH).floor()
    high = torch.minimum(turned.amax(0) + 2 * _BAND, middle + _REACH)
    width, height = ((high - low) / _BAND).ceil().long().mul(_BAND).tolist()
    size, (u, v) = (height + 1, width // pitch), low.tolist()
    to_image = np.array([[cos, sin], [-sin, cos]]) @ [[pitch, 0, u], [0, 1, v]]
    view = sampled(image.numpy(), to_image, size)
    flags = cv2.INTER_NEAREST | cv2.WARP_INVERSE_MAP
    inside = cv2.warpAffine(np.ones(image.shape, np.uint8), to_image, size[::-1], flags=flags)
    return view, inside, turned - low


def _nearness(places: Tensor, xs: Tensor, ys: Tensor) -> Tensor:
    """1 among the places, fading to 0 within a few times their spacing. This shuts out borders."""
    gaps = distances(places, places).fill_diagonal_(math.inf).amin(1)
    sigma = (1.5 * gaps.median()).clamp(20, 80)
    across, down = (
        (-((axis[:, None] - places[:, i]) / sigma).square() / 2).exp()
        for i, axis in enumerate((xs, ys))
    )
    return (2 * down @ across.T).clamp_max(1)


def _typical(slopes: Tensor, places: Tensor) -> Tensor:
    """The height of a strong edge at the places."""
    offsets = torch.arange(-12, 12)
    xs, ys = (
        (places[:, i, None].long() + offsets).clamp(0, slopes.shape[1 - i] - 1) for i in (0, 1)
    )
    return slopes[ys[:, :, None], xs[:, None]].abs().flatten(1).amax(1).median().clamp_min(1e-12)


def _columns(energy: Tensor) -> list[list[int]]:
    """Where to cut each band: in the gaps that have a long run of text on both sides.

    The lines of two columns of prose need not meet. Those of a table's short cells do.
    """
    # Gaps between words may line up for a band or two; a gutter goes on.
    near = cv2.blur(energy.numpy(), (5, 5), borderType=cv2.BORDER_CONSTANT)
    blank = near < 0.06 * np.quantile(near, 0.8, 1, keepdims=True)
    cuts = []
    for row in np.diff(blank, prepend=True, append=True):
        runs = np.flatnonzero(row).reshape(-1, 2).tolist()
        long = [(start, end) for start, end in runs if end - start >= 7 * _STRIP]
        cuts.append([(end + start) // (2 * _STRIP) for (_, end), (start, _) in pairwise(long)])
    return cuts


@cache
def _slides(longest: int, widest: float, step: float) -> tuple[Tensor, Tensor]:
    """The angles to try, and the ``(frequencies, strips, angles)`` phases that undo each."""
    angles = torch.arange(-widest, widest + step / 2, step, dtype=torch.float32, device="cpu")
    frequencies = angles.new_tensor(np.fft.rfftfreq(_BAND)[_FREQUENCIES])
    shifts = _STRIP * angles.new_tensor(range(longest))[:, None] * angles.deg2rad().tan()
    return angles, (-2j * math.pi * frequencies[:, None, None] * shifts).exp()


def _peak(scores: Tensor, angles: Tensor) -> tuple[float, float]:
    """The top of a parabola through the best score, and how far off it the score is 2% lower."""
    best = int(scores[1:-1].argmax()) + 1
    before, top, after = scores[best - 1 : best + 2].tolist()
    step, bend = float(angles[1] - angles[0]), 2 * top - before - after
    if bend <= 0 or top < max(before, after):
        return float(angles[best]), step
    offset = (after - before) / (2 * bend)
    return float(angles[best]) + step * offset, step * math.sqrt(0.04 * top / bend)


def _tilt(image: Tensor, places: Tensor, turn: float, fine: bool) -> _Tilt:
    """The further rotation at which profiles along the lines are sharpest.

    Narrow strips are slid past each other as Fourier series. That is exact for fractions of a
    pixel, so no angle is favoured by the grid.
    """
    pitch, longest, widest, step = (1, 48, 2.0, 0.1) if fine else (2, 12, 12.0, 0.5)
    view, inside, places = _deskewed(image, places, turn, pitch)
    slopes = torch.from_numpy(cv2.subtract(view[1:], view[:-1], mask=inside[1:]))
    limit = float(_typical(slopes, places / places.new_tensor([pitch, 1])))
    narrow = slopes.shape[1] * pitch // _STRIP, len(slopes)
    means = cv2.resize(slopes.clamp_(-limit, limit).numpy(), narrow, interpolation=cv2.INTER_AREA)
    strips = torch.from_numpy(means / limit).unfold(0, _BAND, _BAND // 2)
    bands, count = strips.shape[:2]
    xs = (torch.arange(count) + 0.5) * _STRIP
    ys = (torch.arange(bands) + 1.0) * (_BAND // 2)
    window = torch.hann_window(_BAND)
    spectra = torch.fft.rfft(strips * window * _nearness(places, xs, ys)[..., None])

    cuts: list[list[int]] = [[]] * bands
    if fine:
        energy = slopes.square_().unflatten(0, (-1, _BAND // 2)).mean(1)
        cuts = _columns(energy[:-1] + energy[1:])
    pieces = []
    for band, inner in enumerate(cuts):
        for start, end in pairwise([0, *inner, count]):
            # Pieces overlap by half, so that it hardly matters where they are cut.
            starts = range(start - longest // 2, end, longest // 2)
            pieces += [(band, max(s, start), min(s + longest, end)) for s in starts]
    band_of, first, last = torch.tensor(pieces).T
    members = first[:, None] + torch.arange(longest)
    parts = spectra[..., _FREQUENCIES][band_of[:, None], members.clamp_max(count - 1)]
    parts = parts * (members < last[:, None])[..., None]

    angles, phases = _slides(longest, widest, step)
    sums = torch.view_as_real(parts.permute(2, 0, 1) @ phases.to(parts.dtype))
    # Under the root no one piece, such as a heavy rule, outvotes the rest.
    powers = sums.square_().sum(0)
    scores = (powers[..., 0] + powers[..., 1]).sqrt()
    tilt, slack = _peak(scores.sum(0), angles)
    # The shapes of letters tilt a single line a little; over many lines that cancels.
    heights = scores.amax(1)
    effective = float(heights.sum().square() / heights.square().sum().clamp_min(1e-12))
    halves = [tilt]
    for position in (band_of, first + last) if effective > _ENOUGH_PIECES else ():
        order = position.argsort()
        before = heights[order].cumsum(0) < heights.sum() / 2
        halves += [_peak(scores[order[part]].sum(0), angles)[0] for part in (before, ~before)]
    return _Tilt(tilt, slack * (14 / max(effective, 1)) ** 0.33, min(halves), max(halves))


def _margin_shear(ink: Tensor) -> tuple[float, float] | None:
    """The shear that lines up the starts and ends of lines, if enough of them do line up."""
    rows = max_pool2d(ink[None], (_STRIP, 1))
    words = max_pool2d(rows, (1, 13), 1, (0, 6))[0]
    edges = words.diff(dim=1)
    ys, xs = edges.nonzero().T
    if len(xs) < 12:
        return None
    angles = torch.arange(-_MOST_SHEAR, _MOST_SHEAR, 0.1)
    spots = xs + _STRIP * ys * angles.deg2rad().tan()[:, None]
    spots = spots - spots.amin(1, keepdim=True)
    length = int(spots.max()) + 8
    bins, part = spots.long() + length * (edges[ys, xs] > 0), spots.frac()
    counts = ink.new_zeros(len(angles), 2 * length)
    counts.scatter_add_(1, bins, 1 - part).scatter_add_(1, bins + 1, part)
    counts = 3 * avg_pool1d(avg_pool1d(pad(counts, [3, 3]), 3, 1), 2, 1)
    scores = counts.square().sum(1)
    best = int(scores.argmax())
    if counts[best].max() < 6 or scores[best] < 1.5 * scores.median():
        return None
    return _peak(scores, angles)


def _stroke_shear(dx: Tensor, dy: Tensor) -> float:
    """The commonest slant of the edges that are roughly upright."""
    bins = (4 * ((dy / dx).atan().rad2deg() + 90)).round().long()
    counts = dx.new_zeros(721).index_add_(0, bins, dx.square() + dy.square())
    slants = torch.arange(721) / 4 - 90
    allowed = slants[slants.abs() <= _MOST_SHEAR]
    density = (-((allowed[:, None] - slants) / 6).square() / 2).exp() @ counts
    return float(allowed[density.argmax()]) if len(dx) else 0.0


def _shear(image: Tensor, places: Tensor, turn: float) -> tuple[float, float]:
    pixels, mask, places = _deskewed(image, places, turn)
    view, inside = torch.from_numpy(pixels), torch.from_numpy(mask > 0)
    # Scharr's stencils, whose direction is true at any angle.
    dx, dy = view[:, 2:] - view[:, :-2], view[2:] - view[:-2]
    dx = 10 * dx[1:-1] + 3 * (dx[2:] + dx[:-2])
    dy = 10 * dy[:, 1:-1] + 3 * (dy[:, 2:] + dy[:, :-2])
    ys, xs = (torch.arange(side) for side in dx.shape)
    ink = (dx.abs() > 0.35 * _typical(dx, places)) & inside[1:-1, 1:-1]
    near = _nearness(places, xs, ys)
    margins = _margin_shear((ink & (near > 0.05)).float())
    ink &= near > 0.5
    return margins or (_stroke_shear(dx[ink], dy[ink]), 4.0)


class LineAlignment(Configured):
    """Refine a rough pose by looking along whole lines. It has no weights.

    The angle is the one at which the lines' profiles are sharpest, within 12 degrees of the rough
    one. The shear is the one that makes margins and columns upright. Where there are none it is
    the slant of the strokes, and then italics may pass for shear.

    A step of your own is called in the same way, with an ``(H, W)`` grey level of the pyramid at
    about the network's scale, the ``(N, 2)`` (x, y) places in it whose tiles agree on the pose,
    that pose, and whether its shear is wanted.
    """

    def forward(self, image: Tensor, places: Tensor, rough: Alignment, shear: bool) -> Alignment:
        image, places = image.detach().cpu(), places.cpu()
        coarse = _tilt(image, places, rough.turn, fine=False)
        turn, slack = rough.turn + coarse.turn, (coarse.most - coarse.least) / 2
        if slack > DISAGREEMENT:  # As on facing pages. No angle suits both, so take the middle.
            turn = rough.turn + coarse.least + slack
        else:
            further, slack, least, most = _tilt(image, places, turn, fine=True)
            # A rotation that is small beside the halves' difference would harm one of them.
            turn, slack = turn + further, max(min(slack, DISAGREEMENT), 0.75 * (most - least))
        slant, slant_slack = _shear(image, places, turn) if shear else (0.0, 0.0)
        return Alignment(turn, slant, slack, slant_slack)

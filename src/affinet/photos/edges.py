"""The fine stage: long straight edges tend to be level or plumb, and upright ones most of all."""

import math

import torch
from torch import Tensor, nn
from torch.nn.functional import conv2d

BINS = 180  # One for each degree of a line's direction.
_GRAIN = 1.0  # Pixels. Finer detail has the grid's own directions, and JPEG's.
_LENGTHS = (1.5, 4.0)  # Deviations, in pixels, of the windows in which an edge must be straight.
_FAINT = 0.01  # A gradient, per pixel, under which an edge counts for less.
_SPREADS = (0.7, 2.0, 6.0)  # Degrees.


def _bell(deviation: float, like: Tensor) -> tuple[Tensor, Tensor]:
    reach = math.ceil(3.5 * deviation)
    steps = torch.arange(-reach, reach + 1).to(like)
    weights = (-((steps / deviation) ** 2) / 2).exp()
    return steps, weights / weights.sum()


def _filtered(planes: Tensor, across: Tensor, down: Tensor) -> Tensor:
    flat, reach = planes.flatten(0, 1)[:, None], len(across) // 2
    flat = conv2d(flat, across.view(1, 1, 1, -1), padding=(0, reach))
    return conv2d(flat, down.view(1, 1, -1, 1), padding=(reach, 0)).view_as(planes)


def edge_directions(pictures: Tensor) -> Tensor:
    """How much straight edge in the disc of ``(B, C, s, s)`` runs each way: ``(B, 2, 180)``.

    Bin ``k`` is ``k`` degrees counter-clockwise from level. Row 0 is of short edges, row 1 of long.
    """
    grey, side = pictures.mean(1, keepdim=True), pictures.shape[-1]
    steps, bell = _bell(_GRAIN, grey)
    slope = steps * bell / _GRAIN**2
    places = torch.arange(side).to(grey) - (side - 1) / 2
    inside = (side / 2 - len(bell) / 2 - torch.hypot(places[:, None], places)).clamp(0, 1)
    x, y = (inside * _filtered(grey, *pair) for pair in ((slope, bell), (bell, slope)))
    moments, histograms = torch.cat([y * y - x * x, 2 * x * y, x * x + y * y], 1), []
    for length in _LENGTHS:
        window = _bell(length, grey)[1]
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
    """From :func:`edge_directions`, the log odds that a photo is turned by each of 360 degrees."""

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

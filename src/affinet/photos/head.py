"""From a backbone's features at four quarter turns to the odds of every angle."""

import math

import torch
from torch import Tensor, nn

from affinet.photos.edges import EdgeScores
from affinet.store.architecture import Configured

_HARMONICS = 4  # Eight or sixteen fitted the training photos better, and others worse.
_GAIN = 4.8


class TurnHead(Configured):
    """Scores each of 360 degrees by which a photo may be turned.

    One linear map takes each quarter turn's features to a Fourier series in the angle. The four
    series are turned back and added, so a quarter turn of the photo shifts the scores exactly.

    Args:
        features: Of the backbone, for one picture.

    Attributes:
        edges: Scores the same angles by the photo's straight edges.
        trust: Factors for the scores of discs and of frames, set on held-out photos so that their
            softmax is a probability.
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
        """``(B, 360)`` from ``(B, 4, F)``."""
        # What the turns share tells the tilt within a quarter turn, and the rest which quarter.
        shared = features.mean(1, keepdim=True)
        parts = (shared - self.centre) / self.spreads[0] + (features - shared) / self.spreads[1]
        series = nn.functional.dropout(parts, dropout) @ self.weight.to(parts)
        degrees = torch.arange(360) + 90 * torch.arange(4)[:, None, None]
        phases = (torch.arange(1, _HARMONICS + 1)[:, None] * degrees % 360) * (math.tau / 360)
        waves = torch.cat([phases.cos(), phases.sin()], 1).to(series)
        return _GAIN / self.features**0.5 * torch.einsum("bkm,kma->ba", series, waves)

"""Batches that favour the examples a network still gets wrong.

Nine examples in ten are soon too easy to teach anything. Hard ones are drawn more often, and
weighed down to match, so the loss keeps its minimum.
"""

import torch
from torch import Tensor, nn

_UNSEEN = 0.3


class HardFirst(nn.Module):
    """A network and each example's recent loss, so that a saved state holds both."""

    difficulty: Tensor

    def __init__(self, network: nn.Module, examples: int) -> None:
        super().__init__()
        self.network = network
        self.register_buffer("difficulty", torch.full((examples,), -1.0))

    def forward(self, images: Tensor) -> Tensor:
        return self.network(images)

    def draw(self, count: int) -> tuple[Tensor, Tensor]:
        """The examples' indices, and weights for their losses that sum to 1."""
        odds = (torch.where(self.difficulty < 0, _UNSEEN, self.difficulty) + 0.005).sqrt()
        drawn = torch.multinomial(odds, count)
        weights = 1 / odds[drawn]
        return drawn, weights / weights.sum()

    def record(self, drawn: Tensor, losses: Tensor) -> None:
        now, before = losses.detach().clamp(0, 1), self.difficulty[drawn]
        self.difficulty[drawn] = (now + torch.where(before < 0, 0.02, before)) / 2

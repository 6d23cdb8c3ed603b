"""The residual block of this library's own networks."""

from typing import Any

from torch import Tensor, nn
from torch.nn.functional import pad

from affinet.models.pyramid import Levels, Multilevel, on_levels
from affinet.nn.invar_layer import InvarLayer


class Block(Multilevel):
    """A layer, batch norm and ReLU, added to as many of the input's channels as fit.

    Args:
        options: For the ``InvarLayer``; ``None`` for a plain convolution.
    """

    def __init__(self, before: int, after: int, options: dict[str, Any] | None) -> None:
        super().__init__()
        self.layer = (
            nn.Conv2d(before, after, 3, padding=1, bias=False)
            if options is None
            else InvarLayer(before, after, **options)
        )
        self.norm = nn.BatchNorm2d(after)

    def on_levels(self, levels: Levels) -> Levels:
        updates = on_levels(self.norm, on_levels(self.layer, levels))
        return [with_skip(update.relu_(), x) for update, x in zip(updates, levels, strict=True)]


def with_skip(update: Tensor, x: Tensor) -> Tensor:
    if missing := update.shape[1] - x.shape[1]:
        x = pad(x.permute(0, 2, 3, 1), [0, missing]).permute(0, 3, 1, 2)
    return update + x

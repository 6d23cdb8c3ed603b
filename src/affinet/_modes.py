"""Running a user's models without leaving a mark on them."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn


@contextmanager
def evaluating(*models: object) -> Iterator[None]:
    """Eval mode and no gradients; each part's own mode is put back. Plain functions are ignored."""
    modules = [model for model in models if isinstance(model, nn.Module)]
    modes = {part: part.training for module in modules for part in module.modules()}
    try:
        for module in modules:
            module.eval()
        with torch.no_grad():
            yield
    finally:
        for part, training in modes.items():
            part.training = training

"""What a pose network returns."""

from typing import NamedTuple

import torch
from torch import Tensor


class PoseField(NamedTuple):
    """``N`` votes on each image's pose, usually one for each pixel of a coarse grid.

    Attributes:
        poses: ``(B, N, 2, 2)``. Each takes (x, y) offsets in the network's input to upright ones.
            Its rows are covectors: warping the image by ``A`` turns ``P`` into ``P @ A^-1``.
        logits: ``(B, N)`` invariant scores, whose softmax weighs the votes; equal if ``None``.
        centres: ``(B, N, 2)``, where each vote puts the object's centre, in pixels from the
            input's middle; the middle if ``None``.
    """

    poses: Tensor
    logits: Tensor | None = None
    centres: Tensor | None = None


def traceable(field: PoseField) -> PoseField:
    """Under ``torch.jit.trace``, which returns only tensors, with zeros in place of ``None``."""
    if not torch.jit.is_tracing():
        return field
    poses, logits, centres = field
    zeros = torch.zeros_like(poses[..., 0])
    return PoseField(
        poses, zeros[..., 0] if logits is None else logits, zeros if centres is None else centres
    )

"""The loss on a pose network's votes, which several families train with."""

import torch
from torch import Tensor

from affinet.geometry.matrices import apply, det2, eye_like, inverse2, multiply
from affinet.geometry.poses import reduce_by_symmetry
from affinet.models.pose_field import PoseField

TEMPERATURE = 0.25


def mixture_loss(
    field: PoseField, truth: Tensor, centre: Tensor, radius: float, symmetry: int = 1
) -> Tensor:
    """``-t log sum(weight * exp(-error / t))`` over the votes, with ``error = |P A - I|``.

    Unlike a loss on one pooled pose, it lets the votes say "a 6, or else a turned 9".

    Args:
        truth: ``(B, 2, 2)``, the map ``A`` from upright to the network's input.
        centre: ``(B, 2)``, the true centre, for a field that votes on it.
        radius: A centre that is off by this many upright pixels adds 1 to the error.
    """
    product = reduce_by_symmetry(multiply(field.poses, truth[:, None]), symmetry)
    squared = (product - eye_like(product)).square().sum((2, 3))
    if field.centres is not None:
        miss = apply(inverse2(truth)[:, None], field.centres - centre[:, None])
        squared = squared + (miss / radius).square().sum(2)
    logits = torch.zeros_like(squared) if field.logits is None else field.logits
    fits = logits.log_softmax(1) - (squared + 1e-6).sqrt() / TEMPERATURE
    return -TEMPERATURE * fits.logsumexp(1).mean()


def scored_by_area(field: PoseField) -> PoseField:
    """The votes, weighed as Det-Pooling ranks them: a mixture loss then shrinks the wrong ones."""
    return field._replace(logits=2 * (det2(field.poses).abs() + 1e-3).log())

"""Whether a kernel may do a module's work without calling it."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as modules
from torch.nn.utils.parametrize import type_before_parametrizations


def is_plain(module: object, kind: type[nn.Module]) -> bool:
    """Whether calling ``module`` would run the ``forward`` of ``kind`` and nothing else.

    Pruning and the older ``spectral_norm`` and ``weight_norm`` are hooks. A parametrisation is
    none: it acts when the weight is read.
    """
    if not isinstance(module, kind) or type_before_parametrizations(module) is not kind:
        return False
    return not (
        "forward" in module.__dict__
        or module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or modules._global_forward_hooks
        or modules._global_forward_pre_hooks
        or modules._global_backward_hooks
        or modules._global_backward_pre_hooks
    )


def is_plain_1x1(conv: nn.Conv2d) -> bool:
    if not is_plain(conv, nn.Conv2d):
        return False
    return conv.kernel_size == conv.stride == (1, 1) and conv.padding == (0, 0) and conv.groups == 1


def is_plain_norm(norm: nn.BatchNorm2d) -> bool:
    """Whether this is a plain batch norm with a gain, a shift and running statistics."""
    if not is_plain(norm, nn.BatchNorm2d) or not norm.track_running_stats:
        return False
    return all(part is not None for part in (norm.bias, norm.running_mean, norm.running_var))


@torch.no_grad()
def track(norm: Any, statistics: Tensor, pixels: int) -> None:
    """Update the running statistics as the batch norm itself would."""
    norm.num_batches_tracked.add_(1)
    share = 1 / norm.num_batches_tracked if norm.momentum is None else norm.momentum
    # Through `data`, as in torch's own kernel: an earlier pass may have saved these tensors.
    norm.running_mean.data.lerp_(statistics[0].float(), share)
    norm.running_var.data.lerp_((statistics[1] * pixels / (pixels - 1)).float(), share)

"""Downsampling that keeps the image's centre, so that quarter turns and flips stay exact."""

from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import avg_pool2d, conv2d, max_pool2d


def _windows(x: Tensor, stride: int) -> tuple[list[int], list[int]]:
    """Window and padding per axis for ``ceil(n / stride)`` outputs placed symmetrically."""
    overhangs = [-int(side) % stride for side in x.shape[-2:]]
    return [stride + over % 2 for over in overhangs], [(over + 1) // 2 for over in overhangs]


def _has_dynamic_size(x: Tensor) -> bool:
    """Whether a graph is being recorded that must hold for other heights and widths."""
    if not torch.compiler.is_exporting():
        return torch.jit.is_tracing()
    # This imports sympy, which takes a second.
    from torch.fx.experimental.symbolic_shapes import has_static_value

    return not (has_static_value(x.shape[-2]) and has_static_value(x.shape[-1]))


def _window_indices(side: int, stride: int, device: torch.device) -> Tensor:
    """The pixels of each window in turn, ``stride + 1`` of them, with -1 where it has fewer."""
    count = (side + stride - 1) // stride
    over = count * stride - side
    slots = torch.arange(count * (stride + 1), device=device)
    window, within = slots // (stride + 1), slots % (stride + 1)
    places = window * stride + within - (over + 1) // 2
    return torch.where((within < stride + over % 2) & (places < side), places, -1)


def _gather_windows(x: Tensor, stride: int, fill: float) -> tuple[Tensor, Tensor]:
    """The windows laid out at one size, since a graph cannot vary a pooling's window.

    Returns:
        Their values, and each one's index in the flattened image, negative for a ``fill``.
    """
    rows, columns = (_window_indices(side, stride, x.device) for side in x.shape[-2:])
    exists = (rows[:, None] >= 0) & (columns >= 0)
    values = x.index_select(-2, rows.clamp_min(0)).index_select(-1, columns.clamp_min(0))
    places = rows[:, None] * x.shape[-1] + columns
    return torch.where(exists, values, fill), torch.where(exists, places, -1)


def centred_max_pool(x: Tensor, stride: int) -> Tensor:
    """At stride 2: a 2-wide window on an even axis, a centred 3-wide one on an odd axis."""
    if stride == 1:
        return x
    if _has_dynamic_size(x):
        return max_pool2d(_gather_windows(x, stride, -torch.inf)[0], stride + 1)
    window, padding = _windows(x, stride)
    return max_pool2d(x, window, stride, padding)


def centred_argmax(x: Tensor, stride: int) -> Tensor:
    """Where :func:`centred_max_pool` finds each maximum, as an index into the flattened image."""
    if _has_dynamic_size(x):
        values, places = _gather_windows(x, stride, -torch.inf)
        return places.flatten()[max_pool2d(values, stride + 1, return_indices=True)[1]].clamp_min(0)
    window, padding = _windows(x, stride)
    return max_pool2d(x, window, stride, padding, return_indices=True)[1]


def centred_avg_pool(x: Tensor, stride: int) -> Tensor:
    """The windows of :func:`centred_max_pool`, averaged over the pixels that exist."""
    if stride == 1:
        return x
    if _has_dynamic_size(x):
        values, places = _gather_windows(x, stride, 0.0)
        exists = (places >= 0).to(x.dtype)[None, None]
        return avg_pool2d(values, stride + 1) / avg_pool2d(exists, stride + 1)
    window, padding = _windows(x, stride)
    pool = partial(avg_pool2d, kernel_size=window, stride=stride, count_include_pad=False)
    if x.is_cuda and any(padding) and x.stride(1) == 1:
        # CUDA's channels-last backward pass ignores the padding (pytorch/pytorch#188344).
        # PyTorch never treats a tensor without a batch axis as channels-last.
        planes = pool(x.flatten(0, 1).contiguous(), padding=padding)
        return planes.unflatten(0, x.shape[:2]).contiguous(memory_format=torch.channels_last)
    return pool(x, padding=padding)


def centred_blur_pool(x: Tensor) -> Tensor:
    """Halve the image behind a binomial filter, which aliases less than a plain average.

    The outputs lie where those of :func:`centred_avg_pool` do, and weigh only pixels that exist.
    """
    even, odd = x.new_tensor([0, 2, 6, 6, 2]), x.new_tensor([1, 4, 6, 4, 1])
    taps = [even + (odd - even) * (side % 2) for side in x.shape[-2:]]
    # An even side's first tap is 0, which only a graph for any size must keep.
    cuts = [0, 0] if _has_dynamic_size(x) else [1 - int(side) % 2 for side in x.shape[-2:]]
    kernel = taps[0][cuts[0] :].outer(taps[1][cuts[1] :])[None, None] / 256
    blur = partial(conv2d, stride=2, padding=[2 - cut for cut in cuts])
    channels = int(x.shape[1])
    totals = blur(x, kernel.repeat(channels, 1, 1, 1), groups=channels)
    return totals / blur(torch.ones_like(x[:1, :1]), kernel)

"""Downsampling that keeps the image's centre, so that quarter turns and flips stay exact."""

from torch import Tensor
from torch.nn.functional import avg_pool2d, max_pool2d


def _windows(x: Tensor, stride: int) -> tuple[list[int], list[int]]:
    """Window and padding per axis for ``ceil(n / stride)`` outputs placed symmetrically."""
    overhangs = [-int(side) % stride for side in x.shape[-2:]]
    return [stride + over % 2 for over in overhangs], [(over + 1) // 2 for over in overhangs]


def centred_max_pool(x: Tensor, stride: int) -> Tensor:
    """At stride 2: a 2-wide window on an even axis, a centred 3-wide one on an odd axis."""
    if stride == 1:
        return x
    window, padding = _windows(x, stride)
    return max_pool2d(x, window, stride, padding)


def centred_argmax(x: Tensor, stride: int) -> Tensor:
    """Where :func:`centred_max_pool` finds each maximum, as an index into the flattened image."""
    window, padding = _windows(x, stride)
    return max_pool2d(x, window, stride, padding, return_indices=True)[1]


def centred_avg_pool(x: Tensor, stride: int) -> Tensor:
    """The windows of :func:`centred_max_pool`, averaged over the pixels that exist."""
    if stride == 1:
        return x
    window, padding = _windows(x, stride)
    return avg_pool2d(x, window, stride, padding, count_include_pad=False)

"""Works around the limits of some devices, such as MPS, and of traced graphs."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import grid_sample, pad

_opset: ContextVar[int | None] = ContextVar("opset", default=None)


@contextmanager
def recording_for_onnx(opset: int) -> Iterator[None]:
    token = _opset.set(opset)
    try:
        yield
    finally:
        _opset.reset(token)


def onnx_opset() -> int | None:
    """Return the opset of the ONNX file that is being traced, or ``None``."""
    return _opset.get() if torch.jit.is_tracing() else None


def is_traced() -> bool:
    return torch.compiler.is_compiling() or torch.jit.is_tracing()


def is_eager_cpu(x: Tensor) -> bool:
    """Return whether code may branch on the values of ``x``.

    Reading values would stall an accelerator, and would bake them into an exported graph.
    """
    return x.is_cpu and not is_traced()


def smaller(a: Any, b: Any) -> Any:
    """Return the smaller image side. Traced sides are tensors; ``min`` would freeze its choice."""
    return torch.minimum(a, b) if isinstance(a, Tensor) else min(a, b)


def finest_dtype(device: torch.device) -> torch.dtype:
    return torch.float32 if device.type == "mps" else torch.float64


def without_autocast(device: torch.device) -> AbstractContextManager:
    return nullcontext() if device.type == "meta" else torch.autocast(device.type, enabled=False)


def on_device(x: Tensor, device: torch.device) -> Tensor:
    """Move ``x`` to a device. float64 becomes float32 if the device does not support it."""
    return x.to(device, finest_dtype(device) if x.dtype == torch.float64 else x.dtype)


def sample_border(images: Tensor, grid: Tensor, mode: str = "bilinear") -> Tensor:
    """``grid_sample(images, grid, mode, "border", align_corners=False)``.

    MPS has no border padding before torch 2.13, so there the grid is clamped instead.
    """
    if images.device.type == "mps":
        return _sample_clamped(images, grid, mode)
    return grid_sample(images, grid, mode, "border", align_corners=False)


def _sample_clamped(images: Tensor, grid: Tensor, mode: str) -> Tensor:
    sides = grid.new_tensor(images.shape[:1:-1])
    # A bicubic sample still varies one pixel past the border, and its taps reach two further.
    beyond, margin = (1, 3) if mode == "bicubic" else (0, 0)
    limit = (sides - 1 + 2 * beyond) / sides
    grid = torch.clamp(grid, -limit, limit) * (sides / (sides + 2 * margin))
    padded = pad(images, [margin] * 4, "replicate") if margin else images
    return grid_sample(padded, grid, mode, "zeros", align_corners=False)


def _areas(table: Tensor) -> Tensor:
    steps = table[..., 1:] - table[..., :-1]
    return steps[..., 1:, :] - steps[..., :-1, :]


def split_table(padded: Tensor) -> Tensor:
    """Build a summed-area table that is accurate in float32, for devices without float64.

    A large image's totals reach millions, where one float32 step exceeds a pixel's value. So the
    ``(B, 2 C, H, W)`` table has a coarse part, whose differences are exact, and a small remainder.
    The first row and column of ``padded`` must be zeros.
    """
    rough = padded.detach().cumsum(-1).cumsum_(-2)
    # The coarse values are multiples of a power of two, with spare bits for adding four of them.
    largest = rough.abs().amax((-2, -1), keepdim=True).clamp_min(1e-20)
    step = torch.exp2(largest.log2().ceil() - 20)
    coarse = (rough / step).round_() * step
    remainder = padded - pad(_areas(coarse), [1, 0, 1, 0])
    return torch.cat([coarse, remainder.cumsum(-1).cumsum(-2)], 1)


def split_table_sums(table: Tensor, low: Tensor, high: Tensor) -> Tensor:
    coarse, remainder = gathered_sums(table, low, high).chunk(2, 1)
    return coarse + remainder


def gathered_sums(table: Tensor, low: Tensor, high: Tensor) -> Tensor:
    """Return ``(B, C, h, w)`` sums over boxes whose ``(B, h, w, 2)`` corners are table (x, y).

    Interpolating the table would round its large entries. So each box is split into 3 x 3
    rectangles with integer corners, which are summed first and then weighted.
    """
    ends, shares = [], []
    for axis, side in enumerate((table.shape[-1], table.shape[-2])):
        start, stop = low[..., axis], high[..., axis]
        first, last = (
            x.detach().floor().clamp_min(0).long().clamp_max(side - 2) for x in (start, stop)
        )
        ends.append(torch.stack([first, first + 1, last, last + 1], -1))
        shares.append(torch.stack([first + 1 - start, torch.ones_like(start), stop - last], -1))
    index = ends[1][..., None] * table.shape[-1] + ends[0][..., None, :]
    corners = table.flatten(2).gather(2, index.flatten(1)[:, None].expand(-1, table.shape[1], -1))
    areas = _areas(corners.reshape(*table.shape[:2], *index.shape[1:]))
    weights = shares[1][..., None] * shares[0][..., None, :]
    return (areas * weights[:, None]).sum((-2, -1))

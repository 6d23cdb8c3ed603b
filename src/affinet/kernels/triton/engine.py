"""The GPU engine: allocates scratch and launches the Triton kernels, never waiting for them."""

import warnings
from collections.abc import Sequence
from contextlib import nullcontext
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad, silu

from affinet.invariants.tables import WITH_FRAME
from affinet.kernels.operator import image_like
from affinet.kernels.reference import Layer, frame_weights
from affinet.kernels.triton import backward_kernels, forward_kernels, steering_kernels
from affinet.kernels.triton.plan import Plan, Plans, ceil_div, covering, plans, pointwise
from affinet.kernels.triton.tiles import tl

_SCRATCH_FLOATS = 2**27
"""The backward pass takes as many samples at a time as fit in this, and at least one."""
_STEERED_PIXELS = 128
_WIDEST_FUSED_SECOND = 64
_RESIDENT_WARPS = 1024
"""About so many warps of the weight gradient's kernel run at once. It is split to fill them."""


def refusal(device_type: str) -> str | None:
    """Why these kernels cannot run on such a device, if they cannot."""
    if tl is None:
        return "Triton is not installed (PyTorch's CUDA builds for Linux bring it)"
    interpreted = type(forward_kernels.mix).__name__ == "InterpretedFunction"
    if device_type == "cuda" or (device_type == "cpu" and interpreted):
        return None
    return f"the Triton kernels need a CUDA tensor, and the input is on {device_type}"


@cache
def ready_or_warn(device_index: int) -> bool:
    """Whether ``auto`` may use this GPU. If only the set-up is at fault, the first call warns."""
    # Triton supports NVIDIA's GPUs from Ampere on, and these kernels are untested on AMD's.
    if tl is None or torch.version.hip or torch.cuda.get_device_capability(device_index) < (8, 0):
        return False
    from triton.runtime import driver

    try:
        driver.active.get_current_target()
    except Exception as error:  # It builds a C module, which can fail in many ways.
        warnings.warn(
            f"affinet: Triton cannot start ({error}), so plain PyTorch runs in its place, which is "
            "many times slower. Triton needs a C compiler and Python's headers.",
            RuntimeWarning,
            stacklevel=2,
        )
        return False
    return True


def precision_for(x: Tensor) -> str:
    # The layer stands in for a convolution, so it follows the convolutions' setting.
    setting = torch.backends.cudnn.conv.fp32_precision  # type: ignore[attr-defined]
    return "tf32" if setting == "tf32" and x.is_cuda and torch.version.hip is None else "ieee"


def _plans(x: Tensor, w1: Tensor, layer: Layer) -> Plans:
    table, sigma, padding, _ = layer
    found = plans(table, x.shape[1], w1.shape[0], sigma, padding, precision_for(x))
    plan = found.mix
    if w1.shape[1] != plan.features:
        raise ValueError(
            f"{plan.channels} channels give {plan.features} {table} invariants,"
            f" but the weights have shape {tuple(w1.shape)}"
        )
    # A pixel's index is 64-bit; the offsets of its neighbours and of the weights are not.
    reach = 6 * plan.channels * (x.shape[3] + 1) * plan.radius
    if max(reach, w1.numel()) >= 2**31:
        raise ValueError(
            f"the Triton kernels need 6 x channels x width x stencil radius, and the number of"
            f' weights, below 2^31; got {reach} and {w1.numel()}. Use backend="reference".'
        )
    return found


def _options(arguments: Sequence[Any]) -> dict[str, Any]:
    warps = next((given.warps for given in arguments if isinstance(given, Plan)), 4)
    return {"num_warps": warps, "num_stages": 1, "enable_fp_fusion": False}


def launch(kernel: Any, grid: tuple[int, ...], *arguments: Any) -> None:
    first = arguments[0]
    # Triton launches on the current device, whichever the tensors are on.
    with torch.cuda.device(first.device) if first.is_cuda else nullcontext():
        kernel[grid](*arguments, **_options(arguments))


def _rows(image: Tensor) -> Tensor:
    """A channels-last image as a ``(pixels, channels)`` view."""
    return image.permute(0, 2, 3, 1).view(-1, image.shape[1])


def _chained_uxy(x: Tensor, norms: Tensor, layer: Plans) -> Tensor | None:
    """The published ``uxy`` is padded between its two derivatives, so it goes through memory."""
    if not layer.mix.chained:
        return None
    (batch, _, height, width), plan = x.shape, layer.derivative
    grid = (batch * plan.tiles(height, width), plan.blocks)
    inner, outer = (torch.empty_like(x, dtype=torch.float32) for _ in range(2))
    launch(forward_kernels.derivative, grid, x, norms, inner, height, width, plan.inner, plan)
    launch(
        forward_kernels.derivative, grid, inner, None, outer, height, width, 3 - plan.inner, plan
    )
    return outer


def _with_frame(layer: Layer, w1: Tensor, frame: Tensor) -> tuple[Layer, Tensor]:
    """A layer whose last four hidden units are the frame, and its weights."""
    table = WITH_FRAME[f"{layer.table}+frame"]
    weights = torch.cat([pad(w1, [0, 4 * len(frame)]), frame_weights(frame, table)])
    return layer._replace(table=table.name), weights


def forward(
    layer: Layer,
    x: Tensor,
    w1: Tensor,
    b1: Tensor,
    w2: Tensor | None,
    b2: Tensor | None,
    frame: Tensor | None,
    out: Tensor,
    hidden: Tensor,
    norms: Tensor,
    columns: Tensor,
) -> None:
    """Fill the last four. ``hidden`` is after a ReLU, but before a SiLU."""
    if frame is None:
        return _mix(layer, x, w1, b1, w2, b2, out, hidden, norms)
    layer, weights = _with_frame(layer, w1, frame)
    both, all_norms = image_like(x, len(weights)), pad(norms, [0, 2])
    _mix(layer, x, weights, pad(b1, [0, 4]), None, None, both, hidden, all_norms)
    norms.copy_(all_norms[:, :-2])
    columns.copy_(both[:, -4:])
    (out if w2 is None else hidden).copy_(both[:, :-4])
    if w2 is not None and b2 is not None:
        _second(layer, hidden if layer.smooth else hidden.relu_(), w2, b2, out)


def _second(layer: Layer, hidden: Tensor, w2: Tensor, b2: Tensor, out: Tensor) -> None:
    with torch.autocast(hidden.device.type, enabled=False):
        rows = _rows(hidden).float()
        _rows(out).copy_(torch.addmm(b2, silu(rows) if layer.smooth else rows, w2.T))


def _mix(
    settings: Layer,
    x: Tensor,
    w1: Tensor,
    b1: Tensor,
    w2: Tensor | None,
    b2: Tensor | None,
    out: Tensor,
    hidden: Tensor,
    norms: Tensor,
) -> None:
    batch, _, height, width = x.shape
    layer, code = _plans(x, w1, settings), pointwise(settings.table)
    norms.zero_()
    if x.numel() == 0:
        return
    torch.linalg.vector_norm(x, torch.inf, (1, 2, 3), dtype=torch.float32, out=norms[:, 0])
    plan, uxy = layer.measure, _chained_uxy(x, norms, layer)
    grid = (batch * plan.tiles(height, width), plan.blocks)
    launch(forward_kernels.measure, grid, x, uxy, norms, height, width, plan, code.members)

    plan = layer.mix
    grid = (batch * plan.tiles(height, width), plan.unit_blocks)
    two_layers = w2 is not None
    fused = two_layers and plan.unit_blocks == 1
    tensors = (x, uxy, norms, w1, b1, w2, b2, hidden if two_layers else out, out)
    rectify, smooth = two_layers and not settings.smooth, two_layers and settings.smooth
    constants = (plan, code.members, code.gains, rectify, smooth, out.shape[1] if fused else 0)
    launch(forward_kernels.mix, grid, *tensors, height, width, *constants)
    if w2 is not None and b2 is not None and not fused:
        _second(settings, hidden, w2, b2, out)


def backward(
    layer: Layer,
    grad: Tensor,
    by_columns: Tensor | None,
    x: Tensor,
    w1: Tensor,
    w2: Tensor | None,
    frame: Tensor | None,
    hidden: Tensor,
    norms: Tensor,
    dx: Tensor | None,
    **by: Tensor,
) -> None:
    """Fill ``dx``, if it is given, and ``dw1``, ``db1``, ``dw2``, ``db2`` and ``dframe``."""
    if x.numel() == 0:
        for gradient in by.values():
            gradient.zero_()
        return
    rows = _rows(grad)
    if w2 is not None and max(w2.shape) <= _WIDEST_FUSED_SECOND:
        rows = _through_fused_second(layer, rows, _rows(hidden), w2, by)
    else:
        rows = rows if w2 is None else _through_second(layer, rows, _rows(hidden), w2, by)
        torch.sum(rows, 0, dtype=torch.float32, out=by["db1"])
    if frame is None or by_columns is None:
        return _unmix(layer, rows, x, w1, norms, dx, by["dw1"])
    layer, weights = _with_frame(layer, w1, frame)
    rows, by_weights = torch.cat([rows, _rows(by_columns)], 1), torch.empty_like(weights)
    _unmix(layer, rows, x, weights, pad(norms, [0, 2]), dx, by_weights)
    by["dw1"].copy_(by_weights[:-4, : w1.shape[1]])
    torch.sum(by_weights[-4:, w1.shape[1] :].unflatten(1, (4, -1)).diagonal(), 1, out=by["dframe"])


def _through_second(
    layer: Layer, rows: Tensor, hidden: Tensor, w2: Tensor, by: dict[str, Tensor]
) -> Tensor:
    """Fill ``dw2`` and ``db2``, and return the gradient by the first 1 x 1's output."""
    with torch.autocast(rows.device.type, enabled=False):
        rows, hidden = rows.float(), hidden.float()
        torch.mm(rows.T, silu(hidden) if layer.smooth else hidden, out=by["dw2"])
        torch.sum(rows, 0, out=by["db2"])
        if layer.smooth:
            return torch.ops.aten.silu_backward(rows @ w2, hidden)
        return torch.ops.aten.threshold_backward(rows @ w2, hidden, 0)


def _through_fused_second(
    layer: Layer, rows: Tensor, hidden: Tensor, w2: Tensor, by: dict[str, Tensor]
) -> Tensor:
    """The same in one sweep, which fills ``db1`` too."""
    (outputs, units), block = w2.shape, covering(max(w2.shape), _WIDEST_FUSED_SECOND)
    count = min(ceil_div(len(rows), 32), ceil_div(_RESIDENT_WARPS, 2))
    parts = {name: w2.new_empty(count, *by[name].shape) for name in ("dw2", "db2", "db1")}
    grad = torch.empty_like(hidden, dtype=torch.float32)
    tensors = rows, hidden, w2, grad, *parts.values()
    constants = units, outputs, block, layer.smooth, precision_for(rows)
    launch(backward_kernels.second_gradient, (count,), *tensors, len(rows), *constants)
    for name, part in parts.items():
        torch.sum(part, 0, out=by[name])
    return grad


def steer(
    spans: Sequence[int], coefficients: Tensor, matrices: Tensor, out: Tensor, **more: Tensor
) -> None:
    """With ``grad`` and ``by_matrices``, the backward pass; ``out`` is by the coefficients then."""
    pixels, channels = _rows(coefficients).shape
    out.copy_(more.get("grad", coefficients))
    kernel = steering_kernels.steer_backward if more else steering_kernels.steer_forward
    for block in range(len(spans) // 2 if pixels else 0):
        span = channels, len(spans) // 2, block, *spans[2 * block : 2 * block + 2]
        tensors = (
            coefficients,
            matrices,
            out,
            *([more["by_matrices"], more["grad"]] if more else []),
        )
        launch(
            kernel, (ceil_div(pixels, _STEERED_PIXELS),), *tensors, pixels, *span, _STEERED_PIXELS
        )


def _unmix(
    settings: Layer,
    rows: Tensor,
    x: Tensor,
    w1: Tensor,
    norms: Tensor,
    dx: Tensor | None,
    dw1: Tensor,
) -> None:
    """Backpropagate from the first 1 x 1's output, whose gradient is ``(pixels, units)``."""
    batch, channels, height, width = x.shape
    layer, table = _plans(x, w1, settings), settings.table
    incoming = rows.view(batch, height * width, -1)
    per_sample = max(w1.numel(), 6 * channels * height * width * (dx is not None))
    size = ceil_div(batch, ceil_div(batch, max(1, _SCRATCH_FLOATS // per_sample)))
    for start in range(0, batch, size):
        some = slice(start, start + size)
        given = (
            x[some],
            _chained_uxy(x[some], norms[some], layer),
            norms[some],
            incoming[some],
            w1,
        )
        totals = _weight_gradient(dw1, start > 0, given, layer, table)
        if dx is not None:
            _input_gradient(dx[some], totals.sum(1), given, layer, table)


def _weight_gradient(
    dw1: Tensor, add: bool, given: tuple[Any, ...], layer: Plans, table: str
) -> Tensor:
    """Fill or add to ``dw1``, and return the parts of each sample's totals."""
    batch, _, height, width = given[0].shape
    plan, code = layer.weight_gradient, pointwise(table)
    blocks = plan.blocks * plan.unit_blocks
    chunks = max(1, _RESIDENT_WARPS // (plan.warps * batch * blocks))
    chunks = min(chunks, plan.tiles(height, width))
    parts = dw1.new_empty(batch * chunks, *dw1.shape)
    totals = dw1.new_empty(batch, chunks * blocks, 2 * plan.pools)
    grid = (batch * chunks, plan.blocks, plan.unit_blocks)
    settings = (height, width, chunks, plan, code.members, code.gains)
    launch(backward_kernels.weight_gradient, grid, *given, parts, totals, *settings)
    if add:
        dw1 += parts.sum(0)
    else:
        torch.sum(parts, 0, out=dw1)
    return totals


def _input_gradient(
    dx: Tensor, totals: Tensor, given: tuple[Any, ...], layer: Plans, table: str
) -> None:
    batch, channels, height, width = dx.shape
    djet = totals.new_empty(batch, height, width, 6, channels)
    plan = layer.jet_gradient
    grid = (batch * plan.tiles(height, width), plan.blocks)
    settings = (height, width, plan, *pointwise(table))
    launch(backward_kernels.jet_gradient, grid, *given, totals, djet, *settings)
    plan = layer.image_gradient
    grid = (batch * plan.tiles(height, width), plan.blocks)
    if plan.chained:
        launch(backward_kernels.unchain, grid, djet, height, width, plan)
    launch(backward_kernels.image_gradient, grid, djet, given[2], dx, height, width, plan)

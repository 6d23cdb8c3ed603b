"""The GPU engine: allocates scratch and launches the Triton kernels, never waiting for them."""

from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from affinet.kernels import triton_backward, triton_forward, triton_tiles
from affinet.kernels.triton_plan import WARPS, Plans, ceil_div, plans
from affinet.kernels.triton_source import pointwise

_OPTIONS = {"num_warps": WARPS, "num_stages": 1, "enable_fp_fusion": False}
_SCRATCH_FLOATS = 2**27
"""The backward pass takes as many samples at a time as fit in this, and at least one."""
_PROGRAMS = 512
"""The weight gradient is split into about so many parts: a few for each multiprocessor."""


def refusal(device_type: str) -> str | None:
    """Why these kernels cannot run on such a device, if they cannot."""
    if triton_tiles.tl is None:
        return "Triton is not installed (PyTorch's CUDA builds for Linux bring it)"
    interpreted = type(triton_forward.mix).__name__ == "InterpretedFunction"
    if device_type == "cuda" or (device_type == "cpu" and interpreted):
        return None
    return f"the Triton kernels need a CUDA tensor, and the input is on {device_type}"


def _plans(x: Tensor, w1: Tensor, table: str, sigma: float, padding: str) -> Plans:
    # The layer stands in for a convolution, so it follows the convolutions' setting.
    setting = torch.backends.cudnn.conv.fp32_precision  # type: ignore[attr-defined]
    tf32 = setting == "tf32" and x.is_cuda and torch.version.hip is None
    found = plans(table, x.shape[1], w1.shape[0], sigma, padding, "tf32" if tf32 else "ieee")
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


def _launch(kernel: Any, grid: tuple[int, ...], *arguments: Any) -> None:
    first = arguments[0]
    # Triton launches on the current device, whichever the tensors are on.
    with torch.cuda.device(first.device) if first.is_cuda else nullcontext():
        kernel[grid](*arguments, **_OPTIONS)


def _rows(image: Tensor) -> Tensor:
    """A channels-last image as a ``(pixels, channels)`` view."""
    return image.permute(0, 2, 3, 1).view(-1, image.shape[1])


def forward(
    results: tuple[Tensor, Tensor, Tensor],
    x: Tensor,
    w1: Tensor,
    b1: Tensor,
    w2: Tensor | None,
    b2: Tensor | None,
    table: str,
    sigma: float,
    padding: str,
) -> None:
    """Fill the output, the rectified hidden units, and each sample's peak and norms."""
    out, hidden, norms = results
    batch, _, height, width = x.shape
    layer, code = _plans(x, w1, table, sigma, padding), pointwise(table)
    norms.zero_()
    if x.numel() == 0:
        return
    torch.linalg.vector_norm(x, torch.inf, (1, 2, 3), dtype=torch.float32, out=norms[:, 0])
    plan = layer.measure
    grid = (batch * plan.tiles(height, width), plan.blocks)
    _launch(triton_forward.measure, grid, x, norms, height, width, plan, code.members)

    plan = layer.mix
    grid = (batch * plan.tiles(height, width), plan.unit_blocks)
    two_layers = w2 is not None
    fused = two_layers and plan.unit_blocks == 1
    tensors = (x, norms, w1, b1, w2, b2, hidden if two_layers else out, out)
    constants = (plan, code.members, code.gains, two_layers, out.shape[1] if fused else 0)
    _launch(triton_forward.mix, grid, *tensors, height, width, *constants)
    if w2 is not None and b2 is not None and not fused:
        with torch.autocast(x.device.type, enabled=False):
            _rows(out).copy_(torch.addmm(b2, _rows(hidden).float(), w2.T))


def backward(
    gradients: tuple[Tensor, Tensor, Tensor, Tensor, Tensor],
    grad: Tensor,
    x: Tensor,
    w1: Tensor,
    w2: Tensor | None,
    hidden: Tensor,
    norms: Tensor,
    input_grad: bool,
    table: str,
    sigma: float,
    padding: str,
) -> None:
    """Fill the gradients by x (if ``input_grad``), w1, b1, w2 and b2."""
    dx, dw1, db1, dw2, db2 = gradients
    if x.numel() == 0:
        for gradient in gradients:
            gradient.zero_()
        return
    batch, channels, height, width = x.shape
    rows = _rows(grad)
    if w2 is not None:
        with torch.autocast(x.device.type, enabled=False):
            rows, active = rows.float(), _rows(hidden).float()
            torch.mm(rows.T, active, out=dw2)
            torch.sum(rows, 0, out=db2)
            rows = torch.ops.aten.threshold_backward(rows @ w2, active, 0)
    torch.sum(rows, 0, dtype=torch.float32, out=db1)

    layer = _plans(x, w1, table, sigma, padding)
    incoming = rows.view(batch, height * width, -1)
    per_sample = max(w1.numel(), 6 * channels * height * width if input_grad else 0)
    size = ceil_div(batch, ceil_div(batch, max(1, _SCRATCH_FLOATS // per_sample)))
    for start in range(0, batch, size):
        some = slice(start, start + size)
        given = (x[some], norms[some], incoming[some], w1)
        totals = _weight_gradient(dw1, start > 0, given, layer, table)
        if input_grad:
            _input_gradient(dx[some], totals.sum(1), given, layer, table)


def _weight_gradient(
    dw1: Tensor, add: bool, given: tuple[Tensor, ...], layer: Plans, table: str
) -> Tensor:
    """Fill or add to ``dw1``, and return the parts of each sample's totals."""
    batch, _, height, width = given[0].shape
    plan, code = layer.weight_gradient, pointwise(table)
    blocks = plan.blocks * plan.unit_blocks
    chunks = min(plan.tiles(height, width), ceil_div(_PROGRAMS, batch * blocks))
    parts = dw1.new_empty(batch * chunks, *dw1.shape)
    totals = dw1.new_empty(batch, chunks * blocks, 2 * plan.pools)
    grid = (batch * chunks, plan.blocks, plan.unit_blocks)
    settings = (height, width, chunks, plan, code.members, code.gains)
    _launch(triton_backward.weight_gradient, grid, *given, parts, totals, *settings)
    if add:
        dw1 += parts.sum(0)
    else:
        torch.sum(parts, 0, out=dw1)
    return totals


def _input_gradient(
    dx: Tensor, totals: Tensor, given: tuple[Tensor, ...], layer: Plans, table: str
) -> None:
    batch, channels, height, width = dx.shape
    djet = totals.new_empty(batch, height, width, 6, channels)
    plan = layer.jet_gradient
    grid = (batch * plan.tiles(height, width), plan.blocks)
    settings = (height, width, plan, *pointwise(table))
    _launch(triton_backward.jet_gradient, grid, *given, totals, djet, *settings)
    plan = layer.image_gradient
    grid = (batch * plan.tiles(height, width), plan.blocks)
    _launch(triton_backward.image_gradient, grid, djet, given[1], dx, height, width, plan)

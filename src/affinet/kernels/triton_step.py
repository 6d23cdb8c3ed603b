"""A PDE step's sweeps on the Triton kernels. step.py says what they compute."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from affinet.kernels import triton as engine
from affinet.kernels import triton_sweeps
from affinet.kernels.reference import Layer
from affinet.kernels.triton_plan import ceil_div


class _Plan(NamedTuple):
    """The kernels' constants. A tile is ``rows`` pixels by a ``block`` of channels or units."""

    channels: int
    width: int
    rectify: bool
    precision: str
    rows: int = 64
    block: int = 32


def mix(layer: Layer, sums: Tensor | None, out: Tensor, **given: Any) -> None:
    engine.forward(layer, w2=None, b2=None, frame=None, out=out, hidden=out, columns=out, **given)
    if sums is not None:
        variance, mean = (part.double() for part in torch.var_mean(out, (0, 2, 3), correction=0))
        sums += torch.stack([mean, variance + mean**2]) * (out.numel() // len(mean))


def unmix(layer: Layer, norm: Tensor, grad: Tensor, dx: Tensor | None, **given: Any) -> None:
    mean, scale, slope, offset = norm[:, :, None, None]
    torch.addcmul(offset, grad, scale, out=grad).addcmul_(given["hidden"] - mean, slope)
    into = None if dx is None else torch.empty_like(dx)
    engine.backward(layer, grad, None, w2=None, frame=None, dx=into, **given)
    if dx is not None and into is not None:
        dx += into


def sweep(name: str, pixels: int, channels: int, width: int, rectify: bool, **tensors: Any) -> None:
    plan = _Plan(channels, width, rectify, engine.precision_for(tensors["hidden"]))
    sums, tiles, blocks = tensors["sums"], ceil_div(pixels, plan.rows), ceil_div(width, plan.block)

    def given(names: str) -> list[Tensor | None]:
        return [tensors.get(name) for name in ("activation", "hidden", *names.split())]

    if name == "update":
        grid = tiles, ceil_div(channels, plan.block)
        return engine.launch(triton_sweeps.update, grid, *given("weight x out"), pixels, plan)
    rows = width if name == "moments" else len(sums)
    chunks = min(tiles, ceil_div(engine.PROGRAMS, blocks))
    parts = tensors["hidden"].new_empty(chunks, rows, sums.shape[1])
    if name == "pull_back":
        arguments = *given("dx weight feedback by_hidden"), parts, pixels, chunks
        engine.launch(triton_sweeps.pull_back, (chunks, blocks), *arguments, plan)
    else:
        arguments = *given("grad out dx"), parts, pixels, chunks, rows
        across = ceil_div(rows, plan.block)
        engine.launch(triton_sweeps.correlate, (chunks, across, blocks), *arguments, plan)
    sums[:rows] += parts.sum(0, dtype=torch.float64)

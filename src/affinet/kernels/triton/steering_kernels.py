"""The Triton kernels that multiply one block of channel pairs by an EquivarLayer's frame.

Images are ``(pixels, channels)``. ``out`` starts as a copy of the coefficients or, in the backward
pass, of the gradient.
"""

# mypy: ignore-errors
from __future__ import annotations

from affinet.kernels.triton.tiles import jit, kernel, tl


@jit
def _matrix(matrices, pixels, blocks: tl.constexpr, block: tl.constexpr, rows: tl.constexpr):
    """A column of pixels, which of them exist, and where their matrices are and what they hold."""
    pixel = tl.program_id(0).to(tl.int64) * rows + tl.arange(0, rows)[:, None]
    inside, at = pixel < pixels, 4 * (pixel * blocks + block)
    entries = ()
    for entry in tl.static_range(4):
        entries += (tl.load(matrices + at + entry, mask=inside, other=0.0),)
    return pixel, inside, at, entries


@jit
def _pair(image, at, present):
    return tl.load(image + at, mask=present, other=0.0), tl.load(
        image + at + 1, mask=present, other=0.0
    )


@kernel
def steer_forward(
    coefficients,
    matrices,
    out,
    pixels,
    channels: tl.constexpr,
    blocks: tl.constexpr,
    block: tl.constexpr,
    start: tl.constexpr,
    count: tl.constexpr,
    rows: tl.constexpr,
):
    pixel, inside, _at, matrix = _matrix(matrices, pixels, blocks, block, rows)
    for first in range(0, count, 8):
        pair = first + tl.arange(0, 8)[None, :]
        at, present = pixel * channels + start + 2 * pair, inside & (pair < count)
        one, other = _pair(coefficients, at, present)
        tl.store(out + at, one * matrix[0] + other * matrix[2], mask=present)
        tl.store(out + at + 1, one * matrix[1] + other * matrix[3], mask=present)


@kernel
def steer_backward(
    coefficients,
    matrices,
    out,
    by_matrices,
    grad,
    pixels,
    channels: tl.constexpr,
    blocks: tl.constexpr,
    block: tl.constexpr,
    start: tl.constexpr,
    count: tl.constexpr,
    rows: tl.constexpr,
):
    pixel, inside, place, matrix = _matrix(matrices, pixels, blocks, block, rows)
    zero = tl.full((rows, 8), 0, tl.float32)
    sums = (zero, zero, zero, zero)
    for first in range(0, count, 8):
        pair = first + tl.arange(0, 8)[None, :]
        at, present = pixel * channels + start + 2 * pair, inside & (pair < count)
        one, other = _pair(coefficients, at, present)
        x, y = _pair(grad, at, present)
        tl.store(out + at, x * matrix[0] + y * matrix[1], mask=present)
        tl.store(out + at + 1, x * matrix[2] + y * matrix[3], mask=present)
        sums = (sums[0] + one * x, sums[1] + one * y, sums[2] + other * x, sums[3] + other * y)
    for entry in tl.static_range(4):
        tl.store(by_matrices + place + entry, tl.sum(sums[entry], 1)[:, None], mask=inside)

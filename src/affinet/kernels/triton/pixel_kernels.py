"""The Triton kernels that read no neighbouring pixels: a PDE step's sweeps, and steering.

Images are ``(pixels, channels)``. kernels/step.py defines the sweeps, which recompute their
activations. The steering kernels multiply one block of channel pairs by an EquivarLayer's frame.
Their ``out`` starts as a copy of the coefficients or, in the backward pass, of the gradient.
"""

# mypy: ignore-errors
from __future__ import annotations

from affinet.kernels.triton.tiles import jit, kernel, tl


@jit
def _pixels(tile, pixels, plan: tl.constexpr):
    pixel = tl.cast(tile, tl.int64) * plan.rows + tl.arange(0, plan.rows)[:, None]
    return pixel, pixel < pixels


@jit
def _entries(matrix, row, column, present, width: tl.constexpr):
    return tl.load(matrix + row * width + column, mask=present & (column < width), other=0.0)


@jit
def _normed(activation, hidden, pixel, inside, unit, plan: tl.constexpr):
    """The hidden features less their mean, and after the first batch norm."""
    live = unit < plan.width
    centred = _entries(hidden, pixel, unit, inside, plan.width)
    centred -= _entries(activation, 0, unit, live, plan.width)
    scale = _entries(activation, 1, unit, live, plan.width)
    return centred, scale * centred + _entries(activation, 2, unit, live, plan.width)


@jit
def _active(activation, hidden, pixel, inside, unit, plan: tl.constexpr):
    live = unit < plan.width
    _centred, normed = _normed(activation, hidden, pixel, inside, unit, plan)
    active = tl.where(normed < 0, 0.0, normed) - _entries(activation, 3, unit, live, plan.width)
    return tl.where(inside & live, active, 0.0)


@jit
def _mixed(
    activation, hidden, weight, pixel, inside, column, columns: tl.constexpr, plan: tl.constexpr
):
    """The activations and a 1, times ``weight``."""
    total = tl.full((plan.rows, plan.block), 0, tl.float32)
    for start in range(0, plan.width, plan.block):
        unit = start + tl.arange(0, plan.block)
        active = _active(activation, hidden, pixel, inside, unit[None, :], plan)
        entries = _entries(weight, unit[:, None], column, unit[:, None] < plan.width, columns)
        total = tl.dot(active, entries, total, input_precision=plan.precision)
    return total + _entries(weight, plan.width, column, column < columns, columns)


@kernel
def update(activation, hidden, weight, x, out, pixels, plan: tl.constexpr):
    pixel, inside = _pixels(tl.program_id(0), pixels, plan)
    channel = tl.program_id(1) * plan.block + tl.arange(0, plan.block)[None, :]
    total = _mixed(activation, hidden, weight, pixel, inside, channel, plan.channels, plan)
    if x is not None:
        total += _entries(x, pixel, channel, inside, plan.channels)
    if plan.rectify:
        total = tl.where(total < 0, 0.0, total)
    tl.store(out + pixel * plan.channels + channel, total, mask=inside & (channel < plan.channels))


@kernel
def correlate(
    activation,
    hidden,
    grad,
    out,
    dx,
    parts,
    pixels,
    chunks,
    count: tl.constexpr,
    plan: tl.constexpr,
):
    """One block of one part of the sums, of ``count`` rows. With no ``grad``, the moments."""
    row = tl.program_id(1) * plan.block + tl.arange(0, plan.block)
    unit = tl.program_id(2) * plan.block + tl.arange(0, plan.block)[None, :]
    products = tl.full((plan.block, plan.block), 0, tl.float32)
    totals = tl.full((plan.block,), 0, tl.float32)
    for tile in range(tl.program_id(0), tl.cdiv(pixels, plan.rows), chunks):
        pixel, inside = _pixels(tile, pixels, plan)
        if grad is None:
            left = _active(activation, hidden, pixel, inside, row[None, :], plan)
        else:
            left = _entries(grad, pixel, row[None, :], inside, count)
            if out is not None:
                left = tl.where(_entries(out, pixel, row[None, :], inside, count) <= 0, 0.0, left)
            # dx may be grad. Another block then reads this before or after, to the same effect.
            mine = inside & (row[None, :] < count) & (tl.program_id(2) == 0)
            tl.store(dx + pixel * count + row[None, :], left, mask=mine)
        right = _active(activation, hidden, pixel, inside, unit, plan)
        products = tl.dot(tl.trans(left), right, products, input_precision=plan.precision)
        totals += tl.sum(left, 0)
    parts += (tl.program_id(0).to(tl.int64) * count + row) * (plan.width + 1)
    tl.store(parts[:, None] + unit, products, mask=(row[:, None] < count) & (unit < plan.width))
    tl.store(parts + plan.width, totals, mask=(row < count) & (tl.program_id(2) == 0))


@kernel
def pull_back(
    activation, hidden, dx, weight, feedback, by_hidden, parts, pixels, chunks, plan: tl.constexpr
):
    unit = tl.program_id(1) * plan.block + tl.arange(0, plan.block)[None, :]
    totals = tl.full((plan.rows, plan.block), 0, tl.float32)
    moments = totals
    for tile in range(tl.program_id(0), tl.cdiv(pixels, plan.rows), chunks):
        pixel, inside = _pixels(tile, pixels, plan)
        if feedback is None:
            total = tl.full((plan.rows, plan.block), 0, tl.float32)
        else:
            total = _mixed(activation, hidden, feedback, pixel, inside, unit, plan.width, plan)
        for start in range(0, plan.channels, plan.block):
            row = start + tl.arange(0, plan.block)
            incoming = _entries(dx, pixel, row[None, :], inside, plan.channels)
            entries = _entries(weight, row[:, None], unit, row[:, None] < plan.channels, plan.width)
            total = tl.dot(incoming, entries, total, input_precision=plan.precision)
        centred, normed = _normed(activation, hidden, pixel, inside, unit, plan)
        total = tl.where((normed <= 0) | ~inside, 0.0, total)
        tl.store(by_hidden + pixel * plan.width + unit, total, mask=inside & (unit < plan.width))
        totals += total
        moments += total * centred
    parts += tl.program_id(0) * 2 * plan.width + unit
    tl.store(parts, tl.sum(totals, 0)[None, :], mask=unit < plan.width)
    tl.store(parts + plan.width, tl.sum(moments, 0)[None, :], mask=unit < plan.width)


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

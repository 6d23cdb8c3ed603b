"""The forward Triton kernels: one measures the pools' norms, the next mixes the features.

A row of ``norms`` is a sample's peak, then each pool's norm.
"""

# mypy: ignore-errors
from __future__ import annotations

from affinet.kernels.triton.tiles import (
    channel_block,
    has_member,
    jets,
    kernel,
    locate,
    tile_count,
    tl,
    unit_scale,
)


@kernel
def derivative(image, norms, out, height, width, part: tl.constexpr, plan: tl.constexpr):
    """Write one part of a tile's jets; with ``norms``, of the image scaled to a peak of 1."""
    tiles = tile_count(height, width, plan)
    sample = tl.program_id(0) // tiles
    y, x, pixel, inside = locate(sample, tl.program_id(0) % tiles, height, width, plan)
    channel = tl.program_id(1) * plan.lanes + tl.arange(0, plan.lanes)[None, :]
    scale = 1.0 if norms is None else unit_scale(norms + sample.to(tl.int64) * (1 + plan.pools))
    jet, _next_jet = jets(image, None, y, x, pixel, channel, height, width, scale, plan)
    wanted = inside & (channel < plan.channels)
    tl.store(out + pixel * plan.channels + channel, jet[part], mask=wanted)


@kernel
def measure(image, uxy, norms, height, width, plan: tl.constexpr, members: tl.constexpr):
    """Raise each pool's norm, zero at first, to its largest magnitude in one tile."""
    tiles = tile_count(height, width, plan)
    sample = tl.program_id(0) // tiles
    y, x, pixel, _inside = locate(sample, tl.program_id(0) % tiles, height, width, plan)
    channel, owned = channel_block(tl.program_id(1), plan)
    norms += sample.to(tl.int64) * (1 + plan.pools)
    jet, next_jet = jets(image, uxy, y, x, pixel, channel, height, width, unit_scale(norms), plan)
    values = members(jet, next_jet)
    for pool in tl.static_range(tl.constexpr(plan.pools)):
        if plan.measured[pool]:
            # As integers, magnitudes keep their order and NaN is largest; a float maximum drops it.
            largest = tl.full((plan.pixels, plan.lanes), 0, tl.int32)
            for member in tl.static_range(tl.constexpr(plan.members)):
                if plan.pool_of[member] == pool:
                    bits = values[member].to(tl.int32, bitcast=True) & 0x7FFFFFFF
                    counted = owned & has_member(channel, member, plan)
                    largest = tl.maximum(largest, tl.where(counted, bits, 0))
            slot = (norms + 1 + pool).to(tl.pointer_type(tl.int32))
            tl.atomic_max(slot, tl.max(largest), sem="relaxed")


@kernel
def mix(
    image,
    uxy,
    norms,
    w1,
    b1,
    w2,
    b2,
    hidden,
    out,
    height,
    width,
    plan: tl.constexpr,
    members: tl.constexpr,
    gains: tl.constexpr,
    rectify: tl.constexpr,
    smooth: tl.constexpr,
    outputs: tl.constexpr,
):
    """Write one patch of ``w1 I + b1``, for one block of hidden units, to ``hidden``.

    If ``outputs`` is not 0, the block holds every unit and the second 1 x 1 goes to ``out``.
    """
    tiles = tile_count(height, width, plan)
    sample = tl.program_id(0) // tiles
    y, x, pixel, inside = locate(sample, tl.program_id(0) % tiles, height, width, plan)
    norms += sample.to(tl.int64) * (1 + plan.pools)
    scale = unit_scale(norms)
    gain = gains(norms + 1)
    unit = tl.program_id(1) * plan.units + tl.arange(0, plan.units)
    live = unit < plan.hidden
    total = tl.full((plan.pixels, plan.units), 0, tl.float32)
    for block in range(plan.blocks):
        channel, owned = channel_block(block, plan)
        jet, next_jet = jets(image, uxy, y, x, pixel, channel, height, width, scale, plan)
        values = members(jet, next_jet)
        row = block * plan.step + tl.arange(0, plan.lanes)[:, None]
        for member in tl.static_range(tl.constexpr(plan.members)):
            if plan.counts[member] > 0:
                counted = owned & has_member(channel, member, plan)
                feature = tl.where(counted, values[member] * gain[plan.pool_of[member]], 0.0)
                weight = tl.load(
                    w1 + unit[None, :] * plan.features + plan.starts[member] + row,
                    mask=live[None, :] & has_member(row, member, plan),
                    other=0.0,
                )
                total = tl.dot(feature, weight, total, input_precision=plan.precision)
    total += tl.load(b1 + unit, mask=live, other=0.0)[None, :]
    if rectify:
        total = tl.where(total < 0, 0.0, total)
    tl.store(hidden + pixel * plan.hidden + unit[None, :], total, mask=inside & live[None, :])
    if outputs > 0:
        if smooth:
            total = total / (1 + tl.exp(-total))
        for start in range(0, outputs, plan.lanes):
            output = start + tl.arange(0, plan.lanes)[None, :]
            wanted = output < outputs
            second = tl.load(
                w2 + output * plan.hidden + unit[:, None], mask=wanted & live[:, None], other=0.0
            )
            result = tl.dot(total, second, input_precision=plan.precision)
            result += tl.load(b2 + output, mask=wanted, other=0.0)
            tl.store(out + pixel * outputs + output, result, mask=inside & wanted)

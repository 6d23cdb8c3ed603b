"""The backward Triton kernels. They recompute the features, and each address has one writer.

``grad`` is the gradient by ``w1 I + b1``. A sample's ``totals`` are each pool's
``sum(feature * its gradient)``, then each pool's number of tied maxima.
"""

# mypy: ignore-errors
from __future__ import annotations

from affinet.kernels.triton.tiles import (
    channel_block,
    has_member,
    jets,
    jit,
    kernel,
    locate,
    pick,
    shift,
    tile_count,
    tl,
    unit_scale,
)


@kernel
def second_gradient(
    outer,
    hidden,
    w2,
    grad,
    dw2,
    db2,
    db1,
    pixels,
    units: tl.constexpr,
    outputs: tl.constexpr,
    block: tl.constexpr,
    smooth: tl.constexpr,
    precision: tl.constexpr,
):
    """Fill ``grad`` from the gradient by the second 1 x 1's output, and one part of three sums.

    ``block`` covers both the hidden units and the outputs.
    """
    part, lane = tl.program_id(0), tl.arange(0, block)
    row, column = lane[:, None], lane[None, :]
    present = (row < outputs) & (column < units)
    weight = tl.load(w2 + row * units + column, mask=present, other=0.0)
    products = tl.full((block, block), 0, tl.float32)
    outer_sums = tl.full((32, block), 0, tl.float32)
    inner_sums = outer_sums
    for tile in range(part, tl.cdiv(pixels, 32), tl.num_programs(0)):
        pixel = tl.cast(tile, tl.int64) * 32 + tl.arange(0, 32)[:, None]
        wanted, live = (pixel < pixels) & (column < outputs), (pixel < pixels) & (column < units)
        incoming = tl.load(outer + pixel * outputs + column, mask=wanted, other=0.0).to(tl.float32)
        active = tl.load(hidden + pixel * units + column, mask=live, other=0.0).to(tl.float32)
        total = tl.dot(incoming, weight, input_precision=precision)
        if smooth:
            gate = 1 / (1 + tl.exp(-active))
            total *= gate * (1 + active * (1 - gate))
            active *= gate
        else:
            total = tl.where(active <= 0, 0.0, total)
        tl.store(grad + pixel * units + column, total, mask=live)
        products = tl.dot(tl.trans(incoming), active, products, input_precision=precision)
        outer_sums += incoming
        inner_sums += total
    tl.store(dw2 + (part * outputs + row) * units + column, products, mask=present)
    tl.store(db2 + part * outputs + lane, tl.sum(outer_sums, 0), mask=lane < outputs)
    tl.store(db1 + part * units + lane, tl.sum(inner_sums, 0), mask=lane < units)


@kernel
def weight_gradient(
    image,
    uxy,
    norms,
    grad,
    w1,
    dw1,
    totals,
    height,
    width,
    chunks,
    plan: tl.constexpr,
    members: tl.constexpr,
    gains: tl.constexpr,
):
    """Sum one of a sample's ``chunks`` of tiles into its own part of ``dw1`` and of ``totals``."""
    part = tl.program_id(0).to(tl.int64)
    sample = part // chunks
    channel, owned = channel_block(tl.program_id(1), plan)
    unit = tl.program_id(2) * plan.units + tl.arange(0, plan.units)
    live = unit < plan.hidden
    norms += sample * (1 + plan.pools)
    scale = unit_scale(norms)
    gain = gains(norms + 1)
    sums = ()
    for _member in tl.static_range(tl.constexpr(plan.members)):
        sums += (tl.full((plan.units, plan.lanes), 0, tl.float32),)
    ties = ()
    for _pool in tl.static_range(tl.constexpr(plan.pools)):
        ties += (tl.full((plan.pixels, plan.lanes), 0, tl.int32),)

    for tile in range(tl.program_id(0) % chunks, tile_count(height, width, plan), chunks):
        y, x, pixel, inside = locate(sample, tile, height, width, plan)
        jet, next_jet = jets(image, uxy, y, x, pixel, channel, height, width, scale, plan)
        values = members(jet, next_jet)
        pointers = grad + pixel * plan.hidden + unit[None, :]
        incoming = tl.load(pointers, mask=inside & live[None, :], other=0.0).to(tl.float32)
        sums = _add_products(sums, tl.trans(incoming), values, gain, plan)
        ties = _add_ties(ties, values, norms + 1, channel, inside & owned, plan)

    dw1 += part * plan.hidden * plan.features
    slot = (part * plan.blocks + tl.program_id(1)) * tl.num_programs(2) + tl.program_id(2)
    totals += slot * 2 * plan.pools
    for pool in tl.static_range(tl.constexpr(plan.pools)):
        # sum(feature * its gradient) over pixels is sum(weight * its gradient) over units.
        products = tl.full((plan.units, plan.lanes), 0, tl.float32)
        for member in tl.static_range(tl.constexpr(plan.members)):
            if plan.pool_of[member] == pool:
                entry = unit[:, None] * plan.features + plan.starts[member] + channel
                mine = live[:, None] & owned & has_member(channel, member, plan)
                tl.store(dw1 + entry, sums[member], mask=mine)
                weight = tl.load(w1 + entry, mask=mine, other=0.0)
                products += tl.where(mine, weight * sums[member], 0.0)
        tl.store(totals + pool, tl.sum(products))
        count = tl.where(tl.program_id(2) == 0, tl.sum(ties[pool]), 0)
        tl.store(totals + plan.pools + pool, count.to(tl.float32))


@jit
def _add_products(sums, incoming, values, gain, plan: tl.constexpr):
    added = ()
    for member in tl.static_range(tl.constexpr(plan.members)):
        feature = values[member] * gain[plan.pool_of[member]]
        added += (tl.dot(incoming, feature, sums[member], input_precision=plan.precision),)
    return added


@jit
def _add_ties(ties, values, norms, channel, counted, plan: tl.constexpr):
    added = ()
    for pool in tl.static_range(tl.constexpr(plan.pools)):
        count = ties[pool]
        for member in tl.static_range(tl.constexpr(plan.members)):
            if plan.measured[pool] and plan.pool_of[member] == pool:
                tied = tl.abs(values[member]) == tl.load(norms + pool)
                count += (tied & counted & has_member(channel, member, plan)).to(tl.int32)
        added += (count,)
    return added


@jit
def _feature_gradient(grad, w1, pixel, channel, member: tl.constexpr, plan: tl.constexpr):
    total = tl.full((plan.pixels, plan.lanes), 0, tl.float32)
    for start in range(0, plan.hidden, plan.units):
        unit = start + tl.arange(0, plan.units)
        live = unit < plan.hidden
        pointers = grad + pixel * plan.hidden + unit[None, :]
        incoming = tl.load(pointers, mask=live[None, :], other=0.0).to(tl.float32)
        weight = tl.load(
            w1 + unit[:, None] * plan.features + plan.starts[member] + channel,
            mask=live[:, None] & has_member(channel, member, plan),
            other=0.0,
        )
        total = tl.dot(incoming, weight, total, input_precision=plan.precision)
    return total


@kernel
def jet_gradient(
    image,
    uxy,
    norms,
    grad,
    w1,
    totals,
    djet,
    height,
    width,
    plan: tl.constexpr,
    members: tl.constexpr,
    pull_back: tl.constexpr,
    gains: tl.constexpr,
    shares: tl.constexpr,
):
    """Write the gradient by one tile's jets to ``djet``, which is ``(B, H, W, 6, C)``."""
    tiles = tile_count(height, width, plan)
    sample = (tl.program_id(0) // tiles).to(tl.int64)
    y, x, pixel, inside = locate(sample, tl.program_id(0) % tiles, height, width, plan)
    channel, owned = channel_block(tl.program_id(1), plan)
    norms += sample * (1 + plan.pools)
    totals += sample * 2 * plan.pools
    gain = gains(norms + 1)
    share = shares(norms + 1, totals)
    jet, next_jet = jets(image, uxy, y, x, pixel, channel, height, width, unit_scale(norms), plan)
    values = members(jet, next_jet)
    seeds = ()
    for member in tl.static_range(tl.constexpr(plan.members)):
        seed = _feature_gradient(grad, w1, pixel, channel, member, plan)
        seed *= gain[plan.pool_of[member]]
        if plan.measured[plan.pool_of[member]]:
            norm = tl.load(norms + 1 + plan.pool_of[member])
            ties = tl.load(totals + plan.pools + plan.pool_of[member])
            each = share[plan.pool_of[member]] / tl.maximum(ties, 1.0)
            signed = tl.where(values[member] < 0, -each, each)
            seed += tl.where(tl.abs(values[member]) == norm, signed, 0.0)
        seeds += (tl.where(has_member(channel, member, plan), seed, 0.0),)
    own, following = pull_back(jet, next_jet, seeds)
    pointers = djet + pixel * (6 * plan.channels) + channel
    for part in tl.static_range(6):
        total = own[part]
        if plan.reads_next[part]:
            total += tl.where(channel > 0, shift(following[part], -1, plan), 0.0)
        tl.store(pointers + part * plan.channels, total, mask=inside & owned)


@jit
def _folded(position, length, at, plan: tl.constexpr):
    """The three taps with which the pixel ``at - radius`` along read this one.

    The first and the last pixel also get the taps of the padding that they stood in for.
    """
    span: tl.constexpr = 2 * plan.radius + 1
    taps = pick(tl.constexpr(plan.plain), span, at)
    if not plan.zeros:
        at_start = pick(tl.constexpr(plan.at_start), span, at)
        at_end = pick(tl.constexpr(plan.at_end), span, at)
        first = (position == 0).to(tl.float32)
        last = (position == length - 1).to(tl.float32)
        taps = (
            taps[0] + first * at_start[0] + last * at_end[0],
            taps[1] + first * at_start[1] + last * at_end[1],
            taps[2] + first * at_start[2] + last * at_end[2],
        )
    return taps


@jit
def _readers(djet, height, width, plan: tl.constexpr):
    """A tile, and for each row that read it: pointers into ``djet``, their mask, and its taps."""
    tiles = tile_count(height, width, plan)
    sample = (tl.program_id(0) // tiles).to(tl.int64)
    y, x, pixel, inside = locate(sample, tl.program_id(0) % tiles, height, width, plan)
    channel = tl.program_id(1) * plan.lanes + tl.arange(0, plan.lanes)[None, :]
    wanted = inside & (channel < plan.channels)
    centre = djet + pixel * (6 * plan.channels) + channel
    rows = ()
    masks = ()
    taps = ()
    for at in tl.static_range(2 * plan.radius + 1):
        down = at - plan.radius
        rows += (centre + down * width * (6 * plan.channels),)
        masks += (wanted & (y + down >= 0) & (y + down < height),)
        taps += (_folded(y, height, at, plan),)
    return sample, x, pixel * plan.channels + channel, rows, masks, taps


@kernel
def unchain(djet, height, width, plan: tl.constexpr):
    """Pass the gradient by a chained ``uxy`` on to the first derivative that it was made from."""
    _sample, x, _place, rows, masks, taps = _readers(djet, height, width, plan)
    span: tl.constexpr = 2 * plan.radius + 1
    inner = rows[plan.radius] + plan.inner * plan.channels
    total = tl.load(inner, mask=masks[plan.radius], other=0.0)
    for across in range(span):
        right = across - plan.radius
        in_row = (x + right >= 0) & (x + right < width)
        column = tl.full(total.shape, 0, tl.float32)
        for at in tl.static_range(span):
            uxy = rows[at] + (6 * right + 4) * plan.channels
            value = tl.load(uxy, mask=masks[at] & in_row, other=0.0)
            column = tl.fma(value, taps[at][2 - plan.inner], column)
        total = tl.fma(column, _folded(x, width, across, plan)[plan.inner - 1], total)
    tl.store(inner, total, mask=masks[plan.radius])


@kernel
def image_gradient(djet, norms, dx, height, width, plan: tl.constexpr):
    """Apply the transposed stencils to ``djet`` as a gather, for one tile of ``dx``."""
    sample, x, place, rows, masks, taps = _readers(djet, height, width, plan)
    span: tl.constexpr = 2 * plan.radius + 1
    total = tl.load(rows[plan.radius], mask=masks[plan.radius], other=0.0)
    for across in range(span):
        right = across - plan.radius
        in_row = (x + right >= 0) & (x + right < width)
        offset = right * (6 * plan.channels)
        # Sorted by the stencil that they still owe along x.
        smooth = tl.full(total.shape, 0, tl.float32)
        first = smooth
        second = smooth
        for at in tl.static_range(span):
            present = masks[at] & in_row
            ux = rows[at] + offset + plan.channels
            uy = ux + plan.channels
            uxx = uy + plan.channels
            uxy = uxx + plan.channels
            uyy = uxy + plan.channels
            first = tl.fma(tl.load(ux, mask=present, other=0.0), taps[at][0], first)
            smooth = tl.fma(tl.load(uy, mask=present, other=0.0), taps[at][1], smooth)
            second = tl.fma(tl.load(uxx, mask=present, other=0.0), taps[at][0], second)
            if not plan.chained:
                first = tl.fma(tl.load(uxy, mask=present, other=0.0), taps[at][1], first)
            smooth = tl.fma(tl.load(uyy, mask=present, other=0.0), taps[at][2], smooth)
        along_x = _folded(x, width, across, plan)
        total = tl.fma(smooth, along_x[0], total)
        total = tl.fma(first, along_x[1], total)
        total = tl.fma(second, along_x[2], total)
    total *= unit_scale(norms + sample * (1 + plan.pools))
    tl.store(dx + place, total, mask=masks[plan.radius])

"""What the Triton kernels share: where a tile lies, and its jets.

A tile is ``(pixels, lanes)``: a patch 8 pixels wide of one sample, by a block of channels. ``plan``
is a ``plan.Plan``, known at compile time; Triton 3.6 forgets that of its fields, hence the
``tl.constexpr`` around some of them.
"""

# mypy: ignore-errors
from __future__ import annotations

try:
    import triton.language as tl
    from triton import jit
except ImportError:
    # The modules still import, and the engine's refusal says what is missing.
    tl = None

    def jit(function=None, **_):
        return function or jit


kernel = jit(do_not_specialize=["height", "width", "chunks", "pixels"])
"""Marks an entry point. One compilation serves every image size."""


@jit
def tile_count(height, width, plan: tl.constexpr):
    rows: tl.constexpr = plan.pixels // 8
    return ((height + rows - 1) // rows) * ((width + 7) // 8)


@jit
def locate(sample, tile, height, width, plan: tl.constexpr):
    """Columns of y, x, the pixel's int64 index in the batch, and whether it is in the image.

    Pixels past the edge repeat the edge, so that loads need no mask for them.
    """
    across = (width + 7) // 8
    within = tl.arange(0, plan.pixels)[:, None]
    y = tile // across * (plan.pixels // 8) + within // 8
    x = tile % across * 8 + within % 8
    inside = (y < height) & (x < width)
    y = tl.minimum(y, height - 1)
    x = tl.minimum(x, width - 1)
    return y, x, (sample.to(tl.int64) * height + y) * width + x, inside


@jit
def channel_block(block, plan: tl.constexpr):
    """A row of channels, and those that this block owns.

    Blocks overlap, so that both neighbours of an owned channel are in its block.
    """
    lane = tl.arange(0, plan.lanes)[None, :]
    channel = block * plan.step + lane
    owned = channel < plan.channels
    if plan.blocks > 1:
        owned &= ((lane > 0) | (block == 0)) & ((lane <= plan.step) | (block == plan.blocks - 1))
    return channel, owned


@jit
def has_member(channel, member: tl.constexpr, plan: tl.constexpr):
    return channel < plan.counts[member]


@jit
def unit_scale(peak):
    """What brings a sample's peak to 1; 0 if the peak is below the smallest normal float32."""
    value = tl.load(peak)
    return tl.where(value < 1.1754943508222875e-38, 0.0, tl.div_rn(1.0, value))


@jit
def pick(rows: tl.constexpr, count: tl.constexpr, index):
    """``rows[index]``, three taps, for an index that may be known only at run time."""
    smooth = tl.full((), rows[0][0], tl.float32)
    first = tl.full((), rows[0][1], tl.float32)
    second = tl.full((), rows[0][2], tl.float32)
    for at in tl.static_range(1, count):
        chosen = index == at
        smooth = tl.where(chosen, rows[at][0], smooth)
        first = tl.where(chosen, rows[at][1], first)
        second = tl.where(chosen, rows[at][2], second)
    return smooth, first, second


@jit
def _column(rows, masks, x, right, width, scale, plan: tl.constexpr):
    """The value ``right`` pixels along, and its smoothed value and two derivatives in y."""
    column = tl.minimum(tl.maximum(x + right, 0), width - 1)
    offset = (column - x) * plan.channels
    values = ()
    for at in tl.static_range(2 * plan.radius + 1):
        present = masks[at]
        if plan.zeros:
            present &= column == x + right
        values += (tl.load(rows[at] + offset, mask=present, other=0.0).to(tl.float32) * scale,)
    centre = values[plan.radius]
    smooth = centre
    first = tl.full(centre.shape, 0, tl.float32)
    second = centre * plan.leak if plan.leak != 0 else first
    for at in tl.static_range(tl.constexpr(plan.radius)):
        ahead = values[plan.radius + 1 + at]
        behind = values[plan.radius - 1 - at]
        even = (ahead - centre) + (behind - centre)
        smooth = tl.fma(even, plan.taps[at][0], smooth)
        first = tl.fma(ahead - behind, plan.taps[at][1], first)
        second = tl.fma(even, plan.taps[at][2], second)
    return centre, smooth, first, second


@jit
def shift(tile, by: tl.constexpr, plan: tl.constexpr):
    """Each lane takes the value ``by`` lanes up, wrapping round."""
    source = (tl.arange(0, plan.lanes)[None, :] + (plan.lanes + by)) % plan.lanes
    return tl.gather(tile, tl.broadcast_to(source, tile.shape), 1)


@jit
def jets(image, chained, y, x, pixel, channel, height, width, scale, plan: tl.constexpr):
    """The jets of a tile's channels, and the parts that the table reads of each one's next.

    If the stencil is chained, ``chained`` holds ``uxy``.

    Kernels are compiled without contraction and every fused multiply-add is spelled out. So all
    of them get the same bits, and the backward pass can find the maxima by equality.
    """
    pointers = image + pixel * plan.channels + channel
    rows = ()
    masks = ()
    for down in tl.static_range(tl.constexpr(-plan.radius), plan.radius + 1):
        row = tl.minimum(tl.maximum(y + down, 0), height - 1)
        rows += (pointers + (row - y) * width * plan.channels,)
        present = tl.broadcast_to(channel < plan.channels, pointers.shape)
        if plan.zeros:
            present &= row == y + down
        masks += (present,)
    u, s, f, c = _column(rows, masks, x, 0, width, scale, plan)
    ux = tl.full(u.shape, 0, tl.float32)
    uxx = s * plan.leak if plan.leak != 0 else ux
    uxy = ux
    uy = f
    uyy = c
    # Not unrolled: the code would grow with the square of the radius.
    for at in range(plan.radius):
        _u1, s1, f1, c1 = _column(rows, masks, x, at + 1, width, scale, plan)
        _u0, s0, f0, c0 = _column(rows, masks, x, -at - 1, width, scale, plan)
        smooth, first, second = pick(tl.constexpr(plan.taps), plan.radius, at)
        ux = tl.fma(s1 - s0, first, ux)
        uy = tl.fma((f1 - f) + (f0 - f), smooth, uy)
        uxx = tl.fma((s1 - s) + (s0 - s), second, uxx)
        uxy = tl.fma(f1 - f0, first, uxy)
        uyy = tl.fma((c1 - c) + (c0 - c), smooth, uyy)
    if plan.chained:
        uxy = tl.load(chained + pixel * plan.channels + channel, mask=masks[plan.radius], other=0.0)
    jet = (u, ux, uy, uxx, uxy, uyy)
    next_jet = ()
    for part in tl.static_range(6):
        if plan.reads_next[part]:
            next_jet += (shift(jet[part], 1, plan),)
        else:
            next_jet += (u,)
    return jet, next_jet

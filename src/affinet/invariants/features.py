"""Normalised invariants of scalar channels: a table, evaluated on jets."""

import torch
from torch import Tensor

from affinet.invariants.jets import Jet, jet_of
from affinet.invariants.local_norm import inverse_root
from affinet.invariants.local_tables import LocalTable
from affinet.invariants.stencils import Stencil
from affinet.invariants.supnorm import divide, divisor, norm_power, sup_norm, unit_peak
from affinet.invariants.tables import FLOOR, JET, NEXT_JET, Table

RATIO_FLOOR = 1e-3


def scaled(jet: Jet, amplitude: Tensor) -> Jet:
    """``jet / amplitude``, and 0 where that is zero."""
    return Jet(*(divide(part, amplitude) for part in jet))


def symbols_of(table: Table, jet: Jet) -> dict[str, Tensor]:
    """Return the variables of the table's polynomials. The channels wrap around."""
    symbols = dict(zip(JET, jet, strict=True))
    if any(table.paired):
        for name, part in zip(NEXT_JET, jet, strict=True):
            symbols[name] = torch.cat([part[:, 1:], part[:, :1]], 1)
    return symbols


def relative_invariants(table: Table, jet: Jet) -> list[Tensor]:
    """Every member of the table, as ``(B, C, H, W)``, or ``(B, C - 1, H, W)`` for a pair."""
    members = table.program.evaluate(symbols_of(table, jet))
    return [m[:, :-1] if paired else m for m, paired in zip(members, table.paired, strict=True)]


def normalised_invariants(table: Table, jet: Jet, unit: bool = False) -> Tensor:
    """The table's pools after normalisation, ``(B, table.count(C), H, W)``.

    Args:
        unit: The jet already has amplitude 1, so 1 stands for the norm of ``u``.
    """
    if isinstance(table, LocalTable):
        return _local(table, jet)
    if table.pivot is not None:
        return _ratios(table, jet if unit else scaled(jet, sup_norm(jet.u)))
    members = relative_invariants(table, jet)
    values = {}
    for pool in table.pools:
        own, members = members[: len(pool.members)], members[len(pool.members) :]
        own = [member for member in own if member.shape[1]] or own[:1]
        values[pool.name] = torch.cat(own, 1) if own[1:] else own[0]
    norms = {pool.name: sup_norm(values[pool.name]) for pool in table.pools if pool.measured}
    if unit:
        norms["u"] = torch.ones_like(norms["u"])
    features = []
    for pool in table.pools:
        if values[pool.name].shape[1]:
            norm = divisor(pool, norms)
            if table.separate:
                each = values[pool.name].abs().amax((2, 3), keepdim=True)
                norm = torch.maximum(each, FLOOR * norm)
            features.append(divide(values[pool.name], norm))
    return torch.cat(features, 1)


def _local(table: LocalTable, jet: Jet) -> Tensor:
    root, members = inverse_root(table, symbols_of(table, jet)), relative_invariants(table, jet)
    features = []
    for pool, quarters, gain in zip(table.pools, table.quarters, table.gains, strict=True):
        scale = gain * root**quarters if quarters else gain
        features += [members.pop(0) * scale for _ in pool.members]
    return torch.cat([feature for feature in features if feature.shape[1]], 1)


def _ratios(table: Table, jet: Jet) -> Tensor:
    """The classical invariants: each member over the power of the pivot that cancels its weight.

    The pivot itself gives the next channel's over its own. Where it is under ``RATIO_FLOOR`` of
    its peak, a ratio falls linearly to 0 instead of growing without bound.
    """
    members = relative_invariants(table, jet)
    pools = [pool for pool in table.pools for _ in pool.members]
    place = [pool.name for pool in pools].index(table.pivot or "")
    pivot, members[place] = members[place], members[place][:, 1:]
    size = torch.maximum(pivot.abs(), RATIO_FLOOR * sup_norm(pivot))
    signed = divide(pivot, size)
    ratios = []
    for member, pool in zip(members, pools, strict=True):
        power, count = pool.weight / pools[place].weight, member.shape[1]
        if power:
            taper = signed if power % 2 == 1 else signed.abs()
            member = divide(member * taper[:, :count], norm_power(size[:, :count], power))
        ratios.append(member)
    return torch.cat(ratios, 1)


def image_invariants(images: Tensor, table: Table, stencil: Stencil, padding: str) -> Tensor:
    """Normalised invariants of ``(B, C, H, W)`` images, computed in float32 or better."""
    images = images.to(torch.promote_types(images.dtype, torch.float32))
    images = images if isinstance(table, LocalTable) else unit_peak(images)
    return normalised_invariants(table, jet_of(images, stencil, padding))

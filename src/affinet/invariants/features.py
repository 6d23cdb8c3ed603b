"""Normalised invariants of scalar channels: a table, evaluated on jets."""

import torch
from torch import Tensor

from affinet.invariants.jets import Jet, jet_of
from affinet.invariants.stencils import Stencil
from affinet.invariants.supnorm import divide, divisor, sup_norm, unit_peak
from affinet.invariants.tables import JET, NEXT_JET, Table


def relative_invariants(table: Table, jet: Jet) -> list[Tensor]:
    """Every member of the table, as ``(B, C, H, W)``, or ``(B, C - 1, H, W)`` for a pair."""
    symbols = dict(zip(JET, jet, strict=True))
    if any(table.paired):
        for name, part in zip(NEXT_JET, jet, strict=True):
            symbols[name] = torch.cat([part[:, 1:], part[:, :1]], 1)
    members = table.program.evaluate(symbols)
    return [m[:, :-1] if paired else m for m, paired in zip(members, table.paired, strict=True)]


def normalised_invariants(table: Table, jet: Jet) -> Tensor:
    """The table's pools after SupNorm, ``(B, table.count(C), H, W)``."""
    members = relative_invariants(table, jet)
    values = {}
    for pool in table.pools:
        own, members = members[: len(pool.members)], members[len(pool.members) :]
        values[pool.name] = torch.cat([member for member in own if member.shape[1]] or own[:1], 1)
    norms = {pool.name: sup_norm(values[pool.name]) for pool in table.pools if pool.measured}
    filled = [pool for pool in table.pools if values[pool.name].shape[1]]
    return torch.cat([divide(values[pool.name], divisor(pool, norms)) for pool in filled], 1)


def image_invariants(images: Tensor, table: Table, stencil: Stencil, padding: str) -> Tensor:
    """Normalised invariants of ``(B, C, H, W)`` images, computed in float32 or better."""
    images = images.to(torch.promote_types(images.dtype, torch.float32))
    return normalised_invariants(table, jet_of(unit_peak(images), stencil, padding))

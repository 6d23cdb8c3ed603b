"""Which table serves a group and a layer's options."""

from dataclasses import replace

import torch

from affinet.geometry.groups import GeneratedGroup, Group
from affinet.invariants.derivation import derive
from affinet.invariants.features import normalised_invariants
from affinet.invariants.jets import Jet
from affinet.invariants.local_tables import local_table
from affinet.invariants.tables import TABLES, Table, scalar_table

INVARIANTS = ("paper", "extended", "fundamental")
NORMS = ("sup", "local")
SUPNORMS = ("pooled", "each")
_PIVOTS = {"affine": "Q", "similarity": "G", "scale": "p", "shear": "ux"}


def needs_supnorm(group: Group, invariants: str | None, supnorm: str | None) -> str | None:
    """Name the setting that rules out local normalisation, if there is one."""
    if isinstance(group, GeneratedGroup):
        return "a group made from generators"
    if invariants == "fundamental":
        return 'invariants="fundamental"'
    return 'supnorm="each"' if supnorm == "each" else None


def invariant_table(
    group: Group,
    invariants: str = "paper",
    supnorm: str = "pooled",
    norm: str = "sup",
    *,
    signed: bool = False,
) -> Table:
    """The group's invariants. With ``signed``, those that reflections negate are left unsquared."""
    if invariants not in INVARIANTS:
        raise ValueError(f"invariants must be one of {INVARIANTS}, got {invariants!r}")
    if supnorm not in SUPNORMS:
        raise ValueError(f"supnorm must be one of {SUPNORMS}, got {supnorm!r}")
    if norm not in NORMS:
        raise ValueError(f"norm must be one of {NORMS}, got {norm!r}")
    if norm == "local":
        if obstacle := needs_supnorm(group, invariants, supnorm):
            raise ValueError(f'{obstacle} needs norm="sup", got norm="local"')
        return local_table(group.name, group.reflections and not signed, invariants)
    if isinstance(group, GeneratedGroup):
        table = derive(group).signed if signed else derive(group).invariants
    else:
        listed = "extended" if invariants == "extended" else "paper"
        table = scalar_table(group.name, group.reflections and not signed, listed)
    if invariants != "fundamental":
        return (
            replace(table, name=f"{table.name}_each", separate=True) if supnorm == "each" else table
        )
    if supnorm == "each":
        raise ValueError('invariants="fundamental" are ratios, so supnorm="each" does not apply')
    if isinstance(group, GeneratedGroup):
        raise ValueError(
            'invariants="fundamental" needs a named group, whose invariants have one weight '
            "each to cancel; leave it out for a group made from generators"
        )
    pivot = _PIVOTS[table.name.removesuffix("_mirror")]
    return replace(table, name=f"{table.name}_fundamental", pivot=pivot)


def frame_table(group: Group) -> Table:
    """A table whose last four members are two covectors, the second being the gradient."""
    return derive(group).frame if isinstance(group, GeneratedGroup) else TABLES["affine_frame"]


def odd_features(table: Table, parities: list[tuple[int, int]]) -> list[bool]:
    """Which of the table's features the mirror y -> -y negates, found by trying it.

    Args:
        parities: For each channel, that of its value and that of its derivatives.
    """
    cpu = torch.device("cpu")
    signs = [[u, p, p + 1, p, p + 1, p] for u, p in parities]
    flips = (1 - 2 * (torch.tensor(signs, device=cpu) % 2)).T[:, None, :, None, None]
    generator = torch.Generator().manual_seed(0)
    shape = (6, 1, len(parities), 1, 1)
    jet = torch.randn(shape, generator=generator, dtype=torch.float64, device=cpu)
    before, after = normalised_invariants(table, Jet(*torch.cat([jet, flips * jet], 1)))
    return (before * after < 0).flatten().tolist()

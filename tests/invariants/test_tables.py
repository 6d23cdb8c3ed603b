"""The algebra of scalar channels, in float64 on random jets."""

import pytest
import torch
from random_jets import EVERY_GROUP, OUTSIDER, distance, element, moved_jet, random_jet

from affinet import GROUPS, Group
from affinet.invariants.features import normalised_invariants, relative_invariants
from affinet.invariants.jets import Jet
from affinet.invariants.selection import invariant_table

OPTIONS = [{}, {"invariants": "extended"}, {"supnorm": "each"}, {"invariants": "fundamental"}]
CASES = [(g, o) for g in EVERY_GROUP for o in OPTIONS if g in GROUPS or "invariants" not in o]


@pytest.mark.parametrize("invariants", ["paper", "extended"])
@pytest.mark.parametrize("group", GROUPS, ids=str)
def test_members_have_their_pools_weight_and_degree(group, invariants):
    table, jet, g = invariant_table(group, invariants), random_jet(3), element(group)
    brighter = Jet(*(2 * part for part in moved_jet(jet, g)))
    pools = [pool for pool in table.pools for _ in pool.members]
    before, after = relative_invariants(table, jet), relative_invariants(table, brighter)
    for pool, old, new in zip(pools, before, after, strict=True):
        torch.testing.assert_close(new, old * g.det().abs() ** (-pool.weight / 2) * 2**pool.degree)


@pytest.mark.parametrize(("group", "options"), CASES, ids=str)
def test_normalised_invariants_ignore_the_group_and_nothing_larger(group, options):
    table, jet = invariant_table(group, **options), random_jet(3)
    features = normalised_invariants(table, jet)
    for seed in range(3):
        moved = moved_jet(jet, element(group, seed))
        assert distance(normalised_invariants(table, moved), features) < 1e-10
    if group == Group("affine", True) or group == Group("equiaffine", True):
        # No linear map lies outside, so the control warps the gradient and not the Hessian.
        control = Jet(*moved_jet(jet, OUTSIDER)[:3], *jet[3:])
    else:
        control = moved_jet(jet, OUTSIDER)
    assert distance(normalised_invariants(table, control), features) > 1e-3


@pytest.mark.parametrize("group", EVERY_GROUP, ids=str)
def test_the_polynomials_are_independent_and_as_many_as_the_jet_allows(group):
    table, channels = invariant_table(group), 3
    missing = {"affine": 3, "equiaffine": 3, "scale": 0, "generated": 0}.get(group.name, 1)

    def polynomials(jet):
        return torch.cat(relative_invariants(table, Jet(*jet)), 1).flatten()

    jet = torch.stack(random_jet(channels, shape=(1, 1)))[:, :1]
    rank = torch.linalg.matrix_rank(torch.func.jacrev(polynomials)(jet).flatten(1))
    assert rank == table.count(channels) == 6 * channels - missing

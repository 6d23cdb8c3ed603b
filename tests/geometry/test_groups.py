import pytest
import torch
from random_jets import STRETCHES, element

from affinet import GROUPS, Group
from affinet.geometry.groups import as_group


@pytest.mark.parametrize("group", GROUPS, ids=str)
def test_projection_fixes_the_group_and_commutes_with_it(group):
    g = element(group)
    poses = torch.randn(8, 2, 2, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    torch.testing.assert_close(group.project(g), g)
    torch.testing.assert_close(group.project(poses @ g), group.project(poses) @ g)


def test_unknown_groups_list_the_known_ones():
    assert Group("rotation-scale") == Group("similarity")
    with pytest.raises(ValueError, match=r"'projective'.*affine, equiaffine"):
        Group("projective")
    with pytest.raises(ValueError, match="no reflections"):
        Group("scale", reflections=True)


def test_generators_are_closed_under_commutators():
    shears = Group.from_generators(torch.tensor([[[0, 0.1], [0, 0]], [[0, 0], [1, 0]]]))
    assert shears == Group.from_generators([[[0, -1], [1, 0]], [[1, 0], [0, -1]]])
    assert (shears.rotates, shears.keeps_areas, shears.keeps_angles) == (True, True, False)


def test_a_generated_group_samples_its_own_elements():
    g = element(as_group(STRETCHES, reflections=True))
    assert g[0, 1] == g[1, 0] == 0
    assert g[0, 0] > 0 > g[1, 1]


@pytest.mark.parametrize(
    ("generators", "cause"),
    [
        ([[1, 0], [0, 1]], "list of 2 x 2"),
        ([], "at least one"),
        ([[[float("inf"), 0], [0, 0]]], "finite"),
        ([[[1, 1], [0, 1]]], "mirror"),
    ],
)
def test_bad_generators_are_refused(generators, cause):
    with pytest.raises(ValueError, match=cause):
        Group.from_generators(generators, reflections=True)

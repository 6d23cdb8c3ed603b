"""Whole layers on exact jets, for every group and type. Only the stencils are left out."""

import pytest
import torch
from random_jets import EVERY_GROUP, OUTSIDER, distance, element, moved_jet, random_jet

from affinet import GROUPS, EquivarLayer, FieldType, Group
from affinet.invariants.jets import Jet
from affinet.invariants.local_norm import root_mean_square
from affinet.invariants.local_tables import MEASURES
from affinet.nn import FieldNorm

INPUTS = [
    "1 scalar",
    "3 scalar",
    "1 pseudoscalar",
    "2 density(1.5)",
    "1 covector",
    "2 vector",
    "1 tensor(0, 2, 0, 0)",
    "2 tensor(1, 1, -1, 1)",
    "1 scalar + 1 vector + 1 density(2) + 1 covector + 1 pseudoscalar + 1 tensor(1, 1, 0, 0)",
]
EVERY_KIND = (
    "2 scalar + 1 pseudoscalar + 1 density(-1) + 2 covector + 2 vector + 1 tensor(0, 2, 0, 0) "
    "+ 1 tensor(1, 1, 2, 1) + 1 tensor(2, 1, 0.5, 0)"
)


@pytest.fixture
def on_jets(monkeypatch):
    """Run a module with the stencils' results replaced by a given jet.

    Modules differentiate linear images of their input's channels. So the jet's six parts are laid
    side by side as one image, and differentiating only has to deal them out again.
    """

    def deal(image, *_):
        parts = image.chunk(6, -1)
        return Jet(*(part.repeat(1, 1, 1, 6) for part in parts))

    for module in ("invariants.features", "nn._readers", "nn.pointwise"):
        monkeypatch.setattr(f"affinet.{module}.jet_of", deal)
    return lambda module, jet: module(torch.cat(jet, -1)).chunk(6, -1)[0]


def randomised(module):
    torch.manual_seed(0)
    for parameter in module.parameters():
        torch.nn.init.normal_(parameter, std=0.5)
    return module.double().requires_grad_(False)


def worst_block(field_type, found, expected):
    return max(map(distance, field_type.split(found), field_type.split(expected)))


@pytest.mark.parametrize("in_type", INPUTS)
@pytest.mark.parametrize("group", EVERY_GROUP, ids=str)
def test_any_type_maps_to_any_type(on_jets, group, in_type):
    no_frame = group.reflections and group.rotates and group.shears and in_type == "1 scalar"
    out_type = FieldType("2 scalar + 1 density(1)" if no_frame else EVERY_KIND)
    layer = randomised(EquivarLayer(in_type, out_type, group, hidden=6))
    jet, g = random_jet(layer.in_type.channels), element(group)
    out = on_jets(layer, jet)
    expected = out_type.act(g, out)
    assert worst_block(out_type, on_jets(layer, moved_jet(jet, g, in_type)), expected) < 1e-9

    if group in (Group("affine", True), Group("equiaffine", True)):
        g, control = OUTSIDER, Jet(*moved_jet(jet, OUTSIDER, in_type)[:2], *jet[2:])
    else:
        g, control = OUTSIDER, moved_jet(jet, OUTSIDER, in_type)
    assert worst_block(out_type, on_jets(layer, control), out_type.act(g, out)) > 1e-3


@pytest.mark.parametrize("in_type", INPUTS)
@pytest.mark.parametrize("group", GROUPS, ids=str)
def test_local_layers_map_any_type_to_any_type(on_jets, monkeypatch, group, in_type):
    if group.scales:  # The floor does not scale with the image, so such groups hold only above it.
        monkeypatch.setitem(MEASURES, group.name, MEASURES[group.name]._replace(floor=0.0))
        monkeypatch.setattr(
            "affinet.nn._readers.root_mean_square", lambda x, floor=0: root_mean_square(x, 0)
        )
    no_frame = group.reflections and group.rotates and group.shears and in_type == "1 scalar"
    out_type = FieldType("2 scalar + 1 density(1)" if no_frame else EVERY_KIND)
    layer = randomised(EquivarLayer(in_type, out_type, group, hidden=6, norm="local"))
    jet, g = random_jet(layer.in_type.channels), element(group)
    out = on_jets(layer, jet)
    found = on_jets(layer, moved_jet(jet, g, in_type))
    assert worst_block(out_type, found, out_type.act(g, out)) < 1e-8
    control = Jet(*moved_jet(jet, OUTSIDER, in_type)[:2], *jet[2:])
    assert worst_block(out_type, on_jets(layer, control), out_type.act(OUTSIDER, out)) > 0.02


@pytest.mark.parametrize(
    "options",
    [{"invariants": "extended"}, {"invariants": "fundamental"}, {"supnorm": "each"}],
    ids=str,
)
@pytest.mark.parametrize("name", ["affine", "similarity", "shear"])
@pytest.mark.parametrize("in_type", ["2 scalar", "1 vector + 1 tensor(1, 1, 0, 0)"])
def test_every_option_is_equivariant(on_jets, in_type, name, options):
    group = Group(name, reflections=True)
    layer = randomised(EquivarLayer(in_type, EVERY_KIND, group, hidden=6, **options))
    jet, g = random_jet(layer.in_type.channels), element(group)
    out, after = on_jets(layer, jet), on_jets(layer, moved_jet(jet, g, layer.in_type))
    assert worst_block(layer.out_type, after, layer.out_type.act(g, out)) < 1e-9
    assert distance(after, out) > 0.01


@pytest.mark.parametrize("name", ["affine", "similarity"])
@pytest.mark.parametrize("text", INPUTS[3:-1])
def test_field_norm_divides_by_a_size_that_warps_leave_alone(on_jets, name, text):
    group, field_type = Group(name, reflections=True), FieldType(text)
    norm = randomised(FieldNorm(field_type, group))
    jet, g = random_jet(field_type.channels), element(group)
    moved = moved_jet(jet, g, field_type)
    assert distance(on_jets(norm, moved), field_type.act(g, on_jets(norm, jet))) < 1e-9
    assert distance(on_jets(norm, Jet(*(7 * part for part in jet))), on_jets(norm, jet)) < 1e-9
    assert abs(moved.u.norm() / jet.u.norm() - 1) > 1e-3, "a Euclidean norm would have done"

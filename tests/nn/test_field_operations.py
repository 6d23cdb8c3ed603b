import copy
import pickle

import pytest
import torch
from random_jets import OUTSIDER, distance
from torch import nn

from affinet import EquivarLayer, FieldType, InvarLayer
from affinet.nn import (
    FieldDropout,
    FieldLinear,
    FieldNorm,
    FieldPool,
    FieldSequential,
    Gate,
    GlobalPool,
    PDEStep,
    Residual,
)
from affinet.testing import equivariance_error, smooth_image, warp_matrix

MIXED = FieldType(
    "1 vector + 2 scalar + 1 pseudoscalar + 1 density(2) + 2 covector + 1 tensor(1, 1, 0, 0) "
    "+ 1 vector + 1 scalar"
)
OPERATIONS = {
    "linear": lambda: FieldLinear(MIXED, "2 scalar + 3 vector + 1 covector + 1 scalar"),
    "gate": lambda: Gate(MIXED, nn.ReLU(inplace=True)),
    "dropout": lambda: FieldDropout(MIXED, 0.3),
    "skip": lambda: Residual(FieldLinear(MIXED, MIXED)),
    "average": lambda: FieldPool(MIXED),
    "max": lambda: FieldPool(MIXED, mode="max"),
    "norm": lambda: FieldNorm(MIXED),
}


def built(name):
    torch.manual_seed(0)
    module = OPERATIONS[name]()
    for parameter in module.parameters():
        nn.init.normal_(parameter)
    return module, torch.randn(2, MIXED.channels, 7, 10)


def seeded(module, x):
    torch.manual_seed(1)
    return module(x)


@pytest.mark.parametrize("name", [name for name in OPERATIONS if name != "norm"])
def test_operations_commute_with_any_mixing_of_components_and_relu_does_not(name):
    module, x = built(name)
    module, x = module.double(), x.double()
    moved = MIXED.act(OUTSIDER, x)
    assert distance(seeded(module, moved), module.out_type.act(OUTSIDER, seeded(module, x))) < 1e-12
    assert distance(moved.relu(), MIXED.act(OUTSIDER, x.relu())) > 0.1


@pytest.mark.parametrize("name", OPERATIONS)
def test_operations_commute_with_quarter_turns(name):
    module, x = built(name)
    quarter = warp_matrix(angle=90)
    expected = module.out_type.act(quarter, seeded(module, x).rot90(-1, (2, 3)))
    assert distance(seeded(module, MIXED.act(quarter, x.rot90(-1, (2, 3)))), expected) < 1e-4


@pytest.mark.parametrize("name", OPERATIONS)
def test_operations_survive_blanks_odd_batches_autocast_and_copies(name):
    module, x = built(name)
    x[0] = 0
    out = seeded(module, x.requires_grad_())
    out.sum().backward()
    assert out.isfinite().all()
    assert x.grad.isfinite().all()
    assert module(x[:0]).shape == out[:0].shape
    for twin in (pickle.loads(pickle.dumps(module)), copy.deepcopy(module)):
        assert distance(seeded(twin, x.mT.contiguous().mT), out) < 1e-5
    with torch.autocast("cpu", torch.bfloat16):
        assert distance(seeded(module, x).float(), out) < 0.03
    with pytest.raises(ValueError, match=f"{MIXED.channels} channels"):
        module(x[:, 1:])


def test_pooling_measures_lengths_in_the_new_pixels():
    pool = FieldPool("1 scalar + 1 vector + 1 covector + 1 density(2)")
    assert pool(torch.ones(1, 6, 2, 2)).flatten().tolist() == [1, 0.5, 0.5, 2, 2, 4]


def test_dropout_takes_whole_fields_and_only_in_training():
    torch.manual_seed(0)
    dropout, ones = FieldDropout("16 vector"), torch.ones(1, 32, 3, 3)
    fields = dropout(ones).view(16, -1)
    assert torch.equal(fields.amin(1), fields.amax(1))
    assert fields.unique().tolist() == [0, 2]
    assert torch.equal(dropout.eval()(ones), ones)


@pytest.mark.parametrize("kind", ["1 vector", "1 density(2)", "1 tensor(2, 1, 0, 0)"])
def test_field_norm_commutes_with_a_zoom_and_a_euclidean_norm_does_not(kind):
    warp = warp_matrix(30, 1.25, 0.3)
    assert equivariance_error(FieldNorm(kind), warp) < 0.03
    assert equivariance_error(lambda x: x / x.norm(), warp, in_type=kind, out_type=kind) > 0.1


@pytest.mark.parametrize("mode", ["max", "min", "weighted"])
def test_global_pooling_ignores_a_zoom_and_a_mean_does_not(mode):
    sign = -1 if mode == "min" else 1
    upright, warped = (sign * smooth_image(4, m) for m in (None, warp_matrix(30, 1.3, 0.3)))
    pool = GlobalPool(4, mode)
    assert distance(pool(warped), pool(upright)) < 0.01
    assert distance(warped.mean((2, 3)), upright.mean((2, 3))) > 0.5
    assert pool(torch.full((1, 4, 2, 2), 3.0)).tolist() == [[3] * 4]
    assert pool(upright[:0]).shape == (0, 4)


def test_a_typed_sequence_takes_ordinary_modules_on_scalars():
    hidden = "4 scalar + 2 vector"
    net = FieldSequential(
        nn.ReLU(),
        InvarLayer(1, 4, stride=2),
        nn.Sequential(nn.BatchNorm2d(4), nn.ReLU(), PDEStep(4)),
        EquivarLayer(4, hidden),
        Residual(EquivarLayer(hidden, hidden, stride=2), FieldPool(hidden)),
        nn.Identity(),
        FieldLinear(hidden, "1 vector"),
    )
    assert (net.in_type, net.out_type, net.stride) == (FieldType(1), FieldType("1 vector"), 4)
    assert net(torch.rand(2, 1, 8, 8)).shape == (2, 2, 2, 2)
    assert net[:4].out_type == FieldType(hidden)
    classifier = FieldSequential(InvarLayer(1, 4), GlobalPool(4), nn.Linear(4, 3))
    assert classifier(torch.rand(2, 1, 8, 8)).shape == (2, 3)


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (lambda: FieldSequential(EquivarLayer(2, "1 vector"), nn.ReLU()), 'ReLU.*"1 vector"'),
        (lambda: FieldSequential(nn.ReLU(), FieldNorm("1 vector")), "ReLU before it gives scalars"),
        (lambda: FieldSequential(FieldNorm("1 vector"), InvarLayer(2, 2)), 'takes "2 scalar"'),
        (lambda: FieldSequential(InvarLayer(1, 2), nn.ReLU(), InvarLayer(3, 2)), '"2 scalar"'),
        (lambda: FieldSequential(FieldNorm("1 vector"), FieldNorm("1 covector")), "1 covector"),
        (lambda: FieldSequential(FieldNorm("1 vector")).append(nn.BatchNorm2d(2)), "BatchNorm2d"),
        (lambda: FieldSequential(FieldNorm("1 vector")).insert(1, nn.Tanh()), "Tanh"),
        (lambda: Residual(EquivarLayer("1 vector", "1 covector")), "only equal types add"),
        (lambda: Residual(InvarLayer(2, 2, stride=2)), "stride 2"),
        (lambda: Residual(nn.ReLU()), "must state its field types"),
        (lambda: FieldLinear("1 vector", "1 covector"), "holds no covector"),
        (lambda: Gate("2 vector"), "driven by scalars"),
        (lambda: FieldPool("1 vector", mode="max"), "by a scalar"),
        (lambda: GlobalPool("1 vector"), "only scalars"),
        (lambda: GlobalPool(2, "mean"), "changes with the object's scale"),
    ],
)
def test_what_would_break_equivariance_is_refused_when_built(build, cause):
    with pytest.raises(ValueError, match=cause):
        build()

"""Every network's default is exact under quarter turns, and old weights need ``published=True``.

released_networks.safetensors was written by da267de. For each network it holds the arguments,
a checkpoint's description, the state dict, an input and the float64 output. It never changes.
"""

import json
from functools import partial
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from torch import nn

import affinet as an
from affinet import models
from affinet.store.architecture import describe, save_model
from affinet.store.checkpoint import write_checkpoint

CLASSIFIERS = {
    "ResNet": partial(models.ResNet, depth=8, width=4),
    "ResNet-50": partial(models.ResNet, depth=50, width=2),
    "InvarCNN": partial(models.InvarCNN, widths=[4, 6, 6]),
    "InvarPDEsNet": partial(models.InvarPDEsNet, steps=[1, 1], width=3, hidden=4),
    "EquivarCNN": partial(models.EquivarCNN, widths=[4, 4, 6]),
    "InvariantNet": partial(models.InvariantNet, widths=[4, 4], depths=[1, 1]),
}
DENSE = {
    "InvarPDENet": partial(models.InvarPDENet, steps=2, hidden=4),
    "EquivariantUNet": partial(models.EquivariantUNet, widths=[4, 4], depth=1),
}
POSED = {
    "PoseResNet": partial(models.PoseResNet, depth=8, width=4),
    "PoseNet": partial(models.PoseNet, widths=[4, 4, 4], depths=[1, 1, 1]),
}
NETWORKS = CLASSIFIERS | DENSE | POSED
CHANGED = ["ResNet", "PoseResNet", "InvarCNN", "InvarPDENet", "InvarPDEsNet"]


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@torch.no_grad()
def randomised(net, images):
    """Untrained weights and statistics hide errors: the biases swamp the signal."""
    net.double()
    for weight in net.parameters():
        weight.add_(0.2 * torch.randn_like(weight))
    for norm in net.modules():
        if isinstance(norm, nn.BatchNorm2d):
            norm.momentum = 1.0
    net(images)
    return net.eval()


@torch.no_grad()
def quarter_turn_error(name, size, **options):
    """The change that a quarter turn makes, relative to the differences between images."""
    images = torch.rand(6, 1, *size, dtype=torch.float64)
    net = randomised(NETWORKS[name](**options), images)
    expected, found = net(images), net(images.rot90(1, (2, 3)))
    if name in DENSE:
        expected = expected.rot90(1, (2, 3))
    elif name in POSED:
        rows = -(-size[0] // 4)
        poses = expected.poses.unflatten(1, (rows, -1)).rot90(1, (1, 2)).flatten(1, 2)
        expected, found = torch.stack([poses[..., 1], -poses[..., 0]], -1), found.poses
    return ((found - expected).norm() / (expected - expected.mean(0)).norm()).item()


@pytest.mark.parametrize("size", [(16, 16), (15, 15), (14, 19)], ids=str)
@pytest.mark.parametrize("group", ["affine", "similarity", "rotation"])
@pytest.mark.parametrize("name", NETWORKS)
def test_the_default_is_exact_under_quarter_turns(name, group, size):
    assert quarter_turn_error(name, size, group=group) < 1e-6


@pytest.mark.parametrize("name", NETWORKS)
def test_a_group_without_rotations_is_not(name):
    assert quarter_turn_error(name, (16, 16), group="scale") > 0.01


@pytest.mark.parametrize("name", ["ResNet", "ResNet-50", "PoseResNet", "InvarCNN"])
def test_the_published_version_is_not(name):
    assert quarter_turn_error(name, (16, 16), group="similarity", published=True) > 0.05


def released(name):
    """The arguments, description, state dict, input and output that the release recorded."""
    with safe_open(Path(__file__).with_name("released_networks.safetensors"), "pt") as file:
        header, keys = json.loads(file.metadata()[name]), file.keys()
        state = {
            key.partition(".")[2]: file.get_tensor(key)
            for key in keys
            if key.startswith(f"{name}.")
        }
        images, outputs = (file.get_tensor(f"{part}.{name}") for part in ("input", "output"))
    return header["arguments"], header["architecture"], state, images, outputs


def assert_gives(net, images, outputs):
    found = net.eval().double()(images.double())
    torch.testing.assert_close(getattr(found, "poses", found), outputs, atol=1e-6, rtol=1e-6)


@pytest.mark.parametrize("name", [*CHANGED, "EquivarCNN"])
def test_published_gives_the_outputs_and_the_description_of_the_release(name):
    arguments, description, state, *example = released(name)
    net = getattr(models, name)(**arguments, published=True)
    net.load_state_dict(state)
    assert_gives(net, *example)
    # A training state resumes only if this is unchanged.
    assert describe(net) == description


@pytest.mark.parametrize("name", [*CHANGED, "EquivarCNN"])
def test_a_released_checkpoint_opens_as_it_was(name, tmp_path):
    _, description, state, *example = released(name)
    write_checkpoint(tmp_path / "old", state, {"kind": "model", "architecture": description})
    assert_gives(an.load(tmp_path / "old"), *example)


@pytest.mark.parametrize("strict", [True, False])
@pytest.mark.parametrize("name", CHANGED)
def test_released_weights_are_refused_by_the_new_default(name, strict, tmp_path):
    arguments, _, state, *_ = released(name)
    net = getattr(models, name)(**arguments)
    save_model(net, tmp_path / "new")
    for twin in (net, type(net)(**net.config), an.load(tmp_path / "new")):
        with pytest.raises(RuntimeError, match=rf"earlier release.*{name}\(..., published=True"):
            twin.load_state_dict(state, strict)
    with pytest.raises(RuntimeError, match="published=True"):
        nn.Sequential(net).load_state_dict({f"0.{key}": x for key, x in state.items()}, strict)


@pytest.mark.parametrize("name", CHANGED)
def test_new_weights_load_only_into_the_version_that_made_them(name):
    default, paper = (NETWORKS[name](published=flag) for flag in (False, True))
    for source, target in ((default, paper), (paper, default)):
        with pytest.raises(RuntimeError, match="published=True"):
            target.load_state_dict(source.state_dict(), strict=False)
    NETWORKS[name]().load_state_dict(default.state_dict())


def test_released_weights_load_where_the_same_call_builds_the_same_network():
    arguments, _, state, *_ = released("ResNet")
    stated = {"shortcut": "average", "pooling": "max", "padding": "replicate"}
    assert not models.ResNet(**arguments, **stated).load_state_dict(state).missing_keys
    with pytest.raises(RuntimeError, match="published=True"):
        models.ResNet(**arguments, shortcut="average").load_state_dict(state)
    arguments, _, state, *example = released("EquivarCNN")
    (net := models.EquivarCNN(**arguments)).load_state_dict(state)
    assert_gives(net, *example)


def test_a_partial_load_that_leaves_the_network_out_is_allowed():
    model = nn.Sequential(NETWORKS["ResNet"](), nn.Linear(10, 2))
    model.load_state_dict({"1.bias": torch.ones(2)}, strict=False)
    assert model[1].bias.tolist() == [1, 1]


def test_the_authors_stencils_bring_their_other_settings():
    config = NETWORKS["ResNet"](stencils="published").config
    assert [config[key] for key in ("padding", "shortcut", "pooling")] == [
        "zeros",
        "subsample",
        "mean",
    ]

"""What PyTorch users do to any module: hook it, prune it, load it, trace it and export it."""

import copy
import io

import pytest
import safetensors.torch
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.testing import assert_close

import affinet as an
from affinet import models
from affinet.nn import FieldNorm, FieldPool, Gate, GlobalPool, PDEStep
from affinet.nn.downsampling import centred_argmax, centred_avg_pool, centred_max_pool
from affinet.training.state import Clock, restore_state, save_state

pytestmark = pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::FutureWarning")

FIELDS = "1 scalar + 1 vector"
WITH_PARTS = {
    "InvarLayer": lambda **options: an.InvarLayer(3, 4, **options),
    "strided": lambda **options: an.InvarLayer(3, 4, stride=2, **options),
    "EquivarLayer": lambda **options: an.EquivarLayer(3, FIELDS, reflections=True, **options),
    "PDEStep": lambda **options: PDEStep(3, **options),
    "InvarPDENet": lambda **options: models.InvarPDENet(3, steps=2, **options),
}


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture
def x():
    return torch.randn(2, 3, 8, 7, requires_grad=True)


@pytest.mark.parametrize("kind", ["forward", "forward_pre", "full_backward", "full_backward_pre"])
@pytest.mark.parametrize("name", ["InvarLayer", "strided", "PDEStep", "InvarPDENet"])
def test_a_hook_on_any_one_part_is_called_and_changes_nothing(name, kind, x):
    plain = WITH_PARTS[name]()
    for path, part in plain.named_modules():
        if isinstance(part, nn.ModuleList):
            continue
        hooked, calls = copy.deepcopy(plain), []
        register = getattr(hooked.get_submodule(path), f"register_{kind}_hook")
        register(lambda *_, calls=calls: calls.append(1))
        out = hooked(x)
        out.sum().backward()
        assert len(calls) == (2 if (name, path) == ("InvarPDENet", "activation") else 1), path
        assert_close(out, copy.deepcopy(plain)(x), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", WITH_PARTS)
def test_a_global_hook_sees_every_convolution(name, x):
    module, seen = WITH_PARTS[name](), set()
    with nn.modules.module.register_module_forward_hook(lambda part, *_: seen.add(part)):
        module(x)
    assert seen >= {part for part in module.modules() if isinstance(part, nn.Conv2d)}


REWRITES = {
    "pruning": lambda part: prune.l1_unstructured(part, "weight", 0.4),
    "spectral_norm": nn.utils.spectral_norm,
    "parametrised spectral_norm": parametrizations.spectral_norm,
    "parametrised weight_norm": parametrizations.weight_norm,
}


@pytest.mark.parametrize("rewrite", REWRITES)
@pytest.mark.parametrize("name", WITH_PARTS)
def test_rewritten_weights_follow_their_training(name, rewrite, x):
    """After two steps, the weights that were in force give the same output in a fresh module."""
    module, fresh = WITH_PARTS[name](), WITH_PARTS[name](backend="reference")
    parts = {path: part for path, part in module.named_modules() if hasattr(part, "weight")}
    for part in parts.values():
        if rewrite == "pruning" or isinstance(part, nn.Conv2d):
            REWRITES[rewrite](part)
    before = copy.deepcopy(module.state_dict())
    optimizer = torch.optim.SGD(module.parameters(), 0.1)
    for _ in range(2):
        optimizer.zero_grad()
        module(x).square().mean().backward()
        optimizer.step()
    out, after = module.eval()(x), module.state_dict()
    assert not any(torch.equal(before[key], after[key]) for key in after if "orig" in key)
    in_force = {f"{path}.weight": part.weight for path, part in parts.items()}
    fresh.load_state_dict({key: (after | in_force)[key] for key in fresh.state_dict()})
    assert_close(out, fresh.eval()(x), atol=1e-4, rtol=1e-4)


def test_a_spectral_norm_takes_one_step_a_call_as_on_a_convolution(x):
    layer = an.InvarLayer(3, 9)
    parametrizations.spectral_norm(layer.first).parametrizations.weight[0]._v.normal_()
    alone = copy.deepcopy(layer.first)
    layer(x), alone(torch.rand(1, 15, 1, 1))
    assert_close(layer.first.state_dict(), alone.state_dict())


def test_a_pruned_module_changes_its_dtype(x):
    layer, gate = an.InvarLayer(3, 4), Gate(FIELDS)
    for module, part in ((layer, layer.first), (gate, gate.gates)):
        prune.l1_unstructured(part, "weight", 0.5)
        assert module.double()(x.double()).dtype == torch.float64


@pytest.mark.parametrize("part", ["first", "second"])
def test_a_part_may_be_wrapped(part, x):
    layer = an.InvarLayer(3, 4)
    expected = layer(x)
    setattr(layer, part, nn.Sequential(getattr(layer, part)))
    assert_close(layer(x), expected)


STRETCHES = an.Group.from_generators([[[1, 0], [0, 0]], [[0, 0], [0, 1]]])


@pytest.mark.parametrize(
    ("saved", "other"),
    [
        ({"group": "affine"}, {"group": "equiaffine"}),
        ({"group": "similarity"}, {"group": "shear"}),
        ({"group": "scale"}, {"group": STRETCHES}),
        ({}, {"reflections": True}),
        ({}, {"group": "similarity", "invariants": "extended"}),
        ({"group": "rotation", "invariants": "extended"}, {"group": "rotation"}),
        ({}, {"supnorm": "each"}),
        ({}, {"stencils": "published"}),
    ],
    ids=str,
)
@pytest.mark.parametrize("kind", [an.InvarLayer, an.EquivarLayer])
@pytest.mark.parametrize("strict", [True, False])
def test_weights_load_into_no_other_kind_of_layer(kind, saved, other, strict):
    source, target = (nn.Sequential(kind(3, 4, **options)) for options in (saved, other))
    before = copy.deepcopy(target.state_dict())
    with pytest.raises(RuntimeError, match=r'has "0\.made_for_\w+", but this \w+Layer is'):
        target.load_state_dict(source.state_dict(), strict)
    assert_close(target.state_dict(), before, atol=0, rtol=0)


def test_field_types_and_a_norms_group_count_too():
    vectors, covectors = (an.EquivarLayer(2, f"1 {kind}") for kind in ("vector", "covector"))
    for source, target in (vectors, covectors), (FieldNorm(FIELDS), FieldNorm(FIELDS, "rotation")):
        with pytest.raises(RuntimeError, match="made_for_affine"):
            target.load_state_dict(source.state_dict())


def test_the_names_in_saved_files_stay_as_they_are():
    layers = {
        "affine": an.InvarLayer(1, 2, invariants="extended", sigma=2, backend="reference"),
        "rotation_with_reflections_extended_each_published": an.InvarLayer(
            *(1, 2, an.Group("rotation", True)),
            invariants="extended",
            supnorm="each",
            stencils="published",
        ),
        "scale_from_1_scalar_to_1_density_minus_0_5": an.EquivarLayer(1, "density(-0.5)", "scale"),
        "generated_by_1_0_0_0_0_0_0_1": an.InvarLayer(1, 2, STRETCHES),
    }
    for name, layer in layers.items():
        assert list(dict(layer.named_buffers())) == [f"made_for_{name}"]


@pytest.mark.parametrize("assign", [False, True])
def test_a_state_dict_that_names_nothing_still_loads(assign, x):
    source = PDEStep(3)
    old = {key: value for key, value in source.state_dict().items() if "made_for_" not in key}
    target = PDEStep(3).to("meta" if assign else "cpu")
    target.load_state_dict(old, assign=assign)
    assert len(old) == len(source.state_dict()) - 1
    assert_close(target.state_dict(), source.state_dict(), atol=0, rtol=0)


def test_the_name_survives_averaging_casting_and_safetensors():
    layer = an.InvarLayer(3, 4)
    average = torch.optim.swa_utils.get_ema_multi_avg_fn(0.9)
    averaged = torch.optim.swa_utils.AveragedModel(layer, multi_avg_fn=average, use_buffers=True)
    for _ in range(2):
        averaged.update_parameters(layer)
    state = {key: (0.7 * x + 0.3 * x).half() for key, x in averaged.module.state_dict().items()}
    state = safetensors.torch.load(safetensors.torch.save(state))
    layer.load_state_dict(state)
    with pytest.raises(RuntimeError, match="made_for_affine"):
        an.InvarLayer(3, 4, "equiaffine").load_state_dict(state)


def test_a_training_state_keeps_the_name(tmp_path):
    saved, other = an.InvarLayer(3, 4), an.InvarLayer(3, 4, "equiaffine")
    save_state(tmp_path / "state", saved, torch.optim.SGD(saved.parameters()), Clock(), {}, None)
    restore_state(tmp_path / "state", saved, torch.optim.SGD(saved.parameters()), {})
    with pytest.raises(RuntimeError, match="made_for_affine"):
        restore_state(tmp_path / "state", other, torch.optim.SGD(other.parameters()), {})


MODULES = {
    **WITH_PARTS,
    "fields in": lambda: an.EquivarLayer(FIELDS, FIELDS, "scale", stride=2),
    "Gate": lambda: Gate(FIELDS),
    "FieldNorm": lambda: FieldNorm(FIELDS),
    "FieldPool": lambda: FieldPool(FIELDS, mode="max"),
    "GlobalPool": lambda: GlobalPool(3, "weighted"),
    "InvarCNN": lambda: models.InvarCNN(3, group="similarity", widths=[2, 2]),
    "PoseNet": lambda: models.PoseNet(3, widths=[2, 2], depths=[1, 1]),
    "PoseResNet": lambda: models.PoseResNet(3, "scale", depth=8, width=1),
    "PlainCNN": lambda: models.PlainCNN(3, widths=[2]),
}


@pytest.mark.parametrize("name", MODULES)
def test_a_saved_trace_holds_for_other_sizes_and_scripting_points_to_export(name, x):
    module, file = MODULES[name]().eval(), io.BytesIO()
    torch.jit.save(torch.jit.trace(module, x, check_trace=False), file)
    file.seek(0)
    others = torch.randn(3, 3, 9, 12)
    with torch.jit.optimized_execution(False):
        found, expected = torch.jit.load(file)(others), module(others)
    if isinstance(expected, tuple):
        pairs = zip(found, expected, strict=True)
        expected = tuple(torch.zeros_like(one) if other is None else other for one, other in pairs)
    assert_close(found, expected, atol=1e-4, rtol=1e-3)
    with pytest.raises(RuntimeError, match=r"use torch\.export"):
        torch.jit.script(nn.Sequential(module))


@pytest.mark.parametrize("stride", [1, 2, 3, 4])
@pytest.mark.parametrize("pool", [centred_max_pool, centred_avg_pool, centred_argmax])
def test_recorded_pooling_has_the_same_windows_on_every_size(pool, stride):
    traced = torch.jit.trace(lambda x: pool(x, stride), torch.randn(1, 2, 8, 8))
    for side in range(1, 10):
        x = torch.randn(2, 2, side, 11 - side).round()
        assert_close(traced(x), pool(x, stride))


@pytest.mark.parametrize(
    "make",
    [
        WITH_PARTS["strided"],
        lambda: an.EquivarLayer(3, FIELDS, "similarity", stride=2),
        lambda: nn.Sequential(FieldPool(FIELDS, mode="max"), FieldPool(FIELDS, 3)),
    ],
)
def test_a_stride_exports_with_any_height_and_width(make):
    module = make()
    sides = {axis: torch.export.Dim(f"side{axis}", min=8, max=4096) for axis in (2, 3)}
    program = torch.export.export(module, (torch.randn(2, 3, 10, 12),), dynamic_shapes=[sides])
    for size in [(8, 8), (9, 14), (16, 11), (13, 13)]:
        x = torch.randn(2, 3, *size)
        assert_close(program.module()(x), module(x), atol=1e-4, rtol=1e-3)

"""The fused layer under PyTorch's program transforms, and the choice of back end."""

import copy
import warnings

import pytest
import torch
from torch.autograd import forward_ad

import affinet as an
from affinet.kernels import operator
from affinet.kernels.cpu import engine as cpu
from affinet.kernels.operator import steer


@pytest.fixture
def layers():
    """One layer on the default back end, and its twin on the reference."""
    fused, reference = an.InvarLayer(3, 4), an.InvarLayer(3, 4, backend="reference")
    reference.load_state_dict(fused.state_dict())
    return fused, reference


@pytest.fixture
def x():
    return torch.randn(2, 3, 6, 7, requires_grad=True)


def assert_near(found, expected):
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-3)


def test_the_kernel_is_on_by_default(layers, x):
    def fused(layer):
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            layer(x)
        return any(event.name == "affinet::mix" for event in profile.events())

    assert [fused(layer) for layer in layers] == [True, False]


@pytest.mark.parametrize("second", [False, True])
def test_opcheck(x, second):
    shapes = [(4, 15), (4,), (2, 4), (2,)]
    weights = [torch.randn(shape, requires_grad=True) for shape in shapes]
    weights[2:] = weights[2:] if second else [None, None]
    torch.library.opcheck(operator.mix.default, (x, *weights, "affine", 0.85, "replicate", "cpu"))


def test_opcheck_with_a_frame_and_its_product(x):
    weights = [torch.randn(s, requires_grad=True) for s in [(4, 15), (4,), (2, 4), (2,), (3,)]]
    settings = "affine", 0.85, "replicate", "cpu"
    torch.library.opcheck(operator.mix.default, (x, *weights[:4], *settings, weights[4], True))
    matrices = torch.randn(2, 4, 6, 7, requires_grad=True)
    torch.library.opcheck(steer.default, (x, matrices, [1, 1], "cpu"))


def test_an_equivar_layer_compiles_and_has_a_double_backward(x):
    fused = an.EquivarLayer(3, "1 scalar + 2 vector")
    reference = an.EquivarLayer(3, "1 scalar + 2 vector", backend="reference")
    reference.load_state_dict(fused.state_dict())

    def penalty_gradients(layer):
        (slope,) = torch.autograd.grad(layer(x).square().sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), [x, *layer.parameters()])

    assert_near(penalty_gradients(fused), penalty_gradients(reference))
    assert_near(torch.compile(fused, fullgraph=True, backend="aot_eager")(x), reference(x))


def test_gradcheck():
    layer = an.InvarLayer(2, 2, activation="silu").double()
    x = torch.randn(1, 2, 3, 4, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(layer, x, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(layer, x, fast_mode=True)


def test_double_backward(layers, x):
    def penalty_gradients(layer):
        (slope,) = torch.autograd.grad(layer(x).square().sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), [x, *layer.parameters()])

    assert_near(*map(penalty_gradients, layers))


def test_forward_mode_keeps_its_tangents(layers, x):
    direction = torch.randn_like(x)
    with forward_ad.dual_level():
        outputs = [layer(forward_ad.make_dual(x, direction)) for layer in layers]
        assert_near(*(forward_ad.unpack_dual(output).tangent for output in outputs))


def test_torch_func(layers, x):
    fused, reference = layers
    per_sample = torch.func.vmap(torch.func.grad(lambda one: fused(one[None]).square().sum()))
    assert_near(per_sample(x), torch.autograd.grad(reference(x).square().sum(), x)[0])


def test_compiles_to_one_graph(layers, x):
    fused, reference = layers
    compiled = torch.compile(fused, fullgraph=True, backend="aot_eager")
    for batch in (x, torch.randn(3, 3, 9, 5, requires_grad=True)):
        assert_near(compiled(batch), reference(batch))
        assert_near(
            *(torch.autograd.grad(f(batch).square().sum(), batch) for f in (compiled, reference))
        )


def test_a_compiled_layer_keeps_the_kernel(layers, x):
    graphs = []
    torch.compile(layers[0], backend=lambda graph, _: graphs.append(graph) or graph)(x)
    assert any("affinet.mix" in graph.code for graph in graphs)


def test_an_export_holds_only_torchs_own_operators(layers, x):
    program = torch.export.export(layers[0], (x,))
    assert not [node for node in program.graph.nodes if "affinet" in str(node.target)]
    assert_near(program.module()(x), layers[0](x))


def test_the_output_can_be_changed_in_place(layers, x):
    x = x.to(memory_format=torch.channels_last)
    assert_near(*(torch.autograd.grad(layer(x).relu_().sum(), x) for layer in layers))


def test_autocast_lowers_the_output_as_a_convolution_does(layers, x):
    with torch.autocast("cpu"):
        fused, reference = (layer(x.bfloat16()) for layer in layers)
    assert fused.dtype == reference.dtype == torch.bfloat16
    torch.testing.assert_close(fused, reference, atol=0.02, rtol=0.02)
    assert torch.autograd.grad(fused.sum(), x)[0].isfinite().all()


def test_a_back_end_asked_for_by_name_runs_or_raises(x):
    layer = an.InvarLayer(3, 4, backend="cpu")
    with pytest.raises(RuntimeError, match="float64"):
        copy.deepcopy(layer).double()(x.double())
    with pytest.raises(RuntimeError, match="input is on meta"):
        layer.to("meta")(x.to("meta"))


def warned(run):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        run()
        run()
    return [str(warning.message) for warning in caught]


@pytest.fixture
def unloaded(monkeypatch):
    for cached in ("library", "_warn"):
        monkeypatch.setattr(cpu, cached, cpu.cache(getattr(cpu, cached).__wrapped__))


@pytest.mark.usefixtures("unloaded")
@pytest.mark.parametrize("fault", ["not built", "lacks the symbol", "missing", "other invariant"])
def test_without_a_usable_kernel_the_first_use_says_so(fault, layers, x, tmp_path, monkeypatch):
    if fault == "other invariant":
        monkeypatch.setattr(cpu, "tables_digest", lambda: "changed")
    else:
        monkeypatch.setenv("AFFINET_KERNEL_DIR", str(tmp_path))
    if fault == "lacks the symbol":
        (tmp_path / "_fused_portable.so").symlink_to(torch._C.__file__)
    elif fault == "missing":
        (tmp_path / "_fused_portable.so").write_text("no library")
    (message,) = warned(lambda: layers[0](x))
    assert fault in message
    assert "--force-reinstall" in message
    assert torch.equal(layers[0](x), layers[1](x))
    with pytest.raises(RuntimeError, match=fault):
        an.InvarLayer(3, 4, backend="cpu")(x)

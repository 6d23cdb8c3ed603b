"""What the default back end does with CUDA tensors."""

from functools import partial

import pytest
import torch

import affinet as an
from affinet.kernels.dispatch import choose_backend
from affinet.kernels.triton import engine
from affinet.nn.downsampling import centred_avg_pool

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.fixture(autouse=True)
def _asked_afresh_in_full_precision():
    pytest.importorskip("triton")
    engine.ready_or_warn.cache_clear()
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield
    engine.ready_or_warn.cache_clear()


def chosen(layer, x):
    return choose_backend(layer.derivatives, x, layer.table)


def results(layer, x):
    x = x.clone().requires_grad_()
    out = layer(x)
    return [part.cpu() for part in (out, *torch.autograd.grad(out.square().sum(), x))]


def assert_near(found, expected, share=1e-4):
    for one, other in zip(found, expected, strict=True):
        assert (one - other).abs().max() <= share * other.abs().max()


@pytest.mark.parametrize(
    ("options", "backend"),
    [({}, "triton"), ({"norm": "local"}, "reference"), ({"padding": "circular"}, "reference")],
)
def test_a_layer_gives_on_the_gpu_what_it_gives_on_the_cpu(options, backend):
    layer, x = an.InvarLayer(3, 4, **options), torch.randn(2, 3, 9, 11)
    expected = results(layer, x)
    assert chosen(layer, x.cuda()) == backend
    assert_near(results(layer.cuda(), x.cuda()), expected)


@pytest.mark.parametrize("shape", [(2, 3, 5, 7), (2, 1, 5, 6), (1, 1, 7, 7)])
def test_pooling_an_odd_side_has_the_same_gradient(shape):
    pool = partial(centred_avg_pool, stride=2)
    x = torch.randn(shape).to(memory_format=torch.channels_last)
    assert_near(results(pool, x.cuda()), results(pool, x))


def test_it_compiles_to_one_graph_with_the_kernel():
    layer, x = an.InvarLayer(3, 4).cuda(), torch.randn(2, 3, 9, 11).cuda()
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    assert all(map(torch.equal, results(compiled, x), results(layer, x)))


def test_it_follows_autocast():
    layer, x = an.InvarLayer(3, 4).cuda(), torch.randn(2, 3, 9, 11).cuda()
    with torch.autocast("cuda", torch.bfloat16):
        found = results(layer, x)
    assert found[0].dtype == torch.bfloat16
    assert_near(found, results(layer, x), 0.05)


def test_an_old_gpu_runs_the_reference(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (7, 5))
    assert chosen(an.InvarLayer(3, 4), torch.zeros(1, 3, 4, 4).cuda()) == "reference"


def test_without_a_c_compiler_the_reference_runs_and_says_why(monkeypatch):
    from triton.runtime import driver

    def fail():
        raise RuntimeError("Failed to find C compiler")

    monkeypatch.setattr(driver.active, "get_current_target", fail)
    layer, x = an.InvarLayer(3, 4), torch.randn(2, 3, 9, 11)
    expected = results(layer, x)
    with pytest.warns(RuntimeWarning, match="Triton cannot start .Failed to find C compiler"):
        assert_near(results(layer.cuda(), x.cuda()), expected)

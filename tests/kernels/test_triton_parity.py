"""The Triton kernels against the reference.

With a GPU these run on it. ``test_triton.py`` also runs them in Triton's interpreter, in a process
of their own, since Triton reads ``TRITON_INTERPRET`` when it is imported.
"""

import os
from dataclasses import replace

import pytest
import torch
from field_layers import FIELD_CASES, field_results
from fused_steps import assert_as_in_float64, trained

from affinet.invariants.tables import TABLES
from affinet.kernels.dispatch import Derivatives, mix_invariants
from affinet.models import InvarPDENet, ResNet
from affinet.nn import InvarLayer

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
DEVICE = "cpu" if INTERPRETED else "cuda"

pytestmark = [
    pytest.mark.skipif(not (INTERPRETED or torch.cuda.is_available()), reason="needs CUDA"),
    # The interpreter's NumPy warns of the branch that tl.where discards.
    pytest.mark.filterwarnings("ignore::RuntimeWarning:triton.runtime.interpreter"),
]
gpu_only = pytest.mark.skipif(INTERPRETED, reason="needs CUDA")


@pytest.fixture(autouse=True)
def _full_precision():
    pytest.importorskip("triton")
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


@pytest.fixture(autouse=True)
def _quick_interpreter(monkeypatch):
    """Skip the overflow checks, which outside debug mode are computed and then thrown away."""
    if INTERPRETED:
        from triton.runtime.interpreter import interpreter_builder as builder

        monkeypatch.setattr(builder, "options", replace(builder.options, sanitize_overflow=False))


def noise(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(DEVICE)


def run(backend, x, table="affine", widths=(5,), input_grad=True, **derivatives):
    """The output and every gradient, by name."""
    sizes = (TABLES[table].count(x.shape[1]), *widths)
    weights = {}
    for at, width in enumerate(widths, 1):
        weights[f"w{at}"] = noise(width, sizes[at - 1], seed=at) / sizes[at - 1] ** 0.5
        weights[f"b{at}"] = noise(width, seed=10 + at)
    x = x.clone()
    leaves = {"x": x, **weights} if input_grad else weights
    for leaf in leaves.values():
        leaf.requires_grad_()
    out = mix_invariants(x, TABLES[table], Derivatives(backend=backend, **derivatives), **weights)
    gradients = torch.autograd.grad(out, list(leaves.values()), noise(*out.shape, seed=3).to(out))
    return {"out": out.detach(), **dict(zip(leaves, gradients, strict=True))}


def assert_matches_reference(x, *arguments, tolerance=2e-5, **settings):
    """The tolerance is a share of each tensor's peak; for images, of each sample's."""
    actual = run("triton", x, *arguments, **settings)
    for name, expected in run("reference", x, *arguments, **settings).items():
        assert actual[name].shape == expected.shape
        samples = len(x) if name in ("x", "out") else 1
        expected, found = (t.double().reshape(samples, -1) for t in (expected, actual[name]))
        error, peak = (found - expected).abs().amax(1), expected.abs().amax(1)
        assert (error <= tolerance * peak).all(), f"{name} is off by {error / peak}"


@pytest.mark.parametrize("table", TABLES)
def test_every_table_matches_the_reference(table):
    assert_matches_reference(noise(1, 3, 6, 7), table)


@pytest.mark.parametrize(
    ("shape", "widths", "settings"),
    [
        pytest.param((1, 1, 4, 5), (3, 2), {}, id="one channel"),
        pytest.param((1, 2, 9, 10), (3, 18), {"padding": "zeros"}, id="four tiles"),
        pytest.param((1, 64, 3, 3), (4,), {}, id="a full block of channels"),
        pytest.param((1, 37, 3, 4), (4,), {}, id="overlapping blocks of channels"),
        pytest.param((2, 2, 7, 7), (64, 33), {}, id="the widest that is fused"),
        pytest.param((1, 2, 3, 4), (130, 3), {}, id="too wide to fuse"),
        pytest.param((1, 2, 3, 6), (3,), {"sigma": 1.5}, id="stencil wider than the image"),
        pytest.param((1, 2, 1, 1), (3,), {"padding": "zeros"}, id="one pixel"),
        pytest.param((1, 2, 1, 5), (3,), {"table": "scale"}, id="one row"),
        pytest.param((1, 2, 4, 4), (3, 3), {"input_grad": False}, id="no input gradient"),
    ],
)
def test_awkward_shapes_match_the_reference(shape, widths, settings):
    assert_matches_reference(noise(*shape), widths=widths, **settings)


@pytest.mark.parametrize("padding", ["replicate", "zeros"])
@pytest.mark.parametrize("shape", [(2, 2, 9, 4), (1, 18, 2, 9)], ids=str)
def test_the_published_stencils_match_the_reference(shape, padding):
    assert_matches_reference(noise(*shape), sigma=0.714, stencils="published", padding=padding)


@pytest.mark.parametrize(
    "make",
    [
        lambda backend: InvarPDENet(3, group="scale", steps=2, backend=backend),
        lambda backend: ResNet(depth=8, width=3, backend=backend).layer1,
    ],
    ids=["pde", "resnet"],
)
def test_steps_with_batch_norms_match_the_reference(make):
    fused, plain = trained(make("triton")), make("reference")
    plain.load_state_dict(fused.state_dict())
    assert_as_in_float64(fused.to(DEVICE), noise(2, 3, 4, 5), twin=plain.to(DEVICE))


@pytest.mark.parametrize("case", FIELD_CASES, ids=str)
def test_an_equivar_layer_matches_the_reference(case):
    for found, expected in zip(*field_results("triton", *case, device=DEVICE), strict=True):
        assert (found - expected).abs().max() <= 2e-4 * expected.abs().max()


def test_samples_of_any_magnitude_and_blank_ones_match_the_reference():
    scales = torch.tensor([1e30, 1e-30, 0.0], device=DEVICE)[:, None, None, None]
    assert_matches_reference(noise(3, 2, 4, 4) * scales)


def test_a_constant_image_has_zero_pools_and_shares_its_gradient():
    assert_matches_reference(torch.full((1, 2, 3, 4), 0.7, device=DEVICE), "affine_frame")


def test_a_floored_pool_passes_its_gradient_to_the_reference_pools():
    base = noise(1, 1, 5, 6)
    nearly_proportional = torch.cat([base, 0.5 * base + 1e-3 * noise(1, 1, 5, 6, seed=1)], 1)
    # The floor multiplies the rounding error of the vanishing pool by 100.
    assert_matches_reference(nearly_proportional, tolerance=2e-4)


def test_tied_maxima_share_the_gradient_across_tiles():
    half = noise(1, 2, 4, 6)
    assert_matches_reference(torch.cat([half, half.flip(3)], 3))


def test_a_batch_taken_in_slices_matches_the_reference(monkeypatch):
    monkeypatch.setattr("affinet.kernels.triton.engine._SCRATCH_FLOATS", 1)
    monkeypatch.setattr("affinet.kernels.triton.engine._RESIDENT_WARPS", 1)
    assert_matches_reference(noise(2, 2, 3, 9), widths=(5, 3))


def test_a_non_finite_value_spoils_its_own_sample_only():
    x = noise(3, 2, 3, 4)
    x[0, 1, 0, 0], x[2, 0, 1, 1] = torch.nan, torch.inf
    actual, expected = (run(backend, x, widths=(4, 3)) for backend in ("triton", "reference"))
    assert actual["out"][::2].isnan().all()
    for name in ("out", "x"):
        torch.testing.assert_close(actual[name][1], expected[name][1], rtol=1e-4, atol=1e-4)


def test_an_empty_batch_gives_zero_weight_gradients():
    results = run("triton", noise(0, 2, 4, 4), widths=(4, 3))
    assert results["out"].shape == (0, 3, 4, 4)
    assert not any(results[name].any() for name in ("w1", "b1", "w2", "b2"))


# The interpreter computes bfloat16 wrongly.
@pytest.mark.parametrize("dtype", [torch.float16, pytest.param(torch.bfloat16, marks=gpu_only)])
def test_half_precision_input_costs_only_the_rounding_of_results(dtype):
    x = noise(1, 3, 5, 6).to(dtype)
    assert_matches_reference(x, widths=(4, 3), tolerance=2 * torch.finfo(dtype).eps)


@gpu_only
@pytest.mark.parametrize(
    "shape",
    [(128, 16, 28, 28), (32, 32, 20, 20), (32, 45, 40, 40), (8, 64, 56, 56), (4, 130, 14, 14)],
    ids=str,
)
def test_real_sizes_match_the_reference_and_repeat_exactly(shape):
    # With no ReLU: among so many units, rounding would put a few on the other side of it.
    x, widths = noise(*shape), (shape[1],)
    assert_matches_reference(x, widths=widths, tolerance=2e-4)
    first, second = (run("triton", x, widths=widths * 2) for _ in range(2))
    assert all(torch.equal(first[name], second[name]) for name in first)


@gpu_only
@pytest.mark.parametrize("channels", [16, 32, 64])
def test_tf32_stays_near_the_reference(channels):
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=True):
        assert_matches_reference(noise(4, channels, 14, 14), widths=(channels,), tolerance=2e-2)


@gpu_only
@pytest.mark.parametrize(("channels", "side"), [(16, 40), (32, 20), (64, 10)])
def test_both_products_stay_near_the_reference_in_tf32(channels, side):
    x, results = noise(32, channels, side, side), []
    for backend in ("triton", "reference"):
        torch.manual_seed(0)
        layer = InvarLayer(channels, channels, activation="silu", backend=backend).to(DEVICE)
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=backend == "triton"):
            results.append(torch.autograd.grad(layer(x), list(layer.parameters()), x))
    for found, expected in zip(*results, strict=True):
        assert (found - expected).norm() <= 1e-2 * expected.norm()


@gpu_only
def test_a_step_never_waits_for_the_device():
    x, w1, w2 = (t.requires_grad_() for t in (noise(2, 3, 9, 9), noise(4, 15), noise(4, 4)))

    def step():
        out = mix_invariants(x, TABLES["affine"], Derivatives(backend="triton"), w1, w2=w2)
        out.sum().backward()

    step()
    torch.cuda.set_sync_debug_mode("error")
    try:
        step()
    finally:
        torch.cuda.set_sync_debug_mode("default")

"""The C++ kernel against the reference, on every build that this processor can run."""

import pytest
import torch
from field_layers import FIELD_CASES, field_results

import affinet as an
from affinet.invariants.local_tables import KERNEL_TABLES as TABLES
from affinet.kernels.cpu import engine as cpu
from affinet.kernels.dispatch import Derivatives, mix_invariants


@pytest.fixture(params=cpu.runnable_builds(), autouse=True)
def build(request, monkeypatch):
    """Fails, and does not skip, where the kernel is missing: a failed build installs quietly."""
    library = cpu.open_build(request.param)
    monkeypatch.setattr(cpu, "library", lambda: library)


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


def results(backend, x, table="affine", hidden=5, out=3, input_grad=True, **settings):
    """Output, then gradients; the reference runs in float64."""
    generator = torch.Generator().manual_seed(1)
    shapes = [(hidden, TABLES[table].count(x.shape[1])), (hidden,)]
    shapes += [(out, hidden), (out,)] if out else []
    dtype = torch.float64 if backend == "reference" else torch.float32
    weights = [torch.randn(s, generator=generator).to(dtype).requires_grad_() for s in shapes]
    x = x.detach().to(dtype).requires_grad_(input_grad)
    y = mix_invariants(x, TABLES[table], Derivatives(backend=backend, **settings), *weights)
    seed = torch.randn(y.shape, generator=generator).to(dtype)
    return y, *torch.autograd.grad(y, [x] * input_grad + weights, seed)


def assert_agree(found, expected, tolerance=5e-5):
    for one, other in zip(found, expected, strict=True):
        scale = max(other.abs().max().item(), 0.1) if other.numel() else 1
        torch.testing.assert_close(one.double(), other.double(), rtol=0, atol=tolerance * scale)


def assert_matches_reference(x, **settings):
    assert_agree(results("cpu", x, **settings), results("reference", x, **settings))


BOTH_NORMS = pytest.mark.parametrize("table", ["affine", "rotation_extended_local"])


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("channels", [1, 3, 16])
@pytest.mark.parametrize("table", TABLES)
def test_every_table(table, channels):
    assert_matches_reference(noise(2, channels, 9, 11), table=table)


@pytest.mark.parametrize("out", [None, 1, 19])
@pytest.mark.parametrize(("channels", "hidden"), [(2, 1), (7, 16), (17, 33), (45, 45), (64, 80)])
@BOTH_NORMS
def test_any_widths(channels, hidden, out, table):
    assert_matches_reference(noise(2, channels, 5, 6), hidden=hidden, out=out, table=table)


@pytest.mark.parametrize("padding", ["replicate", "zeros"])
@pytest.mark.parametrize("size", [(1, 1), (1, 7), (6, 1), (2, 2), (3, 4), (37, 5), (5, 301)])
@pytest.mark.parametrize("channels", [5, 16])  # Whole vectors of channels have their own stencil.
@BOTH_NORMS
def test_any_size(size, padding, channels, table):
    assert_matches_reference(noise(2, channels, *size), padding=padding, table=table)


@pytest.mark.parametrize("sigma", [0.3, 1.1, 1.5, 6.0])
def test_any_stencil(sigma):
    assert_matches_reference(noise(1, 3, 20, 23), sigma=sigma)


PUBLISHED = {"stencils": "published", "sigma": 0.714}


@pytest.mark.parametrize("padding", ["replicate", "zeros"])
@pytest.mark.parametrize(
    "shape", [(2, 1, 1, 1), (2, 1, 20, 15), (2, 9, 2, 7), (2, 17, 14, 3), (1, 5, 5, 301)]
)
def test_the_published_stencils(shape, padding):
    assert_matches_reference(noise(*shape), table="similarity", padding=padding, **PUBLISHED)


def test_threads_share_an_image_under_the_published_stencils(threads):
    threads(3)
    assert_matches_reference(noise(1, 6, 70, 90), out=None, **PUBLISHED)


@BOTH_NORMS
def test_without_a_gradient_by_the_input(table):
    assert_matches_reference(noise(2, 1, 9, 9), input_grad=False, table=table)


@BOTH_NORMS
def test_an_empty_batch(table):
    assert_matches_reference(noise(0, 3, 4, 4), table=table)


@pytest.mark.parametrize("level", [0.0, 0.7])
@BOTH_NORMS
def test_a_flat_image(level, table):
    assert_matches_reference(torch.full((1, 3, 6, 7), level), table=table)


@pytest.mark.parametrize("channels", [3, 16])
def test_stripes_have_no_curvature_for_supnorm_to_amplify(channels):
    stripes = noise(1, channels, 9, 1).expand(-1, -1, -1, 11)
    assert_agree(results("cpu", stripes)[:1], results("reference", stripes)[:1])


def test_tied_maxima_share_the_gradient():
    saturated = noise(2, 1, 8, 9).clamp(-1, 1)
    assert_matches_reference(saturated.expand(-1, 3, -1, -1), table="scale")


def test_the_floor_of_nearly_proportional_channels():
    x = noise(1, 2, 9, 9)
    x[:, 1] = 0.5 * x[:, 0] + 1e-3 * x[:, 1]
    assert_matches_reference(x)


@pytest.mark.parametrize("factor", [1e-20, 1e20])
def test_cubes_of_extreme_input_stay_in_range(factor):
    x = noise(1, 3, 6, 6)
    assert_agree(results("cpu", x * factor)[:1], results("reference", x)[:1])


@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_a_bad_value_stays_in_its_sample(poison):
    x = noise(3, 3, 7, 7)
    clean = results("cpu", x)
    x[1, 2, 6, 6] = poison
    for found, expected in zip(results("cpu", x)[:2], clean, strict=False):
        assert found[1].isnan().all()
        assert torch.equal(found[::2], expected[::2])


@pytest.mark.parametrize("poison", [1e4, torch.nan, torch.inf])
@pytest.mark.parametrize("channels", [1, 3, 16, 21])
@pytest.mark.parametrize("table", ["affine_local", "rotation_extended_local"])
def test_with_local_norm_a_bad_value_stays_under_the_stencil(poison, channels, table):
    x = noise(2, channels, 11, 13)
    clean = results("cpu", x, table)[0]
    x[0, 0, 5, 6] = poison
    changed = (results("cpu", x, table)[0] != clean).any(1)
    assert changed[0, 5, 6]
    changed[0, 3:8, 4:9] = False
    assert not changed.any()


@pytest.mark.parametrize("shape", [(1, 6, 70, 90), (3, 20, 40, 300), (9, 16, 16, 16)])
@BOTH_NORMS
def test_the_thread_count_changes_only_rounding(shape, threads, table):
    x = noise(*shape)
    threads(1)
    alone = results("cpu", x, table, out=None)
    if shape[0] == 1:
        assert_agree(alone, results("reference", x, table, out=None))
    threads(3)
    shared = results("cpu", x, table, out=None)
    assert torch.equal(shared[0], alone[0])
    assert_agree(shared, alone, 1e-5)


@pytest.mark.parametrize("case", FIELD_CASES, ids=str)
def test_an_equivar_layer_with_its_frame_and_product(case):
    assert_agree(*field_results("cpu", *case), tolerance=2e-4)


def test_a_frame_without_a_gradient_by_the_input():
    assert_agree(*field_results("cpu", (2, 3, 5, 6), "2 vector", {}, input_grad=False), 2e-4)


def test_threads_share_an_images_frame(threads):
    threads(3)
    assert_agree(*field_results("cpu", (1, 5, 60, 300), "1 scalar + 9 covector", {}), 5e-4)


def test_silu_holds_over_its_whole_range():
    inputs = torch.tensor([-1e4, -90, -20, -3, -1e-3, 0, 0.3, 7, 25, 100, 1e4])
    layer = an.InvarLayer(1, len(inputs), activation="silu", backend="cpu").requires_grad_(False)
    layer.first.weight.zero_(), layer.first.bias.copy_(inputs), layer.second.bias.zero_()
    layer.second.weight.copy_(torch.eye(len(inputs))[..., None, None])
    found = layer(noise(1, 1, 1, 1)).flatten()
    torch.testing.assert_close(found, torch.nn.functional.silu(inputs), rtol=1e-5, atol=1e-30)

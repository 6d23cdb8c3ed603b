"""What both layers promise on a pixel grid, exactly."""

import copy
import pickle

import pytest
import torch
from random_jets import STRETCHES, distance

from affinet import GROUPS, EquivarLayer, Group, InvarLayer
from affinet.kernels import reference
from affinet.kernels.cpu import engine as cpu

MIXED = "1 scalar + 1 vector + 1 covector + 1 density(2) + 1 tensor(1, 1, 0, 0)"
LAYERS = {
    "invar": lambda *args, **options: InvarLayer(3, 5, *args, **options),
    "from scalars": lambda *args, **options: EquivarLayer(3, MIXED, *args, **options),
    "from fields": lambda *args, **options: EquivarLayer(MIXED, MIXED, *args, **options),
}
QUARTER = torch.tensor([[0.0, -1], [1, 0]])
MIRROR = torch.tensor([[1.0, 0], [0, -1]])
needs_kernel = pytest.mark.skipif(cpu.refusal("cpu") is not None, reason="the kernel is not built")


@pytest.fixture(params=LAYERS)
def make(request):
    torch.manual_seed(0)
    return LAYERS[request.param]


def noise(layer, batch=2, size=(7, 8)):
    return torch.randn(batch, layer.in_type.channels, *size)


def commutation_error(layer, x, matrix, move):
    expected = layer.out_type.act(matrix, move(layer(x)))
    return distance(layer(layer.in_type.act(matrix, move(x))), expected)


@pytest.mark.parametrize(
    ("group", "stride", "size"),
    [(group, 2, (7, 10)) for group in GROUPS]
    + [
        (Group("affine", True), *case)
        for case in [(1, (6, 7)), (2, (8, 8)), (2, (9, 9)), (3, (7, 9))]
    ],
    ids=str,
)
def test_quarter_turns_and_flips_are_exact_just_in_the_groups_that_hold_them(
    make, group, stride, size
):
    layer = make(group, stride)
    x = noise(layer, size=size)
    assert layer(x).shape[2:] == tuple(-(-side // stride) for side in size)
    turned = commutation_error(layer, x, QUARTER, lambda t: t.rot90(-1, (2, 3)))
    flipped = commutation_error(layer, x, MIRROR, lambda t: t.flip(2))
    assert (turned < 1e-4, flipped < 1e-4) == (group.rotates, group.reflections)


def test_a_higher_tensor_commutes_with_a_mirrored_quarter_turn():
    torch.manual_seed(0)
    kinds = "1 tensor(1, 2, 0, 0) + 1 tensor(2, 2, 1, 1)"
    layer = EquivarLayer(kinds, kinds, reflections=True).double()
    swap = torch.tensor([[0.0, 1], [1, 0]])
    assert commutation_error(layer, noise(layer).double(), swap, lambda t: t.mT) < 1e-9


@pytest.mark.parametrize("group", ["affine", "rotation", "scale"])
def test_a_stride_measures_lengths_in_the_new_pixels(group):
    torch.manual_seed(0)
    fine, coarse = (EquivarLayer(2, MIXED, group, stride) for stride in (1, 2))
    torch.nn.init.zeros_(fine.second.weight)
    coarse.load_state_dict(fine.state_dict())
    ramps = torch.arange(16.0)[:, None] * torch.rand(1, 2, 1, 1) + torch.arange(16.0) ** 2 / 16
    pooled = torch.nn.functional.avg_pool2d(fine(ramps), 2)
    expected = fine.out_type.act(torch.eye(2) / 2, pooled)
    torch.testing.assert_close(coarse(ramps)[:, :6], expected[:, :6], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("group", [*GROUPS[::2], STRETCHES], ids=str)
def test_contrast_changes_nothing_and_flat_images_stay_finite(make, group):
    layer = make(group)
    x = noise(layer, 4)
    x[1], x[2], x[3] = 0, 0.5, torch.arange(8.0).sin()
    out = layer(x.requires_grad_())
    out.square().sum().backward()
    assert distance(layer(torch.cat([1e-12 * x[:1], 1e12 * x[:1]])), out[[0, 0]]) < 1e-4
    assert all(t.isfinite().all() for t in (out, x.grad, *(p.grad for p in layer.parameters())))


def test_a_nan_stays_in_its_own_sample(make):
    layer = make()
    x = noise(layer)
    x[1, 0, 3, 3] = torch.nan
    torch.testing.assert_close(layer(x)[:1], layer(x[:1]))


def test_gradients_match_finite_differences(make):
    layer = make(reflections=True, activation="silu").double()
    x = noise(layer, 1, (4, 3)).double().requires_grad_()
    assert torch.autograd.gradcheck(layer, x, fast_mode=True)


def test_dtypes_layouts_and_odd_batches_work(make):
    layer = make()
    x = noise(layer)
    out = layer(x)
    assert distance(copy.deepcopy(layer).double()(x.double()), out.double()) < 1e-4
    for strided in (x.mT.contiguous().mT, x.contiguous(memory_format=torch.channels_last)):
        assert distance(layer(strided), out) < 1e-5
    with torch.autocast("cpu", torch.bfloat16):
        rough = layer(x)
    assert rough.dtype == torch.bfloat16
    assert distance(rough.float(), out) < 0.03
    assert layer(x[:0]).shape == out[:0].shape
    assert layer(x[:1, :, :1, :1]).isfinite().all()


@pytest.mark.parametrize("group", ["affine", STRETCHES], ids=str)
def test_copies_give_the_same_result(make, group):
    layer = make(group, reflections=True)
    x = noise(layer)
    other = make(group, reflections=True, backend="reference").eval()
    other.load_state_dict(layer.state_dict())
    for twin in (pickle.loads(pickle.dumps(layer)), copy.deepcopy(layer), other):
        assert distance(twin(x), layer(x)) < 1e-4


@needs_kernel
@pytest.mark.parametrize("group", GROUPS, ids=str)
def test_scalar_input_runs_on_the_kernel_frames_and_all(monkeypatch, group):
    torch.manual_seed(0)
    plain, fused = (EquivarLayer(3, MIXED, group, backend=b) for b in ("reference", "cpu"))
    fused.load_state_dict(plain.state_dict())
    x = noise(plain).requires_grad_()

    def results(layer):
        out = layer(x)
        slopes = torch.autograd.grad(out.square().sum(), [x, *layer.parameters()])
        return out, slopes[0], torch.cat([slope.flatten() for slope in slopes[1:]])

    expected = results(plain)
    monkeypatch.delattr(reference, "mix")
    assert max(map(distance, results(fused), expected)) < 1e-3


def test_layers_compile_as_one_graph():
    torch.manual_seed(0)
    net = torch.nn.Sequential(
        EquivarLayer(2, "1 vector", stride=2),
        EquivarLayer("1 vector", "1 covector", "similarity", reflections=True),
    ).requires_grad_(False)
    x = torch.rand(1, 2, 8, 8)
    assert distance(torch.compile(net, fullgraph=True, backend="aot_eager")(x), net(x)) < 1e-5


def test_parameter_counts_are_the_published_ones():
    def count(layer):
        return sum(parameter.numel() for parameter in layer.parameters())

    assert count(InvarLayer(16, 32)) == (93 + 1) * 32 + (32 + 1) * 32
    heads = [
        EquivarLayer(64, "2 covector", g, hidden=64) for g in ("affine", "similarity", "scale")
    ]
    assert list(map(count, heads)) == [24_772, 24_900, 24_900]


@pytest.mark.parametrize(
    ("x", "error", "cause"),
    [
        (torch.zeros(1, 5, 5, 3), ValueError, r"channels.*\(1, 5, 5, 3\)"),
        (torch.zeros(3, 5, 5), ValueError, r"x\[None\]"),
        ([1.0], TypeError, "expects a tensor"),
    ],
)
def test_bad_input_is_named(make, x, error, cause):
    with pytest.raises(error, match=cause):
        make()(x)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.float64])
def test_a_wrong_dtype_is_named(make, dtype):
    layer = make()
    with pytest.raises(TypeError, match=str(dtype)):
        layer(noise(layer).to(dtype))


@pytest.mark.parametrize(
    "options",
    [
        {"group": "projective"},
        {"stride": 0},
        {"hidden": 1.5},
        {"sigma": 50},
        {"padding": "wrap"},
        {"activation": "swish"},
        {"invariants": "all"},
        {"supnorm": "none"},
        {"backend": "gpu"},
        {"supnorm": "each", "invariants": "fundamental"},
    ],
    ids=str,
)
def test_a_bad_option_is_named_at_construction(make, options):
    with pytest.raises(ValueError, match=next(iter(options))):
        make(**options)


@pytest.mark.parametrize("name", ["affine", "equiaffine"])
@pytest.mark.parametrize("out_type", ["1 covector", "1 vector", "1 pseudoscalar"])
def test_one_scalar_has_no_frame_under_mirrors(name, out_type):
    with pytest.raises(ValueError, match=r"reflection.*at least 2 input channels"):
        EquivarLayer(1, out_type, Group(name, reflections=True))


def test_a_kernel_asked_for_by_name_is_never_skipped():
    with pytest.raises(ValueError, match="scalar input"):
        EquivarLayer("1 vector", 2, backend="cpu")
    with pytest.raises(RuntimeError, match="no kernel is generated"):
        InvarLayer(1, 2, supnorm="each", backend="cpu")(torch.rand(1, 1, 4, 4))

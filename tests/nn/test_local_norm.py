"""Layers with norm="local". The algebra and the kernel are tested beside SupNorm's."""

import pytest
import torch
from random_jets import STRETCHES

from affinet import GROUPS, EquivarLayer, InvarLayer
from affinet.testing import equivariance_error, warp_matrix

MIXED = "2 scalar + 1 vector + 1 density(1) + 1 tensor(0, 2, 0, 0)"


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def zero_sum_convolution():
    convolution = torch.nn.Conv2d(4, 8, 3, padding=1)
    convolution.weight.data -= convolution.weight.data.mean((2, 3), keepdim=True)
    return convolution


def waves():
    """A smooth texture. Blobs would leave flat places, where the floor sets the output."""
    y, x = torch.meshgrid(torch.arange(97.0), torch.arange(97.0), indexing="ij")
    fy, fx, phase = torch.randn(3, 4, 6, 1, 1)
    return (0.12 * (fx * x + fy * y) + 9 * phase).sin().mean(1)[None] * 2


def without_values(layer):
    """On a smooth image the values would dominate, and any warp commutes with a map of those."""
    layer.first.weight.data[:, : layer.in_type.channels] = 0
    return layer


@pytest.mark.parametrize("group", GROUPS, ids=str)
def test_oblique_warps_hold_on_a_grid_and_a_convolution_fails(group):
    warp = warp_matrix(30 * group.rotates, 1.3 if group.scales else 1, 0.4 * group.shears)
    warp = warp * torch.tensor([1, -1]) if group.reflections else warp
    layer = without_values(InvarLayer(4, 8, group, norm="local"))
    images = waves()
    error, control = (
        equivariance_error(module, warp, images=images, margin=0.15)
        for module in (layer, zero_sum_convolution())
    )
    assert error < min(0.15, control / 3)


@pytest.mark.parametrize("poison", [50.0, torch.nan])
@pytest.mark.parametrize("in_type", ["3 scalar", MIXED])
@pytest.mark.parametrize("group", GROUPS, ids=str)
def test_one_pixel_changes_only_what_its_stencil_covers(group, in_type, poison):
    def changed(norm):
        layer = EquivarLayer(in_type, MIXED, group, norm=norm).requires_grad_(False)
        x = torch.randn(1, layer.in_type.channels, 12, 13)
        clean = layer(x)
        x[0, :, 0, 0] = poison
        return (layer(x) != clean).any(1)[0]

    local = changed("local")
    assert local[0, 0]
    assert local.sum() == local[:3, :3].sum()
    assert changed("sup")[6:, 6:].all()


@pytest.mark.parametrize("group", GROUPS, ids=str)
def test_a_blank_or_nearly_blank_image_gives_finite_steady_results(group):
    layer = EquivarLayer(MIXED, MIXED, group, norm="local")
    blank = torch.zeros(1, layer.in_type.channels, 6, 6, requires_grad=True)
    layer(blank).sum().backward()
    assert all(leaf.grad.isfinite().all() for leaf in (blank, *layer.parameters()))

    scalars = InvarLayer(3, 4, group, norm="local")
    grey = torch.full((1, 3, 8, 8), 0.5)
    torch.testing.assert_close(
        scalars(grey + 1e-6 * torch.randn_like(grey)), scalars(grey), atol=5e-3, rtol=0
    )


@pytest.mark.parametrize(
    ("in_type", "group"), [("3 scalar", "affine"), ("1 scalar + 1 vector", "rotation")]
)
def test_the_reference_compiles_as_one_graph(in_type, group):
    layer = EquivarLayer(in_type, "2 scalar + 1 vector", group, norm="local", backend="reference")
    x = torch.randn(2, layer.in_type.channels, 7, 8, requires_grad=True)
    torch.compiler.reset()
    outs = [run(x) for run in (torch.compile(layer, fullgraph=True, backend="eager"), layer)]
    torch.testing.assert_close(*outs, rtol=1e-3, atol=1e-3)
    gradients = [torch.autograd.grad(out.sum(), x)[0] for out in outs]
    assert (gradients[0] - gradients[1]).norm() < 1e-3 * gradients[1].norm()


@pytest.mark.parametrize(("saved", "built"), [("sup", "local"), ("local", "sup")])
def test_weights_of_the_other_norm_are_refused_with_the_remedy(saved, built):
    with pytest.raises(RuntimeError, match=f'with norm="{saved}"\\.'):
        InvarLayer(2, 2, norm=built).load_state_dict(InvarLayer(2, 2, norm=saved).state_dict())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"norm": "batch"}, "norm must be one of"),
        ({"norm": "local", "supnorm": "each"}, 'needs norm="sup"'),
        ({"norm": "local", "invariants": "fundamental"}, 'needs norm="sup"'),
        ({"norm": "local", "group": STRETCHES}, "generators"),
    ],
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        InvarLayer(2, 2, **options)

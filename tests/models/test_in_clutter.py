"""The networks of local layers: locality, tiles, rotations and the image pyramid."""

import warnings

import pytest
import torch
from torch.nn.functional import interpolate

from affinet.geometry.fields import FieldType
from affinet.models import EquivariantUNet, InvariantNet, LocalResNet
from affinet.models.pyramid import Pyramid, on_levels
from affinet.testing import equivariance_error, smooth_image, warp_matrix

NARROW = {"widths": (4, 6), "depth": 1}
SMALL = {"widths": (6, 8), "depths": (1, 1)}
UNETS = [
    {"group": "rotation", "widths": (4, 5, 6), "depth": 2},
    {"group": "similarity", **NARROW},
    {"group": "affine", "resample": False, "scales": (0.5, 1), "sigma": 1.2, **NARROW},
    {"in_type": "1 vector", "out_type": "1 vector", "group": "rotation", **NARROW},
    {"group": "rotation", "convolutions": True, **NARROW},
]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("poison", [40.0, torch.nan])
@pytest.mark.parametrize("options", UNETS, ids=str)
def test_a_bad_pixel_changes_nothing_beyond_the_reach(options, poison):
    net = EquivariantUNet(**options).eval().requires_grad_(False)
    for place in range(net.reach + 4, net.reach + 8):
        x = torch.rand(1, net.in_type.channels, 9, 2 * net.reach + 13)
        clean = net(x)
        x[..., 4, place] = poison
        changed = (net(x) != clean).any(1).any(1)[0].nonzero()
        assert 0 < (changed - place).abs().max() <= net.reach


@pytest.mark.parametrize("size", [(7, 231), (200, 6), (97, 101)])
@pytest.mark.parametrize("options", UNETS, ids=str)
def test_tiles_give_the_whole_images_result(options, size):
    net = EquivariantUNet(**options)
    x = torch.rand(1, net.in_type.channels, *size)
    tiled = net.predict(x, tile=37, quiet=True)
    assert net.training
    torch.testing.assert_close(tiled, net.eval()(x), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("options", [{"group": "affine"}, {"group": "rotation", "norm": "sup"}])
def test_tiles_are_refused_where_they_would_change_the_result(options):
    with pytest.raises(ValueError, match="depend on the whole image"):
        EquivariantUNet(**options, **NARROW).predict(torch.rand(1, 1, 8, 8))


def test_the_similarity_unet_keeps_the_images_own_pixels():
    net = EquivariantUNet(group="similarity", **NARROW)
    assert (net.resample, net.norm, net.pyramid.scales) == (False, "local", [1, 1.5, 2])
    assert EquivariantUNet(group="similarity", norm="sup", **NARROW).resample


@pytest.mark.parametrize("make", [lambda: EquivariantUNet(**NARROW), InvariantNet])
def test_a_moment_frame_warns_of_clutter_but_not_of_an_object(make, digits):
    with pytest.warns(UserWarning, match="one object on a plain background"):
        make()(interpolate(torch.rand(2, 1, 16, 16), scale_factor=4))
    with warnings.catch_warnings(action="error"):
        make()(digits[:4])


def test_a_unets_supnorm_weights_name_the_setting_that_loads_them():
    weights = EquivariantUNet(1, 2, "rotation", norm="sup", **NARROW).state_dict()
    with pytest.raises(RuntimeError, match='norm="sup"'):
        EquivariantUNet(1, 2, "rotation", **NARROW).load_state_dict(weights)


@pytest.mark.parametrize("group", ["rotation", "similarity", "affine"])
@pytest.mark.parametrize("size", [(16, 16), (13, 22), (1, 3)])
def test_the_classifier_is_exact_under_quarter_turns_at_any_size(group, size):
    net = LocalResNet(2, 5, group, **SMALL).double().eval()
    x = torch.rand(2, 2, *size, dtype=torch.float64)
    torch.testing.assert_close(net(x.rot90(1, (2, 3))), net(x), rtol=0, atol=1e-10)
    assert (net(x) - net(x.roll(1, 3))).abs().max() > 1e-7


def test_the_classifiers_maps_follow_an_oblique_rotation_and_those_for_scale_do_not():
    def error(group):
        body = LocalResNet(4, 5, group, scales=[1], **SMALL).body
        body[0].layer.first.weight.data[:, :4] = 0  # Any warp commutes with a map of the values.
        for module in body.modules():
            if isinstance(module, torch.nn.BatchNorm2d):
                module.momentum = 1.0
        body(smooth_image(4))
        return equivariance_error(body.eval(), warp_matrix(35))

    assert error("rotation") < min(0.15, error("scale") / 3)


def test_an_image_of_twice_the_size_looks_the_same_one_level_down():
    fine, coarse = (
        LocalResNet(1, 5, "similarity", scales=scales, **SMALL).eval()
        for scales in ((1, 2), (2, 4))
    )
    coarse.load_state_dict(fine.state_dict())
    small = torch.rand(1, 1, 16, 16)
    large = interpolate(small, scale_factor=2)
    torch.testing.assert_close(coarse(large), fine(small))
    assert not torch.allclose(fine(large), fine(small), atol=1e-4)


def test_in_training_each_image_keeps_its_place_and_goes_to_one_level():
    net = LocalResNet(1, 5, "similarity", scales=(1, 2), **SMALL).eval()
    x = torch.rand(7, 1, 12, 12)
    alone = torch.stack(net._logits([x, x]))
    net.training = True  # Its batch norms stay in eval mode.
    matches = (net(x) - alone).abs().amax(2) < 1e-6
    assert matches.sum(0).tolist() == [1] * 7
    assert matches.sum(1).tolist() == [4, 3]


def test_a_level_that_sees_its_trained_size_is_not_outvoted(monkeypatch):
    net = LocalResNet(1, 2, "similarity", **SMALL).eval()
    fits, guesses = torch.tensor([[6.0, -6.0]]), torch.tensor([[-4.0, 4.0]])
    monkeypatch.setattr(net, "_logits", lambda _: [guesses, fits, guesses])
    assert net(torch.rand(1, 1, 12, 12)).argmax() == 0


def test_batch_norm_takes_its_statistics_from_all_levels():
    levels = [torch.randn(2, 3, 8, 8), 5 + torch.randn(2, 3, 4, 4)]
    norm = torch.nn.BatchNorm2d(3, momentum=1.0)
    trained = on_levels(norm, levels)
    for one, other in zip(trained, on_levels(norm.eval(), levels), strict=True):
        torch.testing.assert_close(one, other, atol=0.02, rtol=0)
    assert trained[1].mean() > 1


def test_a_pyramid_gives_vectors_in_each_levels_pixels():
    pyramid, vectors, flow = Pyramid((0.5, 1.5)), FieldType("1 vector"), torch.ones(1, 2, 9, 10)
    levels = pyramid.shrink([flow, flow], vectors)
    assert [level.mean().item() for level in levels] == pytest.approx([2, 1 / 1.5])
    for restored in pyramid.restore(levels, vectors, (9, 10)):
        torch.testing.assert_close(restored, flow)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"scales": ()}, "scales must list"),
        ({"scales": [1, 1000]}, "scales must list"),
        ({"widths": (4, 8), "depths": (1,)}, "depths must list 2"),
        ({"widths": (4,), "depths": (10**6,)}, "limit"),
        ({"classes": 0}, "classes"),
    ],
)
def test_the_classifiers_bad_arguments_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        LocalResNet(**options)


def test_the_classifier_names_a_wrong_number_of_channels():
    with pytest.raises(ValueError, match="LocalResNet"):
        LocalResNet(3, 10, **SMALL)(torch.rand(1, 1, 8, 8))


def test_the_classifier_exports_with_a_dynamic_size():
    net, any_size = LocalResNet(1, 3, **SMALL).eval(), torch.export.Dim.DYNAMIC
    shapes = ({2: any_size, 3: any_size},)
    program = torch.export.export(net, (torch.rand(2, 1, 12, 14),), dynamic_shapes=shapes)
    x = torch.rand(2, 1, 17, 10)
    torch.testing.assert_close(program.module()(x), net(x), atol=1e-4, rtol=1e-4)

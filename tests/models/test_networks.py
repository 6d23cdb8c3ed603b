import copy
import json
import pickle

import pytest
import torch

from affinet import Group
from affinet.models import EquivarCNN, InvarCNN, InvarPDENet, InvarPDEsNet, PoseResNet, ResNet
from affinet.testing import equivariance_error, warp_matrix

PUBLISHED = [
    (InvarPDEsNet, {"group": "scale"}, 484_330),
    (InvarPDEsNet, {"group": "rotation-scale"}, 498_206),
    (InvarPDEsNet, {"group": "affine"}, 339_939),
    (InvarCNN, {"group": "scale"}, 485_991),
    (InvarCNN, {"group": "rotation-scale"}, 480_640),
    (ResNet, {"group": "affine"}, 363_098),
    (PoseResNet, {"group": "affine"}, 387_220),
    (PoseResNet, {"group": "rotation-scale"}, 389_620),
    (PoseResNet, {"group": "scale"}, 390_756),
    (ResNet, {"group": None}, 463_866),
    (ResNet, {"group": None, "depth": 50}, 23_519_690),
]
NARROW = {
    "pde": (InvarPDENet, {"steps": 2}),
    "pdes": (InvarPDEsNet, {"steps": [1, 1], "width": 4, "hidden": 4, "stride": 2}),
    "cnn": (InvarCNN, {"widths": [4, 8]}),
    "resnet": (ResNet, {"depth": 8, "width": 4}),
    "bottleneck": (ResNet, {"depth": 50, "width": 2}),
    "0110": (EquivarCNN, {"types": "0110", "widths": [4, 6, 8]}),
}


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def narrow(name, **options):
    cls, shape = NARROW[name]
    return cls(**{**shape, **options})


@pytest.mark.parametrize(("cls", "config", "count"), PUBLISHED)
def test_parameter_counts_are_the_published_ones(cls, config, count):
    with torch.device("meta"):
        assert sum(weight.numel() for weight in cls(**config, published=True).parameters()) == count


def test_layers_get_the_papers_settings_unless_told_otherwise():
    def settings(net):
        found = (part.derivatives for part in net.modules() if hasattr(part, "derivatives"))
        return {(one.sigma, one.padding, one.backend) for one in found}

    for name in ("pde", "pdes", "cnn", "resnet"):
        assert settings(narrow(name)) == {(0.714, "replicate", "auto")}
        assert settings(narrow(name, published=True)) == {(0.714, "zeros", "auto")}
        own = narrow(name, sigma=1.0, padding="replicate", backend="reference")
        assert settings(own) == {(1.0, "replicate", "reference")}
    assert settings(ResNet(depth=50, width=1)) == {(0.714, "replicate", "auto")}
    assert InvarPDEsNet(width=1).stages[1].steps[0].step.item() == pytest.approx(2 / 15)


@pytest.mark.parametrize("name", NARROW)
def test_config_and_state_rebuild_a_network_across_modes_and_back_ends(name):
    net, x = narrow(name, in_channels=3, group=Group("similarity", True)), torch.rand(4, 3, 9, 12)
    net(x)
    config = json.loads(json.dumps(net.config))
    assert type(net)(**config).config == net.config
    twin = type(net)(**{**config, "backend": "reference"}).eval()
    twin.load_state_dict(net.state_dict())
    expected = net.eval()(x)
    assert torch.equal(pickle.loads(pickle.dumps(net))(x), expected)
    # The back ends round differently, and fifty layers of derivatives blow that up a thousandfold.
    tolerance = 1e-3 if name == "bottleneck" else 1e-4
    torch.testing.assert_close(twin(x), expected, atol=tolerance, rtol=1e-4)


@pytest.mark.parametrize("name", NARROW)
def test_any_batch_dtype_and_layout_runs(name):
    net, x = narrow(name), torch.rand(2, 1, 12, 10).mT
    assert [len(net(x[:count])) for count in (0, 1)] == [0, 1]
    with torch.autocast("cpu"):
        loss = net(x).float().square().sum()
    loss.backward()
    assert all(weight.grad.isfinite().all() for weight in net.parameters())
    exact = copy.deepcopy(net).double().eval()(x.double())
    torch.testing.assert_close(net.eval()(x), exact.float(), atol=1e-4, rtol=1e-3)
    with pytest.raises(ValueError, match=f"{type(net).__name__} expects 1 channels"):
        net(torch.rand(2, 3, 9, 9))


@pytest.mark.parametrize("name", NARROW)
def test_quarter_turns_are_exact_if_the_group_has_them(name):
    def error(group):
        net, x = narrow(name, group=group, activation="silu").double(), torch.rand(1, 1, 12, 12)
        return equivariance_error(net, warp_matrix(angle=90), images=x.double(), margin=0)

    assert error("affine") < 1e-8
    assert error("scale") > 1e-4


def test_the_published_shortcut_spoils_quarter_turns_on_even_sides_only():
    net = narrow("resnet", shortcut="subsample", activation="silu").double()
    odd, even = (
        equivariance_error(net, warp_matrix(angle=90), images=torch.rand(1, 1, side, side))
        for side in (13, 12)
    )
    assert odd < 1e-8 < 1e-3 < even


# The other two max-pool between layers, which leaves them 20 to 40% off under this warp.
@pytest.mark.parametrize("name", ["pde", "pdes"])
def test_an_oblique_shear_disturbs_an_affine_network_far_less_than_a_scale_one(name):
    def error(group):
        net = narrow(name, in_channels=4, group=group, activation="silu", padding="replicate")
        return equivariance_error(net, warp_matrix(angle=50, shear=0.4))

    assert error("affine") < error("scale") / 5


def test_the_plain_resnet_50_is_torchvisions_with_a_small_stem():
    vision = pytest.importorskip("torchvision.models")
    theirs = vision.resnet50(num_classes=10).eval()
    theirs.conv1, theirs.maxpool = torch.nn.Conv2d(1, 64, 3, 1, 1, bias=False), torch.nn.Identity()
    with torch.device("meta"):
        ours = ResNet(group=None, depth=50).eval()
    ours.load_state_dict(theirs.state_dict(), assign=True)
    x = torch.rand(1, 1, 10, 10)
    torch.testing.assert_close(ours(x), theirs(x), atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: ResNet(depth=18), "depth must be 50, or 6 n"),
        (lambda: ResNet(pooling="sum"), "pooling must be"),
        (lambda: ResNet(shortcut="conv"), "shortcut must be"),
        (lambda: ResNet(group=None, sigma=1), "take no sigma"),
        (lambda: InvarCNN(widths=8), "widths must list"),
        (lambda: EquivarCNN(types=110), "types must be"),
        (lambda: EquivarCNN(widths=[3, 4, 4]), "even width"),
        (lambda: InvarCNN(group="projective"), "unknown group"),
        (lambda: InvarPDEsNet(steps=[2, 0]), "each of steps"),
        (lambda: InvarPDEsNet(3, width=2), "no room for 3"),
    ],
)
def test_a_bad_shape_is_explained(build, message):
    with pytest.raises(ValueError, match=message):
        build()


@pytest.mark.parametrize("name", NARROW)
def test_adapted_is_off_by_default_and_changes_no_weight(name):
    plain, adapted = (narrow(name, adapted=on).double().eval() for on in (False, True))
    adapted.load_state_dict(plain.state_dict())
    x = torch.rand(2, 1, 12, 12, dtype=torch.float64)
    assert narrow(name).config == plain.config
    assert type(adapted)(**adapted.config).adapted
    assert not torch.equal(adapted(x), plain(x))
    torch.testing.assert_close(adapted(x.rot90(1, (2, 3))).sum(), adapted(x).sum())

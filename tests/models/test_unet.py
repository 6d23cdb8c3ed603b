import json
import runpy
from pathlib import Path

import pytest
import torch

from affinet import FieldType
from affinet.models import EquivariantUNet
from affinet.testing import equivariance_error, smooth_image, warp_matrix

NARROW = {"widths": (4, 8), "depth": 1}
EXAMPLE = Path(__file__).parents[2] / "examples" / "segment_warped_digits.py"


@pytest.mark.parametrize(
    "types", [(1, 3), (2, "1 vector + 1 density(2)"), ("1 scalar + 1 vector", "1 covector")]
)
def test_it_is_equivariant_under_all_warps_at_once_and_a_plain_unet_is_not(types):
    warp = warp_matrix(35, 1.2, 0.4)
    plain = EquivariantUNet(*types, resample=False, convolutions=True, **NARROW)
    # On smooth blobs a random kernel mostly passes the value on, which any warp commutes with.
    first = plain.stem[0].weight.data
    first -= first.mean((2, 3), keepdim=True)
    error = equivariance_error(EquivariantUNet(*types, **NARROW), warp)
    assert error < min(0.1, equivariance_error(plain, warp) / 2)


def test_without_resampling_it_follows_an_oblique_turn():
    net = EquivariantUNet(2, "1 vector", "rotation", **NARROW)
    assert not net.resample
    plain = EquivariantUNet(2, "1 vector", "rotation", convolutions=True, **NARROW)
    assert equivariance_error(net, warp_matrix(35)) < 0.2
    assert equivariance_error(plain, warp_matrix(35)) > 0.4


@pytest.mark.parametrize("size", [(16, 16), (13, 22), (1, 3)])
def test_without_resampling_quarter_turns_are_exact_at_any_size(size):
    net = EquivariantUNet("1 vector", "1 scalar + 1 vector", widths=(4, 6, 8)).double().eval()
    quarter = torch.tensor([[0.0, 1], [-1, 0]])
    x = torch.rand(2, 2, *size, dtype=torch.float64)
    turned = net(FieldType("1 vector").act(quarter, x.rot90(1, (2, 3))))
    torch.testing.assert_close(turned, net.out_type.act(quarter, net(x).rot90(1, (2, 3))))


def test_a_periodic_field_may_be_rolled_by_whole_strides():
    net = EquivariantUNet(1, "1 vector", "rotation", padding="circular", **NARROW).double().eval()
    x = torch.rand(1, 1, 12, 16, dtype=torch.float64)
    torch.testing.assert_close(net(x.roll((4, 6), (2, 3))), net(x).roll((4, 6), (2, 3)))


@pytest.mark.parametrize("resample", [True, False])
def test_with_supnorm_contrast_matters_only_with_amplitude(resample):
    def change(amplitude):
        net = EquivariantUNet(resample=resample, norm="sup", amplitude=amplitude, **NARROW).eval()
        faint, strong = (net(gain * smooth_image(1)) for gain in (0.25, 1))
        return (faint - strong).norm() / (strong - strong.mean()).norm()

    assert change(None) < 1e-3
    assert change(1.0) > 0.1


def test_beyond_the_frame_the_output_is_one_value(digits):
    out = EquivariantUNet(1, 2, **NARROW).eval()(torch.nn.functional.pad(digits[:4], [40] * 4))
    assert (out[:, :, :10] == out[:, :, :1, :1]).all()


def test_a_uniform_flow_reaches_the_output():
    net = EquivariantUNet("1 vector", "1 vector", "rotation", **NARROW).eval()
    flow = torch.tensor([3.0, 0])[None, :, None, None].expand(1, 2, 8, 8)
    assert not torch.allclose(net(2 * flow), net(flow))


def test_its_config_rebuilds_it_and_every_weight_learns():
    net = EquivariantUNet("2 scalar + 1 vector", "1 vector", amplitude=2.0, **NARROW)
    x = torch.rand(2, 4, 20, 31)
    net(x).square().sum().backward()
    assert all(weight.grad.isfinite().all() for weight in net.parameters())
    twin = EquivariantUNet(**json.loads(json.dumps(net.config))).eval()
    twin.load_state_dict(net.state_dict())
    assert torch.equal(twin(x), net.eval()(x))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"in_type": "1 vector", "resample": True}, "holds none"),
        ({"padding": "circular", "resample": True}, "periodic"),
        ({"widths": ()}, "widths"),
        ({"depth": 10**6}, "limit"),
    ],
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        EquivariantUNet(**options)


def test_the_example_segments_warped_digits_better_than_a_plain_unet(tmp_path):
    right = runpy.run_path(str(EXAMPLE))["main"](steps=200, picture=tmp_path / "masks.png")
    assert right["equivariant"][1] > 1.5 * right["plain U-Net"][1]
    assert (tmp_path / "masks.png").exists()

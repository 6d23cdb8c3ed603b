import json

import pytest
import torch
from torch.nn.functional import pad

import affinet as an
from affinet.data.protocols import WIDE, warp_digits
from affinet.models import InvariantNet
from affinet.testing import smooth_image, warp_matrix

NARROW = {"widths": (8, 12), "depths": (1, 2)}


def warp_in(group):
    zoom = 1.25 if group.scales else 1
    warp = warp_matrix(35 * group.rotates, zoom, 0.4 * group.shears)
    return warp * torch.tensor([1, -1]) if group.reflections else warp


def change(net, warp):
    """Under the warp, as a share of the difference between two images."""
    first, moved, other = (
        net.eval()(smooth_image(1, m, seed=seed)) for m, seed in ((None, 0), (warp, 0), (None, 1))
    )
    return (moved - first).norm() / (other - first).norm()


@pytest.mark.parametrize("group", an.GROUPS, ids=str)
def test_it_ignores_its_groups_warps(group):
    assert change(InvariantNet(group=group, **NARROW), warp_in(group)) < 0.1


@pytest.mark.parametrize(
    ("group", "warp"),
    [
        ("similarity", warp_matrix(shear=0.8)),
        ("rotation", warp_matrix(scale=1.4)),
        ("equiaffine", warp_matrix(scale=1.4)),
        ("scale", warp_matrix(angle=90)),
    ],
)
def test_it_sees_warps_outside_its_group(group, warp):
    assert change(InvariantNet(group=group, **NARROW), warp) > 0.1


def test_without_any_turn_it_ignores_a_stretch_and_sees_a_half_turn():
    net = InvariantNet(any_turn=False, **NARROW)
    assert change(net, 1.2 * torch.eye(2)) < 0.1 < change(net, warp_matrix(180))
    stretched = torch.tensor([[1.25, 0], [0, 0.85]])
    assert change(net, stretched) < change(InvariantNet(group="scale", **NARROW), stretched) / 2


def test_the_layers_and_not_only_the_frame_are_equivariant():
    def turn_of_the_view(convolutions):
        net = InvariantNet(convolutions=convolutions, **NARROW).eval()
        view = net.view(smooth_image(1))
        upright, turned = (
            net.members[0].trunk(x).mean((2, 3)) for x in (view, view.rot90(1, (2, 3)))
        )
        return (turned - upright).norm() / upright.norm()

    assert turn_of_the_view(False) < 1e-5
    assert turn_of_the_view(True) > 1e-3


def test_place_size_contrast_and_polarity_do_not_matter(digits):
    net, x = InvariantNet(**NARROW).eval(), digits[:8]
    for same in (pad(x, [3, 20, 11, 0]), 0.9 - 0.5 * x, (255 * x).round().byte()):
        torch.testing.assert_close(net(same), net(x), atol=1e-4, rtol=0)


def test_trained_on_upright_digits_it_reads_warped_ones(digits, digit_labels):
    net = InvariantNet(widths=(16, 24), depths=(1, 2), side=16)
    optimiser = torch.optim.Adam(net.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 0.02, total_steps=150)
    for batch in torch.randint(400, (150, 24)):
        optimiser.zero_grad()
        torch.nn.functional.cross_entropy(net(digits[batch]), digit_labels[batch]).backward()
        optimiser.step()
        schedule.step()
    warped, _ = warp_digits(255 * digits[400:], WIDE)
    assert (net.eval()(warped).argmax(1) == digit_labels[400:]).float().mean() > 0.5


def test_the_shipped_one_reads_widely_warped_digits_of_either_polarity(digit_labels, digits):
    warped, _ = warp_digits(255 * digits[:200], WIDE)
    for images in (warped, 1 - warped):
        right = an.load("digits-invariant")(images).argmax(1) == digit_labels[:200]
        assert right.float().mean() > 0.94


def test_blank_images_stay_finite_and_a_broken_one_spoils_only_itself(digits):
    x = digits[:4].clone()
    x[0], x[1], x[2, 0, 5, 5] = 0, 1, torch.nan
    logits = InvariantNet(**NARROW).eval()(x)
    assert logits.isfinite().all(1).tolist() == [True, True, False, True]


def test_its_config_rebuilds_it():
    net = InvariantNet(3, 4, "similarity", reflections=True, sigma=1.0, **NARROW).eval()
    twin = InvariantNet(**json.loads(json.dumps(net.config))).eval()
    twin.load_state_dict(net.state_dict())
    x = torch.rand(2, 3, 20, 31)
    assert torch.equal(twin(x), net(x))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"widths": (8,)}, "depths must list 1"),
        ({"side": 10**6}, "side"),
        ({"any_turn": False, "reflections": True}, "excludes reflections"),
        ({"spread": 0}, "spread"),
        ({"members": 0}, "members"),
        ({"members": 10**6}, "members"),
        ({"group": an.Group.from_generators([[[1, 0], [0, 0]]])}, "generators"),
    ],
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        InvariantNet(**options)


def test_members_average_their_logits(digits):
    singles = [InvariantNet(**NARROW).eval() for _ in range(2)]
    pair = InvariantNet(members=2, **NARROW).eval()
    for member, single in zip(pair.members, singles, strict=True):
        member.load_state_dict(single.members[0].state_dict())
    first, second = (single(digits[:4]) for single in singles)
    assert not torch.allclose(first, second)
    torch.testing.assert_close(pair(digits[:4]), (first + second) / 2)

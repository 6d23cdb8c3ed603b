import pytest
import torch

import affinet as an
from affinet.canonical import CentreCrop, DetPooling
from affinet.data.sample import sample_digits
from affinet.models import PoseResNet
from affinet.testing import equivariance_error, warp_matrix


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def canonicalizer(group, **options):
    network = PoseResNet(1, group, **options)
    return an.Canonicalizer(network, CentreCrop(28, 1), DetPooling(), group=group)


@pytest.mark.parametrize("group", ["affine", "similarity"])
def test_an_untrained_resnet_32_gives_one_pose_for_a_digit_and_its_quarter_turn(group):
    # Thirty-two untrained layers blow rounding errors up, so this needs float64.
    digits = sample_digits()[0][:2].double() / 255
    canon = canonicalizer(group).double().eval()
    with torch.no_grad():
        upright, turned = canon(digits), canon(digits.rot90(1, (2, 3)))
    assert upright.valid.all()
    pose, turned_pose = (view.transform.matrix[:, :2, :2] for view in (upright, turned))
    identity = torch.eye(2).double().expand(2, 2, 2)
    left = turned_pose @ warp_matrix(angle=-90) @ pose.inverse()
    torch.testing.assert_close(left, identity, atol=1e-4, rtol=0)
    assert ((turned.angle - upright.angle) % 360).tolist() == pytest.approx([90] * 2, abs=1e-2)


def test_the_rows_of_a_vote_are_covectors_and_its_columns_are_not():
    net = PoseResNet(4, "similarity", depth=8, width=4, activation="silu")

    def error(arrange):
        def votes(x):
            return arrange(net.eval()(x).poses).flatten(2).mT.unflatten(2, (9, 9))

        turn = warp_matrix(angle=90)
        return equivariance_error(votes, turn, out_type="2 covector", fineness=0.25)

    assert error(lambda poses: poses) < 0.01
    assert error(lambda poses: poses.mT) > 0.5


@pytest.mark.parametrize("group", ["affine", "similarity", "scale"])
def test_gradients_reach_every_weight_and_the_checkpoint_loads(group, tmp_path):
    canon, digits = canonicalizer(group, depth=8, width=8), sample_digits()[0][:4]
    canon(digits).transform.matrix.square().sum().backward()
    assert all(weight.grad.isfinite().all() for weight in canon.parameters())
    assert canon.network.conv1.first.weight.grad.any()
    canon.save(tmp_path / "pose.safetensors")
    assert torch.equal(
        an.load(tmp_path / "pose.safetensors")(digits).image, canon.eval()(digits).image
    )

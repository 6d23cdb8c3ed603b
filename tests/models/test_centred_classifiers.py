import pytest
import torch

from affinet.geometry.matrices import rotation
from affinet.models import CompactCNN, PolarCNN


def blobs(degrees):
    """Drawn exactly, turned clockwise."""
    centres = torch.tensor([[9.0, 2.0], [-4.0, 11.0], [1.0, -6.0]])
    centres = centres @ rotation(torch.tensor(float(degrees)).deg2rad()).T
    ys, xs = torch.meshgrid(*[(torch.arange(192) - 95.5) / 3] * 2, indexing="ij")
    return sum(torch.exp(-((xs - x) ** 2 + (ys - y) ** 2) / 30) for x, y in centres)[None, None]


def test_an_oblique_turn_shifts_the_polar_readings():
    net = PolarCNN().train()
    upright, turned = net.turns(torch.cat([blobs(0), blobs(60)]))
    spread = (upright - upright.mean(0)).norm()
    assert (turned - upright.roll(2, 0)).norm() < 0.03 * spread
    assert (turned - upright).norm() > 0.5 * spread


def test_the_polar_output_is_the_first_turn_or_the_sum_of_all(digits):
    net, images = PolarCNN().eval(), digits[:3]
    torch.testing.assert_close(net(images), net.turns(images)[:, 0])
    net.invariant = True
    torch.testing.assert_close(net(images.rot90(1, (2, 3))), net(images))


@pytest.mark.parametrize("side", [8, 15, 28, 36])
def test_a_compact_cnn_takes_the_side_it_was_built_for(side):
    net = CompactCNN(3, 7, side=side, widths=(4, 4, 4, 8))
    assert net(torch.rand(2, 3, side, side)).shape == (2, 7)
    with pytest.raises(ValueError, match=f"{side} x {side}"):
        net(torch.rand(2, 3, side + 1, side))

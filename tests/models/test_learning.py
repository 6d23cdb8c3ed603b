import runpy
from functools import partial
from pathlib import Path

import pytest
import torch

from affinet import models
from affinet.canonical import DetPooling
from affinet.data.sample import sample_digits

learn = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "learning.py"))["learn"]

# The scale group hides least from a network, so it learns in the fewest steps.
NARROW = {
    "pdes": partial(models.InvarPDEsNet, group="scale", steps=[1, 1], width=8, hidden=8, stride=2),
    "cnn": partial(models.InvarCNN, group="scale", widths=[8, 16], grid=1),
    "resnet": partial(models.ResNet, group="scale", depth=8, width=8),
    "0110": partial(models.EquivarCNN, group="scale", types="0110", widths=[8, 8, 32]),
}


@pytest.mark.parametrize("name", NARROW)
def test_a_narrow_network_learns_the_sample_digits(name):
    score, chance = learn(NARROW[name], steps=150)
    # Over 150 held-out digits, that is eight standard deviations of guessing.
    assert score > chance + 0.2


def test_the_alignment_loss_teaches_poses_through_det_pooling():
    torch.manual_seed(0)
    net, pooling = models.PoseResNet(group="similarity", depth=8, width=8), DetPooling()
    digits = torch.nn.functional.avg_pool2d(sample_digits()[0][:4] / 255, 2)
    optimizer = torch.optim.Adam(net.parameters(), 2e-3)
    for _ in range(25):
        loss = (pooling(net(digits))[0].pose - torch.eye(2)).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    # Shrinking every vote to 0 would give 0.5.
    assert loss < 0.35

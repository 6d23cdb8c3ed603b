import pytest
import torch

import affinet as an
from affinet import models


@pytest.mark.parametrize(
    "make",
    [
        lambda: models.ResNet(depth=999_998),
        lambda: models.PoseResNet(depth=999_998),
        lambda: models.InvarPDENet(steps=10**6),
        lambda: models.InvarPDEsNet(steps=[4000, 4000]),
        lambda: models.InvarPDEsNet(steps=[1] * 40),
        lambda: models.PoseNet(widths=[4], depths=[10**6]),
        lambda: models.InvarCNN(widths=[2] * 10**5),
        lambda: models.EquivarCNN(types="0" * 10**5, widths=[2] * (10**5 - 1)),
        lambda: models.PlainCNN(widths=[2] * 10**5),
        lambda: models.ResNet(group=None, width=10**6),
        lambda: an.InvarLayer(10**6, 10**6),
        lambda: an.InvarLayer(1, 1, hidden=10**9),
        lambda: an.EquivarLayer("1000000000 vector", 1),
        lambda: an.nn.PDEStep(10**9),
    ],
)
def test_an_absurd_size_is_refused_before_any_weight_is_made(make, monkeypatch):
    monkeypatch.setattr(torch.nn.Parameter, "__new__", lambda *_: pytest.fail("made a weight"))
    with pytest.raises(ValueError, match=r"past the limit of (4,096|65,536 channels)"):
        make()


def test_the_deepest_published_resnet_and_a_wide_layer_are_built():
    assert len(models.ResNet(group=None, depth=1202, width=1).layer3) == 200
    assert an.InvarLayer(16_384, 2).first.in_channels == 6 * 16_384 - 3

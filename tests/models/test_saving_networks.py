import pytest
import torch

import affinet as an
from affinet import models

SMALL = {
    "CompactCNN": {},
    "EquivarCNN": {"widths": (2, 2, 2)},
    "EquivariantUNet": {"group": "similarity", "widths": (2, 3), "depth": 1},
    "InvarCNN": {"widths": (2, 2), "norm": "local"},
    "InvarPDENet": {"steps": 1},
    "InvarPDEsNet": {"steps": [1], "norm": "local"},
    "InvariantNet": {"reflections": True},
    "LocalResNet": {"in_channels": 1, "group": "affine", "widths": (2, 3), "depths": (1, 1)},
    "PlainCNN": {},
    "PolarCNN": {},
    "PoseNet": {},
    "PoseResNet": {"depth": 8},
    "ResNet": {"depth": 8, "norm": "local"},
}
NETWORKS = [name for name in models.__all__ if issubclass(getattr(models, name), torch.nn.Module)]


@pytest.mark.parametrize("name", NETWORKS)
def test_every_network_is_saved_and_opened(name, digits, tmp_path):
    network = getattr(models, name)(**SMALL[name])
    network(digits[:4])  # Batch norm's statistics must be saved too.
    network.eval().save(tmp_path / "network.affinet")
    opened = an.load(tmp_path / "network.affinet")
    assert type(opened) is type(network)
    torch.testing.assert_close(opened(digits[4:6]), network(digits[4:6]), rtol=0, atol=0)

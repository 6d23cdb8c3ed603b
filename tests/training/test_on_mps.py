"""Apple's GPU is only simulated here; see ``simulated_devices``."""

from functools import cache

import pytest
import torch
from part_frames import BRACKET, drawn, pose
from quick_fits import KINDS, fit_two_steps
from simulated_devices import FakeMPS
from torch.nn.functional import grid_sample
from torch.torch_version import TorchVersion

from affinet.geometry.devices import sample_border
from affinet.training import loop
from affinet.training.workers import choose_device

pytestmark = pytest.mark.filterwarnings("ignore:This model")


@pytest.fixture(autouse=True)
def _on_a_mac(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(
        torch.backends.mps, "is_available", cache(lambda: True)
    )  # Dynamo unwraps it.
    monkeypatch.setattr(torch.mps, "get_rng_state", lambda *_: None)
    monkeypatch.setattr(torch.mps, "set_rng_state", lambda *_: None)


@pytest.mark.parametrize(
    ("version", "processes", "chosen"),
    [("2.13.0", "1", "mps"), ("2.11.0", "1", "cpu"), ("2.13.0", "2", "cpu")],
)
def test_training_chooses_mps_where_it_can_run(monkeypatch, version, processes, chosen):
    monkeypatch.setattr(torch, "__version__", TorchVersion(version))
    monkeypatch.setenv("WORLD_SIZE", processes)
    assert choose_device(None) == torch.device(chosen)


def test_asking_for_a_missing_mps_is_explained(monkeypatch):
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    assert choose_device(None).type == "cpu"
    with pytest.raises(ValueError, match="no Apple GPU"):
        choose_device("mps")


@pytest.mark.parametrize(
    "refused",
    [
        lambda x: x.double(),
        lambda x: x + torch.ones(2),
        lambda x: grid_sample(x, x, "bilinear", "border", False),
    ],
)
def test_the_simulation_refuses_what_mps_does(refused):
    with FakeMPS(), pytest.raises((TypeError, RuntimeError), match="MPS"):
        refused(torch.zeros(1, 2, 2, 2).to("mps"))


@pytest.mark.parametrize("mode", ["bilinear", "bicubic", "nearest"])
@pytest.mark.parametrize("size", [(5, 8), (1, 3)])
def test_border_sampling_gives_the_same_pixels(mode, size):
    images, grid = torch.rand(2, 3, *size), 6 * torch.rand(2, 20, 20, 2) - 3
    with FakeMPS():
        got = sample_border(images.to("mps"), grid.to("mps"), mode).cpu()
    torch.testing.assert_close(got, grid_sample(images, grid, mode, "border", False))


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_model_trains_and_runs(kind, digits, tmp_path, monkeypatch):
    take_step, devices = loop.take_step, set()

    def watched(*arguments):
        devices.add((loss := take_step(*arguments)).device.type)
        return loss

    monkeypatch.setattr(loop, "take_step", watched)
    images = drawn((BRACKET, pose(30)))[None]
    with FakeMPS():
        canon = fit_two_steps(kind, digits, tmp_path, device="mps")
        # A head on a backbone is so small that it is trained on the CPU.
        assert devices == {"cpu" if kind == "photos" else "mps"}
        assert all(weight.is_cpu for weight in canon.parameters())
        assert canon.to("mps")(images.to("mps")).image.is_mps

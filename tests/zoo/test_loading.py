import huggingface_hub
import pytest
import torch

import affinet as an
from affinet.canonical import CentreCrop, DetPooling
from affinet.models import PoseNet
from affinet.zoo.loading import WEIGHTS, shipped_names


class OwnNetwork(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = PoseNet(1, widths=[4], depths=[1])

    def forward(self, images):
        return self.inner(images)


@pytest.mark.parametrize("name", shipped_names())
def test_shipped_models_are_small_carded_and_in_eval_mode(name):
    model = an.load(name)
    assert not any(module.training for module in model.modules())
    assert (WEIGHTS / f"{name}.safetensors").stat().st_size < 3e6
    assert model.card["command"] in (WEIGHTS / f"{name}.md").read_text()


def test_a_saved_canonicalizer_keeps_its_settings_and_results(tmp_path, digits):
    canon = an.Canonicalizer(
        PoseNet(3, widths=[4, 6], depths=[1, 1], centres=True, reflections=True),
        CentreCrop(12, window=0.8),
        DetPooling(),
        group="similarity",
        reflections=True,
        size=(20, 30),
        limits=an.Limits(angle=170, zoom=100),
        min_confidence=0.01,
    ).eval()
    canon.save(tmp_path / "mine.safetensors")
    opened = an.load(tmp_path / "mine.safetensors")
    for setting in ("group", "size", "ranges", "limits", "min_confidence"):
        assert getattr(opened, setting) == getattr(canon, setting)
    assert torch.equal(opened(digits[:4]).image, canon(digits[:4]).image)


def test_a_network_of_ones_own_is_passed_back_in(tmp_path, digits):
    canon = an.Canonicalizer(OwnNetwork(), CentreCrop(12, 1)).eval()
    canon.save(tmp_path / "own.safetensors")
    with pytest.raises(ValueError, match=r"network=OwnNetwork\("):
        an.load(tmp_path / "own.safetensors")
    opened = an.load(tmp_path / "own.safetensors", network=OwnNetwork())
    assert torch.equal(opened(digits[:4]).image, canon(digits[:4]).image)


def test_loading_draws_no_random_numbers():
    before = torch.get_rng_state()
    an.load("digits")
    assert torch.equal(torch.get_rng_state(), before)


@pytest.fixture
def requests(monkeypatch):
    asked = []

    def download(repository, name):
        asked.append((repository, name))
        return WEIGHTS / "digits.safetensors"

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    return asked


def test_a_repository_id_is_fetched_from_the_hub(requests):
    assert isinstance(an.load("owner/digits-v2"), an.Canonicalizer)
    assert requests == [("owner/digits-v2", "model.safetensors")]


@pytest.mark.parametrize("name", ["digit", "models/mine.safetensors", "a/b/c"])
def test_a_mistyped_name_lists_the_shipped_ones_and_stays_offline(name, requests):
    with pytest.raises(FileNotFoundError, match="digits, digits-classifier"):
        an.load(name)
    assert requests == []

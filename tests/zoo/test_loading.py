import subprocess
import sys

import huggingface_hub
import numpy as np
import pytest
import torch
from photo_scenes import shipped_photos
from safetensors.torch import load_file
from saved_files import write_version_1

import affinet as an
from affinet.canonical import CentreCrop, DetPooling, Judge
from affinet.models import PlainCNN, PoseNet, ResNet
from affinet.store.architecture import save_model
from affinet.store.checkpoint import read_checkpoint
from affinet.zoo.loading import WEIGHTS, shipped_names


class OwnNetwork(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = PoseNet(1, widths=[4], depths=[1])

    def forward(self, images):
        return self.inner(images)


@pytest.mark.parametrize("name", shipped_names())
def test_shipped_models_are_small_carded_and_in_eval_mode(name):
    model = shipped_photos() if name == "photos" else an.load(name)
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


class OwnFamily(an.BaseCanonicalizer):
    def __init__(self, width=2, window=5, forgotten=None):
        super().__init__()
        self.width, self.window, self.head = width, window, torch.nn.Linear(width, 1)
        if forgotten is None:
            self.forgotten = None

    def propose(self, images, count):
        raise NotImplementedError


def test_a_family_of_ones_own_is_rebuilt_from_its_class_and_the_files_arguments(tmp_path):
    canon = OwnFamily(width=7, window=9)
    canon.min_confidence, canon.limits = 0.9, an.Limits(angle=30)
    canon.save(tmp_path / "own")
    with pytest.raises(an.CheckpointError, match=r"load\(path, model=OwnFamily\)"):
        an.load(tmp_path / "own")
    opened = an.load(tmp_path / "own", model=OwnFamily)
    assert opened.config == canon.config
    assert torch.equal(opened.head.weight, canon.head.weight)


def test_an_argument_that_was_not_saved_never_falls_back_on_its_default(tmp_path):
    OwnFamily(forgotten=3).save(tmp_path / "own")
    with pytest.raises(an.CheckpointError, match="no attribute named forgotten"):
        an.load(tmp_path / "own", model=OwnFamily)
    assert an.load(tmp_path / "own", model=OwnFamily, forgotten=3).width == 2


def test_loading_text_imports_no_other_family():
    program = "import sys, affinet; affinet.load('text'); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert "affinet.pages" in modules
    assert not {"affinet.objects", "affinet.photos", "affinet.parts"} & set(modules)


class OwnReader(PlainCNN):
    def __init__(self):
        super().__init__(widths=[4])


@pytest.mark.parametrize(
    ("network", "reader", "parts"),
    [
        (OwnNetwork, PlainCNN, lambda: {"network": OwnNetwork()}),
        (PoseNet, OwnReader, lambda: {"judge_network": OwnReader()}),
        (PoseNet, OwnReader, lambda: {"judge": Judge(OwnReader())}),
        (OwnNetwork, OwnReader, lambda: {"network": OwnNetwork(), "judge_network": OwnReader()}),
    ],
)
def test_the_pose_network_and_the_judges_are_passed_apart(network, reader, parts, tmp_path, digits):
    canon = an.Canonicalizer(network(), CentreCrop(12, 1), judge=Judge(reader())).eval()
    canon.save(tmp_path / "own")
    with pytest.raises(an.CheckpointError, match=r" (network=OwnNetwork|judge_network=OwnReader)"):
        an.load(tmp_path / "own")
    opened = an.load(tmp_path / "own", **parts())
    assert torch.equal(opened(digits[:4]).confidence, canon(digits[:4]).confidence)


def test_a_part_of_a_part_is_found_by_its_own_name(tmp_path):
    judge = Judge(ResNet(group=None, depth=8, width=2, activation=torch.nn.Mish()))
    an.Canonicalizer(PoseNet(), CentreCrop(12, 1), judge=judge).save(tmp_path / "own")
    opened = an.load(tmp_path / "own", activation=torch.nn.Mish())
    assert isinstance(opened.judge.network.activation, torch.nn.Mish)


def test_a_misspelt_or_unfitting_part_is_named():
    with pytest.raises(TypeError, match="no part named 'netwrk'; it has network, centring"):
        an.load("digits", netwrk=OwnNetwork())
    with pytest.raises(an.CheckpointError, match="does not fit network="):
        an.load("digits", network=OwnNetwork())


def test_settings_that_numpy_computed_are_saved_as_numbers(tmp_path):
    centring = CentreCrop(np.int64(12), 1)
    an.Canonicalizer(PoseNet(), centring, min_confidence=np.float32(0.5)).save(tmp_path / "mine")
    opened = an.load(tmp_path / "mine")
    assert (opened.centring.side, opened.min_confidence) == (12, 0.5)


@pytest.mark.parametrize("value", [torch.nan, -torch.inf])
@pytest.mark.parametrize("name", ["judge.classifier.bias", "network.stages.0.0.norm.running_var"])
def test_weights_that_are_not_finite_are_blamed_in_old_files_too(name, value, tmp_path):
    tensors, header = read_checkpoint(WEIGHTS / "text.safetensors")
    tensors[name][0] = value
    write_version_1(tmp_path / "old", tensors, header)
    with pytest.raises(an.CheckpointError, match=f"weights hold NaN or infinity, in {name}:"):
        an.load(tmp_path / "old")


def test_saving_diverged_weights_loses_neither_them_nor_the_last_good_ones(tmp_path):
    canon, path = an.load("text"), tmp_path / "mine.safetensors"
    canon.save(path)
    good = path.read_bytes()
    canon.judge.classifier.bias.data[0] = torch.nan
    with pytest.raises(an.CheckpointError, match=r"not saved.*judge\.classifier\.bias") as caught:
        canon.save(path)
    (aside,) = set(tmp_path.iterdir()) - {path}
    assert str(aside) in str(caught.value)
    assert path.read_bytes() == good
    torch.testing.assert_close(load_file(aside), canon.state_dict(), equal_nan=True)


def test_an_infinite_mask_is_no_diverged_weight(tmp_path):
    saved, fresh = OwnNetwork(), OwnNetwork()
    saved.register_buffer("mask", torch.tensor([0, -torch.inf]))
    fresh.register_buffer("mask", torch.zeros(2))
    save_model(saved, tmp_path / "own")
    assert an.load(tmp_path / "own", model=fresh).mask[1] == -torch.inf


def test_loading_draws_no_random_numbers():
    before = torch.get_rng_state()
    an.load("digits")
    assert torch.equal(torch.get_rng_state(), before)


@pytest.fixture
def requests(monkeypatch):
    asked = []

    def download(repository, name, revision):
        asked.append((repository, name, revision))
        if revision == "gone":
            raise LookupError
        return WEIGHTS / "digits.safetensors"

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    return asked


def test_a_repository_id_is_fetched_from_the_hub(requests):
    assert isinstance(an.load("owner/digits-v2"), an.Canonicalizer)
    assert requests == [("owner/digits-v2", "model.safetensors", None)]


@pytest.mark.parametrize("revision", ["0a1b2c3", "v1.0", "refs/pr/2"])
def test_a_repository_is_pinned_to_a_revision(revision, requests):
    an.load("owner/digits", revision=revision)
    an.load(f"owner/digits@{revision}")
    assert requests == [("owner/digits", "model.safetensors", revision)] * 2


@pytest.mark.parametrize(
    ("source", "revision", "cause"),
    [
        ("digits", "v1", "is local"),
        ("owner/digits@v1", "v2", "names a revision"),
        ("owner/digits@", None, "is empty"),
        ("owner/digits", "gone", "at revision gone"),
    ],
)
def test_a_pin_is_never_dropped(source, revision, cause, requests):
    with pytest.raises((ValueError, FileNotFoundError), match=cause):
        an.load(source, revision=revision)


@pytest.mark.parametrize(
    "name", ["digit", "models/mine.safetensors", "a/b/c", "models/mine@2.safetensors"]
)
def test_a_mistyped_name_lists_the_shipped_ones_and_stays_offline(name, requests):
    with pytest.raises(FileNotFoundError, match="digits, digits-classifier"):
        an.load(name)
    assert requests == []


@pytest.mark.parametrize("name", shipped_names())
def test_a_shipped_model_notices_one_changed_byte(name, tmp_path):
    content = bytearray((WEIGHTS / f"{name}.safetensors").read_bytes())
    content[-1000] ^= 1
    (tmp_path / "model").write_bytes(content)
    with pytest.raises(an.CheckpointError, match="damaged"):
        an.load(tmp_path / "model")

"""A model of photos never runs with another normalisation than it was trained with."""

import json
import shutil

import huggingface_hub
import pytest
import torch
from photo_scenes import TINY_BACKBONE, shipped_photos

import affinet as an
from affinet.canonical import Backbone, PhotoCanonicalizer, TurnHead

PROCESSOR = "preprocessor_config.json"
HALVES = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}


def backbone_in(folder, settings=None):
    shutil.copytree(TINY_BACKBONE, folder)
    if settings is not None:
        (folder / PROCESSOR).write_text(json.dumps(settings))
    return folder


def saved(backbone, path):
    PhotoCanonicalizer(backbone, TurnHead(64)).save(path)
    return path


def as_released(name, revision):
    return Backbone(name, revision, Backbone.named(TINY_BACKBONE).sha256, 80)


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """Makes a repository whose preprocessor's settings cannot be had, and returns its name."""

    def make(error):
        folder = backbone_in(tmp_path / "commit")

        def download(_, file, revision):
            if file == PROCESSOR:
                raise error("not found")
            return str(folder / file)

        monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
        return f"someone/{tmp_path.name}"

    return make


@pytest.mark.parametrize("settings", [None, HALVES | {"image_std": [0.25] * 3}])
def test_a_missing_or_changed_normalisation_is_refused(settings, tmp_path):
    file = saved(Backbone.named(backbone_in(tmp_path / "own", HALVES)), tmp_path / "model")
    with pytest.raises(ValueError, match=f"{PROCESSOR} is missing or differs"):
        an.load(file, backbone=backbone_in(tmp_path / "copy", settings))


def test_the_same_values_are_accepted_however_they_are_written(tmp_path):
    file = saved(Backbone.named(backbone_in(tmp_path / "own", HALVES)), tmp_path / "model")
    canon = an.load(file, backbone=backbone_in(tmp_path / "copy", {"size": 3} | HALVES))
    assert canon.backbone.open().std.flatten().tolist() == [0.5] * 3


def test_offline_a_file_that_is_not_cached_is_not_taken_for_absent(hub, tmp_path):
    name = hub(huggingface_hub.errors.LocalEntryNotFoundError)
    with pytest.raises(FileNotFoundError, match=f"has no {PROCESSOR}"):
        Backbone.named(name)
    with pytest.raises(FileNotFoundError, match=f"has no {PROCESSOR}"):
        an.load(saved(as_released(name, "commit"), tmp_path / "old"))
    trained = Backbone.named(backbone_in(tmp_path / "own", HALVES))
    trained.name, trained.revision = name, "commit"
    with pytest.raises(ValueError, match="missing or differs"):
        an.load(saved(trained, tmp_path / "new"))


def test_a_repository_that_has_no_such_file_is_a_backbone(hub, tmp_path):
    name = hub(huggingface_hub.errors.EntryNotFoundError)
    old = an.load(saved(as_released(name, "commit"), tmp_path / "old"))
    assert old.backbone.config == Backbone.named(name).config


def test_an_older_model_of_the_hub_needs_the_file_in_a_copy(tmp_path):
    file = saved(as_released("someone/something", "commit"), tmp_path / "old")
    with pytest.raises(FileNotFoundError, match=f"has no {PROCESSOR}"):
        an.load(file, backbone=TINY_BACKBONE)


def test_an_older_model_of_a_folder_names_its_normalisation_until_it_is_saved_again(tmp_path):
    folder = backbone_in(tmp_path / "own", HALVES)
    with pytest.warns(UserWarning, match=r"the mean 0\.5, 0\.5, 0\.5"):
        an.load(saved(as_released(str(folder), None), tmp_path / "old")).save(tmp_path / "new")
    an.load(tmp_path / "new")
    with pytest.raises(ValueError, match="missing or differs"):
        an.load(tmp_path / "new", backbone=TINY_BACKBONE)


def test_the_shipped_model_takes_only_its_own_normalisation(tmp_path):
    backbone = shipped_photos().backbone
    torch.testing.assert_close(backbone.open().mean.flatten(), torch.tensor([0.485, 0.456, 0.406]))
    for file in "config.json", "model.safetensors":
        cached = huggingface_hub.hf_hub_download(backbone.name, file, revision=backbone.revision)
        shutil.copy(cached, tmp_path / file)
    (tmp_path / PROCESSOR).write_text(json.dumps(HALVES))
    with pytest.raises(ValueError, match="missing or differs"):
        an.load("photos", backbone=tmp_path)

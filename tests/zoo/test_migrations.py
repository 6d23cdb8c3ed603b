"""What the files of releases need, beyond the samples in test_formats.py."""

import math
import shutil
from pathlib import Path

import pytest
import torch
from saved_files import write_version_1

import affinet as an
from affinet.models import PoseNet, ResNet
from affinet.store.architecture import describe
from affinet.store.checkpoint import read_checkpoint, write_checkpoint
from affinet.training import run
from affinet.training.state import read_state

FORMATS = Path(__file__).parent / "formats"
pytestmark = pytest.mark.filterwarnings("ignore:This model")


def opened_with(tmp_path, name, **options):
    tensors, header = read_checkpoint(FORMATS / f"v2-{name}.safetensors")
    header["architecture"]["config"] |= options
    write_version_1(tmp_path / "old", tensors, header)
    return an.load(tmp_path / "old", backbone=FORMATS / "backbone" if name == "photos" else None)


@pytest.mark.parametrize(
    ("name", "option", "value"),
    [
        *[(name, "min_confidence", x) for name in ("crop", "reference") for x in (1.01, 42, -1)],
        *[(name, "min_confidence", 1.01) for name in ("tiled", "photos")],
        *[(name, "tolerance", x) for name in ("tiled", "photos") for x in (-7, 60)],
    ],
)
def test_an_option_out_of_range_has_the_effect_that_it_had(name, option, value, tmp_path, digits):
    canon = opened_with(tmp_path, name, **{option: value})
    migrated, found = getattr(canon, option), canon.estimate(digits[:2])
    assert migrated == {1.01: math.inf, 42: math.inf, -1: 0, -7: 0, 60: 45}[value]
    vars(canon)[option] = value  # As a release held it, with no validation.
    expected = canon.estimate(digits[:2])
    assert torch.equal(found.matrix, expected.matrix)
    assert found.reason == expected.reason


def test_a_negative_confidence_still_overrides_that_for_files(tmp_path):
    assert opened_with(tmp_path, "photos", min_confidence=-1).file_defaults()["min_confidence"] == 0


def resume_released_run(digits, **settings):
    network = PoseNet(1, widths=[12], depths=[2])
    settings |= {"batch_size": 4, "working_size": 8, "network": network, "device": "cpu"}
    return an.fit(digits[:12], steps=2, **settings)


def test_a_state_that_names_no_symmetry_had_none(digits, tmp_path):
    state = shutil.copy(FORMATS / "v2.state", tmp_path)
    with pytest.raises(an.CheckpointError, match="symmetry was 1 and is now 2"):
        resume_released_run(digits, resume=state, symmetry=2)


def test_a_run_in_the_cache_has_the_name_that_the_release_gave_it(tmp_path, monkeypatch):
    monkeypatch.setattr(run, "cache_folder", lambda: tmp_path)
    canon = an.Canonicalizer(PoseNet(), an.canonical.Whitening())
    assert run._cached_state([{}, describe(canon)]).name == "fit-b2bc261be122de95.state"


def test_a_state_with_the_papers_details_asks_for_published(tmp_path):
    old, new = ({"model": describe(ResNet(depth=8, width=2, published=x))} for x in (True, None))
    write_checkpoint(tmp_path / "state", {}, {"kind": "training", "settings": old})
    with pytest.raises(an.CheckpointError, match=r"padding was zeros.*published=True"):
        read_state(tmp_path / "state", new)
    with pytest.raises(an.CheckpointError, match=r"None\. Use the same data"):
        read_state(tmp_path / "state", {"model": old["model"] | {"class": None}})


def test_a_photo_run_is_not_resumed_with_another_normalisation(digits, tmp_path):
    def fit(backbone):
        an.fit(digits[:4], backbone=backbone, steps=2, resume=tmp_path / "state", quiet=True)

    fit(FORMATS / "backbone")
    other = shutil.copytree(FORMATS / "backbone", tmp_path / "other")
    (other / "preprocessor_config.json").write_text('{"image_mean": [0.5, 0.5, 0.5]}')
    with pytest.raises(an.CheckpointError, match="normalisation was"):
        fit(other)

"""Files that earlier releases saved must open whole. They are never made anew."""

import json
import shutil
from pathlib import Path

import pytest
import torch

import affinet as an
from affinet.canonical import LineAlignment
from affinet.models import PoseNet
from affinet.store.checkpoint import FORMAT_VERSION, read_checkpoint

FORMATS = Path(__file__).parent / "formats"
pytestmark = pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))


@pytest.mark.parametrize("name", ["whitening", "crop"])
def test_a_saved_model_gives_the_poses_it_gave(version, name, digits):
    canon = an.load(FORMATS / f"v{version}-{name}.safetensors")
    expected = json.loads((FORMATS / f"v{version}-matrices.json").read_text())[name]
    found = canon(digits[:2]).transform.matrix
    torch.testing.assert_close(found, torch.tensor(expected), atol=1e-4, rtol=1e-3)


def test_a_saved_run_resumes_with_its_weights_and_moments(version, digits, tmp_path):
    state = shutil.copy(FORMATS / f"v{version}.state", tmp_path)
    saved, _ = read_checkpoint(state)

    def fit(steps):
        network = PoseNet(1, widths=[12], depths=[2])
        settings = {"batch_size": 4, "working_size": 8, "network": network, "device": "cpu"}
        return an.fit(digits[:12], steps=steps, resume=state, **settings)

    fit(steps=2)
    torch.testing.assert_close(read_checkpoint(state)[0], saved, atol=0, rtol=0)
    assert fit(steps=3).card["scores"]["step"] == 3


def test_saved_judges_and_tile_networks_read_as_they_did(version, digits):
    judged, tiled = (an.load(FORMATS / f"v{version}-{n}.safetensors") for n in ("judged", "tiled"))
    images = digits[:2]
    found = {
        "judged": judged.judge.network(images),
        "tiled": tiled.judge(images),
        "tile votes": tiled.network(images).poses.mean(1),
    }
    saved = json.loads((FORMATS / f"v{version}-outputs.json").read_text())
    expected = {name: torch.tensor(values) for name, values in saved.items()}
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-3)
    assert (tiled.shear, tiled.tolerance) == (True, 0.2)
    assert isinstance(tiled.refining, LineAlignment)


def test_a_saved_text_run_resumes_with_its_weights_and_moments(version, tmp_path, monkeypatch):
    # This tiny network has a vote for every pixel, so pooling many tiles would take minutes.
    monkeypatch.setattr("affinet.pages.fit._LEAST_HELD_OUT", 0)
    state = shutil.copy(FORMATS / f"v{version}-text.state", tmp_path)
    saved, _ = read_checkpoint(state)
    start = an.load(FORMATS / f"v{version}-tiled.safetensors")

    def fit(steps):
        settings = {"batch_size": 4, "start": start, "device": "cpu"}
        return an.fit_text(FORMATS / "scans", steps=steps, resume=state, **settings)

    fit(steps=2)
    torch.testing.assert_close(read_checkpoint(state)[0], saved, atol=0, rtol=0)
    assert fit(steps=3).card["scores"]["step"] == 3


def test_calibrations_screens_and_best_weights_are_read_as_saved(version, digits, tmp_path):
    if version == 1:  # It has none of these.
        canon = an.load(FORMATS / "v1-judged.safetensors")
        assert (canon.screen, canon.calibration) == (None, None)
        return
    for name, saved in json.loads((FORMATS / f"v{version}-confidences.json").read_text()).items():
        found = an.load(FORMATS / f"v{version}-{name}.safetensors")(digits[:2]).confidence
        torch.testing.assert_close(found, torch.tensor(saved), atol=1e-4, rtol=1e-2)
    state = shutil.copy(FORMATS / f"v{version}-best.state", tmp_path)
    saved, header = read_checkpoint(state)
    settings = {"batch_size": 4, "working_size": 8, "device": "cpu"}
    an.fit(
        digits[:12], steps=2, resume=state, network=PoseNet(1, widths=[12], depths=[2]), **settings
    )
    assert read_checkpoint(state)[1]["best"] == header["best"]
    torch.testing.assert_close(read_checkpoint(state)[0], saved, atol=0, rtol=0)


def test_a_reference_keeps_its_pixels_and_its_mask(version, digits):
    if version == 1:
        pytest.skip("it had no references")
    canon = an.load(FORMATS / f"v{version}-reference.safetensors")
    assert (canon.symmetry, canon.group.name, canon.size) == (2, "rotation", (56, 56))
    torch.testing.assert_close(canon.reference[::2, ::2], digits[0, 0])
    assert torch.equal(canon.mask > 0, canon.reference > 0.1)
    assert canon(digits[:1]).image.shape == (1, 1, 56, 56)


def test_a_head_for_photos_reads_as_it_did_and_its_run_resumes(version, digits, tmp_path):
    if version == 1:
        pytest.skip("it had no photos")
    with pytest.warns(UserWarning, match="does not record how its input was normalised"):
        canon = an.load(FORMATS / f"v{version}-photos.safetensors", backbone=FORMATS / "backbone")
    found = canon.estimate(digits[:2])
    for name, saved in json.loads((FORMATS / f"v{version}-photos.json").read_text()).items():
        torch.testing.assert_close(getattr(found, name), torch.tensor(saved), atol=1e-2, rtol=0)
    state = shutil.copy(FORMATS / f"v{version}-photos.state", tmp_path)
    saved, _ = read_checkpoint(state)
    an.fit(digits[:12], backbone=FORMATS / "backbone", steps=5, resume=state, quiet=True)
    grown, _ = read_checkpoint(state)
    torch.testing.assert_close({name: x[:4] for name, x in grown.items()}, saved, atol=0, rtol=0)
    assert len(grown["angles"]) == 5

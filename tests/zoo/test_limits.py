"""A header cannot make loading slow, or leave a fault for later."""

import math
from pathlib import Path

import pytest
import torch
from saved_files import write_version_1

import affinet as an
from affinet import models
from affinet.canonical import CentreCrop, DetPooling, Judge, TiledCanonicalizer, Tiling, Whitening
from affinet.store.architecture import describe, save_model
from affinet.store.checkpoint import read_checkpoint
from affinet.zoo.registry import _places

FORMATS = Path(__file__).parent / "formats"
NETWORKS = {
    "CompactCNN": lambda: models.CompactCNN(widths=[2] * 4),
    "EquivarCNN": lambda: models.EquivarCNN(widths=[2] * 3),
    "InvarCNN": lambda: models.InvarCNN(widths=[2], stride=1),
    "InvarPDEsNet": lambda: models.InvarPDEsNet(steps=[1, 1], width=2, hidden=2),
    "ResNet": lambda: models.ResNet(depth=8, width=2),
}


def saved(name):
    if name not in NETWORKS:
        return read_checkpoint(FORMATS / f"v1-{name}.safetensors")
    network = NETWORKS[name]()
    return network.state_dict(), {"kind": "model", "architecture": describe(network)}


def edited(path, name, place, value):
    tensors, header = saved(name)
    part = header["architecture"]
    for key in place[:-1]:
        part = part["config"][key]
    part["config"][place[-1]] = value
    write_version_1(path, tensors, header)
    return path


@pytest.mark.parametrize(
    ("name", "place", "value", "cause"),
    [
        ("judged", "network.depths", [1_000_000], "past the limit of 4,096"),
        ("judged", "network.widths", [6400], "far more weights than the file holds"),
        ("judged", "network.widths", [13], "size mismatch"),
        ("judged", "network.widths", [1] * 5000, "limit of 1,000"),
        ("ResNet", "depth", 3998, "far more weights"),
        ("ResNet", "depth", 6 * 10**30 + 2, "outside the limits"),
        ("InvarPDEsNet", "steps", [2000, 2000], "far more weights"),
        ("judged", "centring.side", 100_000, "centring_side is 100000, outside the limits"),
        ("judged", "centring.side", 1000, "pairs of votes"),
        ("judged", "centring.side", 8.5, "centring_side cannot be 8.5"),
        ("judged", "centring.channels", 3, "gives 4 channels, but its network takes 1"),
        ("judged", "centring.anchor", [], "damaged"),
        ("judged", "centring", describe(DetPooling()), "centring cannot be a DetPooling"),
        ("judged", "min_confidence", "x", "min_confidence cannot be 'x'"),
        ("judged", "min_confidence", math.nan, "min_confidence is nan"),
        ("judged", "size", [100_000, 100_000], "limit of 80,000,000 pixels"),
        ("judged", "judge.modes", 100_000, "judge_modes is 100000"),
        ("judged", "pooling.bandwidth", 0, "pooling_bandwidth is 0"),
        ("judged", "limits", {"class": "Limits"}, "'config' is missing"),
        ("tiled", "centring.tiles", 1_000_000, "centring_tiles is 1000000"),
        ("tiled", "centring.side", 2048, "48 tiles of side 2048"),
        ("tiled", "judge.size", [24, 40_000], "judge_size is"),
        ("tiled", "shear", "false", "shear cannot be 'false'"),
    ],
)
def test_a_bad_setting_is_named(name, place, value, cause, tmp_path):
    with pytest.raises(an.CheckpointError, match=cause):
        an.load(edited(tmp_path / "bad", name, place.split("."), value))


@pytest.mark.parametrize("name", ["crop", "judged", "tiled", *NETWORKS])
def test_any_odd_value_anywhere_is_refused_or_runs(name, tmp_path, digits):
    for place in list(_places(saved(name)[1]["architecture"]))[1:]:
        for value in (999_998, 0, "x", None, [], math.nan):
            try:
                model = an.load(edited(tmp_path / "odd", name, place, value))
            except an.CheckpointError:
                continue
            with torch.no_grad():
                result = model(digits[:1])
            assert getattr(result, "image", result).isfinite().all(), (place, value)


@pytest.mark.parametrize("architecture", [None, [], {}, describe(an.Limits())])
def test_a_header_without_a_model_is_called_damaged(architecture, tmp_path):
    write_version_1(tmp_path / "bad", {}, {"kind": "model", "architecture": architecture})
    with pytest.raises(an.CheckpointError, match="damaged"):
        an.load(tmp_path / "bad")


@pytest.mark.parametrize(
    "make",
    [
        models.InvarPDENet,
        models.PolarCNN,
        lambda: models.PlainCNN(3, 21_843, [4]),
        lambda: models.ResNet(depth=110, width=2).half(),
        lambda: models.ResNet(group=None, depth=50, width=2),
        lambda: models.PoseNet(group=an.Group("rotation"), reflections=1).double(),
        lambda: TiledCanonicalizer(models.PoseNet(), Tiling(64, 1000), tolerance=1),
        lambda: an.Canonicalizer(models.PoseNet(1, None, [4], [1]), Whitening(128), size=8000),
        lambda: an.Canonicalizer(models.PoseResNet(3, depth=8), CentreCrop(1024), DetPooling()),
        lambda: an.Canonicalizer(
            models.PoseNet(3),
            CentreCrop(512),
            judge=Judge(models.PlainCNN(3), modes=36, trust=0),
            limits=an.Limits(zoom=math.inf),
            min_confidence=math.inf,
        ),
    ],
)
def test_large_and_unusual_models_open(make, tmp_path):
    save_model(model := make(), tmp_path / "model")
    assert describe(an.load(tmp_path / "model")) == describe(model)


def test_a_setting_past_a_limit_opens_when_it_is_passed_in(tmp_path):
    path = edited(tmp_path / "large", "crop", ["centring", "side"], 4096)
    assert an.load(path, centring_side=4096).centring.side == 4096

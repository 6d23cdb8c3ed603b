"""`--keep` and `--score`, with real recipes at the smoke budget."""

import json
import re
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from scipy.io import savemat

import affinet as an
from affinet.reproduce.runner import reproduce
from affinet.reproduce.trial import Outcome, Trial

RUN = "types.0110"
WEIGHTS = Path(f"results/smoke/{RUN}-seed0/{RUN}.safetensors")


def files():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


@pytest.fixture
def kept(affinet):
    assert affinet("reproduce", RUN, "--budget", "smoke", "--keep").status == 0


def test_scoring_uses_the_kept_weights_and_changes_no_file(affinet, kept):
    # A bias that always answers one digit cannot come from training again, or from its state.
    model = an.load(WEIGHTS)
    labels = Trial("smoke", 0, Path()).digits("mnist", "test")[1][:8]
    [*model.parameters()][-1].data[labels[0]] = 1e6
    model.save(WEIGHTS)
    shutil.rmtree("runs")
    before = files()
    status, out, _ = affinet("reproduce", "iclr-8", "--score")
    recorded = json.loads(WEIGHTS.parent.with_name(f"{RUN}-seed0.json").read_text())["scores"]
    error = 100 * (labels != labels[0]).double().mean().item()
    assert status == 0
    assert out.startswith(f"{RUN}, smoke budget, seed 0, 8 images: ")
    assert f"gl2 {error:.4g} (recorded {recorded['gl2']:.4g})" in out
    assert files() == before


def test_kept_weights_name_their_command(kept):
    command = an.load(WEIGHTS).card["command"]
    assert command == f"affinet reproduce {RUN} --budget smoke --seeds 0 --keep"


def test_weights_from_the_look_alike_are_scored_on_the_real_affnist(affinet):
    run = "mnist-to-affnist.invarlayer"
    affinet("reproduce", run, "--budget", "smoke", "--keep")
    images = torch.randint(256, (1600, 5), dtype=torch.uint8).numpy()
    for name in ("real/transformed/test.mat", "real/just_centered/training.mat"):
        Path(name).parent.mkdir(parents=True)
        savemat(name, {"affNISTdata": {"image": images, "label_int": range(5)}})
    out = affinet("reproduce", run, "--score", "--affnist", "real").out
    assert re.search(r"5 images: affnist \d+$", out)


def test_a_result_whose_model_is_shipped_is_scored_from_the_package(affinet, kept, monkeypatch):
    expected = affinet("reproduce", RUN, "--score").out
    package = WEIGHTS.parent.rename("package")
    (package / WEIGHTS.name).rename(package / "shipped.safetensors")
    monkeypatch.setattr("affinet.reproduce.kept.WEIGHTS", package)
    shutil.rmtree("runs")
    result = WEIGHTS.parent.with_name(f"{RUN}-seed0.json")
    result.write_text(json.dumps(json.loads(result.read_text()) | {"shipped_as": "shipped"}))
    assert affinet("reproduce", RUN, "--score").out == expected != ""


def test_a_run_of_two_models_keeps_and_scores_both(affinet):
    affinet("reproduce", "scale.canonicalizer", "--budget", "smoke", "--keep")
    kept = {path.stem for path in Path("results/smoke/scale.canonicalizer-seed0").iterdir()}
    assert kept == {"scale.canonicalizer", "plain.mild"}
    out = affinet("reproduce", "scale.canonicalizer", "--score").out
    assert re.findall(r"(\S+) [\d.]+ \(recorded", out) == ["upright", "scale", "scale-true-pose"]


@pytest.mark.parametrize(("decimals", "dtype"), [(2, torch.float16), (7, torch.float32)])
def test_matrices_are_halved_only_if_the_score_stays(tmp_path, decimals, dtype):
    def recipe(trial):
        model = torch.nn.Linear(2, 2)
        if trial.kept.in_place_of_training:
            trial.kept.read("net", model)
        else:
            torch.nn.init.constant_(model.weight, 1 / 3)
            trial.kept.write("net", model)
        return Outcome({"third": round(model.weight[0, 0].item(), decimals)})

    reproduce([RUN], {RUN: recipe}, Trial("cpu", 0, tmp_path), tmp_path, None, keep=True)
    tensors = load_file(tmp_path / f"cpu/{RUN}-seed0/net.safetensors")
    assert (tensors["weight"].dtype, tensors["bias"].dtype) == (dtype, torch.float32)


def test_what_cannot_be_scored_is_named(affinet, kept):
    def refusal(*arguments):
        status, _, err = affinet("reproduce", *arguments, "--score")
        assert status != 0
        return " ".join(err.split())

    assert f"but has those of {RUN} (seed 0)" in refusal("types.0000")
    assert "no kept weights" in refusal(RUN, "--seeds", "1")
    assert "no kept weights" in refusal(RUN, "--budget", "paper")
    assert "cannot go with --keep" in refusal(RUN, "--keep")
    an.models.EquivarCNN(types="0000").save(WEIGHTS)
    assert "holds another network" in refusal(RUN)
    WEIGHTS.unlink()
    assert "is missing" in refusal(RUN)


def test_a_finished_run_says_how_to_keep_its_weights(affinet):
    affinet("reproduce", RUN, "--budget", "smoke")
    assert not WEIGHTS.parent.exists()
    assert "Give a new -o" in affinet("reproduce", RUN, "--budget", "smoke", "--keep").err

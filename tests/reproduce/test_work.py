"""Nothing in the folder of work is replaced unless it is a run's own."""

import threading

import pytest
import torch
from torch import nn

from affinet.data.sample import sample_digits
from affinet.reproduce.classifying import Classify
from affinet.reproduce.trial import Trial, locked
from affinet.store.checkpoint import write_checkpoint
from affinet.training.loop import Recipe


def train(work):
    model = nn.Sequential(nn.Flatten(), nn.Linear(784, 10))
    task = Classify(model, sample_digits(), lambda digits: digits / 255)
    return Trial("smoke", 0, work, quiet=True).train("net", task, Recipe(1))


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.glob("net*")}


def replace_with_a_model(path):
    path.unlink()
    write_checkpoint(path, {"w": torch.ones(1)}, {"kind": "model"})


DAMAGE = {
    "emptied": lambda path: path.write_bytes(b""),
    "cut": lambda path: path.write_bytes(path.read_bytes()[:-3]),
    "notes": lambda path: path.write_bytes(b"12 things to do \xff"),
    "a model": replace_with_a_model,
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("suffix", ["state", "seconds"])
def test_a_damaged_state_or_ledger_is_kept_and_the_advice_works(suffix, damage, tmp_path):
    train(tmp_path)
    path = tmp_path / f"net-smoke-seed0.{suffix}"
    DAMAGE[damage](path)
    before = contents(tmp_path)
    with pytest.raises(ValueError, match=rf"seed0\.{suffix} is cut short, damaged.*Move it away"):
        train(tmp_path)
    assert contents(tmp_path) == before
    path.unlink()
    train(tmp_path)
    assert (tmp_path / "net-smoke-seed0.seconds").read_text().endswith(" done\n")


def test_other_digits_are_not_replaced_by_the_sample(tmp_path):
    trial = Trial("smoke", 0, tmp_path)
    mine = next(trial.folder("mnist").glob("train-images*"))
    assert trial.folder("mnist") == mine.parent
    mine.write_bytes(b"mine")
    with pytest.raises(ValueError, match="is not the packaged sample"):
        trial.folder("mnist")
    assert mine.read_bytes() == b"mine"


def test_a_model_that_another_run_is_training_is_waited_for(tmp_path, monkeypatch):
    waiting = threading.Event()
    monkeypatch.setattr("affinet.reproduce.trial.note", lambda *_: waiting.set())
    second = threading.Thread(target=train, args=[tmp_path])
    with locked(tmp_path / "net-smoke-seed0.state", quiet=True):
        second.start()
        assert waiting.wait(60)
        assert not contents(tmp_path)
    second.join()
    assert len(contents(tmp_path)) == 2

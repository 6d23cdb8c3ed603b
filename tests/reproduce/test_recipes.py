from dataclasses import replace

import pytest
import torch

from affinet.reproduce import cvpr
from affinet.reproduce.published import REAL_AFFNIST
from affinet.reproduce.recipes import RECIPES
from affinet.reproduce.results import read_results
from affinet.reproduce.runner import reproduce
from affinet.reproduce.tables import CELLS, RUNS
from affinet.reproduce.trial import Trial


@pytest.fixture(scope="module")
def work(tmp_path_factory):
    """Shared, as it is in use, so that a model that several runs need is trained once."""
    return tmp_path_factory.mktemp("work")


def test_every_run_has_a_recipe_and_every_recipe_a_place_in_a_table():
    assert RECIPES.keys() == RUNS.keys()


@pytest.mark.parametrize("run", RECIPES)
def test_a_smoke_run_gives_the_scores_that_its_tables_show(run, work, tmp_path):
    reproduce([run], RECIPES, Trial("smoke", 0, work, quiet=True), tmp_path, None)
    (record,) = read_results(tmp_path, "smoke")
    shown = {cell.score for cell in CELLS if cell.run == run} - {REAL_AFFNIST}
    if run == "cost" or run.startswith("leak-free."):
        # A smoke run leaves out the large images, and not every system has a confidence.
        assert shown & record["scores"].keys()
    else:
        assert shown <= record["scores"].keys()
    assert REAL_AFFNIST not in record["scores"]
    assert run == "cost" or all(0 <= score <= 180 for score in record["scores"].values())
    assert record["settings"]["summary"]
    assert record["test_images"] > 0


def test_the_long_resnet_is_the_published_one_on_a_whole_shorter_schedule(tmp_path, monkeypatch):
    seen = {}
    digits = torch.zeros(64, 1, 28, 28, dtype=torch.uint8), torch.zeros(64, dtype=torch.long)
    monkeypatch.setattr(Trial, "digits", lambda *_: digits)
    monkeypatch.setattr(Trial, "train", lambda _, name, *given: seen.update([given[:2]]))
    monkeypatch.setattr(cvpr, "error_of", lambda *_: 0.0)
    for budget in ("long", "paper"):
        RECIPES["mnist-to-affnist.invarlayer"](Trial(budget, 0, tmp_path))
    (short, long), (full, paper) = seen.items()
    assert short.model.config == full.model.config
    assert replace(long, steps=90 * 2, rates=paper.rates) == paper
    assert (long.steps, long.rates[0]) == (20 * 2, 1)
    assert long.rates[-1] < 0.01

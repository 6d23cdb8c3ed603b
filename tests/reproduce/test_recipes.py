import pytest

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

"""The runner and the report, with a stand-in for every recipe."""

import json
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from PIL import Image

from affinet.reproduce.tables import RUNS
from affinet.reproduce.trial import Outcome


@pytest.fixture
def calls(monkeypatch):
    calls = []

    def stand_in(trial):
        calls.append(trial)
        if trial.seed == 13:
            raise KeyboardInterrupt
        error = 1.0 + trial.seed + 50 * (trial.part == "validation")
        scores = {"affnist": error + 20} if trial.affnist else {"look-alike": error, "gl2": error}
        curve = {"step": [1, 2], "loss": [0.5, None], "median_degrees": [90, 9]}
        curve = curve if trial.budget == "long" else {}
        return Outcome(scores, {"summary": "a *net* | <b>"}, 1234, 90.0, 500, curve)

    recipes = SimpleNamespace(RECIPES=dict.fromkeys(RUNS, stand_in))
    monkeypatch.setitem(sys.modules, "affinet.reproduce.recipes", recipes)
    monkeypatch.setenv("AFFINET_COMMIT", "abc123")
    return calls


def row(text, *words):
    (line,) = (line for line in text.splitlines() if all(word in line for word in words))
    return " ".join(line.split())


def test_a_table_is_run_once_and_printed_beside_the_published_one(affinet, calls):
    assert affinet("reproduce", "iclr-4", "gl2.invarlayer").status == 0
    out = affinet("reproduce", "iclr-4", "--seeds", "0-1,2").out
    assert [trial.seed for trial in calls] == [0, 1, 2]
    assert row(out, "InvarLayer", "GL+(2)").endswith("36.71 ± 0.93 2.00 ± 1.00 (3 seeds)")
    assert row(out, "upright").endswith("0.47 ± 0.02 not run")


def test_a_result_says_how_to_repeat_it_and_holds_no_path(affinet, calls, tmp_path):
    affinet("reproduce", "gl2.full", "--seeds", "4", "--mnist", tmp_path, "--affnist", tmp_path)
    text = Path("results/cpu/gl2.full-seed4.json").read_text()
    record = json.loads(text)
    assert calls[0].mnist == tmp_path
    assert tmp_path.name not in text
    assert record["command"] == "affinet reproduce gl2.full --budget cpu --seeds 4 --mnist MNIST"
    assert (record["commit"], record["scores"]["gl2"], record["parameters"]) == ("abc123", 5, 1234)
    assert record["hardware"].keys() == {"cpu", "threads", "gpu", "torch"}


def test_the_paper_budget_has_the_papers_seeds(affinet, calls):
    affinet("reproduce", "rs-mnist.pdes", "gl2.full", "cost", "--budget", "paper")
    runs = [path.name.partition("-seed")[0] for path in Path("results/paper").iterdir()]
    assert [runs.count(run) for run in ("rs-mnist.pdes", "gl2.full", "cost")] == [6, 5, 1]


def test_the_real_affnist_and_its_look_alike_never_mix(affinet, calls):
    out = affinet("reproduce", "affnist.pdes").out
    assert row(out, "affNIST ").endswith("2.87 ± 0.05 not run")
    out = affinet("reproduce", "affnist.pdes", "--affnist", ".").out
    assert row(out, "affNIST ").endswith("21.00 (1 seed)")
    assert row(out, "look-alike").endswith("- 1.00 (1 seed)")


def test_validation_and_test_scores_never_mix(affinet, calls):
    assert "51.00 (1 seed)" in affinet("reproduce", "gl2.full", "--validation").out
    assert " 1.00 (1 seed)" in affinet("reproduce", "gl2.full").out
    Path("results/cpu-validation/gl2.full-seed0.json").replace("results/cpu/gl2.full-seed0.json")
    assert "it holds validation scores" in affinet("reproduce", "gl2.full").err


def test_an_interrupted_command_keeps_what_it_finished(affinet, calls):
    status, _, err = affinet("reproduce", "gl2.full", "--seeds", "12,13")
    assert status == 130
    assert "The same command continues" in err
    assert [path.name for path in Path("results/cpu").iterdir()] == ["gl2.full-seed12.json"]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("iclr-1 ICLR1", "Did you mean iclr-1"),
        ("gl2.ful", "Did you mean gl2.full"),
        ("leak --seeds 3-1", "--seeds must be like"),
        ("leak --seeds 0-999999", "past the limit"),
        ("leak --mnist nowhere", "--mnist nowhere: no such folder"),
        ("leak --report notes.md", "notes.md is not an earlier report"),
        ("leak --resnet50 none.pth", "--resnet50 none.pth: no such file"),
        ("gl2.canonicalizer gl2.full --budget long", "no long recipe for gl2.full. That budget"),
        ("cvpr-2 --budget long", "no long recipe for cvpr-2"),
        ("leak -o broken", "leak-seed0.json"),
        ("--report new.md -o nowhere", "not a folder of results"),
    ],
)
def test_bad_input_is_refused_before_any_run(affinet, calls, arguments, cause):
    Path("notes.md").write_text("mine")
    Path("broken/cpu").mkdir(parents=True)
    Path("broken/cpu/leak-seed0.json").write_text("{")
    status, out, err = affinet("reproduce", *arguments.split())
    assert status == (2 if "--seeds" in arguments else 1)
    assert (out, calls, Path("notes.md").read_text()) == ("", [], "mine")
    assert cause in err


def test_every_listed_run_is_part_of_all(affinet, calls):
    listed = affinet("reproduce", "--list").out.split()
    assert set(RUNS) | {"cvpr-2", "iclr-8", "best", "all"} <= set(listed)
    assert affinet("reproduce", "all", "--budget", "smoke").status == 0
    assert len(calls) == len(RUNS)


def test_the_report_shows_what_was_run_and_what_was_not(affinet, calls):
    affinet("reproduce", "gl2.canonicalizer", "--budget", "smoke")
    affinet("reproduce", "gl2.canonicalizer", "--validation")
    affinet("reproduce", "gl2.full", "--seeds", "0,1", "--report", "docs/results.md")
    page = Path("docs/results.md").read_text(encoding="utf-8")
    tables, _, rest = page.partition("## What was not run")
    assert "| Baseline: full augmentation | 1.52 ± 0.08 | 1.50 ± 0.71 (2 seeds) |\n" in tables
    for absent in ("| Canonicalizer |", "| not run", "no recipe", "paper budget", "ICLR Table 2"):
        assert absent not in tables
    assert "`gl2.canonicalizer`" in rest
    assert "`gl2.full`" not in rest
    assert "Nothing was scored on the real affNIST" in rest
    assert (
        r"| gl2.full (baseline) | cpu | 0, 1 | a \*net\* \| \<b\> | 1,234 | 1.5 | 500 | 1 |" in page
    )
    assert "(images/results-iclr-1.png)" in page
    (picture,) = Path("docs/images").iterdir()
    with Image.open(picture) as plot:
        assert plot.width > plot.height


def test_the_report_quotes_affnist_figures_apart_from_the_look_alike(affinet, calls):
    affinet("reproduce", "mnist-to-affnist.invarlayer", "--report", "results.md")
    ours, _, quoted = Path("results.md").read_text(encoding="utf-8").partition("are quoted from")
    assert "| InvarLayer | 1.00 (1 seed) |" in ours
    assert "1.55" not in ours
    assert "| InvarLayer | 1.55 ± 0.15 |" in quoted


def test_the_long_budget_passes_over_the_runs_of_a_table_that_have_no_recipe(affinet, calls):
    status, out, err = affinet("reproduce", "iclr-1", "--budget", "long")
    assert (status, len(calls)) == (0, 1)
    assert "no long recipe" in err
    assert row(out, "GL+(2)", "full augmentation").endswith("no recipe")
    assert [path.name for path in Path("results/long").iterdir()] == [
        "gl2.canonicalizer-seed0.json"
    ]


def test_the_report_opens_with_the_papers_networks_at_their_best_budget(affinet, calls):
    for seed, budget in enumerate(("cpu", "long", "paper")):
        arguments = "--budget", budget, "--seeds", seed, "--report", "my page.md"
        affinet("reproduce", "gl2.canonicalizer", *arguments)
        opening, _, rest = Path("my page.md").read_text(encoding="utf-8").partition("\n## ")
        assert f"| 1.32 ± 0.08 | {1 + seed}.00 (1 seed) | {budget}" in opening
        assert "| Baseline" not in opening
        assert ("(images/my%20page-curve.png)" in rest) == (budget != "cpu")
    assert Path("images/my page-curve.png").exists()


def test_a_picture_under_a_plots_name_is_kept(affinet, calls):
    command = "reproduce", "gl2.full", "--report", "results.md"
    plot = Path("images/results-iclr-1.png")
    plot.parent.mkdir()

    def refused(picture, **options):
        picture.save(plot, **options)
        before, (status, _, err) = plot.read_bytes(), affinet(*command)
        assert (
            (plot.read_bytes() == before) == (status == 1) == ("is not a plot of an earlier" in err)
        )
        return status == 1

    assert refused(Image.new("RGBA", (720, 300)), dpi=(90, 90))
    assert calls == []
    plot.unlink()
    affinet(*command)
    assert refused(Image.new("RGB", (50, 50)))


def test_a_result_that_appears_during_the_run_is_kept(affinet, calls):
    recipes, path = (
        sys.modules["affinet.reproduce.recipes"].RECIPES,
        Path("results/cpu/leak-seed0.json"),
    )

    def overtaken(trial):
        path.write_text("mine")
        return Outcome({})

    recipes["leak"] = overtaken
    assert "is kept as it is" in affinet("reproduce", "leak").err
    assert path.read_text() == "mine"

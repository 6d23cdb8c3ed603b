import subprocess
from pathlib import Path

import torch

from affinet.reproduce.cost import Meter, measure_cost
from affinet.reproduce.leak_free import measure_leak
from affinet.reproduce.report import page, reported_results
from affinet.reproduce.runner import commit
from affinet.reproduce.tables import TABLES
from affinet.reproduce.trial import Trial

ROOT = Path(__file__).parents[2]


def test_the_page_of_results_is_what_the_result_files_give():
    written = (ROOT / "docs" / "results.md").read_text(encoding="utf-8")
    current = written == page(reported_results(ROOT / "results"))
    assert current, "run `affinet reproduce --report docs/results.md`"


def test_the_published_best_is_the_lowest_error_and_never_stands_by_the_look_alike():
    best = {cell.column: cell.published for cell in TABLES["best"].cells}
    assert best["RS-Fashion"] == "20.52 ± 0.31"
    assert best["MNIST-Scale"] == "0.64 ± 0.06"
    assert (best["affNIST"], best["look-alike"]) == ("1.55 ± 0.15", None)


def test_the_centroid_gives_the_angle_away_only_in_the_published_protocol(tmp_path):
    scores = measure_leak(Trial("smoke", 0, tmp_path)).scores
    assert scores["published-within-90"] > 97
    assert 42 < scores["leak-free-within-90"] < 58
    assert scores["published-median"] < 25 < 75 < scores["leak-free-median"]


def test_the_meter_counts_arithmetic_and_only_the_tensors_still_held():
    x, weight = torch.ones(1, 2, 10, 10), torch.ones(3, 2, 1, 1)
    with Meter() as meter:
        for _ in range(5):
            torch.conv2d(x, weight).flatten().relu()
    assert meter.flops == 5 * (300 * 2 * 2 + 300)
    assert meter.peak_bytes == 2 * 300 * 4


def test_a_layers_cost_grows_with_the_area(tmp_path):
    scores = measure_cost(Trial("smoke", 0, tmp_path)).scores
    for quantity in ("mb", "flops"):
        assert 3.8 < scores[f"{quantity}-64"] / scores[f"{quantity}-32"] < 4.2


def test_the_commit_notes_changes_to_the_source(tmp_path, monkeypatch):
    monkeypatch.delenv("AFFINET_COMMIT", raising=False)
    source = tmp_path / "src" / "affinet" / "code.py"
    source.parent.mkdir(parents=True)
    source.touch()
    assert commit(tmp_path) is None
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.org"]
    git += ["-c", "commit.gpgsign=false", "-c", "core.hooksPath=none"]
    for step in ("init", "add .", "commit -m first"):
        subprocess.run([*git, *step.split()], cwd=tmp_path, check=True, capture_output=True)
    (tmp_path / "notes").touch()
    clean = commit(tmp_path)
    assert set(clean) <= set("0123456789abcdef")
    source.write_text("changed = True")
    assert commit(tmp_path) == f"{clean}+uncommitted"

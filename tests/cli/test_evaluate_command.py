import json
from pathlib import Path

import pytest
import torch
from PIL import Image
from torch import nn

import affinet as an
from affinet.data.sample import sample_digits


@pytest.fixture
def digits(affinet):
    for number, (digit, label) in enumerate(zip(*(x[:40] for x in sample_digits()), strict=True)):
        Path(f"digits/{label}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(digit[0].numpy()).save(f"digits/{label}/$^_{number}$.png")
    return "digits/"


def test_it_writes_the_table_json_and_plots_and_names_broken_files(affinet, digits):
    Path(digits, "7/broken.png").touch()
    status, out, err = affinet(
        "evaluate", digits, "-m", "digits", "--classifier", "digits-classifier", "-o", "report"
    )
    assert status == 1
    assert "broken.png: the file is empty" in err
    assert Path("report/report.md").read_text(encoding="utf-8") == out
    figures = json.loads(Path("report/report.json").read_text())
    assert figures["settings"]["images"] == 40
    assert figures["accuracy"]["warped"]["wrapped"] > figures["accuracy"]["warped"]["alone"] + 0.2
    for name in ("curves.png", "worst.png"):
        with Image.open(Path("report", name)) as picture:
            assert picture.width > 600


def test_an_exported_classifier_runs_at_its_own_size_channels_and_batch(affinet, digits):
    always_seven = nn.Sequential(nn.Flatten(), nn.Linear(3 * 8 * 8, 10))
    always_seven[1].bias.data[7] = 100
    program = torch.export.export(always_seven, (torch.zeros(3, 3, 8, 8),))
    torch.export.save(program, "model.pt2")
    status, out, err = affinet(
        "evaluate", digits, "-m", "digits", "--classifier", "model.pt2", "--angle", 0, "--json"
    )
    assert status == 0, err
    figures = json.loads(out)
    assert figures["settings"]["ranges"]["angle"] == 0
    assert figures["accuracy"]["upright"]["wrapped"] == len(list(Path(digits, "7").iterdir())) / 40


def test_a_range_outside_the_group_is_warned_of_only_if_it_was_asked_for(affinet, digits):
    canon = an.load("digits")
    canon.group = an.Group("rotation")
    canon.save("turns")
    arguments = "evaluate", digits, "-m", "turns", "--max-images", 2, "--angle", 90
    _, out, err = affinet(*arguments)
    assert out.startswith("2 images, 2 warps: angle up to 90°.")
    assert "warning" not in err
    assert "warning: no scale is applied" in affinet(*arguments, "--scale", 0.5, 2).err


def test_somebodys_report_is_refused_before_any_work(affinet):
    Path("report.md").write_text("My thesis")
    status, out, err = affinet("evaluate", "nowhere", "-m", "digits", "-o", ".")
    assert (status, out) == (1, "")
    assert "report.md is not as an evaluation wrote it" in err
    assert Path("report.md").read_text() == "My thesis"

import re
import runpy
import sys
from pathlib import Path

import pytest
from PIL import Image

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def run(monkeypatch, capsys, tmp_path):
    def run_example(name, *arguments):
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr(sys, "argv", [name, *arguments])
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        return capsys.readouterr().out

    return run_example


def test_restored_masks_beat_the_model_alone(run, tmp_path):
    alone, restored = map(int, re.findall(r"(\d+)%", run("restore_masks_and_boxes.py")))
    assert alone < 60
    assert restored > 75
    with Image.open(tmp_path / "restored.png") as picture:
        assert len(picture.getcolors()) == 4


def test_the_timm_example_fits_and_compares(run, monkeypatch, tmp_path):
    pytest.importorskip("timm")
    hub = pytest.importorskip("huggingface_hub")
    try:
        hub.hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors", etag_timeout=3)
    except Exception as error:
        pytest.skip(f"timm/resnet18.a1_in1k could not be downloaded: {type(error).__name__}")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    printed = run("wrap_timm_classifier.py", "--minutes", "0.005", "--count", "2")
    assert len(re.findall(r"(?:alone|wrapped) +[012]$", printed, re.MULTILINE)) == 3

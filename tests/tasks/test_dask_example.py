import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from text_pages import page

pytest.importorskip("distributed")
EXAMPLE = Path(__file__).parents[2] / "examples" / "straighten_with_dask.py"


def files_in(folder):
    return {str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()}


def test_a_cluster_keeps_the_layout_and_gives_each_result_its_own_name(tmp_path):
    names = ["a.jpg", "a.png", "box 1/a.png", "box 1/b.tif", "box 2/deep/a.png"]
    for seed, name in enumerate(names):
        (path := tmp_path / "in" / name).parent.mkdir(parents=True, exist_ok=True)
        page(seed=seed).rotate(180).save(path)
    (tmp_path / "in/broken.png").write_text("text")
    command = [sys.executable, EXAMPLE, "in", "out", "--workers", "2", "--batch", "1"]
    run = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=600)
    assert (run.returncode, run.stdout) == (1, "5 pages done, 1 files failed\n"), run.stderr
    assert "broken.png: not a readable" in run.stderr
    assert files_in(tmp_path / "out") == {"a-2.png", *names[1:]}
    for seed, name in list(enumerate(names))[1:]:
        np.testing.assert_array_equal(Image.open(tmp_path / "out" / name), page(seed=seed))


def test_the_local_cluster_listens_on_loopback_only():
    import psutil

    with runpy.run_path(str(EXAMPLE))["local_cluster"](0) as cluster:
        listening = [one for one in psutil.Process().net_connections() if one.status == "LISTEN"]
        assert {one.laddr.ip for one in listening} == {"127.0.0.1"}
        assert not hasattr(cluster.scheduler, "bokeh_application")

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from PIL import Image
from text_pages import page, turned

import affinet as an
from affinet.tasks.straightening.workers import Workers

pytestmark = pytest.mark.skipif(os.name != "posix", reason="these send signals and use pipes")

FRAGILE = """
import os, signal
from affinet.io.writing import Rewrite

def watch(module, inputs):
    if not hasattr(Rewrite, "whole"):
        Rewrite.whole, Rewrite.write = Rewrite.write, write

def write(self, path):
    dropped = self.whole(path)
    if self._document.path.stem == "fatal":
        os.kill(os.getpid(), signal.SIGKILL)
    return dropped
"""


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("in/sub").mkdir(parents=True)


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def test_several_jobs_give_the_results_names_and_order_of_one():
    # The first is slow, and the next two want its name.
    page(dpi=400).rotate(180).save("in/a.jpe", "JPEG")
    page().rotate(180).save("in/a.jpeg")
    page(seed=1).rotate(180).save("in/a.jpg")
    turned(page(), 7).save("in/sub/b.tif", save_all=True, append_images=[page().copy()])
    Path("in/broken.png").write_text("text")
    options = {"model": "text", "max_pixels": 3_000_000, "canvas": "keep"}
    Image.new("1", (2000, 2000)).save("in/large.png")
    alone, written = an.straighten("in", "out", **options), contents("out")
    Path("out").rename("first")
    seen = []
    assert an.straighten("in", "out", jobs=3, on_file=seen.extend, **options) == alone == seen
    assert contents("out") == written
    assert [result.output for result in alone[:3]] == ["out/a.png", "out/a-2.png", "out/a-3.png"]


def test_a_worker_that_dies_fails_its_own_file_only(monkeypatch, tmp_path):
    Path("fragile.py").write_text(FRAGILE)
    monkeypatch.syspath_prepend(tmp_path)
    canon = an.load("text")
    canon.network.register_forward_pre_hook(__import__("fragile").watch)
    for name in "a", "fatal", "x", "y":
        turned(page(), 5).save(f"in/{name}.png")
    results = an.straighten("in", "out", model=canon, jobs=2)
    assert [type(result) for result in results] == [an.PageResult, an.Failure, *[an.PageResult] * 2]
    assert results[1].error.startswith("in/fatal.png: its process was stopped (Killed")
    assert sorted(os.listdir("out")) == ["a.png", "x.png", "y.png"]


def test_a_model_that_cannot_be_sent_is_refused():
    canon = an.load("text")
    canon.network.register_forward_pre_hook(lambda *_: None)
    with pytest.raises(ValueError, match="sent to other processes"):
        an.straighten(["a.png", "b.png"], model=canon, jobs=2)


def test_the_jobs_share_the_threads(monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 7)
    workers = Workers(os.getenv, 3)
    try:
        assert workers.submit("OMP_NUM_THREADS").result() == "2"
    finally:
        workers.close()


FORKED = """
import subprocess, torch, affinet as an
torch.set_num_threads(2)
torch.ones(1 << 20).sum()  # This starts the threads that a fork lacks.
subprocess.Popen.__init__ = None
print([round(result.angle) for result in an.straighten("in", "out", jobs=2)])
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only there are workers forked")
def test_workers_are_forked_from_a_process_that_has_used_several_threads():
    for name in "a", "b":
        turned(page(dpi=200), 5).save(f"in/{name}.png")
    assert subprocess.check_output([sys.executable, "-c", FORKED], timeout=600) == b"[5, 5]\n"


def test_an_image_can_be_piped_in_beside_files():
    page().save("in/a.png")
    reader, writer = os.pipe()
    with open(writer, "wb") as pipe:
        Image.new("L", (9, 9)).save(pipe, "PNG")
    with open(reader):
        results = an.straighten([f"/dev/fd/{reader}", "in/a.png"], model="text", jobs=2)
    assert [result.reason for result in results] == ["no text", "straight"]


@pytest.mark.parametrize(("name", "status"), [("SIGINT", 130), ("SIGTERM", 143), ("SIGHUP", 129)])
def test_an_interruption_ends_the_workers_and_leaves_no_draft(name, status):
    psutil, number = pytest.importorskip("psutil"), getattr(signal, name)
    for name in "in/a.png", "in/c.png":
        turned(page(), 5).save(name)
    os.mkfifo("b.png")
    script = (
        "import signal; signal.signal(signal.SIGINT, signal.default_int_handler);"
        "signal.signal(signal.SIGHUP, signal.SIG_DFL);"
        "from affinet.cli.main import main; main()"
    )
    arguments = ["straighten", "in/a.png", "b.png", "in/c.png", "-m", "text", "-o", "out"]
    with (
        open("b.png", "r+b", buffering=0),  # Holds up its reader for ever.
        subprocess.Popen(
            [sys.executable, "-c", script, *arguments, "--jobs", "2"],
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
        ) as run,
    ):
        assert run.stdout.readline().startswith("in/a.png")
        workers = psutil.Process(run.pid).children()
        os.killpg(run.pid, number)  # As a terminal does.
        assert "Traceback" not in run.communicate(timeout=600)[1]
    assert (run.returncode, os.listdir("out")) == (status, ["a.png"])
    assert [worker.is_running() for worker in workers] == [False, False]

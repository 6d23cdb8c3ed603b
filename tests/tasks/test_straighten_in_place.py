import os
import random
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from pdf_files import scanned
from PIL import Image
from text_pages import page, turned

import affinet as an

pytestmark = pytest.mark.skipif(os.name != "posix", reason="these use links, owners and signals")


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("in").mkdir()
    page().rotate(180).save("in/a.png")


def contents(folder="in"):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


def test_only_a_file_that_changes_is_replaced_and_it_keeps_its_permissions():
    page().save("in/b.png")
    owner = (1234, 4321) if os.geteuid() == 0 else (os.geteuid(), os.getegid())
    os.chown("in/a.png", *owner)
    os.chmod("in/a.png", 0o664)
    os.utime("in/a.png", (1e9, 1e9))
    untouched = os.stat("in/b.png")
    results = an.straighten("in", in_place=True)
    assert [result.output for result in results] == ["in/a.png", None]
    np.testing.assert_array_equal(Image.open("in/a.png"), page())
    status, now = os.stat("in/a.png"), os.stat("in/b.png")
    assert (status.st_mode & 0o7777, status.st_uid, status.st_gid) == (0o664, *owner)
    assert status.st_mtime > 1e9
    assert (now.st_ino, now.st_ctime_ns) == (untouched.st_ino, untouched.st_ctime_ns)
    assert sorted(contents()) == ["a.png", "b.png"]
    assert an.straighten("in", in_place=True, skip_done=True) == []


def test_extended_attributes_are_kept():
    try:
        os.setxattr("in/a.png", "user.tags", b"box 7")
    except (OSError, AttributeError):
        pytest.skip("this disk has no extended attributes")
    assert an.straighten("in", in_place=True)[0].changed
    assert os.getxattr("in/a.png", "user.tags") == b"box 7"


def test_a_symbolic_link_stays_and_its_file_is_done_once():
    Path("in/a.png").rename("real.png")
    for name in "in/a.png", "in/b.png":
        Path(name).symlink_to("../real.png")
    assert [result.output for result in an.straighten("in", in_place=True)] == ["in/a.png"]
    assert Path("in/a.png").is_symlink()
    np.testing.assert_array_equal(Image.open("real.png"), page())


def as_jpeg():
    Image.open("in/a.png").save("in/a.jpg")
    os.remove("in/a.png")


def with_trailer():
    Path("in/a.png").write_bytes(Path("in/a.png").read_bytes() + b"more")


@pytest.mark.parametrize(
    ("prepare", "options", "cause"),
    [
        (as_jpeg, {}, "it would become a PNG; --keep-format"),
        (with_trailer, {}, "it would lose its data after the image"),
        (lambda: os.chmod("in/a.png", 0o444), {}, "it is read-only"),
        (lambda: os.link("in/a.png", "other.png"), {}, "hard links"),
        (lambda: turned(page(), 9).save("in/a.png"), {"canvas": "keep"}, "would be cut off"),
        (lambda: None, {"size": 100}, "it would lose resolution"),
    ],
)
def test_a_file_that_would_lose_anything_is_refused(prepare, options, cause):
    prepare()
    before = contents()
    (failure,) = an.straighten("in", in_place=True, **options)
    assert cause in failure.error
    assert contents() == before


def test_a_jpeg_is_replaced_where_it_stays_one():
    as_jpeg()
    turned(page(), 5).save("in/b.jpg")
    results = an.straighten("in", in_place=True, keep_format=True)
    assert [Image.open(result.output).format for result in results] == ["JPEG"] * 2


# One process loads the model, and forks a run for each line that it reads.
RUNS = """
import os, sys, torch, affinet as an
torch.set_num_threads(1)
model = an.load("text")
an.straighten("old", model=model, quiet=True)
for _ in sys.stdin:
    if not (child := os.fork()):
        print(os.getpid(), flush=True)
        an.straighten("in", model=model, in_place=True, quiet=True)
        os._exit(0)
    os.waitid(os.P_PID, child, os.WEXITED | os.WNOWAIT)  # Its id stays taken until it is killed.
    print("ended", flush=True)
"""


def test_after_a_kill_at_any_moment_each_file_is_the_old_or_the_new_one():
    turned(page(), 5).save("in/b.tif", save_all=True, append_images=[turned(page(), 95)])
    scanned(turned(page(), 3)).save("in/c.pdf")
    shutil.copytree("in", "old")
    old, rng, replaced = contents(), random.Random(0), set()
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", RUNS], **pipes) as runs:

        def run(wait):
            shutil.rmtree("in")
            shutil.copytree("old", "in")
            print(file=runs.stdin, flush=True)
            child, start = int(runs.stdout.readline()), time.monotonic()
            if wait is not None:
                wait()
                os.kill(child, signal.SIGKILL)
            runs.stdout.readline()
            return time.monotonic() - start

        def until_a_draft_is_written():
            end = time.monotonic() + 2 * seconds
            while len(os.listdir("in")) == len(old) and time.monotonic() < end:
                time.sleep(0.0002)

        seconds, new = run(None), contents()
        assert all(new[name] != old[name] for name in old)
        for trial in range(16):
            moment = seconds * (trial + rng.random()) / 16
            run(
                lambda moment=moment, aims=trial % 2: (
                    time.sleep(moment),
                    aims and until_a_draft_is_written(),
                )
            )
            found = {name: data for name, data in contents().items() if name[:9] != ".partial-"}
            assert found.keys() == old.keys()
            assert all(found[name] in (old[name], new[name]) for name in old)
            replaced.add(sum(found[name] == new[name] for name in old))
    assert min(replaced) < len(old)

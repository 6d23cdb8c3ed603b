"""The script's order and its scheduling, with tiny programs in place of the runs."""

import importlib.util
import math
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from affinet.reproduce.tables import RUNS

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the script is for Linux")

_PRELUDE = """
import signal, sys, time
from pathlib import Path
signal.signal(signal.SIGINT, signal.default_int_handler)
me = Path(sys.argv[1])
def wait_for(name):
    for _ in range(3000):
        if me.with_name(name).exists():
            return
        time.sleep(0.01)
    sys.exit("waited in vain")
"""


@pytest.fixture
def script():
    path = Path(__file__).parents[2] / "scripts" / "run_on_gpu.py"
    spec = importlib.util.spec_from_file_location("run_on_gpu", path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@pytest.fixture
def job(script, tmp_path):
    def make(name, code="me.touch()", **kind):
        command = [sys.executable, "-S", "-c", _PRELUDE + code, str(tmp_path / name)]
        return script.Job(name, command, tmp_path / name, **kind)

    return make


def planned(script, folder, *more):
    options = script.read_options([str(folder), "--mnist", ".", "--fashion", ".", *more])
    return [job.name for job in script.runs(options)]


def until(path):
    return SimpleNamespace(is_over=path.exists, interrupted=False)


def test_short_runs_come_first_and_those_of_the_repository_not_at_all(script, tmp_path):
    script.ROOT = tmp_path
    (tmp_path / "results" / "paper").mkdir(parents=True)
    (tmp_path / "results" / "paper" / "scale-mnist.invarlayer-seed0.json").touch()
    names = planned(script, tmp_path / "out", "--resnet50", __file__)
    assert len(set(names)) == sum(RUNS.values()) - 1
    order = ["scale-fashion-0.7.invarlayer-seed0", "rs-mnist.pdes-seed0", "gl2.canonicalizer-seed0"]
    order += ["scale-mnist.invarlayer-seed1", "rs-mnist.pdes-seed5", "affnist.pdes-seed0"]
    assert [name for name in names if name in order] == order
    assert all(any(script.matches(run, [p]) for run in RUNS) for p in script.FIRST + script.LAST)


def test_runs_that_would_download_weights_are_left_out(script, tmp_path, capsys):
    script.ROOT = tmp_path
    names = planned(script, tmp_path, "--runs", "iclr-1", "iclr-2", "iclr-3")
    assert {name.partition("-seed")[0] for name in names} == {
        "gl2.polar",
        "rs.polar",
        "scale.centred",
    }
    assert "for want of --resnet50: mnist.vanilla" in capsys.readouterr().out


def test_a_check_runs_alone_and_runs_side_by_side(script, job, tmp_path):
    alone = "time.sleep(0.3); sys.exit(me.with_name('a-began').exists())"
    meet = "me.with_name(me.name + '-began').touch(); wait_for('{}-began'); me.touch()"
    jobs = [job("check", alone, alone=True, check=True)]
    jobs += [job("a", meet.format("b")), job("b", meet.format("a"))]
    assert script.work_through(jobs, tmp_path, 2, script.Slice(math.inf)) == 0
    assert (tmp_path / "check").read_text() == "passed\n"


def test_the_folder_for_the_tests_temporary_files_can_be_made(script, job, tmp_path):
    (tests,) = script.checks(script.read_options([str(tmp_path), "--checks", "tests", "--runs"]))
    (temporary,) = (word.partition("=")[2] for word in tests.command if "--basetemp" in word)
    check = job("check", f"Path({temporary!r}).mkdir()", check=True)
    assert script.work_through([check], tmp_path, 1, script.Slice(math.inf)) == 0


def test_a_slice_ends_by_interrupting_and_the_next_goes_on(script, job, tmp_path):
    resumable = """
if me.with_name("ledger").exists():
    sys.exit(me.touch())
try:
    me.with_name("began").touch()
    wait_for("nothing")
except KeyboardInterrupt:
    me.with_name("ledger").touch()
"""
    jobs = [job("once", "me.open('x')"), job("long", resumable), job("later")]
    assert script.work_through(jobs, tmp_path, 1, until(tmp_path / "began")) == script.MORE_TO_DO
    assert [(tmp_path / name).exists() for name in ("ledger", "later")] == [True, False]
    assert script.work_through(jobs, tmp_path, 1, script.Slice(math.inf)) == 0


def test_a_check_that_outlasts_a_slice_is_ended_and_blocks_no_other(script, job, tmp_path, capsys):
    script.SECONDS_TO_STOP = 0.1
    deaf = "signal.signal(2, signal.SIG_IGN); me.with_name('began').touch(); wait_for('nothing')"
    jobs = [job("slow", deaf, alone=True, check=True), job("run")]
    assert script.work_through(jobs, tmp_path, 2, until(tmp_path / "began")) == script.MORE_TO_DO
    assert script.work_through(jobs, tmp_path, 2, script.Slice(math.inf)) == 1
    assert "slow: longer than a slice" in capsys.readouterr().out
    assert (tmp_path / "run").exists()


def test_a_run_that_lacks_memory_waits_for_room_and_a_broken_one_is_named(
    script, job, tmp_path, capsys
):
    crowded = """
if not me.with_name("tried").exists():
    me.with_name("tried").touch()
    sys.exit("CUDA out of memory")
me.touch()
"""
    small = "wait_for('tried'); time.sleep(0.5); me.touch()"
    jobs = [job("small", small), job("big", crowded), job("broken", "1 / 0")]
    assert script.work_through(jobs, tmp_path, 2, script.Slice(math.inf)) == 1
    out = capsys.readouterr().out
    assert "big ran out of memory; going on with 1 at once" in out
    assert "broken: failed" in out
    assert "2 of 3 done.\n" in out


def test_only_a_folder_of_its_own_is_written_in_and_by_one_call(script, tmp_path):
    lock = script.claim(tmp_path / "new")
    with pytest.raises(ValueError, match="another call"):
        script.claim(tmp_path / "new")
    lock.release()
    script.claim(tmp_path / "new").release()
    with pytest.raises(ValueError, match="holds other files"):
        script.claim(tmp_path)

import subprocess
import sys
from pathlib import Path

import pytest
import torch

from affinet import __version__


def test_help_does_not_wait_for_torch():
    command = [sys.executable, "-X", "importtime", "-m", "affinet", "--help"]
    run = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "straighten" in run.stdout
    assert "torch" not in run.stderr


def test_version(affinet):
    assert affinet("--version").out == f"affinet {__version__}\n"


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("straighten a.png -m digitz --estimate-only", "'digitz' is no file"),
        ("straighten a.png -m digits-classifier --estimate-only", "a canonicalizer is needed"),
        ("evaluate [nowhere] -m digits", "[nowhere]: no such folder"),
        ("evaluate . -m digits --classifier digits", "a classifier is needed"),
        ("evaluate . -m digits --classifier gone.pt2", "gone.pt2: No such file"),
        ("evaluate . -m digits -o report", "would be read as images"),
    ],
)
def test_bad_input_ends_in_one_line_that_names_the_cause(affinet, arguments, cause):
    status, out, err = affinet(*arguments.split())
    assert (status, out, len(err.splitlines())) == (1, "", 1)
    assert cause in err


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("straighten a.png -m digits --estimate-only --size 0", "--size must be"),
        ("straighten a.png -m digits --estimate-only --size 99999", "past the limit"),
        ("straighten a.png -m digits --estimate-only --device abacus", "cannot use --device"),
        ("straighten a.png -m digits --estimate-only --min-confidence nan", "--min-confidence"),
        ("fit . -o model --minutes nan", "--minutes"),
        ("evaluate . -m digits --device meta", "cannot use --device"),
        ("evaluate . -m digits --size 3x", "--size must be"),
        ("evaluate . -m digits --angle 400", "angle must be from 0 to 180"),
        ("evaluate . -m digits --scale 2 1", "scale must be"),
        ("evaluate . -m digits --mean grey", "--mean must be"),
        ("evaluate . -m digits --mean 1,2", "--mean must be"),
        ("evaluate . -m digits --mean inf", "--mean must be"),
        ("evaluate . -m digits --std 1,0,1", "above 0"),
        (f"evaluate . -m digits --seed {2**64}", "64 bits"),
        ("fit . -o model --size 0", "--size must be"),
        ("reproduce leak --device abacus", "cannot use --device"),
        ("demo --seed -1", "--seed"),
    ],
)
def test_a_bad_option_is_a_usage_error(affinet, arguments, cause):
    status, out, err = affinet(*arguments.split())
    assert (status, out) == (2, "")
    assert cause in err


@pytest.mark.parametrize("command", ["demo", "evaluate images -m digits"])
@pytest.mark.parametrize(
    ("output", "cause"),
    [("loop", "loop of links"), ("loop/inside", "loop of links"), ("file/inside", "not a folder")],
)
def test_an_output_that_cannot_be_a_folder_is_named(affinet, command, output, cause):
    Path("loop").symlink_to("loop")
    Path("file").touch()
    status, _, err = affinet(*command.split(), "-o", output)
    assert (status, len(err.splitlines())) == (1, 1)
    assert cause in err


def _raise(error):
    raise error


@pytest.mark.parametrize(
    "exhaust",
    [
        lambda *_: torch.empty(2**60, dtype=torch.uint8),
        lambda *_: bytearray(2**60),
        lambda *_: _raise(torch.OutOfMemoryError("CUDA out of memory. Tried to allocate\n2 GiB")),
    ],
)
def test_running_out_of_memory_ends_in_one_line(affinet, exhaust, monkeypatch):
    monkeypatch.setattr("affinet.tasks.demo.run_demo", exhaust)
    status, _, err = affinet("demo")
    assert (status, len(err.splitlines())) == (1, 1)
    assert err.startswith("error: out of memory")


def test_a_fault_of_ours_keeps_its_traceback(affinet, monkeypatch):
    monkeypatch.setattr("affinet.tasks.demo.run_demo", lambda *_: _raise(RuntimeError("ours")))
    with pytest.raises(RuntimeError, match="ours"):
        affinet("demo")


@pytest.mark.parametrize(
    "extra", [[], ["-o", "out", "--estimate-only"], ["-o", "out", "--in-place"]]
)
def test_straighten_needs_exactly_one_destination(affinet, extra):
    status, _, err = affinet("straighten", "a.png", "-m", "digits", *extra)
    assert status == 2
    assert "one of -o, --in-place and --estimate-only" in err

import subprocess
import sys

import pytest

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
        ("straighten a.png -m digits --estimate-only --size 0", "--size must be"),
        ("straighten a.png -m digits --estimate-only --size 99999", "past the limit"),
        ("straighten a.png -m digits --estimate-only --device abacus", "cannot use --device"),
        ("evaluate [nowhere] -m digits", "[nowhere]: no such folder"),
        ("evaluate . -m digits --classifier digits", "a classifier is needed"),
        ("evaluate . -m digits --classifier gone.pt2", "gone.pt2: No such file"),
        ("evaluate . -m digits --angle 400", "angle must be from 0 to 180"),
        ("evaluate . -m digits -o report", "would be read as images"),
    ],
)
def test_bad_input_ends_in_one_line_that_names_the_cause(affinet, arguments, cause):
    status, out, err = affinet(*arguments.split())
    assert (status, out, len(err.splitlines())) == (1, "", 1)
    assert cause in err


@pytest.mark.parametrize("extra", [[], ["-o", "out", "--estimate-only"]])
def test_straighten_needs_exactly_one_destination(affinet, extra):
    status, _, err = affinet("straighten", "a.png", "-m", "digits", *extra)
    assert status == 2
    assert "either -o DIR or --estimate-only" in err

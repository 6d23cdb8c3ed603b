import signal
from pathlib import Path

import pytest
from PIL import Image

from affinet.io.output import Draft


@pytest.fixture(autouse=True)
def _interruptible():
    """A shell starts its background jobs with Ctrl-C ignored, and nohup ignores SIGHUP."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    hangup = signal.signal(signal.SIGHUP, signal.SIG_DFL)
    yield
    signal.signal(signal.SIGHUP, hangup)
    signal.signal(signal.SIGINT, before)


@pytest.mark.parametrize(
    ("number", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, 143), (signal.SIGHUP, 129)]
)
def test_a_signal_during_a_write_leaves_no_file(affinet, monkeypatch, number, status):
    Image.new("L", (8, 8)).save("a.png")
    monkeypatch.setattr("os.fsync", lambda _: signal.raise_signal(number))
    before = signal.getsignal(signal.SIGTERM)
    assert affinet("straighten", "a.png", "-m", "digits", "-o", "out").status == status
    assert list(Path("out").iterdir()) == []
    assert signal.getsignal(signal.SIGTERM) == before


def test_a_second_hangup_does_not_stop_the_cleaning_up(affinet, monkeypatch):
    Image.new("L", (8, 8)).save("a.png")
    discard = Draft.discard
    monkeypatch.setattr("os.fsync", lambda _: signal.raise_signal(signal.SIGHUP))
    monkeypatch.setattr(
        Draft, "discard", lambda draft: (signal.raise_signal(signal.SIGHUP), discard(draft))
    )
    assert affinet("straighten", "a.png", "-m", "digits", "-o", "out").status == 129
    assert list(Path("out").iterdir()) == []


def test_under_nohup_a_hangup_is_ignored(affinet, monkeypatch):
    Image.new("L", (8, 8)).save("a.png")
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    monkeypatch.setattr("os.fsync", lambda _: signal.raise_signal(signal.SIGHUP))
    assert affinet("straighten", "a.png", "-m", "digits", "-o", "out").status == 0
    assert list(Path("out").iterdir()) == [Path("out/a.png")]


def test_a_hangup_leaves_no_partial_file_of_another_command(affinet, monkeypatch):
    monkeypatch.setattr("os.fsync", lambda _: signal.raise_signal(signal.SIGHUP))
    assert affinet("demo").status == 129
    assert [path for path in Path().rglob("*") if path.is_file()] == []

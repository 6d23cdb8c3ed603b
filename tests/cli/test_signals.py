import signal
from pathlib import Path

import pytest
from PIL import Image


@pytest.fixture(autouse=True)
def _interruptible():
    """A shell starts its background jobs with Ctrl-C ignored."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, 143)])
def test_a_signal_during_a_write_leaves_no_file(affinet, monkeypatch, number, status):
    Image.new("L", (8, 8)).save("a.png")
    monkeypatch.setattr("os.fsync", lambda _: signal.raise_signal(number))
    before = signal.getsignal(signal.SIGTERM)
    assert affinet("straighten", "a.png", "-m", "digits", "-o", "out").status == status
    assert list(Path("out").iterdir()) == []
    assert signal.getsignal(signal.SIGTERM) == before

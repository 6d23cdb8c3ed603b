"""The work folder, which holds each model's training state and its CPU time so far."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock, Timeout

from affinet._progress import note
from affinet.data import sample
from affinet.store.atomic import atomic_path
from affinet.store.checkpoint import CheckpointError, read_checkpoint

_LONGEST_LEDGER = 64


class Ledger(NamedTuple):
    seconds: float = 0.0
    done: bool = False


def read_ledger(path: Path) -> Ledger:
    if not (path.exists() or path.is_symlink()):
        return Ledger()
    short = path.is_file() and path.stat().st_size <= _LONGEST_LEDGER
    entry = re.fullmatch(rb"(\d+\.\d) (done|unfinished)\s*", path.read_bytes()) if short else None
    if entry is None:
        raise ValueError(
            f"{path} is cut short, damaged, or not a log of CPU time. Move it away: training "
            "then goes on from its state, and its time is counted from 0"
        )
    return Ledger(float(entry[1]), entry[2] == b"done")


def write_ledger(path: Path, ledger: Ledger) -> None:
    with atomic_path(path) as partial:
        partial.write_text(f"{ledger.seconds:.1f} {'done' if ledger.done else 'unfinished'}\n")


def check_state(path: Path) -> None:
    """Raise if the file exists but training cannot resume from it."""
    if not (path.exists() or path.is_symlink()):
        return
    refusal = CheckpointError(
        f"{path} is cut short, damaged, or not a training state that this affinet reads. "
        "Move it away to train that model from the start, or give another --work"
    )
    try:
        header = read_checkpoint(path)[1] if path.is_file() else {}
    except CheckpointError as error:
        raise refusal from error
    if header.get("kind") != "training" or not {"clock", "settings"} <= header.keys():
        raise refusal


@contextmanager
def holding(state: Path, quiet: bool) -> Iterator[None]:
    """Lock the state, so that only one process trains this model."""
    state.parent.mkdir(parents=True, exist_ok=True)
    lock = FileLock(state.with_name(f".{state.name}.lock"))
    try:
        lock.acquire(timeout=0)
    except Timeout:
        note(f"Waiting for another process, which is training {state}.", quiet)
        lock.acquire(poll_interval=0.5)
    try:
        yield
    finally:
        lock.release()


def sample_folder(work: Path) -> Path:
    """The packaged digits, under the names of both the training and the test files of MNIST."""
    folder = work / "sample"
    for path in (Path(sample.__file__).parent / "samples").glob("t10k-*"):
        content = path.read_bytes()
        for prefix in ("t10k", "train"):
            copy = folder / path.name.replace("t10k", prefix)
            if not (copy.exists() or copy.is_symlink()):
                with atomic_path(copy) as partial:
                    partial.write_bytes(content)
            elif not copy.is_file() or copy.read_bytes() != content:
                raise ValueError(
                    f"{copy} is not the packaged sample, so it is not replaced. "
                    "Move it away, or give another --work"
                )
    return folder

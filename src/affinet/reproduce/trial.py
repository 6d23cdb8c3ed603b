"""A recipe's input and result, and the work folder that holds training states and CPU times."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from time import process_time
from typing import Any, NamedTuple, TypeVar

import torch
from filelock import FileLock, Timeout

from affinet._progress import note
from affinet.data import sample
from affinet.data.idx import Labelled, read_mnist
from affinet.reproduce.data.download import dataset_folder
from affinet.reproduce.kept import KeptWeights
from affinet.store.atomic import atomic_path
from affinet.store.checkpoint import CheckpointError, read_checkpoint
from affinet.training.loop import Recipe, Task, train

_LONGEST_TIME_LOG = 64


class TimeLog(NamedTuple):
    seconds: float = 0.0
    done: bool = False


def read_time_log(path: Path) -> TimeLog:
    if not (path.exists() or path.is_symlink()):
        return TimeLog()
    short = path.is_file() and path.stat().st_size <= _LONGEST_TIME_LOG
    entry = re.fullmatch(rb"(\d+\.\d) (done|unfinished)\s*", path.read_bytes()) if short else None
    if entry is None:
        raise ValueError(
            f"{path} is cut short, damaged, or not a log of CPU time. Move it away: training "
            "then goes on from its state, and its time is counted from 0"
        )
    return TimeLog(float(entry[1]), entry[2] == b"done")


def write_time_log(path: Path, log: TimeLog) -> None:
    with atomic_path(path) as partial:
        partial.write_text(f"{log.seconds:.1f} {'done' if log.done else 'unfinished'}\n")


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
def locked(state: Path, quiet: bool) -> Iterator[None]:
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
    """Copy the packaged digits to a folder, as both the training and the test files of MNIST."""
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


T = TypeVar("T")


@dataclass
class Outcome:
    """A run's errors in % and its cost. ``settings["summary"]`` describes the run in one line."""

    scores: dict[str, float]
    settings: dict[str, Any] = field(default_factory=dict)
    parameters: int = 0
    training_seconds: float = 0.0
    test_images: int = 0
    curve: dict[str, list[float | None]] = field(default_factory=dict)


@dataclass(frozen=True)
class Trial:
    """One seed at one budget.

    Attributes:
        work: Holds the state of each model that is trained. Runs that need the same model share it.
        part: The images that are scored.
        resnet50: A file of ImageNet weights, in place of the download.
        kept: Where the trained models are also written, or are read from.
    """

    budget: str
    seed: int
    work: Path
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    mnist: Path | None = None
    fashion: Path | None = None
    affnist: Path | None = None
    part: str = "test"
    quiet: bool = False
    resnet50: Path | None = None
    kept: KeptWeights | None = None

    def choose(self, *, smoke: T, cpu: T, paper: T) -> T:
        return {"smoke": smoke, "cpu": cpu, "paper": paper}[self.budget]

    def folder(self, name: str) -> Path:
        """Return the IDX folder of ``mnist`` or ``fashion-mnist``, or in a smoke run the sample."""
        if self.budget == "smoke":
            return sample_folder(self.work)
        return dataset_folder(name, self.mnist if name == "mnist" else self.fashion)

    def digits(self, name: str, part: str) -> Labelled:
        """Read one part of a data set, by the name that :func:`read_mnist` gives it."""
        if self.budget == "smoke":
            return sample.sample_digits()
        return read_mnist(self.folder(name), part)

    def generator(self) -> torch.Generator:
        """Return the generator of test poses, so that every method gets the same ones."""
        return torch.Generator().manual_seed(self.seed)

    def build(self, make: Callable[[], T]) -> T:
        """Call ``make`` with torch's global generator at this trial's seed."""
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(self.seed)
            return make()

    def train(self, name: str, task: Task, recipe: Recipe, data: str | None = None) -> float:
        """Train, resume or load the model called ``name``, and return its total CPU seconds.

        Args:
            data: Which of a run's data sets is used. Each has its own state.
        """
        if self.kept and self.kept.in_place_of_training:
            self.kept.read(name, task.to(self.device).eval().model)
            return 0.0
        trained = f"{name}.{data}" if data else name
        stem = self.work / f"{trained}-{self.budget}-seed{self.seed}"
        state, log = Path(f"{stem}.state"), Path(f"{stem}.seconds")
        # A schedule cannot be stretched once it has begun.
        task.identity = {**task.identity, "steps": recipe.steps}
        with locked(state, self.quiet):
            check_state(state)
            before = read_time_log(log)
            before = before if state.exists() else TimeLog()
            done, started = before.done, process_time()
            try:
                train(task.to(self.device), recipe, state=state, quiet=self.quiet)
                done = True
            finally:
                seconds = before.seconds + (0 if before.done else process_time() - started)
                write_time_log(log, TimeLog(seconds, done))
        if self.kept:
            self.kept.write(name, task.model)
        task.eval()
        return seconds

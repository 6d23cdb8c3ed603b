"""The input and the result of a recipe."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from time import process_time
from typing import Any, TypeVar

import torch

from affinet.data import sample
from affinet.data.idx import Labelled, read_mnist
from affinet.reproduce.data.download import dataset_folder
from affinet.reproduce.work import (
    Ledger,
    check_state,
    holding,
    read_ledger,
    sample_folder,
    write_ledger,
)
from affinet.training.loop import Recipe, Task, train

T = TypeVar("T")


@dataclass
class Outcome:
    """Errors in %, and what it took to reach them. ``settings["summary"]`` says so in one line."""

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

    def choose(self, *, smoke: T, cpu: T, paper: T) -> T:
        return {"smoke": smoke, "cpu": cpu, "paper": paper}[self.budget]

    def folder(self, name: str) -> Path:
        """The IDX files of ``mnist`` or ``fashion-mnist``; for a smoke run, the packaged digits."""
        if self.budget == "smoke":
            return sample_folder(self.work)
        return dataset_folder(name, self.mnist if name == "mnist" else self.fashion)

    def digits(self, name: str, part: str) -> Labelled:
        """A part as :func:`read_mnist` names them."""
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

    def train(self, name: str, task: Task, recipe: Recipe) -> float:
        """Train, resume or just load the model called ``name``; return its CPU seconds in all."""
        stem = self.work / f"{name}-{self.budget}-seed{self.seed}"
        state, ledger = Path(f"{stem}.state"), Path(f"{stem}.seconds")
        # A schedule cannot be stretched once it has begun.
        task.identity = {**task.identity, "steps": recipe.steps}
        with holding(state, self.quiet):
            check_state(state)
            before = read_ledger(ledger)
            before = before if state.exists() else Ledger()
            done, started = before.done, process_time()
            try:
                train(task.to(self.device), recipe, state=state, quiet=self.quiet)
                done = True
            finally:
                seconds = before.seconds + (0 if before.done else process_time() - started)
                write_ledger(ledger, Ledger(seconds, done))
        task.eval()
        return seconds

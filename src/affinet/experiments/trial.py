"""What a recipe is given, and what it gives back."""

import shutil
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from time import process_time
from typing import Any, TypeVar

import torch

from affinet.data import sample
from affinet.data.download import dataset_folder
from affinet.data.idx import Labelled, read_mnist
from affinet.store.atomic import atomic_path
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


@dataclass(frozen=True)
class Trial:
    """One seed at one budget.

    Attributes:
        work: Holds the state of each model that is trained. Runs that need the same model share it.
        part: The images that are scored.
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

    def choose(self, *, smoke: T, cpu: T, paper: T) -> T:
        return {"smoke": smoke, "cpu": cpu, "paper": paper}[self.budget]

    def folder(self, name: str) -> Path:
        """The IDX files of ``mnist`` or ``fashion-mnist``; for a smoke run, the packaged digits."""
        if self.budget != "smoke":
            return dataset_folder(name, self.mnist if name == "mnist" else self.fashion)
        folder = self.work / "sample"
        folder.mkdir(parents=True, exist_ok=True)
        for path in (Path(sample.__file__).parent / "samples").glob("t10k-*"):
            for prefix in ("t10k", "train"):
                with atomic_path(folder / path.name.replace("t10k", prefix)) as copy:
                    shutil.copyfile(path, copy)
        return folder

    def digits(self, name: str, part: str) -> Labelled:
        """A part as :func:`read_mnist` names them."""
        if self.budget == "smoke":
            return sample.sample_digits()
        return read_mnist(self.folder(name), part)

    def generator(self) -> torch.Generator:
        """For the poses of the images that are scored, so that every method meets the same ones."""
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
        self.work.mkdir(parents=True, exist_ok=True)
        before = ledger.read_text().split() if state.exists() and ledger.exists() else ["0"]
        seconds, was_done, started = float(before[0]), before[1:] == ["done"], process_time()
        done = was_done
        # A schedule cannot be stretched once it has begun.
        task.identity = {**task.identity, "steps": recipe.steps}
        try:
            train(task.to(self.device), recipe, state=state, quiet=self.quiet)
            done = True
        finally:
            seconds += 0 if was_done else process_time() - started
            with atomic_path(ledger) as partial:
                partial.write_text(f"{seconds:.1f} {'done' if done else 'unfinished'}\n")
        task.eval()
        return seconds

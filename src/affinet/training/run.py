"""One run of training, for any family: its budget, device, processes, state and card."""

import hashlib
import json
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from affinet._cache import cache_folder
from affinet._progress import note
from affinet.canonical.options import OptionError
from affinet.store import migrations
from affinet.store.architecture import describe
from affinet.training.loop import Recipe, Task, train
from affinet.training.outputs import RunFiles
from affinet.training.workers import Workers, joined_workers


@contextmanager
def checking_options() -> Iterator[None]:
    """Inside, a ``ValueError`` is an option's fault, which the command reports as a usage error."""
    try:
        yield
    except ValueError as error:
        raise OptionError(str(error)) from None


@dataclass(frozen=True)
class Run:
    recipe: Recipe
    device: torch.device
    workers: Workers
    quiet: bool
    files: RunFiles

    @contextmanager
    def state_for(self, settings: Any) -> Iterator[Path | None]:
        """The file to resume from. One in the user's cache goes once the run has ended well."""
        cached = self.files.resume is True
        state = _cached_state(settings) if cached else self.files.state
        yield state
        if cached and state is not None and self.workers.leads:
            state.unlink(missing_ok=True)

    def train(self, task: Task, keep_lowest: str | None = None) -> dict[str, float]:
        with self.state_for([task.identity, describe(task.model), vars(self.recipe)]) as state:
            return train(
                task,
                self.recipe,
                state=state,
                metrics=self.files.log,
                workers=self.workers,
                quiet=self.quiet,
                restart=self.files.restart,
                keep_lowest=keep_lowest,
            )

    def name_skipped(self, reasons: Iterable[str]) -> None:
        for reason in reasons:
            note(f"Skipped: {reason}", not self.workers.leads)

    def announce(self, card: dict[str, Any], stacklevel: int) -> None:
        """Name the files that were skipped, and warn if the model is not worth using."""
        self.name_skipped(card.get("skipped", ()))
        if not card["worth_using"] and self.workers.leads:
            warnings.warn(card["verdict"], stacklevel=stacklevel + 1)


def recipe_for(steps: int | None, minutes: float | None, **settings: Any) -> Recipe:
    return Recipe(steps, 5 if steps is None and minutes is None else minutes, **settings)


@contextmanager
def running(recipe: Recipe, files: RunFiles, device: torch.device, quiet: bool) -> Iterator[Run]:
    """Join the other processes, and seed random numbers without moving the caller's."""
    with joined_workers(device) as workers, torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(recipe.seed)
        yield Run(recipe, device, workers, quiet or not workers.leads, files)


def _cached_state(settings: Any) -> Path | None:
    folder = cache_folder()
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        note(f"This run cannot be resumed ({error}); pass resume= a file to keep its state.")
        return None
    text = json.dumps(migrations.as_first_described(settings))
    return folder / f"fit-{hashlib.sha256(text.encode()).hexdigest()[:16]}.state"

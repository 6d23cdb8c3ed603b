"""The one training loop.

Each step's random numbers follow from the seed, the step and the process alone. So the saved state
needs no generator, and a resumed run repeats an unbroken one.
"""

import copy
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from time import monotonic
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from affinet._progress import note, progress_bar
from affinet.store.architecture import describe
from affinet.training.graphs import GraphedPasses
from affinet.training.optimizer import OPTIMIZERS
from affinet.training.outputs import add_metrics, open_metrics
from affinet.training.state import Best, Clock, restore_state, save_state
from affinet.training.workers import Workers

SECONDS_BETWEEN_SAVES = 10.0
_VALIDATIONS = 10
_SHORT = 200  # Steps.
_WARM_UP = 0.1
LARGEST_BATCH = 16_384


class Task(nn.Module):
    """A model with its data and loss. Draw random numbers from torch's global generators."""

    model: nn.Module
    examples: int
    identity: dict[str, Any]
    """What must not change between a saved state and the run that resumes it."""
    graphed = False
    """The task defines ``batch`` and ``batch_loss``, and a CUDA graph can replay the latter."""

    def forward(self, indices: Tensor) -> Tensor:
        """The loss on these training examples, whose indices are on the CPU."""
        return self.batch_loss(*self.batch(indices))

    def batch(self, indices: Tensor) -> Sequence[Tensor]:
        """These examples, on the model's device."""
        raise NotImplementedError

    def batch_loss(self, *batch: Tensor) -> Tensor:
        raise NotImplementedError

    def validate(self) -> dict[str, float]:
        """Scores on held-out data."""
        raise NotImplementedError


@dataclass(frozen=True)
class Recipe:
    """The run ends at ``steps`` or after ``minutes``, whichever comes first.

    Attributes:
        optimizer: ``muon``, or for the papers' recipes ``adamw`` or ``sgd``.
        rates: A factor of the learning rate for each equal part of the run, in place of one cycle.
        clip: The largest norm of a gradient.
    """

    steps: int | None = None
    minutes: float | None = None
    batch_size: int = 64
    learning_rate: float = 6e-3
    weight_decay: float = 0.02
    seed: int = 0
    optimizer: str = "muon"
    rates: tuple[float, ...] | None = None
    clip: float = 1.0

    def __post_init__(self) -> None:
        if self.steps is None and self.minutes is None:
            raise ValueError("give a budget: steps, minutes or both")
        for name, least in (("steps", 1), ("batch_size", 2), ("seed", 0)):
            value = getattr(self, name)
            if value is not None and (not isinstance(value, int) or value < least):
                raise ValueError(
                    f"{name} must be a whole number of at least {least}, got {value!r}"
                )
        if self.batch_size > LARGEST_BATCH:
            raise ValueError(
                f"batch_size {self.batch_size:,} is past the limit of {LARGEST_BATCH:,}"
            )
        for name in ("minutes", "learning_rate"):
            value = getattr(self, name)
            if value is not None and not 0 < value < math.inf:
                raise ValueError(f"{name} must be above 0, got {value}")

    def share_done(self, clock: Clock) -> float:
        by_steps = clock.step / self.steps if self.steps else 0
        return max(by_steps, clock.seconds / (60 * self.minutes) if self.minutes else 0)

    def rate_at(self, share: float) -> float:
        """One cycle: a linear rise, then half a cosine down to zero."""
        if self.rates is not None:
            return self.learning_rate * self.rates[int(share * len(self.rates))]
        if share < _WARM_UP:
            return self.learning_rate * (0.05 + 0.95 * share / _WARM_UP)
        return (
            self.learning_rate * (1 + math.cos(math.pi * (share - _WARM_UP) / (1 - _WARM_UP))) / 2
        )


@lru_cache(maxsize=2)
def _shuffled(examples: int, seed: int, epoch: int) -> np.ndarray:
    return np.random.default_rng([seed, epoch]).permutation(examples)


def _batch(examples: int, recipe: Recipe, turn: int) -> Tensor:
    places = range(turn * recipe.batch_size, (turn + 1) * recipe.batch_size)
    return torch.tensor(
        [_shuffled(examples, recipe.seed, i // examples)[i % examples] for i in places]
    )


def _seed(device: torch.device, *words: int) -> None:
    seed = int(np.random.SeedSequence(words).generate_state(1)[0])
    # torch.manual_seed is slow where it has to leave a note for a GPU that was never started.
    (torch.default_generator.manual_seed if device.type == "cpu" else torch.manual_seed)(seed)


def _own_random_numbers(device: torch.device) -> AbstractContextManager:
    if device.type in ("cuda", "mps"):
        return torch.random.fork_rng([device], device_type=device.type)
    return torch.random.fork_rng([])


@contextmanager
def _flushing_denormals() -> Iterator[None]:
    """The moments of dead units decay into denormal numbers, which made steps four times slower."""
    flushed_before = not (torch.full((), 1e-30, device="cpu") * 1e-10).item()
    torch.set_flush_denormal(True)
    try:
        yield
    finally:
        torch.set_flush_denormal(flushed_before)


def _backpropagate(task: nn.Module, loss: Tensor, clip: float) -> Tensor:
    task.zero_grad()
    loss.backward()
    norm = nn.utils.clip_grad_norm_(task.parameters(), clip)
    if not (norm.is_cpu and norm.isfinite()):
        for parameter in task.parameters():
            if parameter.grad is not None:
                parameter.grad.nan_to_num_(0, 0, 0)
    return loss.detach()


def take_step(
    task: nn.Module, optimizer: torch.optim.Optimizer, indices: Tensor, clip: float = 1.0
) -> Tensor:
    """One update. It reads nothing back from the device."""
    loss = _backpropagate(task, task(indices), clip)
    optimizer.step()
    return loss


def _stepper(
    task: Task, optimizer: torch.optim.Optimizer, clip: float, workers: Workers
) -> Callable[[Tensor], Tensor]:
    """A function that takes one step on the examples with these indices."""
    if not (task.graphed and workers.count == 1 and next(task.parameters()).is_cuda):
        runner = workers.in_step(task)
        return lambda indices: take_step(runner, optimizer, indices, clip)
    passes = GraphedPasses(task, lambda *batch: _backpropagate(task, task.batch_loss(*batch), clip))

    def step(indices: Tensor) -> Tensor:
        loss = passes(*task.batch(indices))
        optimizer.step()
        return loss

    return step


def train(
    task: Task,
    recipe: Recipe,
    *,
    state: Path | None = None,
    metrics: Path | None = None,
    workers: Workers | None = None,
    quiet: bool = False,
    restart: bool = False,
    keep_lowest: str | None = None,
) -> dict[str, float]:
    """Train ``task.model``, and return the line of metrics of the weights that it is left with.

    Args:
        state: A file that is rewritten every few seconds, and resumed from if it exists.
        metrics: A JSON Lines file, which gets a line at each validation.
        restart: Write over the state in place of resuming from it.
        keep_lowest: Leave the model with the weights that had the lowest of this score, and not
            with the last.
    """
    workers = workers or Workers()
    quiet, metrics = quiet or not workers.leads, metrics if workers.leads else None
    model = task.model
    device = next(model.parameters()).device
    optimizer = OPTIMIZERS[recipe.optimizer](model.parameters(), weight_decay=recipe.weight_decay)
    settings = {"model": describe(model), "seed": recipe.seed, "batch_size": recipe.batch_size}
    settings |= {"learning_rate": recipe.learning_rate, "weight_decay": recipe.weight_decay}
    settings |= {"optimizer": recipe.optimizer, **task.identity}

    clock, best = Clock(), None
    if state is not None and not restart and workers.agree(state.exists()):
        clock, best = restore_state(state, model, optimizer, settings)
        note(f"Resuming from {state} at step {clock.step}.", quiet)
    open_metrics(metrics, clock.step)
    step = _stepper(task, optimizer, recipe.clip, workers)

    def save() -> None:
        if state is not None and workers.leads:
            save_state(state, model, optimizer, clock, settings, best)

    def validate(losses: list[Tensor]) -> dict[str, float]:
        workers.share_buffers(model)
        _seed(device, recipe.seed)
        with torch.no_grad():
            line = {
                "step": clock.step,
                "seconds": round(clock.seconds, 1),
                **task.eval().validate(),
            }
        task.train()
        if losses:
            line["loss"] = torch.stack(losses).nanmean().item()
        if metrics is not None:
            add_metrics(metrics, line)
        return workers.agree(line)

    def is_best(line: dict[str, float]) -> bool:
        return keep_lowest is None or best is None or line[keep_lowest] <= best.line[keep_lowest]

    # A file that cannot be written should fail now, not at the first save.
    save()
    task.train()
    line: dict[str, float] = {}
    losses: list[Tensor] = []
    started, saved_at = monotonic() - clock.seconds, clock.seconds
    validated_at, first_step = clock.seconds, clock.step
    with _own_random_numbers(device), torch.enable_grad(), progress_bar("Training", quiet) as show:
        while (share := recipe.share_done(clock)) < 1:
            optimizer.param_groups[0]["lr"] = recipe.rate_at(share)
            turn = clock.step * workers.count + workers.rank
            _seed(device, recipe.seed, turn, 1)
            indices = _batch(task.examples, recipe, turn)
            with _flushing_denormals():
                losses.append(step(indices))
            if device.type == "cuda" and clock.step == first_step:
                # The first step compiles the kernels, which must not use up a budget of minutes.
                started = monotonic() - clock.seconds
            clock = Clock(clock.step + 1, workers.agree(monotonic() - started))

            done = recipe.share_done(clock)
            due = int(done * _VALIDATIONS) > int(share * _VALIDATIONS)
            # A short run should not spend its time validating. A repeatable one ignores the time.
            short = recipe.steps < _SHORT if recipe.steps else clock.seconds - validated_at <= 5
            if due and done < 1 and not short:
                line, losses, validated_at = validate(losses), [], clock.seconds
                if keep_lowest is not None and is_best(line):
                    best = Best(line, copy.deepcopy(model.state_dict()))
            if clock.seconds - saved_at >= SECONDS_BETWEEN_SAVES:
                save()
                saved_at = clock.seconds
            show(done, _summary(clock, line))
        line = validate(losses)
        save()
        show(1, _summary(clock, line))
    if best is not None and not is_best(line):
        model.load_state_dict(best.weights)
        return best.line
    return line


def _summary(clock: Clock, line: dict[str, float]) -> str:
    scores = (f"{key} {value:.3g}" for key, value in line.items() if key not in ("step", "seconds"))
    return ", ".join([f"step {clock.step}", *scores])

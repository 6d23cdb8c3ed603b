"""What most recipes share: training and scoring a classifier, and recording a learning curve."""

import math
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from affinet._progress import counting
from affinet.data.idx import Labelled
from affinet.reproduce.training.judge import HardFirst
from affinet.reproduce.trial import Outcome, Trial
from affinet.training.bank import to_device
from affinet.training.loop import Recipe, Task

Show = Callable[[Tensor], Tensor]
"""Converts a batch of stored uint8 images to a model's input."""

_MONITORED_IMAGES = 200
_SCORED_AT_ONCE = 100


def standardised(images: Tensor, mean: float = 0.1307, std: float = 0.3081) -> Tensor:
    """Standardise images, by default with the mean and deviation of MNIST."""
    return (images - mean) / std


class Classify(Task):
    """Trains by cross-entropy. Its progress score uses training images and selects nothing."""

    def __init__(
        self, model: nn.Module, training: Labelled, show: Show, smoothing: float = 0.0
    ) -> None:
        super().__init__()
        self.model, self.show, self.smoothing = model, show, smoothing
        self.images, self.labels = training
        self.examples, self.identity = len(self.labels), {"images": len(self.labels)}

    def batch(self, indices: Tensor) -> Labelled:
        device = next(self.parameters()).device
        images, labels = (to_device(x[indices], device) for x in (self.images, self.labels))
        return self.show(images), labels

    def batch_loss(self, *batch: Tensor) -> Tensor:
        images, labels = batch
        return cross_entropy(self.model(images), labels, label_smoothing=self.smoothing)

    def validate(self) -> dict[str, float]:
        images, labels = self.batch(torch.arange(min(self.examples, _MONITORED_IMAGES)))
        return {"training_accuracy": (self.model(images).argmax(1) == labels).float().mean().item()}


class GraphedClassify(Classify):
    """For the papers' networks, whose passes never involve the host."""

    graphed = True


class ClassifyHardFirst(Classify):
    """Samples hard images more often, for a network that has already learned the easy ones."""

    model: HardFirst

    def __init__(self, model: nn.Module, training: Labelled, show: Show, smoothing: float) -> None:
        super().__init__(HardFirst(model, len(training[1])), training, show, smoothing)

    def forward(self, indices: Tensor) -> Tensor:
        drawn, weights = self.model.draw(len(indices))
        images, labels = self.batch(drawn.cpu())
        logits = self.model(images)
        losses = cross_entropy(logits, labels, reduction="none")
        # Label smoothing leaves this much loss on an image that is classified perfectly.
        self.model.record(drawn, losses + math.log(1 - self.smoothing))
        return weights @ cross_entropy(
            logits, labels, reduction="none", label_smoothing=self.smoothing
        )


@torch.no_grad()
def predict_in_batches(trial: Trial, answer: Callable[[Tensor], Tensor], images: Tensor) -> Tensor:
    """Apply ``answer`` to all images in batches, and concatenate the results."""
    found = []
    with counting("Scoring", len(images), trial.quiet) as advance:
        for batch in images.split(_SCORED_AT_ONCE):
            found.append(answer(batch.to(trial.device)).cpu())
            advance(len(batch))
    return torch.cat(found)


def percent(wrong: Tensor) -> float:
    return round(100 * wrong.double().mean().item(), 3)


def error_of(trial: Trial, logits_of: Callable[[Tensor], Tensor], scored: Labelled) -> float:
    return percent(predict_in_batches(trial, logits_of, scored[0]).argmax(1) != scored[1])


def scored_digits(trial: Trial, count: int | None = None) -> Labelled:
    """Return MNIST's test or validation digits. A smoke run gets only a few."""
    images, labels = trial.digits("mnist", trial.part)
    count = 8 if trial.budget == "smoke" else count
    return images[:count], labels[:count]


def quick_recipe(
    trial: Trial, steps: int, paper_steps: int | None = None, **changes: float
) -> Recipe:
    """Return a Muon one-cycle recipe, which learns in minutes. Smoke runs take two small steps."""
    steps = paper_steps if paper_steps and trial.budget == "paper" else steps
    recipe = replace(Recipe(steps, learning_rate=1e-2, seed=trial.seed), **changes)  # type: ignore[arg-type]
    return replace(recipe, steps=2, batch_size=4) if trial.budget == "smoke" else recipe


def published_recipe(
    trial: Trial,
    examples: int,
    rates: list[float],
    batch_size: int,
    learning_rate: float,
    weight_decay: float,
    optimizer: str = "adamw",
) -> Recipe:
    """Return a recipe with one epoch for each of ``rates``, without warm-up or clipping."""
    steps = len(rates) * math.ceil(examples / batch_size)
    settings = (batch_size, learning_rate, weight_decay, trial.seed, optimizer)
    return Recipe(steps, None, *settings, rates=tuple(rates), clip=math.inf)


def cosine(epochs: int) -> list[float]:
    return [(1 + math.cos(math.pi * epoch / epochs)) / 2 for epoch in range(epochs)]


def parameters_of(*models: nn.Module) -> int:
    return sum(weight.numel() for model in models for weight in model.parameters())


def schedule_of(recipe: Recipe) -> str:
    optimizer = {"muon": "Muon", "adamw": "AdamW", "sgd": "SGD"}[recipe.optimizer]
    return f"{recipe.steps:,} {optimizer} steps of {recipe.batch_size}"


def outcome_of(
    scores: dict[str, float],
    what: str,
    model: nn.Module,
    recipe: Recipe,
    seconds: float,
    count: int,
) -> Outcome:
    """Describe one model that was trained by ``recipe`` and scored on ``count`` images."""
    settings = {
        "summary": f"{what}; {schedule_of(recipe)}",
        "learning_rate": recipe.learning_rate,
        "weight_decay": recipe.weight_decay,
    }
    return Outcome(scores, settings, parameters_of(model), seconds, count)


class _WithCurve(nn.Module):
    """A model, and buffers that are saved in its state dict."""

    steps: Tensor
    losses: Tensor
    scores: Tensor

    def __init__(self, model: nn.Module, points: int, measures: int) -> None:
        super().__init__()
        self.model, self.config = model, {"model": model, "points": points}
        self.register_buffer("steps", torch.zeros((), dtype=torch.long))
        self.register_buffer("losses", torch.zeros(points))
        self.register_buffer("scores", torch.zeros(points, measures))


class CurveRecorder(Task):
    """Trains ``task`` and records a point of its learning curve every ``every`` steps.

    The curve is saved with the model's state, so it survives a resume.

    Args:
        measure: Returns the scores called ``names``. It must not use the global random generator.
    """

    model: _WithCurve

    def __init__(
        self,
        task: Task,
        steps: int,
        every: int,
        names: tuple[str, ...],
        measure: Callable[[], dict[str, float]],
    ) -> None:
        super().__init__()
        self.task, self.every, self.names, self.measure = task, every, names, measure
        self.model = _WithCurve(task.model, math.ceil(steps / every), len(names))
        self.examples, self.identity = task.examples, task.identity

    @torch.no_grad()
    def _score(self, point: int) -> None:
        was_training = self.training
        self.eval()
        scores = self.measure()
        self.model.scores[point] = torch.tensor([scores[name] for name in self.names])
        self.train(was_training)

    def forward(self, indices: Tensor) -> Tensor:
        point, within = divmod(int(self.model.steps), self.every)
        # An interval's last weight update happens only after its last forward pass has returned.
        if point and not within:
            self._score(point - 1)
        loss = self.task(indices)
        self.model.losses[point] += loss.detach()
        self.model.steps += 1
        return loss

    def validate(self) -> dict[str, float]:
        return self.measure()

    def curve(self) -> dict[str, list[float | None]]:
        """Return each point's step, the mean loss since the previous point, and its scores."""
        self._score(-1)
        model = self.model
        ends = (self.every * torch.arange(len(model.losses) + 1)).clamp_max(int(model.steps))
        columns = {"loss": model.losses.cpu() / ends.diff()}
        columns |= zip(self.names, model.scores.T, strict=True)
        return {"step": ends[1:].tolist()} | {
            name: [round(x, 5) if math.isfinite(x) else None for x in column.tolist()]
            for name, column in columns.items()
        }

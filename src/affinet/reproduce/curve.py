"""A learning curve that is saved with the model's state, so that it survives every resume."""

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn

from affinet.training.loop import Task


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


class Watched(Task):
    """Trains as ``task`` does, and keeps a point for every ``every`` of its ``steps``.

    Args:
        measure: Gives the scores called ``names``. It must draw no global random numbers.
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
        # A stretch's last update is made only after its last forward pass has returned.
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

"""Trains a :class:`PolarCNN` to predict an object's class and orientation, from upright examples.

Nine examples in ten are soon too easy to teach anything. Hard ones are drawn more often, and
weighted down to match, so the loss keeps its minimum.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn

from affinet.data.idx import Labelled
from affinet.models.polar_cnn import PolarCNN
from affinet.store.architecture import describe
from affinet.training.loop import Task

_UNSEEN = 0.3


class HardFirst(nn.Module):
    """A network and each example's recent loss, so that a saved state holds both."""

    difficulty: Tensor

    def __init__(self, network: nn.Module, examples: int) -> None:
        super().__init__()
        self.network = network
        self.register_buffer("difficulty", torch.full((examples,), -1.0))

    def forward(self, images: Tensor) -> Tensor:
        return self.network(images)

    def draw(self, count: int) -> tuple[Tensor, Tensor]:
        """Draw examples, and return their indices and weights for their losses that sum to 1."""
        odds = (torch.where(self.difficulty < 0, _UNSEEN, self.difficulty) + 0.005).sqrt()
        drawn = torch.multinomial(odds, count)
        weights = 1 / odds[drawn]
        return drawn, weights / weights.sum()

    def record(self, drawn: Tensor, losses: Tensor) -> None:
        now, before = losses.detach().clamp(0, 1), self.difficulty[drawn]
        self.difficulty[drawn] = (now + torch.where(before < 0, 0.02, before)) / 2


Turned = Callable[[Tensor], tuple[Tensor, Tensor]]
"""Maps upright uint8 images to centred ones in random poses, and their clockwise radians."""

_POSE_SHARE = 0.3
_POSE_WIDTH = math.radians(18)
_WATCHED = 200


class _Learner(HardFirst):
    """Saved states hold this class's name, and resume only if it matches."""

    network: PolarCNN


class JudgeTask(Task):
    """Trains one softmax over all rotations and classes, on batches that favour hard examples.

    Args:
        bfloat16: Run the network in that type, which is faster where the processor has it.
    """

    model: _Learner

    def __init__(
        self, network: PolarCNN, training: Labelled, turned: Turned, bfloat16: bool = False
    ) -> None:
        super().__init__()
        self.in_bfloat16 = bfloat16
        self.images, self.labels = training
        self.examples, self.turned = len(self.labels), turned
        self.model = _Learner(network, self.examples)
        self.identity = {"images": self.examples, "network": describe(network)}

    def _read(self, indices: Tensor) -> tuple[Tensor, Tensor]:
        """Return the true class's log-probability at each rotation, and the true angles."""
        device = self.model.difficulty.device
        images, angles = self.turned(self.images[indices.cpu()].to(device))
        with torch.autocast(device.type, torch.bfloat16, enabled=self.in_bfloat16):
            logits = self.model.network.turns(images).float()
        joint = logits.flatten(1).log_softmax(1).view_as(logits)
        return joint[torch.arange(len(joint)), :, self.labels[indices.cpu()].to(device)], angles

    def forward(self, indices: Tensor) -> Tensor:
        drawn, weights = self.model.draw(len(indices))
        fits, angles = self._read(drawn)
        turns = torch.arange(fits.shape[1], device=fits.device) * (2 * math.pi / fits.shape[1])
        target = ((turns - angles[:, None]).cos() / _POSE_WIDTH**2).softmax(1)
        class_loss, pose_loss = -fits.logsumexp(1), -(target * fits).sum(1)
        self.model.record(drawn, class_loss)
        return (weights * class_loss.lerp(pose_loss, _POSE_SHARE)).sum()

    def validate(self) -> dict[str, float]:
        fits, _ = self._read(torch.arange(min(self.examples, _WATCHED)))
        return {"training_loss": -fits.logsumexp(1).mean().item()}

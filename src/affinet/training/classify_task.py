"""Teaching a classifier, on images in random poses."""

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from affinet.data.idx import Labelled
from affinet.geometry.groups import Group
from affinet.geometry.poses import PoseRanges
from affinet.training.bank import to_device
from affinet.training.loop import Task
from affinet.training.pose_examples import pose_images

MILD = PoseRanges(angle=10, scale=(0.9, 1.1), shear=5, shift=0.04)
"""The mild augmentation of Li et al., 2025, and a shift of a pixel or so."""


class ClassifyTask(Task):
    """Cross-entropy on square float images, which lie on the model's device with their labels."""

    def __init__(
        self, model: nn.Module, training: Labelled, validation: Labelled, ranges: PoseRanges = MILD
    ) -> None:
        super().__init__()
        self.model, self.ranges = model, ranges
        self.training_set, self.validation_set = training, validation
        self.examples = len(training[0])
        self.identity = {"images": self.examples, "ranges": vars(ranges)}

    def forward(self, indices: Tensor) -> Tensor:
        images, labels = self.training_set
        indices = to_device(indices, images.device)
        posed = pose_images(images[indices], self.ranges, Group("affine"))
        return cross_entropy(self.model(posed.images), labels[indices], label_smoothing=0.05)

    def validate(self) -> dict[str, float]:
        images, labels = self.validation_set
        verdicts = torch.cat([self.model(batch).argmax(1) for batch in images.split(250)])
        return {"accuracy": (verdicts == labels).float().mean().item()}

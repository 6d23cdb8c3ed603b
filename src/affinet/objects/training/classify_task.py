"""Teaching a classifier, on images in random poses."""

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from affinet.data.idx import Labelled
from affinet.geometry.groups import Group
from affinet.geometry.poses import PoseRanges
from affinet.objects.training.examples import pose_images
from affinet.objects.training.shading import softened
from affinet.training.bank import to_device
from affinet.training.loop import Task

MILD = PoseRanges(angle=10, scale=(0.9, 1.1), shear=5, shift=0.04)
"""The mild augmentation of Li et al., 2025, and a shift of a pixel or so."""


class ClassifyTask(Task):
    """Cross-entropy on square float images, which lie on the model's device with their labels.

    Args:
        distortion: As for :func:`pose_images`.
        blur: Each image takes a random share of each neighbouring pixel, up to this; 1/3 is a
            box blur. It wraps round the edges, so it suits objects on a plain background.
        bfloat16: Run the model in that type, which is faster where the processor has it.
    """

    def __init__(
        self,
        model: nn.Module,
        training: Labelled,
        validation: Labelled,
        ranges: PoseRanges = MILD,
        *,
        distortion: float = 0.0,
        blur: float = 0.0,
        bfloat16: bool = False,
    ) -> None:
        super().__init__()
        self.distortion, self.blur, self.in_bfloat16 = distortion, blur, bfloat16
        self.model, self.ranges = model, ranges
        self.training_set, self.validation_set = training, validation
        self.examples = len(training[0])
        self.identity = {"images": self.examples, "ranges": vars(ranges)}

    def forward(self, indices: Tensor) -> Tensor:
        images, labels = self.training_set
        indices = to_device(indices, images.device)
        posed = pose_images(
            images[indices], self.ranges, Group("affine"), distortion=self.distortion
        )
        shown = posed.images
        if self.blur:
            weight = self.blur * torch.rand(len(shown), 1, 1, 1, device=shown.device)
            shown = softened(shown, weight)
        with torch.autocast(images.device.type, torch.bfloat16, enabled=self.in_bfloat16):
            logits = self.model(shown).float()
        return cross_entropy(logits, labels[indices], label_smoothing=0.05)

    def validate(self) -> dict[str, float]:
        images, labels = self.validation_set
        verdicts = torch.cat([self.model(batch).argmax(1) for batch in images.split(250)])
        return {"accuracy": (verdicts == labels).float().mean().item()}

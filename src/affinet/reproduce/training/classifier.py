"""Trains a classifier on images in random poses, and provides photometric augmentation."""

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, interpolate

from affinet.data.idx import Labelled
from affinet.geometry.foreground import foreground_moments
from affinet.geometry.groups import Group
from affinet.geometry.poses import PoseRanges
from affinet.objects.training.examples import pose_images
from affinet.training.bank import to_device
from affinet.training.loop import Task

_PIXELS_A_KNOT = 7
_DIGIT_VARIANCE = 50.0  # In px², of a full-size MNIST digit, summed over both axes.


def softened(images: Tensor, weight: Tensor) -> Tensor:
    """Blur by mixing ``weight`` of each neighbour into each pixel, wrapping at the edges."""
    for axis in (2, 3):
        images = images + weight * (images.roll(1, axis) + images.roll(-1, axis) - 2 * images)
    return images


def shaded(images: Tensor, strength: float) -> Tensor:
    """Vary the gamma, light the object unevenly, and blur it in proportion to its size.

    Uneven light shifts the foreground's moments, so the network sees slightly different frames.
    """
    count, device = len(images), images.device

    def uniform() -> Tensor:
        return torch.rand(count, 1, 1, 1, device=device)

    images = images ** (0.6 * strength * (2 * uniform() - 1)).exp()
    knots = [side // _PIXELS_A_KNOT for side in images.shape[2:]]
    light = interpolate(
        torch.randn(count, 1, *knots, device=device), images.shape[2:], mode="bicubic"
    )
    images = images * (0.35 * strength * light).exp()
    covariance = foreground_moments(images)[1]
    size = ((covariance[:, 0, 0] + covariance[:, 1, 1]) / _DIGIT_VARIANCE).clamp_max(1)
    for _ in range(2):
        weight = 0.3 * strength * size[:, None, None, None] * (1.6 * uniform() - 0.6).relu()
        images = softened(images, weight)
    return images


MILD = PoseRanges(angle=10, scale=(0.9, 1.1), shear=5, shift=0.04)
"""The mild augmentation of Li et al., 2025, and a shift of a pixel or so."""


class ClassifyTask(Task):
    """Trains by cross-entropy. The square float images are on the model's device with their labels.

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

"""How well a digit's centroid alone predicts its rotation."""

import torch
from torch import Tensor

from affinet.data.protocols import LEAK_FREE, PUBLISHED, random_affine, warp_digits
from affinet.geometry.poses import turn_of
from affinet.reproduce.trial import Outcome, Trial

# MNIST's foreground lies half a pixel right of and below the middle: 45 degrees clockwise from the
# x axis.
_UPRIGHT_BEARING = 45.0


def centroid_errors(images: Tensor, linear: Tensor) -> Tensor:
    """Return the degrees between each warp's rotation and that of the foreground's centroid."""
    ys, xs = (torch.arange(side) - (side - 1) / 2 for side in images.shape[2:])
    bearing = torch.atan2(images.sum((1, 3)) @ ys, images.sum((1, 2)) @ xs).rad2deg()
    return ((bearing - _UPRIGHT_BEARING - turn_of(linear) + 180) % 360 - 180).abs()


def measure_leak(trial: Trial) -> Outcome:
    digits, _ = trial.digits("mnist", trial.part)
    warped, matrix = warp_digits(digits, LEAK_FREE, trial.generator())
    protocols = {
        "published": random_affine(digits / 255, PUBLISHED["gl2"], trial.generator()),
        "leak-free": (warped, matrix[:, :2, :2]),
    }
    scores = {}
    for name, (images, linear) in protocols.items():
        errors = centroid_errors(images, linear)
        scores[f"{name}-within-90"] = 100 * int((errors < 90).sum()) / len(errors)
        scores[f"{name}-median"] = errors.median().item()
    summary = "no training: the bearing of the ink's centroid from the middle"
    return Outcome(scores, {"summary": summary}, test_images=len(digits))

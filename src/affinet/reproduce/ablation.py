"""Ablations of a short training of the digit canonicalizer, without its judge."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from affinet.canonical import Canonicalizer, Centred, DetPooling, Whitening
from affinet.geometry.foreground import foreground_moments
from affinet.geometry.matrices import eye_like, multiply
from affinet.geometry.warp import between, centre_of, warp
from affinet.models import PoseField, PoseNet
from affinet.objects.training.task import PoseTask
from affinet.reproduce.classifying import outcome_of, quick_recipe, scored_digits
from affinet.reproduce.leak_free import (
    RANGES,
    canonicalized_reader,
    pose_task,
    posed_errors,
    upright_classifier,
    whitening,
)
from affinet.reproduce.trial import Outcome, Trial
from affinet.training.losses import scored_by_area

CHANGES = {
    "baseline": "Whitening, extended similarity invariants, mixture loss, mode pooling",
    "published-stencils": "The authors' 7 x 7 filters, whose sigma is 0.714 and not 1.1",
    "narrow-stencils": "The corrected stencils at the authors' sigma, 0.714",
    "affine-invariants": "The paper's affine invariants",
    "paper-invariants": "The paper's similarity invariants",
    "det-pooling": "Det-Pooling, and a mixture loss that weighs the votes by their determinants",
    "pooled-loss": "The loss is on the weighted mean of the votes",
    "no-whitening": "The ink is centred, but not zoomed or sheared",
    "plain-cnn": "3 x 3 convolutions and a plain head",
}
_NETWORKS: dict[str, dict[str, Any]] = {
    "published-stencils": {"stencils": "published"},
    "narrow-stencils": {"sigma": 0.714},
    "affine-invariants": {"group": "affine", "invariants": "paper"},
    "paper-invariants": {"invariants": "paper"},
    "plain-cnn": {"group": None},
}


class _CentroidOnly(Whitening):
    def forward(self, images: Tensor, view_size: Sequence[int]) -> Centred:
        found, size = super().forward(images, view_size), (self.side, self.side)
        linear, centroid = eye_like(found.linear), foreground_moments(images)[0]
        image = warp(images, between(linear, centroid, centre_of(size, images)), size)
        return found._replace(image=image, centre=centroid, linear=linear, unit=1.0)


class _PooledLoss(PoseTask):
    def loss(self, field: PoseField, truth: Tensor, centre: Tensor, radius: float) -> Tensor:
        assert field.logits is not None
        pose = (field.logits.softmax(1)[..., None, None] * field.poses).sum(1)
        product = multiply(pose, truth)
        return torch.linalg.matrix_norm(product - eye_like(product)).mean()


class _AreaLoss(PoseTask):
    def loss(self, field: PoseField, truth: Tensor, centre: Tensor, radius: float) -> Tensor:
        return super().loss(scored_by_area(field), truth, centre, radius)


_TASKS: dict[str, type[PoseTask]] = {"pooled-loss": _PooledLoss, "det-pooling": _AreaLoss}


def ablate(trial: Trial, change: str) -> Outcome:
    network = trial.build(
        lambda: PoseNet(widths=(12, 24, 48), depths=(1, 2, 3), **_NETWORKS.get(change, {}))
    )
    centring = _CentroidOnly(anchor=(0.5, 0.5)) if change == "no-whitening" else whitening()
    pooling = DetPooling() if change == "det-pooling" else None
    canon = Canonicalizer(network, centring, pooling, ranges=RANGES)
    task = pose_task(trial, canon, _TASKS.get(change, PoseTask))
    recipe = quick_recipe(trial, 600, 20_000, batch_size=32)
    seconds = trial.train(f"ablation.{change}", task, recipe)

    scored = scored_digits(trial, 2_500 if trial.budget == "cpu" else None)
    read = canonicalized_reader(canon, upright_classifier(trial)[0])
    scores = posed_errors(trial, read, ["leak-free", "wide"], scored)
    return outcome_of(scores, CHANGES[change], canon, recipe, seconds, len(scored[1]))

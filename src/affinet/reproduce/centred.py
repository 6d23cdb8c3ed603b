"""Our baselines for the published tables, which normalise moments and then classify.

All use the papers' training sets, and have fewer parameters than their smallest network.
"""

from dataclasses import dataclass

from torch import Tensor, nn

from affinet.geometry.foreground import foreground_moments
from affinet.geometry.groups import Group
from affinet.geometry.matrices import eye_like, polar_angle
from affinet.geometry.poses import PoseRanges
from affinet.geometry.warp import between, centre_of, warp
from affinet.models import CompactCNN, PolarCNN
from affinet.objects.centring import Whitening
from affinet.objects.training.examples import pose_images
from affinet.reproduce.classifying import (
    Classify,
    error_of,
    outcome_of,
    quick_recipe,
    scored_digits,
)
from affinet.reproduce.cvpr import ROTATION_SCALE_SETS, problem_of
from affinet.reproduce.data.warps import PUBLISHED, random_affine
from affinet.reproduce.iclr import published_errors, training_digits, warped
from affinet.reproduce.training.judge import JudgeTask
from affinet.reproduce.trial import Outcome, Trial
from affinet.training.loop import Recipe

_SIDE = 28
# The paper budget trains this many times as long as the cpu budget.
_LONGER = 10


def rescaled(images: Tensor, radius: float, recentre: bool = True) -> Tensor:
    """Scale light objects on black to a root mean square ``radius`` in pixels."""
    centroid, covariance = foreground_moments(images)
    scale = radius / (covariance[:, 0, 0] + covariance[:, 1, 1]).sqrt()
    about = centroid if recentre else centre_of(images.shape[2:], images)
    linear = eye_like(covariance) * scale[:, None, None]
    matrix = between(linear, about, centre_of((_SIDE, _SIDE), images))
    return warp(images, matrix, (_SIDE, _SIDE), mode="bicubic", antialias=False)


@dataclass(frozen=True)
class _Plan:
    """The settings for one data set. ``radius`` goes to :func:`rescaled`; ``None`` whitens."""

    radius: float | None
    steps: int
    warps: PoseRanges | None = None
    distortion: float = 0.0
    recentre: bool = True

    def view(self, images: Tensor) -> Tensor:
        if self.radius is None:
            return Whitening(_SIDE)(images / 255, (_SIDE, _SIDE)).image
        return rescaled(images / 255, self.radius, self.recentre)

    def training_view(self, images: Tensor) -> Tensor:
        if self.warps is None:
            return self.view(images)
        view = self.view(images)
        return pose_images(view, self.warps, Group("affine"), distortion=self.distortion).images

    def __str__(self) -> str:
        if self.radius is None:
            return "Whitening"
        return "Zoom by moments, about the " + ("centroid" if self.recentre else "image's middle")


_ANY_ROTATION = PoseRanges(scale=(0.93, 1.07), shear=6.0)
PLANS = {
    "scale-mnist.centred": _Plan(6.8, 900),
    "scale-fashion.centred": _Plan(9.0, 900),
    "scale-fashion-0.7.centred": _Plan(9.0, 900),
    "rs-mnist.centred": _Plan(6.8, 500),
    "rs-fashion.centred": _Plan(8.2, 500),
    "rs-mnist.augmented": _Plan(6.8, 1200, _ANY_ROTATION, 0.012, recentre=False),
    "rs-fashion.augmented": _Plan(8.2, 1200, PoseRanges(scale=(0.96, 1.04), shear=2.0)),
    "mnist-to-affnist.centred": _Plan(None, 800),
    "mnist-to-affnist.augmented": _Plan(None, 1400, PoseRanges(28.0, (0.97, 1.03), 2.0), 0.008),
}


def _recipe(trial: Trial, steps: int) -> Recipe:
    steps *= _LONGER if trial.budget == "paper" else 1
    return quick_recipe(trial, steps, learning_rate=6e-3, weight_decay=0.1)


def centred_classifier(trial: Trial, run: str) -> Outcome:
    """Run a baseline for the CVPR tables. Only plans that set ``warps`` use augmentation."""
    data, plan = run.rpartition(".")[0], PLANS[run]
    problem = problem_of(trial, data)
    model: nn.Module = trial.build(
        lambda: PolarCNN(invariant=True) if data in ROTATION_SCALE_SETS else CompactCNN()
    )
    recipe = _recipe(trial, plan.steps)
    task = Classify(model, problem.training, plan.training_view, smoothing=0.1)
    seconds = trial.train(run, task, recipe, problem.score)
    scores = {problem.score: error_of(trial, lambda x: model(plan.view(x)), problem.scored)}
    what = f"{plan}, then a {type(model).__name__}"
    return outcome_of(scores, what, model, recipe, seconds, len(problem.scored[1]))


def polar_classifier(trial: Trial, protocol: str) -> Outcome:
    """Run a baseline for the ICLR protocols with rotation. It can exploit the centroid leak."""
    model = trial.build(lambda: PolarCNN(invariant=True))

    def rotated(digits: Tensor) -> tuple[Tensor, Tensor]:
        images, linear = random_affine(digits / 255, PUBLISHED[protocol])
        return images, polar_angle(linear)

    recipe, scored = _recipe(trial, 1800), scored_digits(trial)
    task = JudgeTask(model, training_digits(trial), rotated)
    seconds = trial.train(f"{protocol}.polar", task, recipe)
    scores = published_errors(trial, model, [protocol], scored)
    what = "PolarCNN, trained on the protocol's warps and their angles"
    return outcome_of(scores, what, model, recipe, seconds, len(scored[1]))


def rescaled_classifier(trial: Trial) -> Outcome:
    """Run a baseline for the ICLR scale protocol, where enlarged digits are clipped."""
    model = trial.build(CompactCNN)

    def show(digits: Tensor) -> Tensor:
        view = rescaled(warped(digits, "scale"), 6.8)
        slight = PoseRanges(8.0, (0.95, 1.05), 5.0)
        return pose_images(view, slight, Group("affine"), distortion=0.008).images

    recipe, scored = _recipe(trial, 2500), scored_digits(trial)
    task = Classify(model, training_digits(trial), show, smoothing=0.1)
    seconds = trial.train("scale.centred", task, recipe)
    scores = published_errors(trial, lambda x: model(rescaled(x, 6.8)), ["scale"], scored)
    what = "Zoom by moments, then a CompactCNN trained on the protocol's warps and mild ones"
    return outcome_of(scores, what, model, recipe, seconds, len(scored[1]))

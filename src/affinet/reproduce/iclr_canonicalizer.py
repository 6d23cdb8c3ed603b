"""The canonicalizer of Li et al., ICLR 2025, Tables 1 to 3, and its use of the centroid leak."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn

from affinet.canonical import DetPooling
from affinet.data.idx import Labelled
from affinet.data.protocols import PUBLISHED, random_affine, warp_about_ink, warp_digits
from affinet.geometry.matrices import eye_like, inverse2, multiply
from affinet.geometry.poses import turn_of
from affinet.geometry.warp import between, centre_of, warp
from affinet.models import PoseResNet
from affinet.objects.training.task import mixture_loss, scored_by_area
from affinet.reproduce.classifying import (
    answers,
    cosine,
    outcome_of,
    parameters_of,
    percent,
    published_recipe,
    quick_recipe,
    scored_digits,
    standardised,
)
from affinet.reproduce.curve import Watched
from affinet.reproduce.iclr import (
    GROUPS,
    plain_classifier,
    pretrained_resnet,
    published_errors,
    training_digits,
)
from affinet.reproduce.trial import Outcome, Trial
from affinet.training.bank import to_device
from affinet.training.loop import Recipe, Task

LONG_EPOCHS = 44
_SIDE = 28
_WATCHED = 1000
_MEASURES = ("median_degrees", "mean_degrees", "over_90_degrees_percent")


class Undo(Task):
    """The paper's loss: the mean squared entry of ``P M - I``, for the pose that pooling picks."""

    def __init__(self, model: nn.Module, digits: Tensor, protocol: str) -> None:
        super().__init__()
        self.model, self.digits, self.ranges = model, digits, PUBLISHED[protocol]
        self.pooling = DetPooling()
        self.examples, self.identity = len(digits), {"images": len(digits)}

    def pose(self, images: Tensor) -> Tensor:
        """Estimate the pose from the central 28 px, which is all that training has seen."""
        start = (images.shape[-1] - _SIDE) // 2
        seen = images[..., start : start + _SIDE, start : start + _SIDE]
        return self.pooling(self.model(standardised(seen)))[0].pose

    def loss(self, images: Tensor, linear: Tensor) -> Tensor:
        product = multiply(self.pose(images), linear)
        return (product - eye_like(product)).square().mean()

    def forward(self, indices: Tensor) -> Tensor:
        digits = to_device(self.digits[indices], next(self.parameters()).device)
        return self.loss(*random_affine(digits / 255, self.ranges))

    def validate(self) -> dict[str, float]:
        return {"training_loss": self(torch.arange(min(self.examples, 64))).item()}


class _UndoAsMixture(Undo):
    """A loss for short runs with rotations, where the paper's loss shrinks all poses to 0."""

    def loss(self, images: Tensor, linear: Tensor) -> Tensor:
        field = scored_by_area(self.model(standardised(images)))
        return mixture_loss(field, linear, linear[:, 0], math.inf)


def view_of(images: Tensor, pose: Tensor) -> Tensor:
    """The pose applied as it is, bilinearly and about the middle, onto 28 px."""
    size = (_SIDE, _SIDE)
    matrix = between(pose, centre_of(images.shape[2:], images), centre_of(size, images))
    return warp(images, matrix, size, antialias=False).nan_to_num()


def _angle_error(pose: Tensor, linear: Tensor) -> Tensor:
    return turn_of(multiply(pose, linear)).abs()


def _fast_learning_network(group: str) -> PoseResNet:
    """Build a network that learns rotations early, with wide stencils and near-identity blocks."""
    network = PoseResNet(group=group, depth=8, sigma=1.1, published=True)
    for name, weight in network.named_parameters():
        if name.endswith("bn2.weight"):
            nn.init.constant_(weight, 0.1)
    return network


def _pose_training(trial: Trial, protocol: str) -> tuple[Undo, str, Recipe]:
    digits, group = training_digits(trial)[0], GROUPS[protocol]
    kind, what = Undo, "PoseResNet-8"
    if trial.budget in ("long", "paper"):
        network, what = (
            trial.build(lambda: PoseResNet(group=group, published=True)),
            "PoseResNet-32",
        )
        # The paper's learning rate, and for the shorter schedule the higher one of its code.
        epochs, rate = (200, 1e-3) if trial.budget == "paper" else (LONG_EPOCHS, 2e-3)
        recipe = published_recipe(trial, len(digits), cosine(epochs), 128, rate, 0.01)
    elif protocol == "scale":
        network = trial.build(lambda: PoseResNet(group=group, depth=8, published=True))
        recipe = quick_recipe(trial, 400, batch_size=32)
    else:
        network = trial.build(lambda: _fast_learning_network(group))
        kind, what = _UndoAsMixture, "PoseResNet-8 with sigma 1.1 and a mixture loss,"
        recipe = quick_recipe(trial, 1200, batch_size=32)
    return kind(network, digits, protocol), what, recipe


def _watched(trial: Trial, task: Undo, recipe: Recipe) -> Watched:
    """Record a learning curve with a point for each epoch, on fixed validation digits."""
    digits = trial.digits("mnist", "validation")[0][:_WATCHED]
    images, linear = random_affine(digits / 255, task.ranges, trial.generator())

    def measure() -> dict[str, float]:
        degrees = _angle_error(answers(replace(trial, quiet=True), task.pose, images), linear)
        found = degrees.median().item(), degrees.mean().item(), percent(degrees > 90)
        return dict(zip(_MEASURES, found, strict=True))

    assert recipe.steps is not None
    return Watched(task, recipe.steps, recipe.steps // LONG_EPOCHS, _MEASURES, measure)


def _leak_free(digits: Tensor, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    images, matrix = warp_digits(digits, generator=generator)
    return images, matrix[:, :2, :2]


def leak_scores(
    trial: Trial,
    pose_of: Callable[[Tensor], Tensor],
    classify: Callable[[Tensor], Tensor],
    scored: Labelled,
) -> dict[str, float]:
    """Score the error, the true pose's error and gross pose errors, with and without the leak."""
    ranges, (digits, labels) = PUBLISHED["gl2"], scored
    sets: dict[str, Callable[[Tensor, torch.Generator], tuple[Tensor, Tensor]]] = {
        "gl2": lambda digits, poses: random_affine(digits / 255, ranges, poses),
        "gl2-about-ink": lambda digits, poses: warp_about_ink(digits / 255, ranges, poses),
        "leak-free": _leak_free,
    }

    def answer(places: Tensor, images: Tensor, linear: Tensor) -> Tensor:
        images, linear = (x[places.cpu()].to(trial.device) for x in (images, linear))
        pose = pose_of(images)
        verdicts = [classify(view_of(images, p)).argmax(1) for p in (pose, inverse2(linear))]
        return torch.stack([*verdicts, _angle_error(pose, linear) > 90], 1)

    scores = {}
    for name, make in sets.items():
        images, linear = make(digits, trial.generator())
        answer_of = partial(answer, images=images, linear=linear)
        found, ideal, far = answers(trial, answer_of, torch.arange(len(labels))).unbind(1)
        scores[name] = percent(found != labels)
        scores[f"{name}-true-pose"] = percent(ideal != labels)
        scores[f"{name}-over-90"] = percent(far)
    return scores


def canonicalizer(trial: Trial, protocol: str) -> Outcome:
    """Det-Pooling's pose before the frozen mild classifier, which other runs share."""
    long = trial.budget == "long"
    if trial.budget == "paper":
        # Missing weights should raise an error now, not after 200 epochs.
        pretrained_resnet(trial.resnet50)
    task, what, recipe = _pose_training(trial, protocol)
    watched = _watched(trial, task, recipe) if long else None
    seconds = trial.train(f"{protocol}.canonicalizer", watched or task, recipe)
    classifier = plain_classifier(replace(trial, budget="cpu") if long else trial, "mild")

    def classify(views: Tensor) -> Tensor:
        return classifier.model(standardised(views))

    def logits_of(images: Tensor) -> Tensor:
        return classify(view_of(images, task.pose(images)))

    scored = scored_digits(trial, 2_500 if trial.budget == "cpu" else None)
    without_leak = protocol == "gl2" and trial.budget != "cpu"
    scores = published_errors(trial, logits_of, [] if without_leak else [protocol], scored)
    if without_leak:
        scores |= leak_scores(trial, task.pose, classify, scored)
    what += " before the cpu budget's mild classifier" if long else " before the mild classifier"
    seconds += classifier.seconds
    outcome = outcome_of(scores, what, task.model, recipe, seconds, len(scored[1]))
    outcome.parameters = parameters_of(task.model, classifier.model)
    outcome.curve = watched.curve() if watched else {}
    return outcome

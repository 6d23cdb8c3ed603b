"""The classifiers and the canonicalizer of Li et al., ICLR 2025, on the published protocol."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from affinet._extras import require
from affinet.canonical.pooling import DetPooling
from affinet.data.idx import Labelled
from affinet.data.protocols import PUBLISHED, random_affine
from affinet.experiments.classifying import (
    Classify,
    cosine,
    error_of,
    outcome_of,
    parameters_of,
    published_recipe,
    quick_recipe,
    scored_digits,
    standardised,
)
from affinet.experiments.trial import Outcome, Trial
from affinet.geometry.matrices import eye_like, multiply
from affinet.geometry.warp import between, centre_of, warp
from affinet.models import CompactCNN, EquivarCNN, PoseResNet, ResNet
from affinet.training.bank import to_device
from affinet.training.loop import Recipe, Task
from affinet.training.pose_task import mixture_loss, scored_by_area

GROUPS = {"gl2": "affine", "rs": "similarity", "scale": "scale"}
PRETRAINED = "resnet50.a1_in1k"


class Trained(NamedTuple):
    model: nn.Module
    what: str
    recipe: Recipe
    seconds: float


def training_digits(trial: Trial) -> Labelled:
    """The paper says 50,000, and its code uses all 60,000. That leaves none to validate on."""
    everything = trial.budget == "paper" and trial.part == "test"
    return trial.digits("mnist", "all-train" if everything else "train")


def warped(digits: Tensor, protocol: str, generator: torch.Generator | None = None) -> Tensor:
    images = digits / 255
    return (
        images
        if protocol == "upright"
        else random_affine(images, PUBLISHED[protocol], generator)[0]
    )


def published_errors(
    trial: Trial, logits_of: Callable[[Tensor], Tensor], protocols: Sequence[str], scored: Labelled
) -> dict[str, float]:
    """Upright and in each protocol. ``logits_of`` takes images in [0, 1]."""
    digits, labels = scored
    return {
        name: error_of(trial, logits_of, (warped(digits, name, trial.generator()), labels))
        for name in ("upright", *protocols)
    }


def pretrained_resnet() -> ResNet:
    """An ImageNet ResNet-50 with a new stride-1 stem, no max pool and a new last layer."""
    weights = require("timm", "vision").create_model(PRETRAINED, pretrained=True).state_dict()
    model = ResNet(group=None, depth=50)
    new = {key: x for key, x in model.state_dict().items() if key.startswith(("conv1.", "fc."))}
    model.load_state_dict(weights | new)
    return model


def _fine_tuning(trial: Trial) -> Recipe:
    rates = [0.1 ** ((epoch >= 16) + (epoch >= 25)) for epoch in range(50)]
    return published_recipe(trial, len(training_digits(trial)[1]), rates, 128, 1e-3, 5e-4, "sgd")


def _train(trial: Trial, name: str, model: nn.Module, protocol: str, recipe: Recipe) -> float:
    task = Classify(model, training_digits(trial), lambda x: standardised(warped(x, protocol)))
    return trial.train(name, task, recipe)


def _report(trial: Trial, trained: Trained, protocols: Sequence[str], few: bool = False) -> Outcome:
    scored = scored_digits(trial, 2_500 if few and trial.budget == "cpu" else None)
    scores = published_errors(trial, lambda x: trained.model(standardised(x)), protocols, scored)
    model, what, recipe, seconds = trained
    return outcome_of(scores, what, model, recipe, seconds, len(scored[1]))


def plain_classifier(trial: Trial, protocol: str) -> Trained:
    model: nn.Module
    if trial.budget == "paper":
        model, what = trial.build(pretrained_resnet), f"ResNet-50 from timm/{PRETRAINED}"
        recipe = _fine_tuning(trial)
    else:
        model, what = trial.build(CompactCNN), "CompactCNN in place of the ResNet-50"
        recipe = quick_recipe(trial, 700, learning_rate=6e-3)
    return Trained(model, what, recipe, _train(trial, f"plain.{protocol}", model, protocol, recipe))


def baseline(trial: Trial, protocol: str) -> Outcome:
    """A plain classifier trained on ``upright``, on ``mild``, or on a test protocol in full."""
    tested = [protocol] if protocol in GROUPS else list(GROUPS)
    return _report(trial, plain_classifier(trial, protocol), tested)


def invariant_classifier(trial: Trial, protocol: str) -> Outcome:
    """Tables 4 to 6: a ResNet of InvarLayers, with mild augmentation."""
    as_published = trial.budget == "paper"
    depth = 50 if as_published else 8
    model = trial.build(lambda: ResNet(group=GROUPS[protocol], depth=depth, padding="replicate"))
    recipe = _fine_tuning(trial) if as_published else quick_recipe(trial, 600, batch_size=32)
    seconds = _train(trial, f"{protocol}.invarlayer", model, "mild", recipe)
    trained = Trained(model, f"InvarLayer ResNet-{depth}", recipe, seconds)
    return _report(trial, trained, [protocol], few=True)


def typed_classifier(trial: Trial, types: str) -> Outcome:
    """Table 8, for which the paper gives no widths, optimiser or augmentation.

    Its errors under GL+(2) are too low for upright training, so this trains on that protocol.
    """
    model = trial.build(lambda: EquivarCNN(types=types))
    recipe = quick_recipe(trial, 400, batch_size=32)
    if trial.budget == "paper":
        recipe = published_recipe(
            trial, len(training_digits(trial)[1]), cosine(50), 128, 2e-3, 0.01
        )
    seconds = _train(trial, f"types.{types}", model, "gl2", recipe)
    trained = Trained(model, "EquivarCNN of widths 16 to 64, trained on GL+(2)", recipe, seconds)
    return _report(trial, trained, ["gl2"], few=True)


class _Undo(Task):
    """The paper's loss: the mean squared entry of ``P M - I``, for the pose that pooling picks."""

    def __init__(self, model: nn.Module, digits: Tensor, protocol: str) -> None:
        super().__init__()
        self.model, self.digits, self.ranges = model, digits, PUBLISHED[protocol]
        self.pooling = DetPooling()
        self.examples, self.identity = len(digits), {"images": len(digits)}

    def pose(self, images: Tensor) -> Tensor:
        return self.pooling(self.model(standardised(images)))[0].pose

    def loss(self, images: Tensor, linear: Tensor) -> Tensor:
        product = multiply(self.pose(images), linear)
        return (product - eye_like(product)).square().mean()

    def forward(self, indices: Tensor) -> Tensor:
        digits = to_device(self.digits[indices], next(self.parameters()).device)
        return self.loss(*random_affine(digits / 255, self.ranges))

    def validate(self) -> dict[str, float]:
        return {"training_loss": self(torch.arange(min(self.examples, 64))).item()}


class _UndoAsMixture(_Undo):
    """With turns, the paper's loss shrinks all poses to 0, and minutes are too few to recover."""

    def loss(self, images: Tensor, linear: Tensor) -> Tensor:
        field = scored_by_area(self.model(standardised(images)))
        return mixture_loss(field, linear, linear[:, 0], math.inf)


def _quick_starter(group: str) -> PoseResNet:
    """Wider stencils, and blocks that begin near the identity, follow turns from the first step."""
    network = PoseResNet(group=group, depth=8, sigma=1.1)
    for name, weight in network.named_parameters():
        if name.endswith("bn2.weight"):
            nn.init.constant_(weight, 0.1)
    return network


def _pose_training(trial: Trial, protocol: str) -> tuple[_Undo, str, Recipe]:
    digits, group = training_digits(trial)[0], GROUPS[protocol]
    kind, what = _Undo, "PoseResNet-8"
    if trial.budget == "paper":
        network, what = trial.build(lambda: PoseResNet(group=group)), "PoseResNet-32"
        recipe = published_recipe(trial, len(digits), cosine(200), 128, 1e-3, 0.01)
    elif protocol == "scale":
        network = trial.build(lambda: PoseResNet(group=group, depth=8))
        recipe = quick_recipe(trial, 400, batch_size=32)
    else:
        network = trial.build(lambda: _quick_starter(group))
        kind, what = _UndoAsMixture, "PoseResNet-8 with sigma 1.1 and a mixture loss,"
        recipe = quick_recipe(trial, 1200, batch_size=32)
    return kind(network, digits, protocol), what, recipe


def canonicalizer(trial: Trial, protocol: str) -> Outcome:
    """Tables 1 to 3: Det-Pooling's pose, applied as it is, before the frozen mild classifier."""
    classifier = plain_classifier(trial, "mild")
    task, what, recipe = _pose_training(trial, protocol)
    seconds = trial.train(f"{protocol}.canonicalizer", task, recipe) + classifier.seconds

    def logits_of(images: Tensor) -> Tensor:
        middle = centre_of(images.shape[2:], images)
        matrix = between(task.pose(images), middle, middle)
        view = warp(images, matrix, images.shape[2:], antialias=False).nan_to_num()
        return classifier.model(standardised(view))

    scored = scored_digits(trial, 2_500 if trial.budget == "cpu" else None)
    scores = published_errors(trial, logits_of, [protocol], scored)
    what = f"{what} before the mild classifier"
    outcome = outcome_of(scores, what, task.model, recipe, seconds, len(scored[1]))
    outcome.parameters = parameters_of(task.model, classifier.model)
    return outcome

"""The classifiers and the canonicalizer of Li et al., ICLR 2025, on the published protocol."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from hashlib import sha256
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn

from affinet._extras import require
from affinet.canonical import DetPooling
from affinet.data.idx import Labelled
from affinet.data.protocols import warp_digits
from affinet.geometry.matrices import eye_like, inverse2, multiply
from affinet.geometry.poses import rotation_degrees
from affinet.geometry.warp import between, centre_of, warp
from affinet.models import CompactCNN, EquivarCNN, PoseResNet, ResNet
from affinet.reproduce.classifying import (
    CurveRecorder,
    GraphedClassify,
    cosine,
    error_of,
    outcome_of,
    parameters_of,
    percent,
    predict_in_batches,
    published_recipe,
    quick_recipe,
    scored_digits,
    standardised,
)
from affinet.reproduce.data.warps import PUBLISHED, random_affine, warp_about_ink
from affinet.reproduce.trial import Outcome, Trial
from affinet.training.bank import to_device
from affinet.training.loop import Recipe, Task
from affinet.training.losses import mixture_loss, scored_by_area

GROUPS = {"gl2": "affine", "rs": "similarity", "scale": "scale"}
PRETRAINED = "resnet50.a1_in1k"


class Trained(NamedTuple):
    model: nn.Module
    what: str
    recipe: Recipe
    seconds: float


def training_digits(trial: Trial) -> Labelled:
    """Return the training digits. The paper says 50,000, but its code uses all 60,000.

    The paper budget follows the code, unless the validation digits are to be scored.
    """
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
    """Score upright images and each protocol. ``logits_of`` takes images in [0, 1]."""
    digits, labels = scored
    return {
        name: error_of(trial, logits_of, (warped(digits, name, trial.generator()), labels))
        for name in ("upright", *protocols)
    }


def pretrained_resnet(file: Path | None = None) -> ResNet:
    """Load an ImageNet ResNet-50 with a new stride-1 stem, no max pool and a new last layer.

    Args:
        file: A state dict with torchvision's names, in place of the download.
    """
    timm = require("timm", "vision")
    model = ResNet(group=None, depth=50)
    new = {key: x for key, x in model.state_dict().items() if key.startswith(("conv1.", "fc."))}
    if file is None:
        model.load_state_dict(timm.create_model(PRETRAINED, pretrained=True).state_dict() | new)
        return model
    try:
        model.load_state_dict(timm.models.load_state_dict(str(file)) | new)
    except Exception as error:  # Unpickling a wrong file can raise nearly anything.
        raise ValueError(
            f"{file} does not hold the whole state dict of a ResNet-50, as timm's "
            "model.safetensors or torchvision's .pth file does"
        ) from error
    return model


def _origin(file: Path | None) -> str:
    if file is None:
        return f"timm/{PRETRAINED}"
    return f"a file whose SHA-256 begins {sha256(file.read_bytes()).hexdigest()[:12]}"


def _fine_tuning(trial: Trial) -> Recipe:
    rates = [0.1 ** ((epoch >= 16) + (epoch >= 25)) for epoch in range(50)]
    return published_recipe(trial, len(training_digits(trial)[1]), rates, 128, 1e-3, 5e-4, "sgd")


def _train(trial: Trial, name: str, model: nn.Module, protocol: str, recipe: Recipe) -> float:
    task = GraphedClassify(
        model, training_digits(trial), lambda x: standardised(warped(x, protocol))
    )
    return trial.train(name, task, recipe)


def _report(trial: Trial, trained: Trained, protocols: Sequence[str], few: bool = False) -> Outcome:
    scored = scored_digits(trial, 2_500 if few and trial.budget == "cpu" else None)
    scores = published_errors(trial, lambda x: trained.model(standardised(x)), protocols, scored)
    model, what, recipe, seconds = trained
    return outcome_of(scores, what, model, recipe, seconds, len(scored[1]))


def plain_classifier(trial: Trial, protocol: str) -> Trained:
    model: nn.Module
    if trial.budget == "paper":
        model = trial.build(lambda: pretrained_resnet(trial.resnet50))
        what = f"ResNet-50 from {_origin(trial.resnet50)}"
        recipe = _fine_tuning(trial)
    else:
        model, what = trial.build(CompactCNN), "CompactCNN in place of the ResNet-50"
        recipe = quick_recipe(trial, 7_000 if trial.budget == "long" else 700, learning_rate=6e-3)
    name = f"plain.{protocol}" + ".long" * (trial.budget == "long")
    return Trained(model, what, recipe, _train(trial, name, model, protocol, recipe))


def baseline(trial: Trial, protocol: str) -> Outcome:
    """Train and score a plain classifier on ``upright``, ``mild`` or a full test protocol."""
    tested = [protocol] if protocol in GROUPS else list(GROUPS)
    return _report(trial, plain_classifier(trial, protocol), tested)


def invariant_classifier(trial: Trial, protocol: str) -> Outcome:
    """Train and score a ResNet of InvarLayers with mild augmentation (Tables 4 to 6)."""
    as_published = trial.budget == "paper"
    depth = 50 if as_published else 8
    model = trial.build(
        lambda: ResNet(group=GROUPS[protocol], depth=depth, padding="replicate", published=True)
    )
    recipe = _fine_tuning(trial) if as_published else quick_recipe(trial, 600, batch_size=32)
    seconds = _train(trial, f"{protocol}.invarlayer", model, "mild", recipe)
    trained = Trained(model, f"InvarLayer ResNet-{depth}", recipe, seconds)
    return _report(trial, trained, [protocol], few=True)


def typed_classifier(trial: Trial, row: str) -> Outcome:
    """Run a row of Table 8, for which the paper gives no widths, optimiser or augmentation.

    Its errors under GL+(2) are too low for upright training, so this trains on that protocol.
    """
    types, _, narrow = row.partition("-")
    widths = (8, 16, 64) if narrow else (16, 32, 64)
    model = trial.build(lambda: EquivarCNN(types=types, widths=widths, published=True))
    recipe = quick_recipe(trial, 400, batch_size=32)
    if trial.budget == "paper":
        recipe = published_recipe(
            trial, len(training_digits(trial)[1]), cosine(50), 128, 2e-3, 0.01
        )
    seconds = _train(trial, f"types.{row}", model, "gl2", recipe)
    what = f"EquivarCNN of widths {widths[0]} to {widths[-1]}, trained on GL+(2)"
    return _report(trial, Trained(model, what, recipe, seconds), ["gl2"], few=True)


# Rotations take several epochs to start learning, and scales do not.
LONG_EPOCHS = {"gl2": 44, "scale": 20}
_SIDE = 28
_MONITORED_IMAGES = 1000
_MEASURES = ("median_degrees", "mean_degrees", "over_90_degrees_percent")


class PoseRegression(Task):
    """Trains with the paper's loss: the mean squared entry of ``P M - I`` for the pooled pose."""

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


class _MixturePoseRegression(PoseRegression):
    """Uses a mixture loss, since in short runs with rotations the paper's shrinks poses to 0."""

    def loss(self, images: Tensor, linear: Tensor) -> Tensor:
        field = scored_by_area(self.model(standardised(images)))
        return mixture_loss(field, linear, linear[:, 0], math.inf)


def view_of(images: Tensor, pose: Tensor) -> Tensor:
    """Apply the pose unchanged, bilinearly and about the image centre, to give a 28 px view."""
    size = (_SIDE, _SIDE)
    matrix = between(pose, centre_of(images.shape[2:], images), centre_of(size, images))
    return warp(images, matrix, size, antialias=False).nan_to_num()


def _angle_error(pose: Tensor, linear: Tensor) -> Tensor:
    return rotation_degrees(multiply(pose, linear)).abs()


def _fast_learning_network(group: str) -> PoseResNet:
    """Build a network that learns rotations early, with wide stencils and near-identity blocks."""
    network = PoseResNet(group=group, depth=8, sigma=1.1, published=True)
    for name, weight in network.named_parameters():
        if name.endswith("bn2.weight"):
            nn.init.constant_(weight, 0.1)
    return network


def _pose_training(trial: Trial, protocol: str) -> tuple[PoseRegression, str, Recipe]:
    digits, group = training_digits(trial)[0], GROUPS[protocol]
    kind, what = PoseRegression, "PoseResNet-8"
    if trial.budget in ("long", "paper"):
        network, what = (
            trial.build(lambda: PoseResNet(group=group, published=True)),
            "PoseResNet-32",
        )
        # The paper budget uses the paper's learning rate, and the long one its code's higher rate.
        epochs, rate = (200, 1e-3) if trial.budget == "paper" else (LONG_EPOCHS[protocol], 2e-3)
        recipe = published_recipe(trial, len(digits), cosine(epochs), 128, rate, 0.01)
    elif protocol == "scale":
        network = trial.build(lambda: PoseResNet(group=group, depth=8, published=True))
        recipe = quick_recipe(trial, 400, batch_size=32)
    else:
        network = trial.build(lambda: _fast_learning_network(group))
        kind, what = _MixturePoseRegression, "PoseResNet-8 with sigma 1.1 and a mixture loss,"
        recipe = quick_recipe(trial, 1200, batch_size=32)
    return kind(network, digits, protocol), what, recipe


def _with_curve(trial: Trial, task: PoseRegression, recipe: Recipe) -> CurveRecorder:
    """Record the angle error after each epoch, on fixed validation digits."""
    digits = trial.digits("mnist", "validation")[0][:_MONITORED_IMAGES]
    images, linear = random_affine(digits / 255, task.ranges, trial.generator())

    def measure() -> dict[str, float]:
        degrees = _angle_error(
            predict_in_batches(replace(trial, quiet=True), task.pose, images), linear
        )
        found = degrees.median().item(), degrees.mean().item(), percent(degrees > 90)
        return dict(zip(_MEASURES, found, strict=True))

    assert recipe.steps is not None
    assert recipe.rates is not None
    return CurveRecorder(task, recipe.steps, recipe.steps // len(recipe.rates), _MEASURES, measure)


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
        found, ideal, far = predict_in_batches(trial, answer_of, torch.arange(len(labels))).unbind(
            1
        )
        scores[name] = percent(found != labels)
        scores[f"{name}-true-pose"] = percent(ideal != labels)
        scores[f"{name}-over-90"] = percent(far)
    return scores


def true_pose_error(
    trial: Trial, classify: Callable[[Tensor], Tensor], protocol: str, scored: Labelled
) -> float:
    """Score the classifier behind a perfect canonicalizer, which shows its share of the error."""
    images, linear = random_affine(scored[0] / 255, PUBLISHED[protocol], trial.generator())
    return error_of(trial, classify, (view_of(images, inverse2(linear)), scored[1]))


def canonicalizer(trial: Trial, protocol: str) -> Outcome:
    """Train the pose network, and score it in front of the shared, frozen mild classifier."""
    long = trial.budget == "long"
    if trial.budget == "paper":
        # Missing weights should raise an error now, not after 200 epochs.
        pretrained_resnet(trial.resnet50)
    task, what, recipe = _pose_training(trial, protocol)
    watched = _with_curve(trial, task, recipe) if long and task.ranges.angle else None
    seconds = trial.train(f"{protocol}.canonicalizer", watched or task, recipe)
    classifier = plain_classifier(replace(trial, budget="cpu") if long else trial, "mild")
    quick, scaled = classifier, long and protocol == "scale"
    if scaled:
        # Poses of scale are so exact that the quick classifier would cause most of the error.
        classifier = plain_classifier(trial, "mild")

    def classify(views: Tensor, model: nn.Module = classifier.model) -> Tensor:
        return model(standardised(views))

    def logits_of(images: Tensor, model: nn.Module = classifier.model) -> Tensor:
        return classify(view_of(images, task.pose(images)), model)

    scored = scored_digits(trial, 2_500 if trial.budget == "cpu" else None)
    without_leak = protocol == "gl2" and trial.budget != "cpu"
    scores = published_errors(trial, logits_of, [] if without_leak else [protocol], scored)
    if without_leak:
        scores |= leak_scores(trial, task.pose, classify, scored)
    elif trial.budget != "cpu":
        scores[f"{protocol}-true-pose"] = true_pose_error(trial, classify, protocol, scored)
    if scaled:
        posed = warped(scored[0], protocol, trial.generator()), scored[1]
        scores["scale-classifier-alone"] = error_of(trial, classify, posed)
        with_quick = partial(logits_of, model=quick.model)
        scores["scale-cpu-classifier"] = error_of(trial, with_quick, posed)
        what += f" before a mild CompactCNN of {classifier.recipe.steps:,} steps"
    else:
        what += " before the cpu budget's" if long else " before the"
        what += " mild classifier"
    seconds += classifier.seconds
    outcome = outcome_of(scores, what, task.model, recipe, seconds, len(scored[1]))
    outcome.parameters = parameters_of(task.model, classifier.model)
    outcome.curve = watched.curve() if watched else {}
    return outcome

"""The classifiers of Li et al., ICLR 2025, on the published protocol."""

from collections.abc import Callable, Sequence
from hashlib import sha256
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn

from affinet._extras import require
from affinet.data.idx import Labelled
from affinet.data.protocols import PUBLISHED, random_affine
from affinet.models import CompactCNN, EquivarCNN, ResNet
from affinet.reproduce.classifying import (
    Classify,
    cosine,
    error_of,
    outcome_of,
    published_recipe,
    quick_recipe,
    scored_digits,
    standardised,
)
from affinet.reproduce.trial import Outcome, Trial
from affinet.training.loop import Recipe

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
    """Score upright images and each protocol. ``logits_of`` takes images in [0, 1]."""
    digits, labels = scored
    return {
        name: error_of(trial, logits_of, (warped(digits, name, trial.generator()), labels))
        for name in ("upright", *protocols)
    }


def pretrained_resnet(file: Path | None = None) -> ResNet:
    """An ImageNet ResNet-50 with a new stride-1 stem, no max pool and a new last layer.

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
        model = trial.build(lambda: pretrained_resnet(trial.resnet50))
        what = f"ResNet-50 from {_origin(trial.resnet50)}"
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
    model = trial.build(
        lambda: ResNet(group=GROUPS[protocol], depth=depth, padding="replicate", published=True)
    )
    recipe = _fine_tuning(trial) if as_published else quick_recipe(trial, 600, batch_size=32)
    seconds = _train(trial, f"{protocol}.invarlayer", model, "mild", recipe)
    trained = Trained(model, f"InvarLayer ResNet-{depth}", recipe, seconds)
    return _report(trial, trained, [protocol], few=True)


def typed_classifier(trial: Trial, types: str) -> Outcome:
    """Table 8, for which the paper gives no widths, optimiser or augmentation.

    Its errors under GL+(2) are too low for upright training, so this trains on that protocol.
    """
    model = trial.build(lambda: EquivarCNN(types=types, published=True))
    recipe = quick_recipe(trial, 400, batch_size=32)
    if trial.budget == "paper":
        recipe = published_recipe(
            trial, len(training_digits(trial)[1]), cosine(50), 128, 2e-3, 0.01
        )
    seconds = _train(trial, f"types.{types}", model, "gl2", recipe)
    trained = Trained(model, "EquivarCNN of widths 16 to 64, trained on GL+(2)", recipe, seconds)
    return _report(trial, trained, ["gl2"], few=True)

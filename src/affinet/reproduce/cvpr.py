"""The data sets and networks of Li et al., CVPR 2024, Tables 2 to 5. None uses augmentation."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from affinet.data.idx import Labelled
from affinet.models import InvarCNN, InvarPDEsNet, ResNet
from affinet.reproduce.classifying import (
    GraphedClassify,
    cosine,
    error_of,
    outcome_of,
    published_recipe,
    quick_recipe,
    scored_digits,
    standardised,
)
from affinet.reproduce.data.affnist import centred_digits, look_alike, read_affnist
from affinet.reproduce.data.scaled import (
    ROTATION_SCALE_SIZES,
    SCALE_SIZES,
    rotation_scale_set,
    scale_set,
)
from affinet.reproduce.trial import Outcome, Trial

SCALE_SETS = ("scale-mnist", "scale-fashion", "scale-fashion-0.7")
ROTATION_SCALE_SETS = ("rs-mnist", "rs-fashion", "rs-mnist-56", "rs-fashion-56")
_WARPS_OF_A_DIGIT = {"smoke": 1, "cpu": 1, "long": 4, "paper": 32}
_LONG_EPOCHS = 20


class Problem(NamedTuple):
    """Images to train on and to score, and the name of the score."""

    training: Labelled
    scored: Labelled
    score: str = "test"


def _repeated(trial: Trial, digits: Labelled, times: int, stream: int) -> Labelled:
    generator = torch.Generator().manual_seed(2 * trial.seed + stream)
    warped = [look_alike(digits[0], generator) for _ in range(times)]
    return torch.cat(warped), digits[1].repeat(times)


def _real(trial: Trial, kind: str, part: str) -> Labelled:
    assert trial.affnist is not None
    names = (f"{kind}/{part}.mat", f"{kind}/{part}_batches")
    places = [trial.affnist / folder / name for folder in ("", "32x") for name in names]
    for place in places:
        if place.exists():
            return read_affnist(place)
    raise FileNotFoundError(f"{trial.affnist} has neither {names[0]} nor {names[1]}")


def _affnist(trial: Trial, warped: bool, few: int | None) -> Problem:
    if trial.affnist is not None:
        images, labels = _real(trial, "transformed", trial.part)
        training = _real(trial, "transformed" if warped else "just_centered", "training")
        return Problem(training, (images[:few], labels[:few]), "affnist")
    images, labels = trial.digits("mnist", "train")
    times = _WARPS_OF_A_DIGIT[trial.budget]
    if warped:
        training = _repeated(trial, (images, labels), times, 0)
    else:
        training = centred_digits(images), labels
    scored = _repeated(trial, scored_digits(trial, few), times, 1)
    return Problem(training, scored, "look-alike")


def problem_of(
    trial: Trial, name: str, *, few: int | None = None, enlarge: bool = False
) -> Problem:
    """Load the data set that the runs call ``name``.

    Args:
        few: Score only this many images.
        enlarge: Give the rotation-scale sets at 56 x 56, as published, and not at 28 x 28.
    """
    if name.endswith("affnist"):
        return _affnist(trial, name == "affnist", few)
    folder = trial.folder("mnist" if "mnist" in name else "fashion-mnist")
    training, validation, test = SCALE_SIZES if name in SCALE_SETS else ROTATION_SCALE_SIZES
    sizes = (16, 8, 8) if trial.budget == "smoke" else (training, validation, few or test)
    if name in SCALE_SETS:
        splits = scale_set(folder, trial.seed, 0.7 if name.endswith("0.7") else 0.3, sizes)
    else:
        splits = rotation_scale_set(
            folder, trial.seed, sizes, enlarge, warp_last=name.endswith("56")
        )
    return Problem(splits.train, getattr(splits, trial.part))


_FEW = 5_000


def _cnn(
    method: str, group: str, what: str, widths: tuple[int, ...] | None = None
) -> tuple[nn.Module, str]:
    if method == "published-stencils":
        net = InvarCNN(group=group, widths=widths, published=True, stencils="published")
        return net, f"{what}, with the authors' filters"
    return InvarCNN(group=group, widths=widths, published=True), what


def _published(method: str, group: str) -> tuple[nn.Module, str]:
    if method == "pdes":
        return InvarPDEsNet(group=group, published=True), "InvarPDEs-Net as published"
    if method == "resnet":
        return ResNet(group=None), "Plain ResNet-32"
    if group == "affine":
        return ResNet(group=group, published=True), "InvarLayer ResNet-32 as published"
    return _cnn(method, group, "InvarLayer CNN as published")


def _narrow(method: str, group: str) -> tuple[nn.Module, str, int]:
    """Return a small network, its description, and the steps that it can take in a minute."""
    net: nn.Module
    if method == "pdes":
        net = InvarPDEsNet(
            group=group, steps=(1, 2, 2), width=16, hidden=32, stride=2, published=True
        )
        return net, "InvarPDEs-Net of 5 steps, widths 16 to 64, pooled twice", 700
    if group == "affine":
        net = ResNet(group=None if method == "resnet" else group, depth=8, published=True)
        return net, f"{'Plain' if method == 'resnet' else 'InvarLayer'} ResNet-8", 700
    return *_cnn(method, group, "InvarLayer CNN of widths 16 to 64", (16, 32, 64)), 1500


def published_network(trial: Trial, data: str, method: str) -> Outcome:
    """Train and score ``pdes``, ``invarlayer``, ``published-stencils`` or a plain ``resnet``."""
    rotated, as_published = data in ROTATION_SCALE_SETS, trial.budget in ("long", "paper")
    group = "scale" if data in SCALE_SETS else "similarity" if rotated else "affine"
    problem = problem_of(trial, data, few=None if as_published else _FEW, enlarge=as_published)
    if as_published:
        model, what = trial.build(lambda: _published(method, group))
        epochs, rate = (90, 1e-3) if group == "affine" else (60, 2e-3)
        epochs = _LONG_EPOCHS if trial.budget == "long" else epochs
        rate = 8e-3 if rotated and method != "pdes" else rate
        recipe = published_recipe(trial, len(problem.training[1]), cosine(epochs), 32, rate, 1e-6)
    else:
        model, what, steps = trial.build(lambda: _narrow(method, group))
        recipe = quick_recipe(trial, steps, batch_size=32)
        what += ", at 28 px" * (rotated and not data.endswith("56"))

    def show(images: Tensor) -> Tensor:
        return standardised(images / 255, 0.0607, 0.2161) if rotated else images / 255

    task = GraphedClassify(model, problem.training, show)
    seconds = trial.train(f"{data}.{method}", task, recipe, problem.score)
    scores = {problem.score: error_of(trial, lambda x: model(show(x)), problem.scored)}
    return outcome_of(scores, what, model, recipe, seconds, len(problem.scored[1]))

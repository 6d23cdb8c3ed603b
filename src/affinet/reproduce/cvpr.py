"""The networks of Li et al., CVPR 2024, Tables 2 to 5. They train without augmentation."""

from torch import Tensor, nn

from affinet.models import InvarCNN, InvarPDEsNet, ResNet
from affinet.reproduce.classifying import (
    Classify,
    cosine,
    error_of,
    outcome_of,
    published_recipe,
    quick_recipe,
    standardised,
)
from affinet.reproduce.cvpr_sets import ROTATION_SCALE_SETS, SCALE_SETS, problem_of
from affinet.reproduce.trial import Outcome, Trial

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
    """A network that learns something in a minute, its description, and that minute's steps."""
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
    """``method`` is ``pdes``, ``invarlayer``, ``published-stencils``, or the plain ``resnet``."""
    turned, as_published = data in ROTATION_SCALE_SETS, trial.budget == "paper"
    group = "scale" if data in SCALE_SETS else "similarity" if turned else "affine"
    problem = problem_of(trial, data, few=None if as_published else _FEW, enlarge=as_published)
    if as_published:
        model, what = trial.build(lambda: _published(method, group))
        epochs, rate = (90, 1e-3) if group == "affine" else (60, 2e-3)
        rate = 8e-3 if turned and method != "pdes" else rate
        recipe = published_recipe(trial, len(problem.training[1]), cosine(epochs), 32, rate, 1e-6)
    else:
        model, what, steps = trial.build(lambda: _narrow(method, group))
        recipe = quick_recipe(trial, steps, batch_size=32)
        what += ", at 28 px" * (turned and not data.endswith("56"))

    def show(images: Tensor) -> Tensor:
        return standardised(images / 255, 0.0607, 0.2161) if turned else images / 255

    name = f"{data}.{method}.{problem.score}"
    seconds = trial.train(name, Classify(model, problem.training, show), recipe)
    scores = {problem.score: error_of(trial, lambda x: model(show(x)), problem.scored)}
    return outcome_of(scores, what, model, recipe, seconds, len(problem.scored[1]))

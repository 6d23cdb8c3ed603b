"""Measures the centroid leak, and compares our canonicalizer with augmentation without it."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from affinet.canonical import Canonicalizer, Judge, Whitening
from affinet.data.idx import Labelled
from affinet.data.protocols import LEAK_FREE, WIDE, warp_digits
from affinet.geometry.groups import Group
from affinet.geometry.matrices import multiply, polar_angle
from affinet.geometry.poses import PoseRanges, rotation_degrees
from affinet.models import CompactCNN, PolarCNN, PoseNet
from affinet.objects.training.examples import pose_images
from affinet.objects.training.task import PoseTask
from affinet.reproduce.classifying import (
    Classify,
    outcome_of,
    parameters_of,
    percent,
    predict_in_batches,
    quick_recipe,
    schedule_of,
    scored_digits,
    standardised,
)
from affinet.reproduce.data.warps import PUBLISHED, random_affine
from affinet.reproduce.iclr import GROUPS, warped
from affinet.reproduce.training.classifier import MILD
from affinet.reproduce.training.judge import JudgeTask
from affinet.reproduce.trial import Outcome, Trial
from affinet.zoo.loading import load

CASES: dict[str, dict[str, Any]] = {
    f"{name}{suffix}": {"protocol": protocol, **variant}
    for name, protocol in (("leak-free", LEAK_FREE), ("wide", WIDE))
    for suffix, variant in (
        ("", {}),
        ("-bicubic", {"pillow": True}),
        ("-off-centre", {"off_centre": 8}),
    )
}
RANGES = PoseRanges(scale=(0.75, 1.2), shear=12.0)
# This is the diameter of the disc that holds MNIST's foreground, as a share of the side.
EXTENT = 0.95
_CROP = 36
Reader = Callable[[Tensor], tuple[Tensor, Tensor]]
"""Maps images in [0, 1] to logits and confidences."""


def _answer(digits: Tensor, read: Reader, case: str, poses: torch.Generator) -> Tensor:
    if case in CASES:
        images = warp_digits(digits.cpu(), generator=poses, **CASES[case])[0]
    else:
        images = warped(digits, case, poses)
    logits, confidence = read(images.to(digits.device))
    return torch.stack([logits.argmax(1), confidence], 1)


def posed_errors(
    trial: Trial, read: Reader, cases: Iterable[str], scored: Labelled
) -> dict[str, float]:
    """Score each case, which is ``upright``, a key of ``CASES`` or a published protocol."""
    scores = {}
    for case in cases:
        answer = partial(_answer, read=read, case=case, poses=trial.generator())
        verdicts, confidence = predict_in_batches(trial, answer, scored[0]).unbind(1)
        wrong = verdicts != scored[1]
        scores[case] = percent(wrong)
        if case == "leak-free":
            scores["leak-free-surest"] = percent(wrong[confidence.argsort()[len(wrong) // 10 :]])
            scores["leak-free-swaps"] = percent(verdicts * scored[1] == 6 * 9)
    return scores


def canonicalized_reader(canon: Canonicalizer, classifier: Callable[[Tensor], Tensor]) -> Reader:
    def read(images: Tensor) -> tuple[Tensor, Tensor]:
        view = canon(images)
        return classifier(view.image), view.confidence

    return read


def alone(classifier: Callable[[Tensor], Tensor]) -> Reader:
    def read(images: Tensor) -> tuple[Tensor, Tensor]:
        logits = classifier(images)
        return logits, logits.softmax(1).amax(1)

    return read


def middle(images: Tensor, side: int) -> Tensor:
    return pad(images, [(side - images.shape[-1]) // 2] * 4)


def whitening() -> Whitening:
    """Return a centring step whose view frames a digit as MNIST does."""
    return Whitening(28, view_spread=4.31, anchor=(0.48, 0.52))


class _Floats:
    """Presents uint8 digits as the image bank that a task expects."""

    def __init__(self, digits: Tensor, device: torch.device) -> None:
        self.digits = digits.to(device)

    def __len__(self) -> int:
        return len(self.digits)

    def __getitem__(self, places: Tensor) -> Tensor:
        return self.digits[places] / 255


def pose_task(trial: Trial, canon: Canonicalizer, kind: type[PoseTask] = PoseTask) -> PoseTask:
    watched = 1 if trial.budget == "smoke" else 256
    training = _Floats(trial.digits("mnist", "train")[0], trial.device)
    validation = _Floats(trial.digits("mnist", "validation")[0][:watched], trial.device)
    return kind(canon, training, validation, 1.0, EXTENT, 0.01, identity={})


def upright_classifier(trial: Trial) -> tuple[nn.Module, float]:
    """Train a plain classifier with mild augmentation and shifts of one pixel."""
    model = trial.build(CompactCNN)

    def show(digits: Tensor) -> Tensor:
        return pose_images(digits / 255, MILD, Group("affine"), distortion=0.01).images

    task = Classify(model, trial.digits("mnist", "train"), show, smoothing=0.05)
    recipe = quick_recipe(trial, 1500, 20_000, learning_rate=6e-3)
    return model, trial.train("leak-free.classifier", task, recipe)


def judge_task(
    network: PolarCNN, digits: Labelled, ranges: PoseRanges = RANGES, bfloat16: bool = False
) -> JudgeTask:
    """Return the task that trains a judge for digits that are whitened to 28 px."""
    centring = whitening()

    def rotated(upright: Tensor) -> tuple[Tensor, Tensor]:
        posed = pose_images(upright / 255, ranges, Group("affine"), extent=EXTENT, distortion=0.014)
        centred = centring(posed.images, (28, 28))
        return centred.image, polar_angle(multiply(centred.linear, posed.linear))

    return JudgeTask(network, digits, rotated, bfloat16)


def train_judge(trial: Trial) -> tuple[Judge, str, float]:
    """Train the judge, and return it with its schedule and its CPU seconds."""
    network = trial.build(PolarCNN)
    recipe = quick_recipe(
        trial, 7_000, 50_000, batch_size=96, learning_rate=6e-3, weight_decay=0.05
    )
    task = judge_task(network, trial.digits("mnist", "train"))
    seconds = trial.train("leak-free.judge", task, recipe)
    return Judge(network).eval(), schedule_of(recipe), seconds


def judged(trial: Trial) -> Outcome:
    """Train a pose network, a judge and a classifier from scratch, and score them together."""
    judge, judging, seconds = train_judge(trial)
    classifier, more = upright_classifier(trial)
    canon = Canonicalizer(trial.build(PoseNet), whitening(), ranges=RANGES)
    recipe = quick_recipe(trial, 1000, 50_000)
    seconds += more + trial.train("leak-free.poses", pose_task(trial, canon), recipe)
    canon.judge = judge
    scored = scored_digits(trial)
    cases = ["upright", "leak-free", "leak-free-bicubic", "leak-free-off-centre", "wide"]
    scores = posed_errors(trial, canonicalized_reader(canon, classifier), cases, scored)
    what = f"Whitening, a PolarCNN judge ({judging}), a mild CompactCNN, and a PoseNet"
    outcome = outcome_of(scores, what, canon, recipe, seconds, len(scored[1]))
    outcome.parameters = parameters_of(canon, classifier)
    return outcome


def full_augmentation(trial: Trial) -> Outcome:
    """Train a plain classifier on the leak-free protocol for as long as :func:`judged` takes."""
    model = trial.build(lambda: CompactCNN(side=_CROP, widths=(32, 64, 128, 128)))

    def show(digits: Tensor) -> Tensor:
        return standardised(middle(warp_digits(digits.cpu())[0].to(digits.device), _CROP))

    recipe = quick_recipe(
        trial, 9_600, 110_000, batch_size=96, learning_rate=6e-3, weight_decay=0.05
    )
    seconds = trial.train(
        "leak-free.full", Classify(model, trial.digits("mnist", "train"), show), recipe
    )
    scored = scored_digits(trial)
    cases = ["upright", "leak-free", "leak-free-bicubic", "leak-free-off-centre"]
    read = alone(lambda images: model(standardised(middle(images, _CROP))))
    scores = posed_errors(trial, read, cases, scored)
    what = f"CompactCNN on the middle {_CROP} px"
    return outcome_of(scores, what, model, recipe, seconds, len(scored[1]))


class _Summed(nn.ModuleList):
    def forward(self, images: Tensor) -> Tensor:
        return torch.stack([network(images) for network in self]).sum(0)


def shipped(trial: Trial, judge_votes: bool = False, advised: bool = False) -> Outcome:
    """Score ``digits`` followed by ``digits-classifier``. Nothing is trained.

    Args:
        judge_votes: Add the judge's logits for the view to the classifier's.
        advised: Add the logits of ``digits-invariant`` to the judge's before it picks a pose.
    """
    canon, classifier = (load(name).to(trial.device) for name in ("digits", "digits-classifier"))
    if advised:
        advisor = load("digits-invariant").to(trial.device)
        canon.judge.network = _Summed([canon.judge.network, advisor])

    def both(views: Tensor) -> Tensor:
        return classifier(views) + canon.judge.network(canon.centring(views, canon.size).image)

    scored = scored_digits(trial)
    read = canonicalized_reader(canon, both if judge_votes else classifier)
    cases = ["leak-free", "wide"] if advised else [*CASES, *GROUPS]
    scores = posed_errors(trial, read, ["upright", *cases], scored)
    what = "the judge's logits added" if judge_votes else "their cards give the training"
    what = "digits-invariant advises the judge" if advised else what
    settings = {"summary": f"The shipped digits and digits-classifier; {what}"}
    return Outcome(scores, settings, parameters_of(canon, classifier), 0.0, len(scored[1]))


# MNIST's foreground lies half a pixel right of and below the middle: 45 degrees clockwise from the
# x axis.
_UPRIGHT_BEARING = 45.0


def centroid_errors(images: Tensor, linear: Tensor) -> Tensor:
    """Return the degrees between each warp's rotation and that of the foreground's centroid."""
    ys, xs = (torch.arange(side) - (side - 1) / 2 for side in images.shape[2:])
    bearing = torch.atan2(images.sum((1, 3)) @ ys, images.sum((1, 2)) @ xs).rad2deg()
    return ((bearing - _UPRIGHT_BEARING - rotation_degrees(linear) + 180) % 360 - 180).abs()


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

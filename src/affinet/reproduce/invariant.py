"""Compares InvariantNet, trained without added warps, with plain CNNs in the same moment frame."""

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from affinet.data.idx import Labelled
from affinet.geometry.groups import Group
from affinet.geometry.poses import PoseRanges
from affinet.models import InvariantNet
from affinet.objects.training.examples import pose_images
from affinet.reproduce.classifying import (
    Classify,
    ClassifyHardFirst,
    error_of,
    outcome_of,
    quick_recipe,
    scored_digits,
)
from affinet.reproduce.cvpr import problem_of
from affinet.reproduce.leak_free import alone, posed_errors
from affinet.reproduce.training.classifier import shaded
from affinet.reproduce.trial import Outcome, Trial
from affinet.training.loop import Recipe

# How often each digit is shown. Once whitened, a 6 is nearly a rotated 9, and a 2 a rotated 5 or 7.
REPEATS = torch.tensor([1, 1, 2, 1, 1, 2, 4, 2, 1, 4])
_SMOOTHING = 0.1


@dataclass(frozen=True)
class _Plan:
    group: str
    steps: int
    batch_size: int = 32
    shading: float = 1.0
    learning_rate: float = 1e-2
    widths: tuple[int, ...] = (24, 32, 64)
    depths: tuple[int, ...] = (1, 3, 2)
    images: int | None = None
    any_turn: bool = True
    hard_steps: int = 0
    """The steps of a second schedule, at half the learning rate, that oversamples hard images.

    It gains nothing alone but makes different errors, so each schedule gives an ensemble member.
    """
    fading: bool = False
    """The shading fades away over the second half, so that training ends on real images."""


PLANS = {
    "wide": _Plan("affine", 32_000, 64, 0.8, 6e-3, (32, 48, 80), (1, 3, 3), hard_steps=12_000),
    "wide-100": _Plan("affine", 600, images=100),
    "wide-1000": _Plan("affine", 2_500, images=1_000),
    "wide-10000": _Plan("affine", 8_000, images=10_000),
    "rs-mnist": _Plan("similarity", 4_000, fading=True),
    "rs-fashion": _Plan("similarity", 4_000, shading=0.4),
    "scale-mnist": _Plan("scale", 5_000),
    "mnist-to-affnist": _Plan("affine", 5_000, any_turn=False),
}
# These multiply a plan's steps, so that the training times are about equal.
TRUNKS = {"invariant": 1.0, "framed-cnn": 1.1, "framed-cnn-augmented": 1.1}


class _Augmented(InvariantNet):
    """Augments the view, because the moment frame would undo any warp of the input."""

    def view(self, images: Tensor) -> Tensor:
        view = super().view(images)
        if not self.training:
            return view
        ranges = PoseRanges(180.0 if self.layer_group.rotates else 8.0, (0.93, 1.07), 6.0)
        posed = pose_images(view[:, :1], ranges, Group("affine"), distortion=0.01).images
        return torch.cat([posed, view[:, 1:]], 1)


class _Faded(Classify):
    """Fades out the shading augmentation over the second half of ``steps``."""

    def __init__(self, model: InvariantNet, training: Labelled, shading: float, steps: int) -> None:
        # The step count is a buffer, so it is saved with the state and survives a resume.
        holder = nn.Sequential(model)
        holder.register_buffer("taken", torch.zeros(()))
        super().__init__(holder, training, self._shaded, _SMOOTHING)
        self.shading, self.steps = shading, steps

    def _shaded(self, images: Tensor) -> Tensor:
        taken = self.model.get_buffer("taken")
        strength = self.shading * min(1, 2 * (1 - taken.item() / self.steps))
        taken += self.training
        return shaded(images / 255, strength)


class Trained(NamedTuple):
    model: InvariantNet
    recipes: list[Recipe]
    seconds: float


def _trained(
    trial: Trial, data: str, trunk: str, training: Labelled, repeated: Labelled | None = None
) -> Trained:
    """Train one network. If ``repeated`` is given, the first schedule uses it as its data."""
    plan = PLANS[data]
    kind = _Augmented if trunk.endswith("augmented") else InvariantNet
    shape = (plan.group, plan.widths, plan.depths)
    plain = trunk != "invariant"
    make = partial(kind, 1, 10, *shape, any_turn=plan.any_turn, convolutions=plain)
    model = trial.build(make)

    def show(images: Tensor) -> Tensor:
        return shaded(images / 255, plan.shading)

    def schedule(steps: int, rate: float) -> Recipe:
        settings = {"batch_size": plan.batch_size, "learning_rate": rate, "weight_decay": 0.1}
        return quick_recipe(trial, round(steps * TRUNKS[trunk]), None, **settings)

    recipes = [schedule(plan.steps, plan.learning_rate)]
    task = Classify(model, repeated or training, show, _SMOOTHING)
    if plan.fading:
        task = _Faded(model, repeated or training, plan.shading, recipes[0].steps or 1)
    seconds = trial.train(f"{data}.{trunk}", task, recipes[0])
    if plan.hard_steps:
        pair = trial.build(partial(make, members=2)).to(trial.device).eval()
        pair.members[0].load_state_dict(model.members[0].state_dict())
        recipes.append(schedule(plan.hard_steps, plan.learning_rate / 2))
        task = ClassifyHardFirst(model, training, show, _SMOOTHING)
        seconds += trial.train(f"{data}.{trunk}.hard", task, recipes[1])
        pair.members[1].load_state_dict(model.members[0].state_dict())
        model = pair
    return Trained(model, recipes, seconds)


def trained_on_digits(trial: Trial, data: str, trunk: str) -> Trained:
    """Train on upright MNIST, including the validation digits unless they are to be scored."""
    every = trial.digits("mnist", "all-train" if trial.part == "test" else "train")
    images, labels = (part[: PLANS[data].images] for part in every)
    repeats = REPEATS[labels]
    repeated = images.repeat_interleave(repeats, 0), labels.repeat_interleave(repeats)
    return _trained(trial, data, trunk, (images, labels), repeated)


def invariant_classifier(trial: Trial, data: str, trunk: str) -> Outcome:
    if data.startswith("wide"):
        model, recipes, seconds = trained_on_digits(trial, data, trunk)
        scored = scored_digits(trial)
        more = ["leak-free", "wide-bicubic"] * (data == "wide")
        scores = posed_errors(trial, alone(model), ["upright", "wide", *more], scored)
    else:
        problem = problem_of(trial, data)
        model, recipes, seconds = _trained(trial, data, trunk, problem.training)
        scored = problem.scored
        scores = {problem.score: error_of(trial, model, scored)}
    what = f"InvariantNet, {model.group}" + ", of plain convolutions" * (trunk != "invariant")
    what += ", any_turn=False" * (not model.any_turn)
    what += ", on warped views" * isinstance(model, _Augmented)
    outcome = outcome_of(scores, what, model, recipes[0], seconds, len(scored[1]))
    for recipe in recipes[1:]:
        outcome.settings["summary"] += (
            f", then {recipe.steps:,} on hard digits first; both ends vote"
        )
    return outcome

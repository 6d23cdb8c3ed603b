"""Whether a fitted canonicalizer is worth using, in plain words."""

from typing import Any

import torch

from affinet.geometry.poses import reduce_by_symmetry
from affinet.objects.training.task import PoseTask, are_near, scores_of
from affinet.objects.verification import Calibration

# Shares of the way from chance to always right. Under the first, most poses are wrong.
_USEFUL, _GOOD = 0.5, 0.8
_ENOUGH_HELD_OUT = 30


@torch.no_grad()
def calibrate(task: PoseTask) -> None:
    task.model.calibration = None
    trials = task.eval().held_out(least=1024)
    right, images = are_near(trials.left_over), len(task.validation_bank)
    task.model.calibration = Calibration.measured(trials.confidence, right, images).eval()


def verdict_on(task: PoseTask, scores: dict[str, float], shown: int) -> dict[str, Any]:
    """Entries for the card. Chance is the score of leaving every image as it is.

    Args:
        shown: The symmetry that the images seem to have.
    """
    model = task.model
    warps = model.ranges.sample(100_000, model.group, torch.Generator().manual_seed(0))
    chance = {
        name: round(score, 3)
        for name, score in scores_of(reduce_by_symmetry(warps, model.symmetry)).items()
    }
    share, by_chance = scores["within_15_degrees"], chance["within_15_degrees"]
    if by_chance < 0.9:
        gain = (share - by_chance) / (1 - by_chance)
        finding = (
            f"{share:.0%} of held-out poses come within 15°, where chance gives {by_chance:.0%}"
        )
    else:  # There is hardly a turn to find.
        gain = float(scores["pose_error"] < chance["pose_error"])
        finding = (
            f"its pose error on held-out images is {scores['pose_error']:.2f}, where leaving them "
            f"alone gives {chance['pose_error']:.2f}"
        )

    if model.symmetry > 1:
        finding += f", modulo {360 / model.symmetry:.4g}°"

    if gain < _GOOD and model.symmetry % shown and model.group.rotates:
        verdict = (
            f"These objects look the same after a turn of {360 / shown:.4g}°, so they have no one "
            f"upright: {finding}. Fit again with --symmetry {shown}."
        )
    elif gain >= _GOOD:
        verdict = f"This model is worth using: {finding}."
    elif gain >= _USEFUL:
        verdict = (
            f"This model is often wrong: {finding}. Use it with a min_confidence of 0.9 or so, "
            f"or it will spoil images that were upright. {_advice(task)}"
        )
    else:
        verdict = (
            f"This model is not worth using: {finding}. It will spoil images that were upright. "
            f"{_advice(task)}"
        )
    if (count := len(task.validation_bank)) < _ENOUGH_HELD_OUT:
        verdict += f" With only {count} held out, that figure is rough."
    return {"chance": chance, "worth_using": gain >= _USEFUL, "verdict": verdict, "symmetry": shown}


def _advice(task: PoseTask) -> str:
    remedies = ["train for longer (--minutes) or on more images"]
    if task.model.group.rotates and task.model.ranges.angle > 45:
        remedies.append("narrow the turns to those that you expect (--angle)")
    remedies.append("raise --working-size if the upright shows only in fine detail")
    cause = (
        "It needs pictures of one kind of subject: it cannot learn which way is up in general "
        "photos. For those, add --backbone facebook/dinov2-small, or use the shipped model photos."
        if task.model.crops
        else "Objects that are symmetric, or turned copies of each other, have no one upright."
    )
    return f"{cause} You can {', '.join(remedies[:-1])}, or {remedies[-1]}."

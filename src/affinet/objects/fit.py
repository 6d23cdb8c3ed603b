"""Fitting a canonicalizer to upright images of one kind of object, and judging the result."""

import copy
from typing import Any

import torch
from torch import nn

from affinet._progress import counted, note
from affinet.geometry.groups import NAMES, Group, as_group
from affinet.geometry.poses import PoseRanges, check_symmetry, reduce_by_symmetry
from affinet.geometry.warp import as_size
from affinet.models.pose_net import PoseNet
from affinet.objects.canonicalizer import Canonicalizer
from affinet.objects.centring import CentreCrop, Whitening
from affinet.objects.training.survey import Survey, frame_objects, frame_pictures, symmetry_of
from affinet.objects.training.task import PoseTask, are_near, scores_of
from affinet.objects.verification import Calibration
from affinet.training.bank import ImageBank, Split
from affinet.training.outputs import Place, RunFiles
from affinet.training.run import checking_options, recipe_for, running
from affinet.training.state import hash_images
from affinet.training.workers import choose_device

CENTRINGS = ("auto", "whiten", "crop")
# Shares of the way from chance to always right. Under the first, most poses are wrong.
_USEFUL, _GOOD = 0.5, 0.8
_ENOUGH_HELD_OUT = 30


def fit_objects(
    data: Any,
    group: str | Group,
    *,
    minutes: float | None,
    steps: int | None,
    seed: int,
    resume: Place | bool,
    restart: bool,
    reflections: bool,
    ranges: PoseRanges | None,
    centring: str,
    working_size: int | None,
    size: int | tuple[int, int] | None,
    network: nn.Module | None,
    validation: Any,
    batch_size: int,
    learning_rate: float,
    distortion: float,
    device: str | torch.device | None,
    metrics: Place | None,
    quiet: bool,
    symmetry: int,
) -> Canonicalizer:
    """Do the work of :func:`affinet.fit` without a backbone. That function has the defaults."""
    with checking_options():
        group, ranges = as_group(group, reflections), ranges or PoseRanges()
        _check_options(group, centring, working_size, distortion)
        symmetry = check_symmetry(symmetry, group)
        size = None if size is None else as_size(size, "size")
        recipe = recipe_for(
            steps, minutes, batch_size=batch_size, learning_rate=learning_rate, seed=seed
        )
        device = choose_device(device)
    files, split = RunFiles(resume, metrics, restart), Split.of(data, validation)
    source, held_out = split.source, split.held_out

    with running(recipe, files, device, quiet) as run:
        quiet = run.quiet
        survey = Survey.of(source, quiet)
        isolated = survey.isolated if centring == "auto" else centring == "whiten"
        view_size = size or survey.size
        if isolated:
            framing = frame_objects(survey, view_size, group, working_size)
        else:
            framing = frame_pictures(survey, view_size, group, working_size, ranges)
        step = framing.centring
        centres = not isolated and ranges.shift > 0
        canon = Canonicalizer(
            _pose_net(step.out_channels, group, centres)
            if network is None
            else copy.deepcopy(network),
            step,
            group=group,
            size=view_size,
            ranges=ranges,
            symmetry=symmetry,
        ).to(device)
        note(_choices(len(source), step, view_size), quiet)

        identity = {"images": len(source), "content of the images": survey.digest}
        if resume:
            identity["all the images"] = hash_images(source, quiet)
            own = held_out is source
            identity["validation"] = None if own else hash_images(held_out, quiet)
        task = PoseTask(
            canon,
            ImageBank(source, split.training, framing.shrink, device, quiet),
            ImageBank(held_out, split.validation, framing.shrink, device, quiet),
            framing.zoom,
            framing.extent,
            distortion,
            identity,
        )
        scores = run.train(task, keep_lowest="pose_error")
        _calibrate(task)
        if isinstance(step, Whitening):  # The training images were cleared as they were read.
            step.clears = survey.isolated

    canon.card = {
        "images": len(split.training),
        "held_out": len(split.validation),
        "seed": seed,
        "scores": scores,
        **_verdict(task, scores, symmetry_of(survey.thumbnails, isolated)),
        "equivariance": _what_is_built_in(group, isolated) if network is None else "the network's",
        "skipped": split.skipped,
    }
    run.announce(canon.card, stacklevel=3)
    return canon.cpu().eval()


def summary(canon: Canonicalizer) -> str:
    """Describe a fitted model's scores, for the command to print."""
    card, scores, symmetry = canon.card, canon.card["scores"], canon.symmetry
    return (
        f"It has the weights of step {scores['step']:,}. Of {counted(card['held_out'], 'image')} "
        f"held out, in random poses, {scores['within_15_degrees']:.1%} come within 15° "
        f"(chance: {card['chance']['within_15_degrees']:.1%}); the median error is "
        f"{scores['median_degrees']:.1f}°{f', modulo {360 / symmetry:.4g}°' * (symmetry > 1)}."
    )


def _check_options(
    group: Group, centring: str, working_size: int | None, distortion: float
) -> None:
    if group.name not in NAMES:
        raise ValueError(f"fit needs one of the named groups ({', '.join(NAMES)}), got {group}")
    if centring not in CENTRINGS:
        raise ValueError(f"centring must be one of {', '.join(CENTRINGS)}; got {centring!r}")
    if working_size is not None and not 8 <= working_size <= 128:
        raise ValueError(f"working_size must be from 8 to 128 pixels, got {working_size}")
    if not 0 <= distortion <= 0.2:
        raise ValueError(f"distortion must be a share of the side from 0 to 0.2, got {distortion}")


def _pose_net(channels: int, group: Group, centres: bool) -> PoseNet:
    # Stencils follow rotations far better than shears, which whitening removes or training teaches.
    layers = "similarity" if group.rotates else group.name
    return PoseNet(channels, layers, reflections=group.reflections, centres=centres)


def _choices(count: int, step: Whitening | CentreCrop, size: tuple[int, int]) -> str:
    kind = "colour" if step.channels > 1 else "grey"
    centring = "objects on a plain background: centring by whitening"
    if isinstance(step, CentreCrop):
        centring = f"cluttered pictures: centring by crop, to a disc {step.window:.0%} as wide"
    return (
        f"{count} {kind} images, treated as {centring}. "
        f"Working size {step.side} px; the view is {size[1]} wide and {size[0]} high."
    )


def _what_is_built_in(group: Group, isolated: bool) -> str:
    parts = {"rotation": group.rotates, "scale": group.scales, "shear": group.shears}
    corrected = [name for name, present in parts.items() if present] + [
        "mirrors"
    ] * group.reflections
    if isolated:
        return (
            f"By construction: translation, {', '.join(corrected)}. Learned: which pose is upright."
        )
    learned = ["shear"] if group.shears and group.rotates else []
    built_in = [name for name in corrected if name not in learned]
    return (
        f"By construction, within a fixed window: {', '.join(built_in)}. "
        f"Learned: {', '.join([*learned, 'which pose is upright'])}."
    )


@torch.no_grad()
def _calibrate(task: PoseTask) -> None:
    task.model.calibration = None
    trials = task.eval().held_out(least=1024)
    right, images = are_near(trials.left_over), len(task.validation_bank)
    task.model.calibration = Calibration.measured(trials.confidence, right, images).eval()


def _verdict(task: PoseTask, scores: dict[str, float], shown: int) -> dict[str, Any]:
    """Make the verdict's entries for the card. Chance is the score of leaving every image as it is.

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
    else:  # There is hardly any rotation to find.
        gain = float(scores["pose_error"] < chance["pose_error"])
        finding = (
            f"its pose error on held-out images is {scores['pose_error']:.2f}, where leaving them "
            f"alone gives {chance['pose_error']:.2f}"
        )

    if model.symmetry > 1:
        finding += f", modulo {360 / model.symmetry:.4g}°"

    if gain < _GOOD and model.symmetry % shown and model.group.rotates:
        verdict = (
            f"These objects look the same after a rotation of {360 / shown:.4g}°, so they have "
            f"no one upright: {finding}. Fit again with --symmetry {shown}."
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
        remedies.append("narrow the rotations to those that you expect (--angle)")
    remedies.append("raise --working-size if the upright shows only in fine detail")
    cause = (
        "It needs pictures of one kind of subject: it cannot learn which way is up in general "
        "photos. For those, add --backbone facebook/dinov2-small, or use the shipped model photos."
        if isinstance(task.model.centring, CentreCrop)
        else "Objects that are symmetric, or rotated copies of each other, have no one upright."
    )
    return f"{cause} You can {', '.join(remedies[:-1])}, or {remedies[-1]}."

"""Fitting a canonicalizer for photos, as a head on a frozen backbone, and judging the result."""

from typing import Any

import torch

from affinet._progress import counted, note
from affinet.geometry.groups import Group
from affinet.photos.backbone import Backbone
from affinet.photos.canonicalizer import PhotoCanonicalizer
from affinet.photos.head import TurnHead
from affinet.photos.training.examples import gather
from affinet.photos.training.task import HeadTask, try_out
from affinet.training.bank import Split
from affinet.training.loop import Recipe, train
from affinet.training.outputs import Place, RunFiles, add_metrics, open_metrics
from affinet.training.run import Run, checking_options, recipe_for, running
from affinet.training.state import hash_images
from affinet.training.workers import choose_device

_MOST_HELD_OUT = 200  # Each takes up to sixteen passes of the backbone.
_CHANCE = {"within_15_degrees": 0.083, "median_degrees": 90.0, "quarter_turns_right": 0.25}
_USEFUL, _GOOD = 0.625, 0.85  # Half and four fifths of the way from chance, as for plain `fit`.
_ENOUGH_HELD_OUT = 30


def fit_photos(
    data: Any,
    group: str | Group = "rotation",
    *,
    backbone: Place,
    minutes: float | None = None,
    steps: int | None = None,
    seed: int = 0,
    resume: Place | bool = True,
    restart: bool = False,
    validation: Any = None,
    device: str | torch.device | None = None,
    metrics: Place | None = None,
    quiet: bool = False,
) -> PhotoCanonicalizer:
    """Do the work of :func:`affinet.fit` with a backbone. It takes only the options that apply."""
    with checking_options():
        if str(group) not in ("affine", "rotation"):  # The first is the default of `fit`.
            raise ValueError(f"with a backbone the group is rotation, got {group}")
        recipe, device = recipe_for(steps, minutes, seed=seed), choose_device(device)
    files, split = RunFiles(resume, metrics, restart), Split.of(data, validation)
    with running(recipe, files, device, quiet) as run:
        canon = _trained(run, backbone, split)
    run.announce(canon.card, stacklevel=3)
    return canon.cpu().eval()


def summary(canon: PhotoCanonicalizer) -> str:
    """Describe a fitted model's scores, for the command to print."""
    card, scores = canon.card, canon.card["scores"]
    return (
        f"Of {counted(card['held_out'], 'photo')} held out, at random angles, "
        f"{scores['within_15_degrees']:.1%} come within 15° (chance: 8.3%); the median error "
        f"is {scores['median_degrees']:.1f}°."
    )


def _trained(run: Run, name: Place, split: Split) -> PhotoCanonicalizer:
    """The run's budget goes to the backbone. The head then takes seconds."""
    if run.workers.count > 1:
        raise ValueError("fitting with a backbone takes one process; leave out torchrun")
    source, indices, held_out, tried = split
    backbone, seed, quiet = Backbone.named(name), run.recipe.seed, run.quiet
    note(f"{len(source)} photos, seen by {backbone.name} at {backbone.side} px.", quiet)
    settings = {"backbone": backbone.sha256, "seed": seed, "training images": len(indices)}
    if run.files.resume:
        settings["all the images"] = hash_images(source, quiet)
    with run.state_for(settings) as state:
        # It is no part of a cached state's name, so a change is reported as a different run.
        settings["the backbone's normalisation"] = backbone.normalisation_sha256
        examples = gather(backbone, source, indices, run, state, settings)
        head = TurnHead(examples.discs.shape[-1])
        steps = min(max(len(examples.angles) // 3, 100), 1500)
        recipe = Recipe(
            steps, batch_size=48, learning_rate=5e-3, weight_decay=3, seed=seed, optimizer="adamw"
        )
        line = train(HeadTask(head, examples, settings), recipe, quiet=quiet)
        canon = PhotoCanonicalizer(backbone, head).to(run.device).eval()
        trials = try_out(canon, held_out, tried[:_MOST_HELD_OUT], quiet)
    head.trust = trials.trust()
    scores = {**line, "step": len(examples.angles), **trials.scores(head.trust)}
    open_metrics(run.files.log, 0)
    if run.files.log is not None:
        add_metrics(run.files.log, scores)
    canon.card = {
        "images": min(len(indices), len(examples.angles)),
        "held_out": len(trials.angles),
        "seed": seed,
        "scores": scores,
        "chance": _CHANCE,
        **_verdict(scores, len(trials.angles)),
        "skipped": split.skipped,
    }
    return canon


def _verdict(scores: dict[str, float], count: int) -> dict[str, Any]:
    right = scores["quarter_turns_right"]
    finding = (
        f"it puts {right:.0%} of held-out photos on the right one of their four sides, where "
        "chance gives 25%"
    )
    advice = (
        "Check that the photos are upright and that most have an up, or try more of them, more "
        "time (--minutes) or another backbone."
    )
    if right >= _GOOD:
        verdict = f"This model is worth using: {finding}."
    elif right >= _USEFUL:
        verdict = f"This model is often wrong: {finding}. {advice}"
    else:
        verdict = f"This model is not worth using: {finding}. {advice}"
    if count < _ENOUGH_HELD_OUT:
        verdict += f" With only {count} held out, that figure is rough."
    return {"worth_using": right >= _USEFUL, "verdict": verdict}

"""``affinet.fit_text``: a canonicalizer for pages, from fonts or upright scans."""

import copy
from pathlib import Path
from random import Random
from typing import Any

import torch

from affinet.models.pose_net import PoseNet
from affinet.pages.canonicalizer import TiledCanonicalizer
from affinet.pages.judge import TileJudge
from affinet.pages.lines import LineAlignment
from affinet.pages.rendering.corpus import Corpus, with_negatives
from affinet.pages.rendering.scripts import LATIN
from affinet.pages.training.task import TileTask
from affinet.store import migrations
from affinet.training.outputs import Place, RunFiles
from affinet.training.run import checking_options, recipe_for, running
from affinet.training.state import hash_files, hash_weights
from affinet.training.workers import choose_device
from affinet.zoo.registry import build

_MOST_SHEETS = 28_000
_LEAST_HELD_OUT = 100  # Sheets. Each gives two tiles, so a score's standard error is under 0.05.
# For the lines and for the orientation: halfway from chance (1/6 and 1/2) to the shipped model's
# scores (0.85 and 0.87), rounded down.
_USEFUL_LINES, _USEFUL_ORIENTATION = 0.5, 0.65


def fit_text(
    folder: Place,
    *,
    minutes: float | None = None,
    steps: int | None = None,
    seed: int = 0,
    resume: Place | None = None,
    restart: bool = False,
    start: TiledCanonicalizer | None = None,
    batch_size: int = 64,
    device: str | torch.device | None = None,
    metrics: Place | None = None,
    quiet: bool = False,
) -> TiledCanonicalizer:
    """Train a canonicalizer like the shipped ``text``. It needs no labels.

    Arguments that :func:`fit` has too mean the same.

    Args:
        folder: Holds fonts (TTF, OTF), upright scans of text, or both, at any depth. A sub-folder
            such as ``Hebr`` or ``Jpan-vertical`` names their script. Other fonts set Latin, and
            other scans may be in any script that runs in level lines.
        resume: A file for the run's state, which is resumed from if it exists.
        start: A copy of this is trained further, such as ``affinet.load("text")``.

    Returns:
        The canonicalizer, on the CPU and in eval mode. The scores on its ``card`` are those of
        single tiles; a page pools many. The card also has a ``verdict``, which is a warning too if
        the model is not ``worth_using``.
    """
    if start is not None and not isinstance(getattr(start, "judge", None), TileJudge):
        raise ValueError("only text, or a model that was trained like it, can be trained further")
    rate = 1e-2 if start is None else 3e-3
    with checking_options():
        recipe = recipe_for(steps, minutes, batch_size=batch_size, learning_rate=rate, seed=seed)
        device = choose_device(device)
    files = RunFiles(resume, metrics, restart)
    corpus = Corpus(Path(folder))

    with running(recipe, files, device, quiet) as run:
        quiet, minutes, rng = run.quiet, recipe.minutes, Random(seed)
        # A short run would not get through more.
        count = min(_MOST_SHEETS, max(16, (steps or int(250 * (minutes or 0))) * batch_size // 16))
        identity = {
            "fonts and scans": hash_files(corpus.files, quiet),
            "amount of text": count,
            "starting weights": start and hash_weights(start),
        }
        if not restart and (settings := migrations.text_run_without_scripts(files.state)):
            canon = build(settings["model"], {})
            kept = {"amount of text", "starting weights"} & settings.keys()
            identity |= {key: settings[key] for key in kept}
        else:
            canon = _untrained(corpus.scripts) if start is None else copy.deepcopy(start)
        doubts = len(canon.judge.scripts) > 1
        sheets = corpus.text_sheets(count, rng, doubts, quiet)
        run.name_skipped(skipped := list(corpus.skipped))
        if len(sheets) < 4:
            raise ValueError(f"{folder} holds no usable font, and no scan with lines of text")
        held_out = max(1, min(len(sheets) // 10, 800))
        training = with_negatives(sheets[held_out:], rng, quiet)
        validation = sheets[:held_out]
        if held_out < _LEAST_HELD_OUT:  # The verdict of a short run must not be a matter of luck.
            validation += corpus.text_sheets(_LEAST_HELD_OUT - held_out, rng, doubts, quiet=True)
        validation = with_negatives(validation, rng, quiet)
        task = TileTask(canon.to(run.device), training, validation, identity)
        del sheets, training, validation
        scores = run.train(task)

    canon.card = {
        "fonts": len({path.name for fonts in corpus.fonts for path in fonts.paths if path}),
        "families": sorted({family for fonts in corpus.fonts for family in fonts.families}),
        "scans": len(corpus.scans),
        "seed": seed,
        "scores": scores,
        "equivariance": "By construction: rotation and translation, and scale in steps of two. "
        "Learned: scale between those steps, which way is up, and what is text. Shear is measured.",
        **_verdict(scores),
    }
    run.announce(canon.card, stacklevel=2)
    canon.card["skipped"] = skipped  # They were named before training.
    return canon.cpu().eval()


def summary(canon: TiledCanonicalizer) -> str:
    """Describe a fitted model's scores, for the command to print."""
    scores = canon.card["scores"]
    return (
        f"In single held-out tiles, {scores['lines_within_15_degrees']:.1%} of lines come "
        f"within 15°, and {scores['right_way_up']:.1%} the right way up. A page pools many."
    )


def _untrained(scripts: list[str]) -> TiledCanonicalizer:
    network = PoseNet(1, "similarity", (16, 32, 48), (1, 2, 2), sigma=0.85)
    judge = TileJudge((24, 48), 1.25, (16, 32, 64, 128), (1, 1, 2, 2), scripts or [LATIN])
    return TiledCanonicalizer(network, judge=judge, refining=LineAlignment())


def _verdict(scores: dict[str, float]) -> dict[str, Any]:
    lines, upright = scores["lines_within_15_degrees"], scores["right_way_up"]
    finding = (
        f"it finds the direction of lines in {lines:.0%} of held-out tiles, where chance gives 17%"
    )
    worth_using = lines >= _USEFUL_LINES
    if upright:  # It is 0 if no tile is in a script whose orientation the model is meant to know.
        finding += f", and the orientation in {upright:.0%}, where chance gives 50%"
        worth_using &= upright >= _USEFUL_ORIENTATION
    if worth_using:
        return {"worth_using": True, "verdict": f"This model is worth using: {finding}."}
    return {
        "worth_using": False,
        "verdict": f"This model is not worth using: {finding}. Check that the scans are upright, "
        "train for longer (--minutes), or start from the shipped model (--from text).",
    }

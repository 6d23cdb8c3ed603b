"""``affinet.fit_text``: a canonicalizer for pages, from fonts or upright scans."""

import copy
from contextlib import suppress
from pathlib import Path
from random import Random
from typing import Any

import torch

from affinet.errors import CheckpointError
from affinet.models.pose_net import PoseNet
from affinet.pages.canonicalizer import TiledCanonicalizer
from affinet.pages.judge import TileJudge
from affinet.pages.lines import LineAlignment
from affinet.pages.rendering.corpus import Corpus, with_negatives
from affinet.pages.rendering.scripts import LATIN
from affinet.pages.training.task import TileTask
from affinet.store.checkpoint import read_checkpoint
from affinet.training import fingerprint
from affinet.training.outputs import Place, RunFiles
from affinet.training.run import recipe_for, running
from affinet.zoo.registry import build

_MOST_SHEETS = 28_000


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
        single tiles; a page pools many.
    """
    if start is not None and not isinstance(getattr(start, "judge", None), TileJudge):
        raise ValueError("only text, or a model that was trained like it, can be trained further")
    rate = 1e-2 if start is None else 3e-3
    recipe = recipe_for(steps, minutes, batch_size=batch_size, learning_rate=rate, seed=seed)
    files = RunFiles(resume, metrics, restart)
    corpus = Corpus(Path(folder))

    with running(recipe, files, device, quiet) as run:
        quiet, minutes, rng = run.quiet, recipe.minutes, Random(seed)
        # A short run would not get through more.
        count = min(_MOST_SHEETS, max(16, (steps or int(250 * (minutes or 0))) * batch_size // 16))
        identity = {
            "fonts and scans": fingerprint.of_files(corpus.files, quiet),
            "amount of text": count,
            "starting weights": start and fingerprint.of_weights(start),
        }
        if settings := _run_without_scripts(files):
            canon = build(settings["model"], {})
            kept = {"amount of text", "starting weights"} & settings.keys()
            identity |= {key: settings[key] for key in kept}
        else:
            canon = _untrained(corpus.scripts) if start is None else copy.deepcopy(start)
        sheets = corpus.text_sheets(count, rng, len(canon.judge.scripts) > 1, quiet)
        run.name_skipped(corpus.skipped)
        if len(sheets) < 4:
            raise ValueError(f"{folder} holds no usable font, and no scan with lines of text")
        held_out = max(1, min(len(sheets) // 10, 800))
        parts = [
            with_negatives(part, rng, quiet) for part in (sheets[held_out:], sheets[:held_out])
        ]
        task = TileTask(canon.to(run.device), parts[0], parts[1], identity)
        del sheets, parts
        scores = run.train(task)

    canon.card = {
        "fonts": len({path.name for fonts in corpus.fonts for path in fonts.paths if path}),
        "families": sorted({family for fonts in corpus.fonts for family in fonts.families}),
        "scans": len(corpus.scans),
        "seed": seed,
        "scores": scores,
        "equivariance": "By construction: rotation and translation, and scale in steps of two. "
        "Learned: scale between those steps, which way is up, and what is text. Shear is measured.",
        "skipped": corpus.skipped,
    }
    return canon.cpu().eval()


def _untrained(scripts: list[str]) -> TiledCanonicalizer:
    network = PoseNet(1, "similarity", (16, 32, 48), (1, 2, 2), sigma=0.85)
    judge = TileJudge((24, 48), 1.25, (16, 32, 64, 128), (1, 1, 2, 2), scripts or [LATIN])
    return TiledCanonicalizer(network, judge=judge, refining=LineAlignment())


def _run_without_scripts(files: RunFiles) -> dict[str, Any] | None:
    """The settings of a run that began when judges knew no scripts. It goes on with its model."""
    if files.state is None or files.restart:
        return None
    with suppress(CheckpointError, OSError, KeyError, TypeError):  # Resuming names the fault.
        settings = read_checkpoint(files.state)[1]["settings"]
        if "scripts" not in settings["model"]["config"]["judge"]["config"]:
            return settings
    return None

"""``affinet reproduce --score``: kept weights are scored again, and compared with their results."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from affinet.reproduce.kept import KeptWeights
from affinet.reproduce.published import REAL_AFFNIST
from affinet.reproduce.results import Record, read_results, result_name, results_folder
from affinet.reproduce.runner import Recipes, outcome_of_trial, runs_named
from affinet.reproduce.tables import AFFNIST_RUNS
from affinet.reproduce.trial import Trial


def _with_weights(
    output: Path, budgets: Sequence[str], base: Trial
) -> Iterator[tuple[Record, Trial]]:
    """Yield each result that has weights, and the trial that scores them on ``base``'s data.

    Weights from the look-alike may be scored on the real affNIST, but not the reverse.
    """
    for budget in budgets:
        for record in read_results(output, budget, base.part):
            run, seed, real = record["run"], record["seed"], REAL_AFFNIST in record["scores"]
            path = results_folder(output, budget, base.part) / result_name(run, seed, real)
            shipped_as = record.get("shipped_as")
            kept = KeptWeights.beside(path, in_place_of_training=True, shipped_as=shipped_as)
            affnist = base.affnist if run in AFFNIST_RUNS else None
            if (shipped_as or kept.folder.is_dir()) and (affnist is not None or not real):
                yield record, replace(base, budget=budget, seed=seed, affnist=affnist, kept=kept)


def score_kept(
    names: Sequence[str],
    recipes: Recipes,
    base: Trial,
    output: Path,
    budgets: Sequence[str],
    seeds: Sequence[int] | None,
) -> Iterator[str]:
    """Yield a line for each named run that has weights in ``output``. No result is changed.

    Args:
        seeds: By default all that have weights.
    """
    runs, found = runs_named(names, recipes), list(_with_weights(output, budgets, base))
    chosen = [
        (record, trial)
        for record, trial in found
        if record["run"] in runs and (seeds is None or trial.seed in seeds)
    ]
    if not chosen:
        others = ", ".join(f"{record['run']} (seed {trial.seed})" for record, trial in found)
        raise FileNotFoundError(
            f"{output} has no kept weights for {', '.join(names)} with these options"
            + (f", but has those of {others}" if others else "")
            + ". Give -o the repository's results folder, or train with --keep"
        )
    for record, trial in chosen:
        outcome = outcome_of_trial(recipes[record["run"]], trial)
        recorded = {name: f" (recorded {score:.4g})" for name, score in record["scores"].items()}
        scores = ", ".join(
            f"{name} {score:.4g}{recorded.get(name, '')}" for name, score in outcome.scores.items()
        )
        yield (
            f"{record['run']}, {trial.budget} budget, seed {trial.seed}, "
            f"{outcome.test_images:,} images: {scores}"
        )

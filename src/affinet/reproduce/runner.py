"""Runs recipes and saves their results, with the commit and hardware that produced them."""

import os
import platform
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, replace
from difflib import get_close_matches
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

from affinet import __version__
from affinet._progress import note
from affinet.reproduce.kept import KeptWeights
from affinet.reproduce.results import read_results, result_name, results_folder, write_result
from affinet.reproduce.tables import AFFNIST_RUNS, LONG_RUNS, RUNS, TABLES
from affinet.reproduce.trial import Outcome, Trial

_CHECKOUT = Path(__file__).resolve().parents[3]


def commit(checkout: Path = _CHECKOUT) -> str | None:
    """Return the commit of this code, or ``None`` if it was installed from a wheel."""
    if stated := os.environ.get("AFFINET_COMMIT"):
        return stated
    if not ((checkout / ".git").exists() and (checkout / "src" / "affinet").is_dir()):
        return None

    def git(*arguments: str) -> str:
        command = ["git", "--no-optional-locks", "-C", str(checkout), *arguments]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()

    try:
        changed = git("status", "--porcelain", "--", "src")
        return git("rev-parse", "HEAD") + ("+uncommitted" if changed else "")
    except (OSError, subprocess.CalledProcessError):
        return None


def _processor() -> str:
    info = Path("/proc/cpuinfo")
    line = info.read_text().partition("model name")[2].partition("\n")[0] if info.exists() else ""
    return line.partition(":")[2].strip() or platform.processor() or platform.machine()


def hardware(device: torch.device) -> dict[str, Any]:
    gpu = None if device.type == "cpu" else device.type
    return {
        "cpu": _processor(),
        "threads": torch.get_num_threads(),
        "gpu": torch.cuda.get_device_name(device) if gpu == "cuda" else gpu,
        "torch": str(torch.__version__),
    }


Recipes = Mapping[str, Callable[[Trial], Outcome]]


def runs_named(names: Sequence[str], recipes: Recipes) -> list[str]:
    """Expand names of tables and runs to a list of runs, without duplicates."""
    known = {run: [run] for run in (*RUNS, *recipes)}
    known |= {name: table.runs for name, table in TABLES.items()} | {"all": list(RUNS)}
    for name in names:
        if name not in known:
            close = get_close_matches(name.lower(), known, n=3)
            hint = f"Did you mean {' or '.join(close)}? " if close else ""
            raise ValueError(f"no table or run is named {name!r}. {hint}--list shows them all")
    runs = list(dict.fromkeys(run for name in names for run in known[name]))
    if missing := [run for run in runs if run not in recipes]:
        raise ValueError(f"there is no recipe for {', '.join(missing)}")
    return runs


def _with_long_recipes(runs: list[str], names: Sequence[str], quiet: bool) -> list[str]:
    """Skip a table's runs that have no long recipe, but raise if one is asked for by name."""
    lacking = [run for run in runs if run not in LONG_RUNS]
    only = f"That budget has only {', '.join(LONG_RUNS)}"
    if refused := [name for name in names if name in lacking or lacking == runs]:
        raise ValueError(
            f"there is no long recipe for {', '.join(refused)}. {only}; use --budget cpu or paper"
        )
    if lacking:
        note(f"Skipping the runs with no long recipe. {only}.", quiet)
    return [run for run in runs if run in LONG_RUNS]


def command_line(run: str, trial: Trial) -> str:
    """Return the command that repeats a trial, with placeholders for its folders."""
    words = [f"affinet reproduce {run} --budget {trial.budget} --seeds {trial.seed}"]
    for option in ("mnist", "fashion", "affnist", "resnet50"):
        if getattr(trial, option) is not None:
            words.append(f"--{option} {option.upper()}")
    if trial.device.type != "cpu":
        words.append(f"--device {trial.device.type}")
    if trial.part == "validation":
        words.append("--validation")
    return " ".join(words)


def _trials(runs: list[str], seeds: Sequence[int] | None, base: Trial) -> list[tuple[str, Trial]]:
    """Order the trials by seed, so that a table fills before any cell is repeated."""
    trials = [
        (run, replace(base, seed=seed, affnist=base.affnist if run in AFFNIST_RUNS else None))
        for run in runs
        for seed in seeds or range(RUNS.get(run, 1) if base.budget == "paper" else 1)
    ]
    return sorted(trials, key=lambda pair: pair[1].seed)


def outcome_of_trial(recipe: Callable[[Trial], Outcome], trial: Trial) -> Outcome:
    # A result must not depend on which runs came before it.
    torch.manual_seed(trial.seed)
    return recipe(trial)


def _scores_in_half_precision(
    recipe: Callable[[Trial], Outcome], trial: Trial, kept: KeptWeights
) -> dict[str, float]:
    with TemporaryDirectory() as folder:
        kept.write_in_half_precision(Path(folder))
        halved = KeptWeights(Path(folder), in_place_of_training=True)
        return outcome_of_trial(recipe, replace(trial, kept=halved)).scores


def reproduce(
    names: Sequence[str],
    recipes: Recipes,
    base: Trial,
    output: Path,
    seeds: Sequence[int] | None,
    keep: bool = False,
) -> None:
    """Run those of the named tables and runs that have no result in ``output`` yet.

    Args:
        base: The settings that all trials share; only the seed differs.
        seeds: By default seed 0, and at the paper budget as many as the paper used.
        keep: Write each run's trained weights beside its result, in half precision if that
            changes no score.
    """
    runs = runs_named(names, recipes)
    if base.budget == "long":
        runs = _with_long_recipes(runs, names, base.quiet)
    trials = _trials(runs, seeds, base)
    # Anything that would prevent saving a result should fail before training starts.
    folder = results_folder(output, base.budget, base.part)
    folder.mkdir(parents=True, exist_ok=True)
    read_results(output, base.budget, base.part)
    origin = {"version": __version__, "commit": commit(), "hardware": hardware(base.device)}

    for number, (run, trial) in enumerate(trials, 1):
        path = folder / result_name(run, trial.seed, trial.affnist is not None)
        title = f"[{number}/{len(trials)}] {run}, seed {trial.seed}"
        if path.exists():
            lacking = keep and not KeptWeights.beside(path).folder.exists()
            advice = ", without weights. Give a new -o to keep them" * lacking
            note(f"{title}: done already{advice}", trial.quiet)
            continue
        note(title, trial.quiet)
        wall, cpu = time.perf_counter(), time.process_time()
        command = command_line(run, trial)
        kept = KeptWeights.beside(path, command=f"{command} --keep") if keep else None
        outcome = outcome_of_trial(recipes[run], replace(trial, kept=kept))
        record = {
            "run": run,
            "budget": trial.budget,
            "seed": trial.seed,
            "part": trial.part,
            **asdict(outcome),
            "command": command,
            **origin,
            "wall_seconds": round(time.perf_counter() - wall, 1),
            "cpu_seconds": round(time.process_time() - cpu, 1),
        }
        if not write_result(path, record):
            note(f"{title}: {path} was created during the run, and is kept as it is", trial.quiet)
        scores = ", ".join(f"{key} {value:.4g}" for key, value in outcome.scores.items())
        note(f"{title}: {scores}", trial.quiet)
        if kept and _scores_in_half_precision(recipes[run], trial, kept) == outcome.scores:
            kept.write_in_half_precision(kept.folder)

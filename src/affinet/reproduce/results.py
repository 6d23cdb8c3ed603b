"""The folder of results: one JSON file for each run and seed."""

import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from affinet.reproduce.published import Cell
from affinet.store.atomic import atomic_path

Record = dict[str, Any]
_NEEDED: dict[str, type | tuple[type, ...]] = {
    "run": str,
    "budget": str,
    "seed": int,
    "part": str,
    "scores": dict,
    "settings": dict,
    "hardware": dict,
    "parameters": int,
    "training_seconds": (int, float),
    "test_images": int,
}


def results_folder(output: Path, budget: str, part: str) -> Path:
    """Return the folder of one budget's results. Validation scores have their own folder."""
    return output / (budget if part == "test" else f"{budget}-{part}")


def result_name(run: str, seed: int, real_affnist: bool) -> str:
    return f"{run}{'-real' * real_affnist}-seed{seed}.json"


def write_result(path: Path, record: Record) -> bool:
    """Write a new file. If the name is taken, change nothing and return False."""
    text = json.dumps(record, indent=1, ensure_ascii=False, allow_nan=False)
    if os.path.lexists(path):
        return False
    with atomic_path(path) as partial:
        partial.write_text(text + "\n", encoding="utf-8")
    return True


def _is_curve(curve: Any) -> bool:
    return isinstance(curve, dict) and all(
        isinstance(column, list)
        and len(column) == len(next(iter(curve.values())))
        and "step" in curve
        and all(x is None or isinstance(x, int | float) for x in column)
        for column in curve.values()
    )


def _read_result(path: Path, budget: str, part: str) -> Record:
    try:
        if not path.is_file():
            raise ValueError("it is not a file")
        record = json.loads(path.read_text(encoding="utf-8"))
        for key, kind in _NEEDED.items():
            if not isinstance(record, dict) or not isinstance(record.get(key), kind):
                raise ValueError(f"it has no {key}")
        if not all(isinstance(score, int | float) for score in record["scores"].values()):
            raise ValueError("a score is not a number")
        if not _is_curve(record.get("curve", {})):
            raise ValueError("its curve is not lists of numbers, one for each step")
        if (record["budget"], record["part"]) != (budget, part):
            raise ValueError(f"it holds {record['part']} scores at the {record['budget']} budget")
        names = [result_name(record["run"], record["seed"], real) for real in (False, True)]
        if path.name not in names:
            raise ValueError(f"it holds seed {record['seed']} of {record['run']}")
    except ValueError as error:
        raise ValueError(f"cannot use {path}: {error}. Move it away to run it again") from error
    return record


def read_results(output: Path, budget: str, part: str = "test") -> list[Record]:
    paths = sorted(results_folder(output, budget, part).glob("[!.]*-seed*.json"))
    return [_read_result(path, budget, part) for path in paths]


def scores_of(cell: Cell, records: Iterable[Record]) -> list[float]:
    """Return a score for each seed that was run."""
    by_seed = {
        record["seed"]: record["scores"][cell.score]
        for record in records
        if record["run"] == cell.run and cell.score in record["scores"]
    }
    return list(by_seed.values())

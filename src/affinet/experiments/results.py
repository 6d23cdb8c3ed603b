"""The folder of results: one JSON file for each run and seed."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from affinet.experiments.table import Cell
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


def shelf(output: Path, budget: str, part: str) -> Path:
    """The folder of one budget's results. Validation scores have one of their own."""
    return output / (budget if part == "test" else f"{budget}-{part}")


def result_name(run: str, seed: int, real_affnist: bool) -> str:
    return f"{run}{'-real' * real_affnist}-seed{seed}.json"


def write_result(path: Path, record: Record) -> None:
    text = json.dumps(record, indent=1, ensure_ascii=False, allow_nan=False)
    with atomic_path(path) as partial:
        partial.write_text(text + "\n", encoding="utf-8")


def _read_result(path: Path, budget: str, part: str) -> Record:
    try:
        record = json.loads(path.read_text(encoding="utf-8"))
        for key, kind in _NEEDED.items():
            if not isinstance(record, dict) or not isinstance(record.get(key), kind):
                raise ValueError(f"it has no {key}")
        if not all(isinstance(score, int | float) for score in record["scores"].values()):
            raise ValueError("a score is not a number")
        if (record["budget"], record["part"]) != (budget, part):
            raise ValueError(f"it holds {record['part']} scores at the {record['budget']} budget")
        names = [result_name(record["run"], record["seed"], real) for real in (False, True)]
        if path.name not in names:
            raise ValueError(f"it holds seed {record['seed']} of {record['run']}")
    except ValueError as error:
        raise ValueError(f"cannot use {path}: {error}. Move it away to run it again") from error
    return record


def read_results(output: Path, budget: str, part: str = "test") -> list[Record]:
    paths = sorted(shelf(output, budget, part).glob("[!.]*-seed*.json"))
    return [_read_result(path, budget, part) for path in paths]


def scores_of(cell: Cell, records: Iterable[Record]) -> list[float]:
    """One for each seed that was run."""
    by_seed = {
        record["seed"]: record["scores"][cell.score]
        for record in records
        if record["run"] == cell.run and cell.score in record["scores"]
    }
    return list(by_seed.values())

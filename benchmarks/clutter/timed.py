"""Training for a fixed CPU time on one thread, and the records of such runs."""

import argparse
import ast
import ctypes
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from time import process_time
from typing import Any

import torch
from torch import Tensor, nn

from affinet import MuonAdamW
from affinet._progress import progress_bar
from affinet.reproduce.runner import commit, hardware

RECORDS = Path(__file__).parent / "records"
Record = dict[str, Any]
_WARM_UP = 0.05
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


def batches(count: int, size: int) -> Iterator[Tensor]:
    while True:
        yield from torch.randperm(count)[: count // size * size].split(size)


def train(
    model: nn.Module, loss: Callable[[], Tensor], minutes: float, rate: float, decay: float
) -> int:
    """Return the number of steps. The rate rises and then falls linearly with the time used."""
    optimizer, steps, start = MuonAdamW(model.parameters(), weight_decay=decay), 0, process_time()
    model.train()
    with progress_bar("Training") as show:
        while (used := (process_time() - start) / (60 * minutes)) < 1:
            optimizer.param_groups[0]["lr"] = rate * min(
                used / _WARM_UP, (1 - used) / (1 - _WARM_UP)
            )
            optimizer.zero_grad()
            (value := loss()).backward()
            optimizer.step()
            steps += 1
            show(used, f"loss {value.item():.3f}")
    model.eval()
    return steps


def parser_for(
    description: str | None, methods: list[str], minutes: float
) -> argparse.ArgumentParser:
    def setting(text: str) -> tuple[str, Any]:
        name, _, value = text.partition("=")
        return name, ast.literal_eval(value)

    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--methods", nargs="+", choices=methods, default=methods)
    parser.add_argument("--minutes", type=float, default=minutes, help="CPU time of each run")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0])
    parser.add_argument("--validation", action="store_true", help="score held-out training images")
    parser.add_argument("--set", nargs="+", type=setting, default=[], metavar="NAME=VALUE")
    parser.add_argument("--records", type=Path, default=RECORDS, help="runs found here are skipped")
    parser.add_argument("--keep", type=Path, help="a folder for the trained state dicts")
    return parser


def read_records(path: Path) -> list[Record]:
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def run_all(
    name: str,
    arguments: argparse.Namespace,
    settings_of: Callable[[str], Record],
    run: Callable[[str, Record], tuple[nn.Module, Record]],
) -> None:
    """Do each run that has no record yet, and print them all."""
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    # glibc is to keep what is freed. Page faults would take an erratic fifth of the time.
    ctypes.CDLL(None).mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
    ctypes.CDLL(None).mallopt(_M_MMAP_MAX, 0)
    path = arguments.records / f"{name}{'-validation' * arguments.validation}.jsonl"
    path.parent.mkdir(parents=True, exist_ok=True)
    origin = {"commit": commit(), "cpu": hardware(torch.device("cpu"))["cpu"]}
    for seed in arguments.seeds:
        for method in arguments.methods:
            settings = json.loads(json.dumps(settings_of(method) | dict(arguments.set)))
            key = {
                "method": method,
                "minutes": arguments.minutes,
                "seed": seed,
                "settings": settings,
            }
            record = next((one for one in read_records(path) if key.items() <= one.items()), None)
            if record is None:
                torch.manual_seed(seed)
                model, results = run(method, dict(settings))
                record = key | results | origin
                with path.open("a") as file:
                    print(json.dumps(record), file=file)
                if arguments.keep:
                    arguments.keep.mkdir(parents=True, exist_ok=True)
                    number = len(read_records(path))
                    torch.save(model.state_dict(), arguments.keep / f"{path.stem}-{number}.pt")
            print(json.dumps(record), flush=True)

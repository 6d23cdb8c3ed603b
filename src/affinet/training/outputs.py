"""The files that a run writes, its log of metrics among them. None may replace other work."""

import json
import os
from dataclasses import dataclass
from pathlib import Path

from affinet.store.checkpoint import KINDS, declares_kind
from affinet.store.replacing import check_replaceable

Place = str | os.PathLike[str]


def check_checkpoint_replaceable(path: Path, kind: str) -> None:
    check_replaceable(path, lambda old: declares_kind(old, kind), KINDS[kind], "give another name")


def check_distinct(**paths: Path | None) -> None:
    seen: dict[str, str] = {}
    for name, path in paths.items():
        if path is not None and (other := seen.setdefault(os.path.realpath(path), name)) != name:
            raise ValueError(f"the {other} and the {name} cannot both be written to {path}")


@dataclass(frozen=True)
class RunFiles:
    """The arguments of :func:`affinet.fit` that have these names. They are checked at once."""

    resume: Place | bool | None
    metrics: Place | None
    restart: bool

    def __post_init__(self) -> None:
        check_distinct(state=self.state, metrics=self.log)
        if self.state is not None:
            check_checkpoint_replaceable(self.state, "training")
        if self.log is not None:
            check_metrics(self.log)

    @property
    def state(self) -> Path | None:
        return None if isinstance(self.resume, bool | None) else Path(self.resume)

    @property
    def log(self) -> Path | None:
        return None if self.metrics is None else Path(self.metrics)


_OPENING = b'{"step": '


def _step_of(line: str) -> float:
    """Infinite for a line that was cut short or damaged."""
    try:
        scores = json.loads(line)
        return scores["step"] + 0 * scores["seconds"]
    except (ValueError, KeyError, TypeError):
        return float("inf")


def _is_log(path: Path) -> bool:
    with path.open("rb") as file:
        first = file.readline(10_000)
    cut_short = not first.endswith(b"\n") and _OPENING.startswith(first[: len(_OPENING)])
    return cut_short or _step_of(first.decode(errors="replace")) < float("inf")


def check_metrics(path: Path) -> None:
    # A pipe or a terminal holds nothing to lose.
    if not (path.is_fifo() or path.is_char_device()):
        check_replaceable(path, _is_log, "a readable file of metrics", "give them another name")


def open_metrics(path: Path | None, step: int) -> None:
    """Drop the lines that are damaged, and those of steps that are about to be taken again."""
    if path is None:
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.is_file():
        lines = path.read_text(errors="replace").splitlines() if step else []
        path.write_text("".join(f"{line}\n" for line in lines if _step_of(line) <= step))
    else:
        path.open("a").close()


def add_metrics(path: Path, line: dict[str, float]) -> None:
    try:
        with path.open("a") as log:
            log.write(json.dumps(line) + "\n")
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from error

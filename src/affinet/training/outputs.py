"""The files that a run writes, and the care that none of them replaces other work."""

import os
from dataclasses import dataclass
from pathlib import Path

from affinet.store.checkpoint import KINDS, declares_kind
from affinet.store.replacing import check_replaceable
from affinet.training.metrics import check_metrics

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

"""The state of an unfinished run, and the hashes that tell whether its data has changed."""

import hashlib
import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from affinet._progress import counting
from affinet.data.folder import ImageFolder
from affinet.data.source import ImageSource
from affinet.nn._made_for import is_mark
from affinet.store import migrations
from affinet.store.architecture import not_finite
from affinet.store.checkpoint import CheckpointError, read_checkpoint, write_checkpoint

_START_AGAIN = "start again: delete that file, or give fit --restart (restart=True)"


@dataclass
class Clock:
    """How far a run has come."""

    step: int = 0
    seconds: float = 0.0


class Best(NamedTuple):
    """The weights that have validated best so far, and their line of metrics."""

    line: dict[str, float]
    weights: dict[str, Tensor]


def save_state(
    path: Path,
    model: nn.Module,
    optimizer: Optimizer,
    clock: Clock,
    settings: dict[str, Any],
    best: Best | None,
) -> None:
    tensors = {f"model.{name}": value for name, value in model.state_dict().items()}
    for name, parameter in model.named_parameters():
        for key, value in optimizer.state.get(parameter, {}).items():
            tensors[f"optimizer.{name}.{key}"] = value
    header: dict[str, Any] = {"kind": "training", "clock": asdict(clock), "settings": settings}
    if best is not None:
        header["best"] = best.line
        tensors |= {f"best.{name}": value for name, value in best.weights.items()}
    header["marks"] = [key for key in tensors if is_mark(key)]
    write_checkpoint(path, {key: x for key, x in tensors.items() if not is_mark(key)}, header)


def _differences(saved: Any, wanted: Any, name: str = "") -> list[tuple[str, Any, Any]]:
    """List the settings that differ, with both values. Those that the file lacks do not count."""
    if isinstance(saved, dict) and isinstance(wanted, dict):
        return [one for key in saved for one in _differences(saved[key], wanted.get(key), key)]
    return [] if saved == wanted else [(name, saved, wanted)]


def read_state(path: Path, settings: dict[str, Any]) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The tensors and the header, if this is the state of a run with these settings."""
    try:
        tensors, header = read_checkpoint(path)
    except CheckpointError as error:
        cause = str(error).partition(". Copy or download")[0]
        raise CheckpointError(f"{cause}. The run cannot go on from it; {_START_AGAIN}") from error
    if header.get("kind") != "training":
        raise CheckpointError(
            f"{path} holds a finished model, not the state of a run; resume from another file"
        )
    saved = migrations.upgraded(header["settings"])
    if changes := _differences(saved, json.loads(json.dumps(settings))):
        listed = "; ".join(f"{name} was {old} and is now {new}" for name, old, new in changes[:4])
        raise CheckpointError(
            f"{path} is the state of a different run: {listed}. "
            f"{migrations.advice_on(name for name, _, _ in changes)}"
            f"Use the same data and settings, or {_START_AGAIN}"
        )
    return tensors, header


def restore_state(
    path: Path, model: nn.Module, optimizer: Optimizer, settings: dict[str, Any]
) -> tuple[Clock, Best | None]:
    tensors, header = read_state(path, settings)
    tensors |= {key: torch.tensor(0) for key in header.get("marks", ())}

    def under(prefix: str) -> dict[str, Any]:
        return {key.removeprefix(prefix): tensors[key] for key in tensors if key.startswith(prefix)}

    model.load_state_dict(under("model."))
    if fault := not_finite(model):
        raise CheckpointError(f"{path} is of a run that diverged: {fault}; {_START_AGAIN}")
    names = {parameter: name for name, parameter in model.named_parameters()}
    ordered = [
        names[parameter] for group in optimizer.param_groups for parameter in group["params"]
    ]
    moments = {
        index: found for index, name in enumerate(ordered) if (found := under(f"optimizer.{name}."))
    }
    optimizer.load_state_dict({**optimizer.state_dict(), "state": moments})
    best = Best(header["best"], under("best.")) if "best" in header else None
    return Clock(**header["clock"]), best


def hash_files(files: Sequence[Path], quiet: bool) -> str:
    """Hash the files and not their pixels, so that a state outlives a change of the decoder."""
    digest = hashlib.sha256()
    with counting("Checking", len(files), quiet) as advance:
        for path in files:
            # One that cannot be read is reported as skipped.
            with suppress(OSError):
                content = path.read_bytes() if path.is_file() else b""
                digest.update(b"%d " % len(content) + content)
            advance(1)
    return digest.hexdigest()


def hash_images(source: ImageSource, quiet: bool) -> str:
    if isinstance(source.data, ImageFolder):
        return hash_files(source.data.paths, quiet)[:16]
    digest = hashlib.sha256()
    with counting("Checking", len(source), quiet) as advance:
        for index in range(len(source)):
            if (image := source.read(index)) is not None:
                digest.update(b"%d %d %d " % tuple(image.shape) + image.numpy().tobytes())
            advance(1)
    return digest.hexdigest()[:16]


def hash_weights(model: nn.Module) -> str:
    values = (weight.detach().cpu().float().numpy().tobytes() for weight in model.parameters())
    return hashlib.sha256(b"".join(values)).hexdigest()[:16]

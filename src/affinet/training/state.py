"""The state of an unfinished run, in the checkpoint format."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from torch import nn
from torch.optim import Optimizer

from affinet.store.checkpoint import CheckpointError, read_checkpoint, write_checkpoint


@dataclass
class Clock:
    """How far a run has come."""

    step: int = 0
    seconds: float = 0.0


def save_state(
    path: Path, model: nn.Module, optimizer: Optimizer, clock: Clock, settings: dict[str, Any]
) -> None:
    tensors = {f"model.{name}": value for name, value in model.state_dict().items()}
    for name, parameter in model.named_parameters():
        for key, value in optimizer.state.get(parameter, {}).items():
            tensors[f"optimizer.{name}.{key}"] = value
    write_checkpoint(
        path, tensors, {"kind": "training", "clock": asdict(clock), "settings": settings}
    )


def _differences(saved: Any, wanted: Any, name: str = "") -> list[str]:
    """Settings that a later version added are absent from the file, and do not count."""
    if isinstance(saved, dict) and isinstance(wanted, dict):
        return [line for key in saved for line in _differences(saved[key], wanted.get(key), key)]
    return [] if saved == wanted else [f"{name} was {saved} and is now {wanted}"]


def restore_state(
    path: Path, model: nn.Module, optimizer: Optimizer, settings: dict[str, Any]
) -> Clock:
    tensors, header = read_checkpoint(path)
    if header.get("kind") != "training":
        raise CheckpointError(
            f"{path} holds a finished model, not the state of a run; resume from another file"
        )
    if changes := _differences(header["settings"], json.loads(json.dumps(settings))):
        raise CheckpointError(
            f"{path} is the state of a different run: {'; '.join(changes[:4])}. "
            "Use the same data and settings, or delete that file to start again"
        )

    def under(prefix: str) -> dict[str, Any]:
        return {key.removeprefix(prefix): tensors[key] for key in tensors if key.startswith(prefix)}

    model.load_state_dict(under("model."))
    names = {parameter: name for name, parameter in model.named_parameters()}
    ordered = [
        names[parameter] for group in optimizer.param_groups for parameter in group["params"]
    ]
    moments = {
        index: found for index, name in enumerate(ordered) if (found := under(f"optimizer.{name}."))
    }
    optimizer.load_state_dict({**optimizer.state_dict(), "state": moments})
    return Clock(**header["clock"])

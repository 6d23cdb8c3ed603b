"""Saving any module that can say how it was built: ``type(module)(**module.config)``."""

import dataclasses
import inspect
import os
import secrets
from numbers import Integral, Real
from pathlib import Path
from typing import Any

from torch import nn

from affinet.errors import CheckpointError
from affinet.store.checkpoint import write_checkpoint


class Configured(nn.Module):
    """A module that keeps its constructor's arguments as attributes, and so can be saved."""

    @property
    def config(self) -> dict[str, Any]:
        names = inspect.signature(type(self)).parameters
        return {name: getattr(self, name) for name in names if hasattr(self, name)}


def without_defaults(config: dict[str, Any], **defaults: Any) -> dict[str, Any]:
    """Saved runs are matched by their config, and older ones do not name newer settings."""
    return {
        key: value for key, value in config.items() if key not in defaults or value != defaults[key]
    }


def describe(value: Any) -> Any:
    """JSON for a constructor argument. Objects of other packages are named, with no config."""
    if isinstance(value, list | tuple):
        return [describe(item) for item in value]
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, Real):  # Such as numpy's numbers.
        return int(value) if isinstance(value, Integral) else float(value)
    config = None
    if type(value).__module__.startswith("affinet."):
        config = vars(value) if dataclasses.is_dataclass(value) else getattr(value, "config", None)
    described = None if config is None else {key: describe(item) for key, item in config.items()}
    return {"class": type(value).__name__, "config": described}


def not_finite(model: nn.Module) -> str | None:
    """Says which weights are NaN or infinite, if any. Other buffers, such as masks, may be so."""
    statistics = [(name, x) for name, x in model.named_buffers() if "running_" in name]
    names = [name for name, x in (*model.named_parameters(), *statistics) if not x.isfinite().all()]
    if not names:
        return None
    others = f" and {len(names) - 1} more" * (len(names) > 1)
    return f"its weights hold NaN or infinity, in {names[0]}{others}"


def save_model(model: nn.Module, path: str | os.PathLike[str]) -> None:
    """Write the weights, the architecture and the model's ``card``, if it has one.

    Weights that are not finite go to a new file beside ``path``, which may hold the last good ones.
    """
    header = {"kind": "model", "architecture": describe(model), "card": getattr(model, "card", {})}
    if (fault := not_finite(model)) is None:
        return write_checkpoint(path, model.state_dict(), header)
    aside = Path(path).with_stem(f"{Path(path).stem}.not-finite-{secrets.token_hex(4)}")
    write_checkpoint(aside, model.state_dict(), header)
    raise CheckpointError(
        f"the model was not saved as {os.fspath(path)}: {fault}, as when training diverges. They "
        f"are kept in {aside}, which safetensors.torch.load_file reads"
    )

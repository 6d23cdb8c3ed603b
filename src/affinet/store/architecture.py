"""Saving any module that can say how it was built: ``type(module)(**module.config)``."""

import dataclasses
import inspect
import os
from typing import Any

from torch import nn

from affinet.store.checkpoint import write_checkpoint


class Configured(nn.Module):
    """A module that keeps its constructor's arguments as attributes, and so can be saved."""

    @property
    def config(self) -> dict[str, Any]:
        names = inspect.signature(type(self)).parameters
        return {name: getattr(self, name) for name in names if hasattr(self, name)}


def describe(value: Any) -> Any:
    """JSON for a constructor argument. Objects of other packages are named, with no config."""
    if isinstance(value, list | tuple):
        return [describe(item) for item in value]
    if value is None or isinstance(value, bool | int | float | str):
        return value
    config = None
    if type(value).__module__.startswith("affinet."):
        config = vars(value) if dataclasses.is_dataclass(value) else getattr(value, "config", None)
    described = None if config is None else {key: describe(item) for key, item in config.items()}
    return {"class": type(value).__name__, "config": described}


def save_model(model: nn.Module, path: str | os.PathLike[str]) -> None:
    """Write the weights, the architecture and the model's ``card``, if it has one."""
    header = {"kind": "model", "architecture": describe(model), "card": getattr(model, "card", {})}
    write_checkpoint(path, model.state_dict(), header)

"""Saving any module that can say how it was built: ``type(module)(**module.config)``."""

import dataclasses
import inspect
import os
import secrets
from abc import ABC, abstractmethod
from numbers import Integral, Real
from pathlib import Path
from typing import Any

from torch import nn

from affinet.errors import CheckpointError
from affinet.store.checkpoint import write_checkpoint

NOT_KEPT = {"class": None, "config": None}
"""Stands for an argument that is no attribute, so that loading cannot silently use its default."""


class Configured(nn.Module):
    """A module that keeps its constructor's arguments as attributes, and so can be saved."""

    @property
    def config(self) -> dict[str, Any]:
        names = inspect.signature(type(self)).parameters
        return {name: getattr(self, name) for name in names if hasattr(self, name)}


class ExternalWeights(Configured, ABC):
    """A part whose weights a checkpoint only names. ``affinet.load`` opens them.

    Attributes:
        folder: A local copy of the weights, to read in place of the named ones.
    """

    folder: str | None

    @abstractmethod
    def open(self) -> Any:
        """Fetch and check the weights."""


def describe(value: Any) -> Any:
    """Turn a constructor's argument into JSON.

    An object of another package is named, with no config, so that it is never taken for one of
    affinet's. If it is :class:`Configured`, its ``arguments`` let the caller's class rebuild it.
    """
    if isinstance(value, list | tuple):
        return [describe(item) for item in value]
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, Real):  # Such as numpy's numbers.
        return int(value) if isinstance(value, Integral) else float(value)
    description: dict[str, Any] = {"class": type(value).__name__, "config": None}
    if _is_ours(type(value)):
        config = vars(value) if dataclasses.is_dataclass(value) else getattr(value, "config", None)
        if config is not None:
            description["config"] = {key: describe(item) for key, item in config.items()}
    elif isinstance(value, Configured):
        arguments = {key: describe(item) for key, item in value.config.items()}
        description["arguments"] = dict.fromkeys(_own_arguments(type(value)), NOT_KEPT) | arguments
    return description


def _is_ours(definition: Any) -> bool:
    return definition.__module__.startswith("affinet.")


def _own_arguments(cls: Any) -> list[str]:
    """List the named arguments of a constructor that the user wrote."""
    parameters = () if _is_ours(cls.__init__) else inspect.signature(cls).parameters.values()
    return [one.name for one in parameters if one.kind not in (one.VAR_POSITIONAL, one.VAR_KEYWORD)]


def not_finite(model: nn.Module) -> str | None:
    """Say which weights are NaN or infinite, if any. Other buffers, such as masks, may be so."""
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

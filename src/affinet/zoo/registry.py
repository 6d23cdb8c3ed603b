"""The classes that a checkpoint may name, and rebuilding a model from its description."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from affinet import canonical, models
from affinet.canonical.limits import Limits
from affinet.geometry.groups import Group
from affinet.geometry.poses import PoseRanges
from affinet.store.checkpoint import CheckpointError


def _classes() -> dict[str, type]:
    public = [getattr(package, name) for package in (models, canonical) for name in package.__all__]
    modules = [item for item in public if isinstance(item, type) and issubclass(item, nn.Module)]
    return {cls.__name__: cls for cls in (*modules, Group, Limits, PoseRanges)}


def build(description: Any, parts: Mapping[str, Any], argument: str = "model") -> Any:
    """The inverse of ``store.architecture.describe``; ``parts`` stands in for named arguments."""
    if argument in parts:
        return parts[argument]
    if isinstance(description, list):
        return [build(item, {}, argument) for item in description]
    if not isinstance(description, dict):
        return description
    name, config = description["class"], description["config"]
    if config is None:
        raise CheckpointError(
            f"its {argument} is a {name}, which is not part of affinet. Build one and pass it in: "
            f"affinet.load(path, {argument}={name}(...))"
        )
    if name not in _classes():
        raise CheckpointError(f"it holds a {name}, which needs a newer affinet")
    return _classes()[name](**{key: build(value, parts, key) for key, value in config.items()})

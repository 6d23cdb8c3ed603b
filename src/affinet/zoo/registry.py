"""The classes that a checkpoint may name, and rebuilding a model from its description."""

import inspect
from collections.abc import Iterator, Mapping
from functools import cache
from typing import Any

from torch import nn

from affinet import canonical, models
from affinet.canonical.limits import Limits
from affinet.errors import CheckpointError
from affinet.geometry.groups import Group
from affinet.geometry.poses import PoseRanges
from affinet.nn.invar_layer import InvarLayer
from affinet.nn.pde_step import PDEStep
from affinet.zoo.limits import check_setting

Place = tuple[str, ...]
"""The arguments that lead from a model to one of its parts, as ``("judge", "network")``."""


@cache
def _classes() -> dict[str, type]:
    public = [getattr(package, name) for package in (models, canonical) for name in package.__all__]
    modules = [item for item in public if isinstance(item, type) and issubclass(item, nn.Module)]
    return {cls.__name__: cls for cls in (*modules, Group, Limits, PoseRanges)}


@cache
def _annotations(cls: type) -> dict[str, Any]:
    """Of a constructor's arguments. A network hands those that it does not name to its layers."""
    return {
        name: Any if parameter.annotation is parameter.empty else parameter.annotation
        for owner in (PDEStep, InvarLayer, cls)
        for name, parameter in inspect.signature(owner).parameters.items()
    }


def _keyword(place: Place) -> str:
    return "_".join(place) or "model"


def _places(description: Any, place: Place = ()) -> Iterator[Place]:
    yield place
    if isinstance(description, dict) and isinstance(description.get("config"), dict):
        for name, value in description["config"].items():
            yield from _places(value, (*place, name))


def place_parts(description: Any, parts: Mapping[str, Any]) -> dict[Place, Any]:
    """Where each keyword goes: to the part of that full name, or else to all of that last name."""
    places, placed = list(_places(description)), {}
    for keyword, part in parts.items():
        if named := [place for place in places if _keyword(place) == keyword]:
            placed[named[0]] = part
        elif named := [place for place in places if place[-1:] == (keyword,)]:
            placed = dict.fromkeys(named, part) | placed
        else:
            known = ", ".join(place[0] for place in places if len(place) == 1) or "model"
            raise TypeError(f"this model has no part named {keyword!r}; it has {known}")
    return placed


def build(description: Any, parts: Mapping[Place, Any], place: Place = ()) -> Any:
    """The inverse of ``store.architecture.describe``. ``parts`` stand in, and are not checked."""
    if place in parts:
        return parts[place]
    if isinstance(description, list):
        return [build(item, {}, place) for item in description]
    if not isinstance(description, dict):
        return description
    name, config, keyword = description["class"], description["config"], _keyword(place)
    if config is None:
        raise CheckpointError(
            f"its {keyword} is a {name}, which is not part of affinet. Build one and pass it in: "
            f"affinet.load(path, {keyword}={name}(...))"
        )
    if name not in _classes():
        raise CheckpointError(
            f"its {keyword} is a {name}, which this affinet cannot build. Upgrade affinet, or "
            f"pass one in: affinet.load(path, {keyword}=...)"
        )
    cls = _classes()[name]
    arguments = {key: build(value, parts, (*place, key)) for key, value in config.items()}
    for key, value in arguments.items():
        try:
            if (*place, key) not in parts:
                check_setting(name, key, value, _annotations(cls).get(key, Any))
        except ValueError as error:
            raise CheckpointError(f"its {_keyword((*place, key))} {error}") from None
    return cls(**arguments)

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
from affinet.store.architecture import NOT_KEPT, Configured
from affinet.zoo.limits import check_setting

Place = tuple[str, ...]
"""The arguments that lead from a model to one of its parts, as ``("judge", "network")``."""


_RECORDS = {cls.__name__: cls for cls in (Group, Limits, PoseRanges)}


def _class_named(name: str) -> type | None:
    """Find a public class. Both packages are lazy, so only that class's family is imported."""
    for package in (models, canonical):
        cls = getattr(package, name) if name in package.__all__ else None
        if isinstance(cls, type) and issubclass(cls, nn.Module) and not inspect.isabstract(cls):
            return cls
    return _RECORDS.get(name)


@cache
def _annotations(cls: type) -> dict[str, Any]:
    """Find the types of a constructor's arguments. A network hands any others to its layers."""
    return {
        name: Any if parameter.annotation is parameter.empty else parameter.annotation
        for owner in (PDEStep, InvarLayer, cls)
        for name, parameter in inspect.signature(owner).parameters.items()
    }


def _keyword(place: Place) -> str:
    return "_".join(place) or "model"


def _arguments_in(description: dict[str, Any]) -> Any:
    config = description["config"]
    return description.get("arguments") if config is None else config


def _places(description: Any, place: Place = ()) -> Iterator[Place]:
    yield place
    is_object = isinstance(description, dict) and "config" in description
    if is_object and isinstance(arguments := _arguments_in(description), dict):
        for name, value in arguments.items():
            yield from _places(value, (*place, name))


def place_parts(description: Any, parts: Mapping[str, Any]) -> dict[Place, Any]:
    """Give each keyword to the part of that full name, or else to all parts of that last name."""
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
    """Invert ``store.architecture.describe``. The caller's ``parts`` stand in, unchecked."""
    if place in parts:
        part = parts[place]
        is_class = isinstance(part, type) and issubclass(part, Configured)
        return _build_own(part, description, parts, place) if is_class else part
    if isinstance(description, list):
        return [build(item, {}, place) for item in description]
    if not isinstance(description, dict):
        return description
    name, config, keyword = description["class"], description["config"], _keyword(place)
    if description == NOT_KEPT:
        raise CheckpointError(
            f"its {keyword} was not saved, because the model had no attribute named {place[-1]}. "
            f"Keep it as one, or pass it in: affinet.load(path, {keyword}=...)"
        )
    if config is None:
        how = name if "arguments" in description else f"{name}(...)"
        raise CheckpointError(
            f"its {keyword} is a {name}, which is not part of affinet. Pass it in: "
            f"affinet.load(path, {keyword}={how})"
        )
    if (cls := _class_named(name)) is None:
        raise CheckpointError(
            f"its {keyword} is a {name}, which this affinet cannot build. Upgrade affinet, or "
            f"pass one in: affinet.load(path, {keyword}=...)"
        )
    arguments = {key: build(value, parts, (*place, key)) for key, value in config.items()}
    for key, value in arguments.items():
        try:
            if (*place, key) not in parts:
                check_setting(name, key, value, _annotations(cls).get(key, Any))
        except ValueError as error:
            raise CheckpointError(f"its {_keyword((*place, key))} {error}") from None
    return cls(**arguments)


def _build_own(cls: type, description: Any, parts: Mapping[Place, Any], place: Place) -> Any:
    """Build the caller's class from the file's arguments, which its constructor must check."""
    if (saved := _arguments_in(description)) is None:
        raise CheckpointError(
            f"it does not record the arguments of its {_keyword(place)}. Pass an instance: "
            f"affinet.load(path, {_keyword(place)}={cls.__name__}(...))"
        )
    arguments = {key: build(value, parts, (*place, key)) for key, value in saved.items()}
    # An option may have been assigned later, whether or not the constructor takes it.
    taken = inspect.signature(cls).parameters
    later = [key for key in getattr(cls, "OPTIONS", ()) if key in arguments and key not in taken]
    built = cls(**{key: value for key, value in arguments.items() if key not in later})
    for key in later:
        setattr(built, key, arguments[key])
    return built

"""Noticing coordinates that were left where they were, because their key is not a known one."""

import re
import warnings
from collections.abc import Container, Iterator
from numbers import Real
from typing import Any

import torch

from affinet.geometry.transform.nesting import entries_of

_PLACES = re.compile(
    r"(b?box|(key|land)?(point|mark)|kpt?|pt|corner|poly(gon)?|quad|coord(inate)?|joint|contour"
    r"|cent(er|re|roid)|vert(ex|ic)|rect|det(ection)?|xy(xy|wh)?n?|cxcywh)(e?s)?"
)
# The last four mark the inner workings of Hugging Face's detectors.
_OTHERS = re.compile(
    r"(score|conf(idence)?|prob|logit|label|class|id|vis(ible|ibility)?|loss|num|count|weight"
    r"|feature|embedding|name|enc|init|intermediate|reference)(e?s)?"
)


def _looks_like_coordinates(key: str) -> bool:
    words = [word.lower() for word in re.findall(r"[A-Z]+[a-z]*|[a-z]+", key)]
    return any(map(_PLACES.fullmatch, words)) and not any(map(_OTHERS.fullmatch, words))


def _unmoved(before: Any, after: Any, key: str) -> Iterator[str]:
    if (entries := entries_of(before)) is not None:
        moved = entries_of(after) or {}
        for name, value in entries.items():
            yield from _unmoved(value, moved.get(name), str(name))
    elif isinstance(before, list | tuple):
        if len(before) > 1 and isinstance(before[0], Real):
            yield key
        elif isinstance(after, list | tuple):
            for pair in zip(before, after, strict=True):
                yield from _unmoved(*pair, key)
    elif before is after and getattr(before, "ndim", 0) > 0 and before.shape[-1] > 1:
        yield key


def warn_of_unmoved(before: Any, after: Any, known: Container, frame: str, advice: str) -> None:
    """``advice`` may hold ``{key}``."""
    if torch.compiler.is_compiling():
        return
    for key in dict.fromkeys(_unmoved(before, after, "")):
        if key not in known and _looks_like_coordinates(key):
            warnings.warn(
                f"{key!r} looks like coordinates, but was left in the {frame}'s frame. "
                + advice.format(key=key),
                stacklevel=4,
            )

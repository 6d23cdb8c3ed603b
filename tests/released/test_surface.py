"""Programs written against a release keep working. The lists here only ever grow."""

import json
from pathlib import Path

import pytest
from released_surface import arguments_of, find, flags_of

RELEASED = json.loads(Path(__file__).with_name("surface.json").read_text())


def by_position(arguments):
    return [argument for argument in arguments if argument[0] not in "*."]


def accepts(now, then):
    """Whether every call that suited ``then`` means the same to ``now``."""
    # An argument may gain a default.
    kept = {*now, *(argument.partition("=")[0] for argument in now)}
    old_names = [argument.partition("=")[0] for argument in then]
    added = [argument for argument in now if argument.partition("=")[0] not in old_names]
    order = [argument.partition("=")[0] for argument in by_position(now)]
    return (
        set(then) <= kept
        and order[: len(by_position(then))] == by_position(old_names)
        and all("=" in argument or argument.startswith(("**", "...")) for argument in added)
    )


def test_the_check_notices_a_break():
    assert accepts(["a", "b=1", "c=2", "*d=3"], ["a", "b=1"])
    for broken in (["a"], ["b=1", "a"], ["a", "b=2"], ["a", "*b=1"], ["a", "b=1", "*c"]):
        assert not accepts(broken, ["a", "b=1"])


def test_released_names_take_the_arguments_they_took():
    broken = {}
    for name, then in RELEASED["names"].items():
        item = find(name)
        if then is not None and not accepts(arguments_of(item), then.split("; ") if then else []):
            broken[name] = (then, arguments_of(item))
    assert broken == {}


@pytest.mark.parametrize("command", RELEASED["flags"])
def test_released_flags_keep_their_defaults(command):
    assert RELEASED["flags"][command].items() <= flags_of(command).items()

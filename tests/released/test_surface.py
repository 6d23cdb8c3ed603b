"""Programs written against a release keep working. A name goes only with an upgrade step."""

import json
from pathlib import Path

import pytest
from released_surface import arguments_of, find, flags_of

import affinet as an


@pytest.fixture(params=sorted(Path(__file__).parent.glob("surfaces/*.json")), ids=lambda p: p.stem)
def released(request):
    return json.loads(request.param.read_text())


def by_position(arguments):
    return [argument for argument in arguments if argument[0] not in "*."]


def accepts(now, then):
    """Whether every call that suited ``then`` means the same to ``now``."""
    # An argument may gain a default.
    kept = {*now, *(argument.partition("=")[0] for argument in now)}
    # A default may become None, to be worked out from a newer argument; the values are held below.
    kept |= {old for old in then if old.partition("=")[0] + "=None" in now}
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


def test_released_names_take_the_arguments_they_took(released):
    broken = {}
    for name, then in released["names"].items():
        item = find(name)
        if then is not None and not accepts(arguments_of(item), then.split("; ") if then else []):
            broken[name] = (then, arguments_of(item))
    assert broken == {}


def test_released_flags_keep_their_defaults(released):
    for command, flags in released["flags"].items():
        assert flags.items() <= flags_of(command).items(), command


def test_defaults_that_are_now_worked_out_keep_their_values():
    for layer in (an.InvarLayer(1, 1), an.EquivarLayer(1, 1)):
        assert (layer.derivatives.sigma, layer.derivatives.padding) == (0.85, "replicate")
    assert an.models.PoseNet().config["sigma"] == 1.1


def test_a_subclass_of_the_released_constructor_still_works(digits):
    class Mine(an.Canonicalizer):
        def __init__(self):
            super().__init__(an.models.PoseNet(), an.canonical.Whitening())

    found = Mine().estimate(digits[:2])
    assert (found.matrix.shape, found.size) == ((2, 3, 3), (28, 28))
    assert not isinstance(an.load("digits"), Mine)

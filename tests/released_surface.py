"""What a program can rely on: public names with their arguments, and the command's flags.

Run as a script, it prints those of this checkout, for a release's file in released/surfaces.
"""

import inspect
import json
import re
from enum import Enum
from importlib import import_module
from pathlib import Path

import typer

from affinet.cli.main import app

REFERENCE = Path(__file__).parents[1] / "docs" / "api.md"


def arguments_of(function):
    """One string for each: its name, ``*`` if it is given by keyword alone, and its default."""
    marks = {"KEYWORD_ONLY": "*", "VAR_POSITIONAL": "...", "VAR_KEYWORD": "**"}
    return [
        marks.get(p.kind.name, "")
        + p.name
        + (f"={p.default!r}" if p.default is not p.empty else "")
        for p in inspect.signature(function).parameters.values()
    ]


def find(name):
    """``package:Class.member``"""
    package, _, path = name.partition(":")
    item = import_module(package)
    for part in path.split("."):
        item = getattr(item, part)
    return item


def flags_of(command):
    parameters = typer.main.get_command(app).commands[command].params
    return {" ".join(p.opts + p.secondary_opts): str(p.default) for p in parameters}


def _documented_names():
    for section in REFERENCE.read_text().split("\n## ")[1:]:
        package, *entries = section.split("\n### ")
        for entry in entries:
            name = f"{package.strip()}:{entry.split()[0].strip('`')}"
            yield name
            for member in re.findall(r"(?m)^#### `(\w+)`", entry):
                # An attribute that only instances have cannot be looked up on the class.
                if hasattr(find(name), member):
                    yield f"{name}.{member}"


def _usage(item):
    """None where only the name is promised: the arguments of errors and enums are Python's."""
    if not callable(item) or (isinstance(item, type) and issubclass(item, Exception | Enum)):
        return None
    return "; ".join(arguments_of(item))


if __name__ == "__main__":
    names = {name: _usage(find(name)) for name in _documented_names()}
    flags = {command: flags_of(command) for command in typer.main.get_command(app).commands}
    print(json.dumps({"names": names, "flags": flags}, indent=1))

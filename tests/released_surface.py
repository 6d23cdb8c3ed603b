"""What a program can rely on: public names with their arguments, and the command's flags."""

import inspect
from importlib import import_module

import typer

from affinet.cli.main import app

PACKAGES = ("affinet", "affinet.nn", "affinet.canonical", "affinet.models", "affinet.testing")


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

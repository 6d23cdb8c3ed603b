"""Lazy names for a package whose stub imports them from other packages."""

import ast
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import Any


def attach_stub(
    package: str, file: str
) -> tuple[Callable[[str], Any], Callable[[], list[str]], list[str]]:
    """Like ``lazy_loader.attach_stub``, which refuses a stub that has ``from ..other import``."""
    stub = ast.parse(Path(file).with_suffix(".pyi").read_bytes())
    modules = {
        alias.name: f"{'.' * node.level}{node.module}"
        for node in stub.body
        if isinstance(node, ast.ImportFrom)
        for alias in node.names
    }

    def find(name: str) -> Any:
        if name not in modules:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        return getattr(import_module(modules[name], package), name)

    return find, lambda: sorted(modules), sorted(modules)

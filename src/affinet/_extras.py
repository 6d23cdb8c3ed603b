"""Importing optional dependencies."""

from importlib import import_module
from types import ModuleType


def require(module: str, extra: str) -> ModuleType:
    """Import ``module``, or say which of the package's extras brings it."""
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        package = module.partition(".")[0]
        raise ModuleNotFoundError(
            f"this needs {package}, from affinet's {extra!r} extra: run `pip install {package}`, "
            f'or `pip install ".[{extra}]"` in a clone'
        ) from error

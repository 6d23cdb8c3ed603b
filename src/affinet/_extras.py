"""Importing optional dependencies."""

from importlib import import_module
from types import ModuleType


def require(module: str, extra: str, package: str | None = None) -> ModuleType:
    """Import ``module``, or say which of affinet's extras brings it.

    Args:
        package: The name under which pip installs it, if that is not the module's.
    """
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        package = package or module.partition(".")[0]
        raise ModuleNotFoundError(
            f"this needs {package}, from affinet's {extra!r} extra: run `pip install {package}`, "
            f'or `pip install ".[{extra}]"` in a clone'
        ) from error

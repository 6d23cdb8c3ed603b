"""Writes docs/api.md from the public names' signatures and docstrings."""

import inspect
import re
import textwrap
from collections.abc import Callable, Iterator
from enum import Enum
from pathlib import Path
from types import ModuleType

import affinet

PAGE = Path(__file__).parents[1] / "docs" / "api.md"
PACKAGES = (affinet, affinet.nn, affinet.canonical, affinet.models, affinet.data, affinet.testing)
INTERNAL = ("propose", "frame", "crops", "prepared", "golden", "grey_of", "config")
INTRODUCTION = """# API reference

Everything public is here; other modules may change. `python scripts/write_api_reference.py` writes
this page from the docstrings."""


def _signature(name: str, function: Callable) -> str:
    parameters = inspect.signature(function).parameters.values()
    bare = [p.replace(annotation=p.empty) for p in parameters if p.name != "self"]
    return f"{name}{inspect.Signature(bare)}"


def _prose(item: object) -> Iterator[str]:
    text = re.sub(r":(?:class|func|meth):", "", inspect.cleandoc(item.__doc__ or ""))
    for block in text.replace("``", "`").split("\n\n"):
        title, _, body = block.partition(":\n")
        if title in ("Args", "Attributes"):
            yield re.sub(r"(?m)^(\w+):", r"- `\1`:", textwrap.dedent(body)).replace(
                "\n    ", "\n  "
            )
        elif title in ("Returns", "Raises"):
            yield f"{title}: {textwrap.dedent(body)}"
        elif block and title != "Example":
            yield block


def _is_public(cls: type) -> bool:
    return any(cls.__name__ in package.__all__ for package in PACKAGES)


def _members(cls: type) -> Iterator[str]:
    lines = []
    ours = [base for base in reversed(cls.__mro__) if base.__module__.startswith("affinet.")]
    # Of what it inherits, only what no public class shows.
    shown = [base for base in ours if base is cls or not _is_public(base)]
    for name, member in {k: v for base in shown for k, v in vars(base).items()}.items():
        if name in INTERNAL:
            continue
        documented = callable(member) or isinstance(member, property | classmethod)
        if documented and not name.startswith("_") and member.__doc__:
            usage = name if isinstance(member, property) else _signature(name, getattr(cls, name))
            lines.append(f"- `.{usage}`: {next(_prose(member))}")
    if lines:
        yield "Members:"
        yield "\n".join(lines)


def _entries(package: ModuleType, seen: list[object]) -> Iterator[str]:
    yield f"## {package.__name__}"
    for name in package.__all__:
        item = getattr(package, name)
        if isinstance(item, ModuleType) or item in seen:
            continue
        seen.append(item)
        yield f"### {name}"
        if not callable(item):
            yield f"A tuple of: {', '.join(map(str, item))}."
            continue
        if isinstance(item, type) and issubclass(item, Exception | Enum):
            usage = f"class {name}({', '.join(base.__name__ for base in item.__bases__)})"
        else:
            usage = _signature(name, item)
        yield "```\n" + textwrap.fill(usage, 96, subsequent_indent="    ") + "\n```"
        yield from _prose(item)
        if isinstance(item, type):
            yield from _members(item)


def reference() -> str:
    seen: list[object] = []
    blocks = [block for package in PACKAGES for block in _entries(package, seen)]
    return "\n\n".join([INTRODUCTION, *blocks]) + "\n"


if __name__ == "__main__":
    PAGE.write_text(reference())

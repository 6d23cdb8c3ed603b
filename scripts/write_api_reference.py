"""Write docs/api.md from the signatures and docstrings of the public names.

Griffe reads the source without importing it, so the page is the same on every version of Python.
"""

import re
import textwrap
from collections.abc import Iterator
from pathlib import Path

import griffe
import griffe2md

import affinet

ROOT = Path(__file__).parents[1]
PAGE = ROOT / "docs" / "api.md"
PACKAGES = (affinet, affinet.nn, affinet.canonical, affinet.models, affinet.data, affinet.testing)
INTRODUCTION = """# API reference

Everything public is here; other modules may change. `python scripts/write_api_reference.py` writes
this page from the docstrings."""
CONFIG = griffe2md.default_config | {
    "heading_level": 3,
    "show_root_full_path": False,
    "show_root_members_full_path": False,
    "show_object_full_path": False,
    "show_if_no_docstring": False,
    "summary": False,
    "members_order": "source",
    "filters": ["!^_", "!^(prepared|smoothing|template|grey_of|config)$"],
    # Longer signatures would be formatted by Black, but only where Black is installed.
    "line_length": 10_000,
}


def _for_github(text: str) -> str:
    """Remove the links and HTML that only a MkDocs site can show, and wrap the signatures."""
    text = re.sub(r"\[([^\[\]]+)\]\(#[\w.]+\)", r"\1", text)
    text = re.sub(r"</?code>", "`", text)
    text = re.sub(r"(?s)<details.*?</summary>\s*(.*?)\s*</details>", r"```pycon\n\1\n```", text)
    text = re.sub(r":(?:attr|class|func|meth):", "", text)
    text = re.sub(
        r"(?<=```python\n).*",
        lambda line: textwrap.fill(line[0], 96, subsequent_indent="    "),
        text,
    )
    return re.sub(r"\n{3,}", "\n\n", text).strip()


def _sections() -> Iterator[str]:
    source = griffe.load("affinet", search_paths=[ROOT / "src"], docstring_parser="google")
    items = {
        package: [source.modules_collection[package.__name__][name] for name in package.__all__]
        for package in PACKAGES
    }
    public = {item.canonical_path for listed in items.values() for item in listed}
    shown = set()
    for package, listed in items.items():
        yield f"## {package.__name__}"
        for item in listed:
            if item.is_module or item.canonical_path in shown:
                continue
            shown.add(item.canonical_path)
            # A public base has its own entry, so only a private base's members are repeated.
            bases = (
                {base.canonical_path for base in item.resolved_bases} if item.is_class else set()
            )
            private = bool(bases) and bases.isdisjoint(public)
            config = {"show_bases": bases <= public, "inherited_members": private}
            yield _for_github(griffe2md.render_object_docs(item, CONFIG | config))


def reference() -> str:
    return "\n\n".join([INTRODUCTION, *_sections()]) + "\n"


if __name__ == "__main__":
    PAGE.write_text(reference(), encoding="utf-8")

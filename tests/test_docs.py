"""The manual's examples print what they say, its links lead somewhere, and it stays short."""

import ast
import re
import runpy
from doctest import ELLIPSIS, OutputChecker
from importlib import import_module
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
GENERATED = [ROOT / "docs" / "api.md", ROOT / "docs" / "results.md"]
MANUAL = [ROOT / "README.md", *sorted(set(ROOT.glob("docs/*.md")) - set(GENERATED))]
BESIDE_THE_CODE = sorted(
    page for folder in ("src", "scripts", "benchmarks") for page in (ROOT / folder).rglob("*.md")
)
PAGES = sorted({*MANUAL, *GENERATED, *BESIDE_THE_CODE, *ROOT.glob("*.md")})
BLOCK = re.compile(r"^```python( no-run)?\n(.*?)^```", re.MULTILINE | re.DOTALL)


def _name(path):
    return path.relative_to(ROOT).as_posix()


def _examples(page):
    """Each block's source, padded so that tracebacks give the page's lines, and whether it runs."""
    text = page.read_text()
    return [
        ("\n" * text.count("\n", 0, block.start(2)) + block[2], not block[1])
        for block in BLOCK.finditer(text)
    ]


GUIDES = [page for page in (*MANUAL, *BESIDE_THE_CODE) if _examples(page)]


@pytest.mark.parametrize("page", GUIDES, ids=_name)
def test_examples_print_what_their_comments_say(page, tmp_path, monkeypatch, capsys):
    """Each line of output has a ``# prints TEXT`` comment, in which ``...`` matches anything."""
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "example"}
    for source, runs in _examples(page):
        code = compile(source, page, "exec")
        if runs:
            exec(code, namespace)
            stated = "".join(re.findall(r"# prints (.*\n)", source))
            printed = capsys.readouterr().out
            assert OutputChecker().check_output(stated, printed, ELLIPSIS), (stated, printed)


def test_every_example_of_the_readme_runs():
    assert {runs for _, runs in _examples(ROOT / "README.md")} == {True}


def _without_blocks(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def _links(page):
    """The file and the anchor of each link within the repository."""
    prose = re.sub(r"`[^`]*`", "", _without_blocks(page))
    return [
        ((page.parent / target).resolve() if target else page, anchor)
        for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose)
    ]


def _anchors(page):
    """The anchors that GitHub gives to a page's headings."""
    headings = re.findall(r"(?m)^#+ (.*)$", _without_blocks(page))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=_name)
def test_links_lead_to_files_and_headings(page):
    broken = [
        f"{target}#{anchor}"
        for target, anchor in _links(page)
        if not target.exists() or (anchor and anchor not in _anchors(target))
    ]
    assert broken == []


def test_every_page_and_picture_is_linked():
    linked = {target for page in PAGES for target, _ in _links(page) if target != page}
    files = [*ROOT.glob("docs/*.md"), *ROOT.glob("docs/images/*")]
    assert [_name(file) for file in files if file.resolve() not in linked] == []


def test_the_manual_has_at_most_15000_words():
    words = {_name(page): len(page.read_text().split()) for page in MANUAL}
    assert sum(words.values()) <= 15_000, words


def test_the_api_reference_is_current():
    script = runpy.run_path(str(ROOT / "scripts" / "write_api_reference.py"))
    assert script["PAGE"].read_text() == script["reference"](), "run scripts/write_api_reference.py"


def _imports(source):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("path", [*GUIDES, *sorted(ROOT.glob("examples/*.py"))], ids=_name)
def test_guides_and_examples_import_only_what_the_api_reference_lists(path):
    packages = re.findall(r"(?m)^## (affinet\S*)$", (ROOT / "docs" / "api.md").read_text())
    public = {f"{name}.{item}" for name in packages for item in import_module(name).__all__}
    sources = [path.read_text()] if path.suffix == ".py" else [s for s, _ in _examples(path)]
    ours = {name for source in sources for name in _imports(source) if name.startswith("affinet.")}
    assert ours <= public

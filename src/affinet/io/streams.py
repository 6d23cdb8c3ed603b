"""Standard input and output. Both pass through a file, since most formats need to seek."""

import shutil
import sys
from pathlib import Path

from affinet.io.finding import format_found_in
from affinet.io.formats import FORMATS
from affinet.io.ledger import Version
from affinet.io.output import Draft
from affinet.store.atomic import hidden_beside

STREAM = "-"


def saved_standard_input(scratch: Path) -> Path:
    """A file in a private folder, named ``stdin`` with the suffix of its format."""
    if sys.stdin is None or sys.stdin.isatty():
        raise ValueError("- stands for standard input, but nothing is piped into it")
    with (path := scratch / "stdin").open("wb") as file:
        shutil.copyfileobj(sys.stdin.buffer, file)
    kind = format_found_in(path)
    return path.rename(path.with_suffix(FORMATS[kind].suffixes[0])) if kind else path


class StandardOutput:
    """A destination. It gets no byte until the result is complete."""

    def __init__(self, scratch: Path) -> None:
        if sys.stdout is None or sys.stdout.isatty():
            raise ValueError("an image is not written to a terminal; pipe or redirect the output")
        self._wanted = scratch / "stdout"
        self.done: set[Path] = set()

    def draft(self, source: Path) -> Draft:
        return Draft(hidden_beside(self._wanted), self._wanted, source, [])

    def save(self, draft: Draft, suffix: str | None, read: Version | None) -> Path:
        sys.stdout.flush()
        with draft.path.open("rb") as file:
            shutil.copyfileobj(file, sys.stdout.buffer)
        sys.stdout.buffer.flush()
        return Path(STREAM)

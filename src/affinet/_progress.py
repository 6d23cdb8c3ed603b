"""Progress and remarks, on stderr."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn

_SECONDS_BETWEEN_LINES = 10


def printable(text: str) -> str:
    """Spell out control characters, which a file's name may hold."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" + "s" * (count != 1)


def note(text: str, quiet: bool = False) -> None:
    if not quiet:
        print(printable(text), file=sys.stderr, flush=True)


@contextmanager
def progress_bar(title: str, quiet: bool = False) -> Iterator[Callable[[float, str], None]]:
    """Yield ``show(share_done, detail)``: a bar on a terminal, and a line now and then in a log."""
    console = Console(stderr=True)
    if quiet or not (console.is_terminal or console.is_jupyter):
        last = time.monotonic()

        def log(share: float, detail: str) -> None:
            nonlocal last
            if time.monotonic() - last >= _SECONDS_BETWEEN_LINES:
                note(f"{title} {min(share, 1):.0%}: {detail}", quiet)
                last = time.monotonic()

        yield log
        return
    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(bar_width=20),
        TimeRemainingColumn(),
        TextColumn("{task.fields[detail]}", markup=False),
    )
    # Redirected output would land on stderr, which only a shared terminal hides.
    shared = sys.stdout.isatty()
    with Progress(*columns, console=console, transient=True, redirect_stdout=shared) as bar:
        task = bar.add_task(title, total=1, detail="")
        yield lambda share, detail: bar.update(task, completed=share, detail=detail)


@contextmanager
def counting(title: str, total: int, quiet: bool = False) -> Iterator[Callable[[int], None]]:
    """Yield a function to call with each further number of items done."""
    done = 0
    with progress_bar(title, quiet) as show:

        def advance(count: int) -> None:
            nonlocal done
            done += count
            show(done / max(total, 1), f"{done:,} of {total:,}")

        yield advance

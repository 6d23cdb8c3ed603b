"""Progress through a known number of items, on stderr."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

_LOG_SECONDS = 5


@contextmanager
def counting(title: str, total: int, show: bool = True) -> Iterator[Callable[[int], None]]:
    """Yield a function to call with each number of items done. Logs get lines instead of a bar."""
    console = Console(stderr=True)
    if show and (console.is_terminal or console.is_jupyter):
        columns = *Progress.get_default_columns(), MofNCompleteColumn()
        # Redirected output would land on stderr, which only a shared terminal hides.
        shared = sys.stdout.isatty()
        with Progress(*columns, console=console, transient=True, redirect_stdout=shared) as bar:
            task = bar.add_task(title, total=total)
            yield lambda count: bar.advance(task, count)
        return
    done, logged = 0, time.monotonic()

    def advance(count: int) -> None:
        nonlocal done, logged
        done += count
        if show and time.monotonic() - logged > _LOG_SECONDS:
            print(f"{title}: {done:,} of {total:,}", file=sys.stderr, flush=True)
            logged = time.monotonic()

    yield advance

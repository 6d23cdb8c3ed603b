"""Progress and remarks, on stderr."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn

_SECONDS_BETWEEN_LINES = 15


def note(text: str, quiet: bool = False) -> None:
    if not quiet:
        print(text, file=sys.stderr, flush=True)


@contextmanager
def progress_bar(title: str, quiet: bool = False) -> Iterator[Callable[[float, str], None]]:
    """Yield ``show(share_done, detail)``: a bar on a terminal, and a line now and then in a log."""
    console = Console(stderr=True)
    if quiet or not console.is_terminal:
        last = time.monotonic()

        def log(share: float, detail: str) -> None:
            nonlocal last
            if time.monotonic() - last >= _SECONDS_BETWEEN_LINES:
                note(f"{title} {min(share, 1):.0%} {detail}", quiet)
                last = time.monotonic()

        yield log
        return
    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(bar_width=20),
        TimeRemainingColumn(),
        TextColumn("{task.fields[detail]}", markup=False),
    )
    with Progress(*columns, console=console, refresh_per_second=4, redirect_stdout=False) as bar:
        task = bar.add_task(title, total=1, detail="")
        yield lambda share, detail: bar.update(task, completed=share, detail=detail)

"""Progress over the files, and over the pages of those that are under way."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from affinet._progress import printable, progress_bar


class Progress:
    def __init__(self, show: Callable[[float, str], None], files: int) -> None:
        self._show, self._files, self._done = show, files, 0
        self._shares: dict[Path, float] = {}
        self._lock = threading.Lock()

    def pages(self, source: Path, done: int, total: int | None) -> None:
        if done > 1:
            with self._lock:
                self._shares[source] = done / total if total else 0
                of_all = f" of {total:,}" if total else ""
                self._update(f", page {done:,}{of_all} in {printable(source.name)}")

    def file(self, source: Path) -> None:
        with self._lock:
            self._shares.pop(source, None)
            self._done += 1
            self._update("")

    def _update(self, detail: str) -> None:
        share = (self._done + sum(self._shares.values())) / self._files
        self._show(share, f"{self._done:,} of {self._files:,}{detail}")


@contextmanager
def progress_of(files: int, quiet: bool) -> Iterator[Progress]:
    with progress_bar("Straightening", quiet) as show:
        yield Progress(show, files)

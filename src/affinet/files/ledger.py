"""Which inputs have a result in an output folder, so that a run can be continued."""

import hashlib
import json
import os
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from affinet._cache import cache_folder


def _digest(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:32]


def _version(path: Path) -> str:
    """Changes when the file is edited or replaced."""
    status = path.stat()
    return _digest(f"{os.path.realpath(path)} {status.st_size} {status.st_mtime_ns}")


class Ledger:
    """A line for each result. It lies in the cache, as programs expect only images in the folder.

    Losing it costs only time, so nothing fails if it cannot be read or written.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    @cached_property
    def _path(self) -> Path:
        return cache_folder() / "straightened" / _digest(os.path.realpath(self._folder))

    @cached_property
    def _results(self) -> dict[str, list[tuple[str, str]]]:
        results: dict[str, list[tuple[str, str]]] = {}
        with suppress(OSError, RuntimeError):  # The latter: there is no home folder.
            for line in self._path.read_bytes().splitlines():
                with suppress(ValueError, TypeError):  # A line cut by a crash.
                    source, name, version = map(str, json.loads(line))
                    results.setdefault(source, []).append((name, version))
        return results

    def result_of(self, source: Path) -> Path | None:
        """The result of this very file, if neither has changed since it was written."""
        with suppress(OSError):
            for name, version in reversed(self._results.get(_version(source), [])):
                with suppress(OSError):
                    if _version(self._folder / name) == version:
                        return self._folder / name
        return None

    def add(self, source: Path, result: Path) -> None:
        with suppress(OSError, RuntimeError):
            entry = [_version(source), str(result.relative_to(self._folder)), _version(result)]
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with self._path.open("ab") as file:  # One short append: runs may share the file.
                file.write(f"\n{json.dumps(entry)}".encode())

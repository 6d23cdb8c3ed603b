"""Which inputs have a result in an output folder, so that a run can be continued."""

import hashlib
import json
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import IO, NamedTuple, Self

from filelock import FileLock

from affinet._cache import cache_folder

_NO_LEDGER = OSError, RuntimeError  # The latter: there is no home folder, or the disk has no locks.
_INSTANCE = "instance"

Settings = Callable[[Path], str]


class Version(NamedTuple):
    """A file's content at one moment. The times spare reading it again to compare."""

    size: int
    modified_ns: int
    changed_ns: int
    sha256: str

    @classmethod
    def of_open(cls, file: IO[bytes]) -> Self:
        status = os.fstat(file.fileno())
        file.seek(0)
        digest = hashlib.file_digest(file, "sha256").hexdigest()  # type: ignore[call-overload]
        return cls(status.st_size, status.st_mtime_ns, status.st_ctime_ns, digest)

    @classmethod
    def of(cls, path: Path) -> Self | None:
        """None if there is no such file to read."""
        with suppress(OSError):
            if path.is_file():  # Opening a pipe would block.
                with path.open("rb") as file:
                    return cls.of_open(file)
        return None

    def is_at(self, path: Path) -> bool:
        """Whether ``path`` has this content now."""
        try:
            status = path.stat()
        except OSError:
            return False
        if status.st_size != self.size:
            return False
        if (status.st_mtime_ns, status.st_ctime_ns) == (self.modified_ns, self.changed_ns):
            return True
        return (now := self.of(path)) is not None and now.sha256 == self.sha256


class _Entry(NamedTuple):
    settings: str
    source: Version
    name: str
    result: Version


def _key(path: Path) -> str:
    return hashlib.sha256(os.fsencode(os.path.realpath(path))).hexdigest()[:32]


class Ledger:
    """A line for each result. It lies in the cache, as programs expect only images in the folder.

    Losing it costs only time, so nothing fails if it cannot be read or written.

    Args:
        settings: Gives a digest of all that decides an input's result, apart from its content.
            Results of other settings are not done.
        in_place: Keep the lines of files that replace their inputs, apart from the others.
    """

    def __init__(self, folder: Path, settings: Settings, in_place: bool = False) -> None:
        self._folder, self._settings, self._in_place = folder, settings, in_place
        self._entries: dict[str, list[_Entry]] = {}
        self._bytes_read = 0

    @cached_property
    def _path(self) -> Path:
        folder = cache_folder() / "straightened"
        folder.mkdir(0o700, parents=True, exist_ok=True)  # It holds the names of users' files.
        return folder / (_key(self._folder) + "-in-place" * self._in_place)

    def refresh(self) -> None:
        """Read the lines that any run has added since the last call."""
        with suppress(*_NO_LEDGER), self._path.open("rb") as file:
            file.seek(self._bytes_read)
            for line in file:
                with suppress(ValueError, TypeError):  # A line cut by a crash.
                    key, settings, source, name, result = json.loads(line)
                    entry = _Entry(settings, Version(*source), str(name), Version(*result))
                    self._entries.setdefault(key, []).append(entry)
            self._bytes_read = file.tell()

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Refresh it, and keep other runs that lock it waiting until the block ends."""
        with ExitStack() as stack:
            with suppress(*_NO_LEDGER):
                stack.enter_context(FileLock(self._path.with_suffix(".lock")))
            self.refresh()
            yield

    def result_of(self, source: Path) -> Path | None:
        """The result of this file with these settings, if neither file has changed since."""
        for entry in reversed(self._entries.get(_key(source), [])):
            result = self._folder / entry.name
            same = entry.settings == self._settings(source)
            if same and entry.source.is_at(source) and entry.result.is_at(result):
                return result
        return None

    def results_of(self, source: Path) -> Iterator[tuple[Path, Version]]:
        """Whatever was written for this path, with any settings."""
        for entry in self._entries.get(_key(source), []):
            yield self._folder / entry.name, entry.result

    def instances_of(self, source: Path) -> Iterator[Path]:
        """Those of its results that are one of several, and have not changed since."""
        for entry in self._entries.get(_key(source), []):
            if entry.settings == _INSTANCE and entry.result.is_at(self._folder / entry.name):
                yield self._folder / entry.name

    def add(
        self, source: Path, read: Version, result: Path, written: Version, completes: bool = True
    ) -> None:
        """Record a result. Unless it ``completes`` the input, it is only one of its instances."""
        settings = self._settings(source) if completes else _INSTANCE
        entry = _Entry(settings, read, str(result.relative_to(self._folder)), written)
        # One short append, so that runs may share the file.
        with suppress(*_NO_LEDGER), self._path.open("ab") as file:
            file.write(f"\n{json.dumps([_key(source), *entry])}".encode())

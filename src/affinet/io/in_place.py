"""Replacing inputs by their results, so that each file is always either the old or the new one."""

import os
import shutil
import stat
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from affinet.io.ledger import Ledger, Settings, Version
from affinet.io.output import Draft
from affinet.store.atomic import hidden_beside, standing_in

_WRITABLE = stat.S_IWUSR | stat.S_IWGRP | stat.S_IWOTH


class NotReplaced(ValueError):
    """The result is no full substitute for its input."""

    def __init__(self, cause: str, advice: str = "-o DIR writes a copy") -> None:
        super().__init__(f"it is not replaced, because {cause}; {advice}")


def real(path: Path) -> Path:
    return Path(os.path.realpath(path))


def _attributes(path: Path) -> dict[str, bytes]:
    """Linux's extended attributes, which hold tags and access control lists."""
    try:
        return {name: os.getxattr(path, name) for name in os.listxattr(path)}
    except (OSError, AttributeError):
        return {}


def _check_replaceable(path: Path) -> None:
    status = path.stat()
    if not (status.st_mode & _WRITABLE and os.access(path, os.W_OK)):
        raise NotReplaced("it is read-only")
    if status.st_nlink > 1:
        raise NotReplaced("its other hard links would keep the old content")


def _take_over_access(path: Path, draft: Path) -> None:
    """Give ``draft`` the owner, the permissions and the attributes of ``path``."""
    old, new = path.stat(), draft.stat()
    if (old.st_uid, old.st_gid) != (new.st_uid, new.st_gid):
        try:
            os.chown(draft, old.st_uid, old.st_gid)
        except PermissionError as error:
            raise NotReplaced("its owner and group cannot be kept") from error
    wanted = _attributes(path)
    for name in _attributes(draft).keys() - wanted.keys():  # A folder's default ACL, for one.
        with suppress(OSError):
            os.removexattr(draft, name)
    shutil.copystat(path, draft)
    os.utime(draft)  # Backup programs must see that it has changed.
    # The system sets those of security modules anew, such as a hash of the content.
    kept = _attributes(draft)
    if lost := [n for n in wanted if kept.get(n) != wanted[n] and not n.startswith("security.")]:
        raise NotReplaced(f"its attribute {lost[0]} cannot be kept")


class InPlace:
    """A destination. A symbolic link stays, and the file that it leads to is replaced.

    Args:
        may_be_done: The inputs to pass over if they are results of the same settings.
    """

    def __init__(self, settings: Settings, may_be_done: Iterable[Path]) -> None:
        self._settings = settings
        self._ledgers: dict[Path, Ledger] = {}
        self.done = {source for source in may_be_done if self._ledger(source).result_of(source)}

    def _ledger(self, source: Path) -> Ledger:
        if (folder := real(source).parent) not in self._ledgers:
            self._ledgers[folder] = Ledger(folder, self._settings, in_place=True)
            self._ledgers[folder].refresh()
        return self._ledgers[folder]

    def _record(self, source: Path, content: Version | None) -> None:
        if content is not None:
            self._ledger(source).add(source, content, real(source), content)

    def draft(self, source: Path) -> Draft:
        return Draft(hidden_beside(real(source)), real(source), source, [])

    def save(self, draft: Draft, suffix: str | None, read: Version | None) -> Path | None:
        if suffix is None:
            self._record(draft.source, read)
            return None
        _check_replaceable(draft.wanted)
        with standing_in(draft.path, draft.wanted), draft.path.open("rb+") as file:
            _take_over_access(draft.wanted, draft.path)
            os.fsync(file.fileno())
            # Recorded first, since a correction that is given must not be applied twice.
            self._record(draft.source, Version.of_open(file))
        if read is None or not read.is_at(draft.wanted):
            raise NotReplaced("it has changed meanwhile", "try it again")
        with standing_in(draft.path, draft.wanted):
            draft.path.replace(draft.wanted)
        return draft.source

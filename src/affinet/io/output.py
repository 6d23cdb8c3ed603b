"""Naming results and writing them into a folder, which several runs may share."""

import itertools
import os
import stat
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from affinet.io.finding import Inputs
from affinet.io.ledger import Ledger, Version
from affinet.io.writing import Rewrite
from affinet.store.atomic import atomic_path, hidden_beside, rename_if_free, standing_in

_OWNER, _GROUP, _OTHERS = 0o600, 0o060, 0o006


def _acl(path: Path) -> bytes | None:
    """Linux's access control list. Where there is one, the group's bits are only its mask."""
    try:
        return os.getxattr(path, "system.posix_acl_access")
    except (OSError, AttributeError):
        return None


def _create(path: Path, mode: int) -> None:
    os.close(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode))


def _create_as_private_as(path: Path, source: Path, folders: Sequence[Path] = ()) -> None:
    """Create an empty file with the usual permissions, less those of who cannot read ``source``.

    Args:
        folders: Folders that hold ``source``. Whoever cannot enter one cannot read it either.
    """
    _create(path, 0o666)  # This shows what the umask and the folder give a new file.
    usual, inherited = path.stat(), _acl(path)
    mode, groups = stat.S_IMODE(usual.st_mode), set()
    for place in source, *folders:
        status, acl = place.stat(), _acl(place)
        needed = stat.S_IROTH if place is source else stat.S_IXOTH
        by_others, by_group = status.st_mode & needed, status.st_mode & needed << 3
        if by_others and by_group and (acl is None or place is not source):
            continue
        groups.add(status.st_gid)
        if not by_group or acl != inherited or len(groups) > 1:
            mode &= _OWNER
        elif not by_others:
            mode &= _OWNER | _GROUP
    if not groups:
        return
    # Someone may have opened the empty file already, and could then read it later.
    path.unlink()
    _create(path, _OWNER)
    with suppress(OSError):  # Only its members can give a file to a group. It then stays private.
        if mode & (_GROUP | _OTHERS) and (group := groups.pop()) != usual.st_gid:
            os.chown(path, -1, group)
        path.chmod(mode | _OWNER)


def _identity(path: Path) -> str:
    # The disk may ignore case and the spelling of accents.
    return unicodedata.normalize("NFC", os.path.realpath(path)).casefold()


class _OutputNames:
    """The paths that each input's result may take in a folder: ``a.png``, ``a-2.png``, ...

    None is an input, another result of this run, or the name that another input has of its own.

    Args:
        images: Each input, and its path relative to the folder.
    """

    def __init__(self, folder: Path, images: Mapping[Path, Path]) -> None:
        self._wanted = {source: folder / relative for source, relative in images.items()}
        self._owners = {_identity(path): source for source, path in reversed(self._wanted.items())}
        self._taken = set(map(_identity, images))

    def candidates(self, source: Path, suffix: str) -> Iterator[Path]:
        """Best first, without end. Files of earlier runs may have these names."""
        wanted = self._wanted[source].with_suffix(suffix)
        numbered = (wanted.with_stem(f"{wanted.stem}-{number}") for number in itertools.count(2))
        for path in itertools.chain([wanted], numbered):
            identity = _identity(path)
            if identity not in self._taken and self._owners.get(identity, source) == source:
                yield path

    def take(self, path: Path) -> None:
        self._taken.add(_identity(path))


class Draft(NamedTuple):
    """A hidden file that any process may write a result to, beside the name that it wants.

    Attributes:
        folders: Those that were searched on the way to ``source``.
    """

    path: Path
    wanted: Path
    source: Path
    folders: list[Path]

    def write(self, rewrite: Rewrite) -> list[str]:
        """Returns the names of what could not be carried over."""
        with standing_in(self.path, self.wanted):
            _create_as_private_as(self.path, self.source, self.folders)
            dropped = rewrite.write(self.path)
            if rewrite.is_copy:
                status = self.source.stat()
                with suppress(PermissionError):  # Some network shares let nobody set times.
                    os.utime(self.path, ns=(status.st_atime_ns, status.st_mtime_ns))
        return dropped

    def discard(self) -> None:
        with suppress(OSError):
            self.path.unlink()


class OutputFolder:
    """Gives each result a name of its own, and replaces no file unless it is asked to.

    Args:
        settings: A digest of the model and the options.
        overwrite: Replace the files that were there before, though never an input.
        skip_done: Write no result that is there already.

    Attributes:
        done: The inputs that need no work.
    """

    def __init__(
        self, folder: Path, inputs: Inputs, settings: str, overwrite: bool, skip_done: bool
    ) -> None:
        self._names, self._ledger = _OutputNames(folder, inputs.images), Ledger(folder, settings)
        self._folder, self._inputs = folder, inputs
        self._overwrite, self._skip_done = overwrite, skip_done
        self.done = self._find_done() if skip_done else set()

    def _find_done(self) -> set[Path]:
        self._ledger.refresh()
        done, inputs = set(), {os.path.realpath(path): path for path in self._inputs.images}
        for source in self._inputs.images:
            if result := self._ledger.result_of(source):
                self._names.take(result)
                done.add(source)
            # Results are among the inputs if they are written beside them.
            for result, version in self._ledger.results_of(source):
                if (path := inputs.get(os.path.realpath(result))) and version.is_at(result):
                    done.add(path)
        return done

    def draft(self, source: Path) -> Draft:
        """Where to write the result of ``source``. Discard it in the end, saved or not."""
        wanted = self._folder / self._inputs.images[source]
        # A folder that holds the result too protects it as it does the input.
        folders = [
            folder
            for folder in self._inputs.folders_above(source)
            if not Path(os.path.realpath(wanted)).is_relative_to(os.path.realpath(folder))
        ]
        return Draft(hidden_beside(wanted), wanted, source, folders)

    def save(self, draft: Draft, suffix: str, read: Version | None) -> Path:
        """Give a written draft its name, and return that.

        Args:
            read: The content that it was made from, or None for a pipe.
        """
        if not self._skip_done:
            return self._publish(draft, suffix, read)
        with self._ledger.locked():
            if (result := self._ledger.result_of(draft.source)) is None:
                return self._publish(draft, suffix, read)
        self._names.take(result)  # Another run has written it meanwhile.
        return result

    def _publish(self, draft: Draft, suffix: str, read: Version | None) -> Path:
        names, drafted = self._names.candidates(draft.source, suffix), Version.of(draft.path)
        target = next(names)
        if self._overwrite:
            with atomic_path(target) as partial:
                draft.path.replace(partial)
        else:
            with standing_in(draft.path, target):
                while not (rename_if_free(draft.path, target) or self._holds(target, drafted)):
                    target = next(names)
        self._names.take(target)
        draft.discard()  # Removing its second name changes the result's times.
        written = Version.of(target)
        # With overwrite, another run may have replaced it already.
        if read and drafted and written and written.sha256 == drafted.sha256:
            self._ledger.add(draft.source, read, target, written)
        return target

    def _holds(self, target: Path, drafted: Version | None) -> bool:
        """Whether the result is there though the ledger does not say so, as on another machine."""
        if not (self._skip_done and drafted and (found := Version.of(target))):
            return False
        return found.sha256 == drafted.sha256

"""Naming results and writing them into a folder, which several runs may share."""

import filecmp
import itertools
import os
import shutil
import stat
import unicodedata
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple, Protocol

from affinet.io.finding import Inputs
from affinet.io.ledger import Ledger, Settings, Version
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


def create_as_private_as(path: Path, places: Iterable[Path]) -> None:
    """Create an empty file with the usual permissions, less those of who cannot read its sources.

    Args:
        places: The sources, and the folders that whoever reads them must be able to enter.
    """
    _create(path, 0o666)  # This shows what the umask and the folder give a new file.
    usual, inherited = path.stat(), _acl(path)
    mode, groups = stat.S_IMODE(usual.st_mode), set()
    for place in places:
        status, acl = place.stat(), _acl(place)
        is_folder = stat.S_ISDIR(status.st_mode)
        needed = stat.S_IXOTH if is_folder else stat.S_IROTH
        by_others, by_group = status.st_mode & needed, status.st_mode & needed << 3
        if by_others and by_group and (acl is None or is_folder):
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

    def candidates(self, source: Path, suffix: str, tag: str = "") -> Iterator[Path]:
        """Best first, without end. Files of earlier runs may have these names."""
        wanted = self._wanted[source].with_name(self._wanted[source].stem + tag + suffix)
        numbered = (wanted.with_stem(f"{wanted.stem}-{number}") for number in itertools.count(2))
        for path in itertools.chain([wanted], numbered):
            identity = _identity(path)
            if identity not in self._taken and self._owners.get(identity, source) == source:
                yield path

    def take(self, path: Path) -> None:
        self._taken.add(_identity(path))

    def is_taken(self, path: Path) -> bool:
        return _identity(path) in self._taken


class Content(Protocol):
    """What a draft is written from, such as a ``Rewrite``."""

    @property
    def is_copy(self) -> bool:
        """Whether it has its source's own bytes."""

    def write(self, path: Path) -> list[str]:
        """Returns the names of what could not be carried over."""


class Draft(NamedTuple):
    """A hidden file that any process may write a result to, beside the name that it wants.

    Attributes:
        folders: Those that were searched on the way to ``source``.
        tag: Is added to the name, for one of several instances.
    """

    path: Path
    wanted: Path
    source: Path
    folders: list[Path]
    tag: str = ""

    def of_instance(self, tag: str) -> "Draft":
        return self._replace(path=self.path.with_stem(self.path.stem + tag), tag=tag)

    def write(self, content: Content) -> list[str]:
        """Returns the names of what could not be carried over."""
        with standing_in(self.path, self.wanted):
            self.path.unlink(missing_ok=True)  # A cluster repeats the task of a worker that died.
            create_as_private_as(self.path, [self.source, *self.folders])
            dropped = content.write(self.path)
            if content.is_copy:
                status = self.source.stat()
                with suppress(PermissionError):  # Some network shares let nobody set times.
                    os.utime(self.path, ns=(status.st_atime_ns, status.st_mtime_ns))
        return dropped

    def discard(self) -> None:
        with suppress(OSError):
            self.path.unlink()

    def discard_instances(self) -> None:
        """Even those of a process that has died, and so could not tell how many there are."""
        with suppress(OSError):
            for path in self.path.parent.glob(f"{self.path.stem}-*"):
                path.unlink()

    def absolute(self) -> "Draft":
        """For a process with another working folder."""
        path, wanted, source = (place.absolute() for place in (self.path, self.wanted, self.source))
        return Draft(path, wanted, source, [folder.absolute() for folder in self.folders])


class Destination(Protocol):
    """Where results go.

    Attributes:
        done: The inputs that need no work.
    """

    done: set[Path]

    def draft(self, source: Path) -> Draft:
        """Where to write the result of ``source``. Discard it in the end, saved or not."""

    def save(self, draft: Draft, suffix: str | None, read: Version | None) -> Path | None:
        """Give a written draft its name, and return that.

        Args:
            suffix: The one that its format needs, or None if there was nothing to write.
            read: The content that it was made from, or None for a pipe.
        """


class _Copy(NamedTuple):
    source: Path
    is_copy: bool = True

    def write(self, path: Path) -> list[str]:
        shutil.copyfile(self.source, path)
        return []


def _is_copy_of(source: Path, path: Path) -> bool:
    """Files of the same size and modification time are not read, as in rsync."""
    return path.is_file() and filecmp.cmp(source, path)


class OutputFolder:
    """Gives each result a name of its own, and replaces no file unless it is asked to.

    Args:
        overwrite: Replace the files that were there before, though never an input.
        skip_done: Write no result that is there already.
        corrected: The inputs that a user has corrected. With ``overwrite``, their new result
            replaces the earlier one even if that has another format.
        is_library: A file that fails is copied, and its result later takes the copy's place.

    Attributes:
        own_results: With ``skip_done``, the inputs that are results of other inputs.
    """

    def __init__(
        self,
        folder: Path,
        inputs: Inputs,
        settings: Settings,
        overwrite: bool,
        skip_done: bool,
        corrected: Collection[Path] = (),
        is_library: bool = False,
    ) -> None:
        self._relative = inputs.images | inputs.others
        self._names, self._ledger = _OutputNames(folder, self._relative), Ledger(folder, settings)
        self._folder, self._inputs = folder, inputs
        self._overwrite, self._skip_done = overwrite, skip_done
        self._corrected, self._is_library = corrected, is_library
        self.done: set[Path] = set()
        self.own_results: set[Path] = set()
        if skip_done:
            self._find_done()

    def _find_done(self) -> None:
        self._ledger.refresh()
        inputs = {os.path.realpath(path): path for path in self._inputs.images}
        for source in self._inputs.images:
            if result := self._ledger.result_of(source):
                self._names.take(result)
                self.done.add(source)
            # Results are among the inputs if they are written beside them.
            for result, version in self._ledger.results_of(source):
                if (path := inputs.get(os.path.realpath(result))) and version.is_at(result):
                    self.own_results.add(path)
        self.done |= self.own_results

    def draft(self, source: Path) -> Draft:
        wanted = self._folder / self._relative[source]
        # A folder that holds the result too protects it as it does the input.
        folders = [
            folder
            for folder in self._inputs.folders_above(source)
            if not Path(os.path.realpath(wanted)).is_relative_to(os.path.realpath(folder))
        ]
        return Draft(hidden_beside(wanted), wanted, source, folders)

    def save(self, draft: Draft, suffix: str | None, read: Version | None) -> Path:
        suffix = draft.wanted.suffix if suffix is None else suffix
        if not self._skip_done:
            return self._supersede(draft, suffix, read)
        with self._ledger.locked():
            if (result := self._ledger.result_of(draft.source)) is None:
                return self._supersede(draft, suffix, read)
        self._names.take(result)  # Another run has written it meanwhile.
        return result

    def _supersede(self, draft: Draft, suffix: str, read: Version | None) -> Path:
        """Publish a result, and remove what has stood in for it."""
        source, wanted = draft.source, draft.wanted
        may_be_copy = self._is_library and wanted.is_file() and not self._names.is_taken(wanted)
        if may_be_copy and filecmp.cmp(source, wanted, shallow=False):
            wanted.unlink()
        target = self._publish(draft, suffix, read)
        if self._overwrite and source in self._corrected:
            self._ledger.refresh()
            for path, version in self._ledger.results_of(source):
                is_twin = path.with_suffix("") == target.with_suffix("")
                if is_twin and not self._names.is_taken(path) and version.is_at(path):
                    path.unlink()
        return target

    def save_instances(
        self, source: Path, drafts: Iterable[tuple[Draft, str]], read: Version | None
    ) -> list[Path]:
        """Save an input's several results. With ``overwrite`` they replace all its earlier ones."""
        with self._ledger.locked():
            earlier = set(self._ledger.instances_of(source)) if self._overwrite else set()
            targets = [self._publish(draft, suffix, read) for draft, suffix in drafts]
            for stale in earlier:
                if not self._names.is_taken(stale):
                    stale.unlink(missing_ok=True)
            if read and targets and (last := Version.of(targets[-1])):
                self._ledger.add(source, read, targets[-1], last)
        return targets

    def copy(self, source: Path) -> bool:
        """Copy one of the other files, or make an empty folder. False if it is there already."""
        draft = self.draft(source)
        if source.is_dir():
            draft.wanted.mkdir(parents=True, exist_ok=True)
            return False
        if _is_copy_of(source, draft.wanted):
            return False
        try:
            draft.write(_Copy(source))
            self._name(draft, draft.wanted.suffix, partial(_is_copy_of, draft.path))
        finally:
            draft.discard()
        return True

    def copy_failed(self, source: Path) -> bool:
        """Copy an input that has no result, if it can be read and its name is free."""
        is_readable = source.is_file() and os.access(source, os.R_OK)
        return is_readable and not os.path.lexists(self.draft(source).wanted) and self.copy(source)

    def _name(self, draft: Draft, suffix: str, holds: Callable[[Path], bool]) -> Path:
        """Give a draft the first name that is free, or that ``holds`` its content already."""
        names = self._names.candidates(draft.source, suffix, draft.tag)
        target = next(names)
        if self._overwrite:
            with atomic_path(target) as hidden:
                draft.path.replace(hidden)
        else:
            with standing_in(draft.path, target):
                while not (rename_if_free(draft.path, target) or holds(target)):
                    target = next(names)
        self._names.take(target)
        return target

    def _publish(self, draft: Draft, suffix: str, read: Version | None) -> Path:
        drafted = Version.of(draft.path)
        target = self._name(draft, suffix, partial(self._holds, drafted=drafted))
        draft.discard()  # Removing its second name changes the result's times.
        written = Version.of(target)
        # With overwrite, another run may have replaced it already.
        if read and drafted and written and written.sha256 == drafted.sha256:
            self._ledger.add(draft.source, read, target, written, completes=not draft.tag)
        return target

    def _holds(self, target: Path, drafted: Version | None) -> bool:
        """Whether the result is there though the ledger does not say so, as on another machine."""
        if not (self._skip_done and drafted and (found := Version.of(target))):
            return False
        return found.sha256 == drafted.sha256


class OutputFile(OutputFolder):
    """The result of the only input, under the name that the user gave."""

    def __init__(
        self, path: Path, source: Path, settings: Settings, overwrite: bool, skip_done: bool
    ) -> None:
        if _identity(path) == _identity(source):
            raise ValueError(f"{path} is the input itself; --in-place replaces an input")
        inputs = Inputs({source: Path(path.name)})

        def with_name(source: Path) -> str:  # A result under another name is not the one asked for.
            return f"{settings(source)} {path.name}"

        super().__init__(path.parent, inputs, with_name, overwrite, skip_done)
        if os.path.lexists(path) and not (overwrite or self.done):
            raise FileExistsError(f"{path} exists already; --overwrite replaces it")

    def save(self, draft: Draft, suffix: str | None, read: Version | None) -> Path:
        return super().save(draft, draft.wanted.suffix, read)

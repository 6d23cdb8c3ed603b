"""A folder that results are written into, perhaps by several runs at once."""

import os
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from affinet.io.ledger import Ledger, Version
from affinet.io.naming import Inputs, OutputNames
from affinet.io.permissions import create_as_private_as
from affinet.io.writing import Rewrite
from affinet.store.atomic import atomic_path, hidden_beside, rename_if_free, standing_in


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
            create_as_private_as(self.path, self.source, self.folders)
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
        self._names, self._ledger = OutputNames(folder, inputs.images), Ledger(folder, settings)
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

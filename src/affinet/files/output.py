"""A folder that results are written into, perhaps by several runs at once."""

import filecmp
import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from affinet.files.ledger import Ledger
from affinet.files.naming import OutputNames
from affinet.files.writing import Rewrite
from affinet.store.atomic import atomic_path, hidden_beside, rename_if_free, standing_in


class Draft(NamedTuple):
    """A hidden file that any process may write a result to, beside the name that it wants."""

    path: Path
    wanted: Path

    def write(self, rewrite: Rewrite) -> None:
        with standing_in(self.path, self.wanted):
            rewrite.write(self.path)

    def discard(self) -> None:
        with suppress(OSError):
            self.path.unlink()


class OutputFolder:
    """Gives each result a name of its own, and replaces no file unless it is asked to.

    Args:
        images: Each input, and its path relative to the folder.
        overwrite: Replace the files that were there before, though never an input.
        skip_done: Write no result that is there already.

    Attributes:
        done: The inputs that need no work.
    """

    def __init__(
        self, folder: Path, images: Mapping[Path, Path], overwrite: bool, skip_done: bool
    ) -> None:
        self._names, self._ledger = OutputNames(folder, images), Ledger(folder)
        self._folder, self._images = folder, images
        self._overwrite, self._skip_done = overwrite, skip_done
        found = {source: self._ledger.result_of(source) for source in images if skip_done}
        results = {os.path.realpath(result) for result in found.values() if result}
        for result in results:
            self._names.take(Path(result))
        # Results are among the inputs if they are written beside them.
        self.done = {path for path in found if found[path] or os.path.realpath(path) in results}

    def draft(self, source: Path) -> Draft:
        """Where to write the result of ``source``. Discard it in the end, saved or not."""
        wanted = self._folder / self._images[source]
        return Draft(hidden_beside(wanted), wanted)

    def save(self, source: Path, draft: Draft, suffix: str) -> Path:
        """Give the result of ``source`` its name, and return that."""
        names = self._names.candidates(source, suffix)
        target = next(names)
        if self._overwrite:
            with atomic_path(target) as partial:
                draft.path.replace(partial)
        else:
            with standing_in(draft.path, target):
                while not (self._holds(target, draft.path) or rename_if_free(draft.path, target)):
                    target = next(names)
        self._names.take(target)
        self._ledger.add(source, target)
        return target

    def _holds(self, target: Path, partial: Path) -> bool:
        """Whether the result is there though the ledger does not say so, as on another machine."""
        readable = self._skip_done and os.access(target, os.R_OK)
        return readable and filecmp.cmp(target, partial, shallow=False)

"""A folder that results are written into, perhaps by several runs at once."""

import filecmp
import os
from collections.abc import Mapping
from pathlib import Path

from affinet.files.ledger import Ledger
from affinet.files.naming import OutputNames
from affinet.files.writing import Rewrite
from affinet.store.atomic import atomic_path, partial_path, rename_if_free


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
        self._overwrite, self._skip_done = overwrite, skip_done
        found = {source: self._ledger.result_of(source) for source in images if skip_done}
        results = {os.path.realpath(result) for result in found.values() if result}
        for result in results:
            self._names.take(Path(result))
        # Results are among the inputs if they are written beside them.
        self.done = {path for path in found if found[path] or os.path.realpath(path) in results}

    def save(self, source: Path, rewrite: Rewrite) -> Path:
        """Write the result of ``source``, and return where it is."""
        names = self._names.candidates(source, rewrite.suffix)
        target = next(names)
        if self._overwrite:
            with atomic_path(target) as partial:
                rewrite.write(partial)
        else:
            with partial_path(target) as partial:
                rewrite.write(partial)
                while not (self._holds(target, partial) or rename_if_free(partial, target)):
                    target = next(names)
        self._names.take(target)
        self._ledger.add(source, target)
        return target

    def _holds(self, target: Path, partial: Path) -> bool:
        """Whether the result is there though the ledger does not say so, as on another machine."""
        readable = self._skip_done and os.access(target, os.R_OK)
        return readable and filecmp.cmp(target, partial, shallow=False)

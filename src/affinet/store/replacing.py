"""Deciding what may be written over: an earlier output, and nobody else's work."""

import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path


def check_folder(folder: Path) -> None:
    """Raise unless ``folder`` can be written to, or made."""
    nearest = next(path for path in (folder, *folder.parents) if os.path.lexists(path))
    if not os.path.exists(nearest):
        raise OSError(
            f"cannot write to {folder}: {nearest} is a link to nothing, or a loop of links"
        )
    if not nearest.is_dir():
        raise NotADirectoryError(f"cannot write to {folder}: {nearest} is a file, not a folder")
    if not os.access(nearest, os.W_OK | os.X_OK):
        raise PermissionError(f"cannot write to {folder}: {nearest} is read-only")


def check_replaceable(path: Path, is_ours: Callable[[Path], bool], what: str, advice: str) -> None:
    """Raise unless ``path`` is free, empty or ours. A file that ``is_ours`` cannot read is not."""
    check_folder(path.parent)
    if not os.path.lexists(path):
        return
    # Pillow calls a file of another format a SyntaxError.
    with suppress(OSError, ValueError, LookupError, TypeError, SyntaxError):
        if path.is_file() and (not path.stat().st_size or is_ours(path)):
            return
    raise FileExistsError(f"{path} is not {what}, so it is not replaced. Move it away, or {advice}")

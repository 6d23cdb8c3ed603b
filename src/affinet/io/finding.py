"""Finding the image files in a folder."""

import os
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path

from affinet.io.formats import FORMATS, IMAGE_FORMAT_NAMES, IMAGE_FORMATS

SUFFIXES = frozenset(suffix for kind in IMAGE_FORMATS.values() for suffix in kind.suffixes)
_SYSTEM_NAMES = frozenset(
    {"__macosx", "@eadir", "$recycle.bin", "thumbs.db", "desktop.ini"}
    | {"lost+found", "system volume information"}
)

NO_FILE = "not a regular file"
OnProblem = Callable[[Path, str], object]


def _is_stray(name: str) -> bool:
    return name.startswith(".") or name.lower() in _SYSTEM_NAMES


def warn_of(path: Path, cause: str) -> None:
    warnings.warn(f"{path} is left out: {cause}", stacklevel=2)


def is_special(path: Path) -> bool:
    """Whether it is there but no file, as a pipe is, on which reading would block."""
    return os.path.exists(path) and not os.path.isfile(path)


def visible_files(folder: Path, on_problem: OnProblem = warn_of) -> Iterator[Path]:
    """Every file under ``folder`` but hidden and system files. Linked folders are followed once.

    Args:
        on_problem: Is given each sub-folder that cannot be listed and each pipe, socket or device,
            with the cause. The rest are still found.
    """

    def unlisted(error: OSError) -> None:
        if Path(error.filename) == folder:
            raise error
        on_problem(Path(error.filename), str(error.strerror).lower())

    seen = {os.path.realpath(folder)}
    for root, folders, names in os.walk(folder, onerror=unlisted, followlinks=True):
        candidates = [Path(root, name) for name in folders if not _is_stray(name)]
        folders.clear()
        for path in sorted(candidates, key=lambda path: (os.path.islink(path), path)):
            if (real := os.path.realpath(path)) not in seen:
                seen.add(real)
                folders.append(path.name)
        for path in (Path(root, name) for name in names if not _is_stray(name)):
            if is_special(path):
                on_problem(path, NO_FILE)
            else:
                yield path


def has_image_suffix(path: Path) -> bool:
    return path.suffix.lower() in SUFFIXES


def has_document_suffix(path: Path) -> bool:
    """Whether it is named like an image or a PDF."""
    return any(path.suffix.lower() in kind.suffixes for kind in FORMATS.values())


def find_images(folder: str | os.PathLike[str], on_problem: OnProblem = warn_of) -> list[Path]:
    """The image files at any depth under ``folder``, sorted. Finding none is an error."""
    folder = Path(folder)
    if not folder.exists():
        raise FileNotFoundError(f"{folder}: no such folder")
    if not folder.is_dir():
        raise NotADirectoryError(f"{folder} is a file, but a folder of images is needed")
    paths = sorted(filter(has_image_suffix, visible_files(folder, on_problem)))
    if not paths:
        raise ValueError(
            f"{folder} holds no images; looked at any depth for {IMAGE_FORMAT_NAMES} files"
        )
    return paths

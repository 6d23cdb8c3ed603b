"""Finding the images and PDFs among the files and folders that a user names."""

import os
import re
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from affinet.io.formats import FORMAT_NAMES, FORMATS, IMAGE_FORMAT_NAMES, IMAGE_FORMATS
from affinet.io.reading import BrokenImage, open_document

SUFFIXES = frozenset(suffix for kind in IMAGE_FORMATS.values() for suffix in kind.suffixes)
_SYSTEM_NAMES = frozenset(
    {"__macosx", "@eadir", "$recycle.bin", "thumbs.db", "desktop.ini"}
    | {"lost+found", "system volume information"}
)

_LEFT_BY_A_CRASH = re.compile(r"\.(partial|claim)-[0-9a-f]{12}")

NO_FILE = "not a regular file"
OnProblem = Callable[[Path, str], object]


def _is_stray(name: str) -> bool:
    return name.startswith(".") or name.lower() in _SYSTEM_NAMES


def _is_no_part_of_a_library(name: str) -> bool:
    """Hidden files are, as programs keep ratings and albums in them."""
    return name.lower() in _SYSTEM_NAMES or bool(_LEFT_BY_A_CRASH.match(name))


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
    return _walk(folder, on_problem, _is_stray)


def _walk(
    folder: Path, on_problem: OnProblem, ignores: Callable[[str], bool], empty_folders: bool = False
) -> Iterator[Path]:
    def unlisted(error: OSError) -> None:
        if Path(error.filename) == folder:
            raise error
        on_problem(Path(error.filename), str(error.strerror).lower())

    seen = {os.path.realpath(folder)}
    for root, folders, names in os.walk(folder, onerror=unlisted, followlinks=True):
        if empty_folders and not (folders or names):
            yield Path(root)
        candidates = [Path(root, name) for name in folders if not ignores(name)]
        folders.clear()
        for path in sorted(candidates, key=lambda path: (os.path.islink(path), path)):
            if (real := os.path.realpath(path)) not in seen:
                seen.add(real)
                folders.append(path.name)
        for path in (Path(root, name) for name in names if not ignores(name)):
            if is_special(path):
                on_problem(path, NO_FILE)
            else:
                yield path


def has_image_suffix(path: Path) -> bool:
    return path.suffix.lower() in SUFFIXES


def format_named_by(path: Path) -> str | None:
    """The name of the format that has its suffix."""
    suffix = path.suffix.lower()
    return next((name for name, kind in FORMATS.items() if suffix in kind.suffixes), None)


def format_found_in(path: Path) -> str | None:
    """The name of the format that its content shows."""
    with suppress(BrokenImage), open_document(path) as document:
        return document.format.name
    return None


def has_document_suffix(path: Path) -> bool:
    """Whether it is named like an image or a PDF."""
    return format_named_by(path) is not None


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


@dataclass
class Inputs:
    """What the files and folders that a user named hold.

    Attributes:
        images: Each image, and its path relative to the output folder.
        skipped: Files in the folders that are not named like images.
        problems: What cannot be read, and folders that gave nothing, each with a message.
        roots: For each file that was found in a folder, the folder that the user named.
        others: Like ``images``, for the other files and the empty folders, if they are wanted.
    """

    images: dict[Path, Path] = field(default_factory=dict)
    skipped: list[Path] = field(default_factory=list)
    problems: dict[Path, str] = field(default_factory=dict)
    roots: dict[Path, Path] = field(default_factory=dict)
    others: dict[Path, Path] = field(default_factory=dict)

    def folders_above(self, image: Path) -> list[Path]:
        """The folders that were searched on the way to an image."""
        if (root := self.roots.get(image)) is None:
            return []
        return [root / folder for folder in image.relative_to(root).parents]


def _real(path: Path) -> Path:
    return Path(os.path.realpath(path))  # `resolve` raises on a loop of links.


def _holds_none(folder: Path) -> str:
    return f"{folder} holds no {FORMAT_NAMES} files"


def _outside(output_folder: Path | None, folder: Path, found: list[Path]) -> list[Path]:
    """What was found in ``folder``, less the results of an earlier run."""
    if output_folder is None or _real(folder).is_relative_to(results := _real(output_folder)):
        return found
    return [path for path in found if not (_real(path.parent) / path.name).is_relative_to(results)]


def _images_in(folder: Path, output_folder: Path | None, inputs: Inputs) -> list[Path]:
    """The images under a folder. What else is found there is added to ``inputs``."""
    problems: dict[Path, str] = {}
    try:
        files = [*visible_files(folder, problems.__setitem__), *problems]
    except OSError as error:
        inputs.problems[folder] = f"{folder}: {str(error.strerror).lower()}"
        return []
    files = _outside(output_folder, folder, files)
    images: list[Path] = []
    earlier_problems = len(inputs.problems)
    for path in sorted(files):
        if path in problems and (has_document_suffix(path) or problems[path] != NO_FILE):
            inputs.problems[path] = f"{path}: {problems[path]}"
        else:
            (images if has_document_suffix(path) else inputs.skipped).append(path)
    if not images and len(inputs.problems) == earlier_problems:
        inputs.problems[folder] = _holds_none(folder)
    return images


def _prefix(folder: Path, sources: Sequence[Path]) -> Path:
    return Path(_real(folder).name if len(sources) > 1 else "")


def gather_inputs(sources: Sequence[Path], output_folder: Path | None) -> Inputs:
    """Folders keep their layout; one named beside other sources also keeps its own name."""
    inputs = Inputs()
    found: dict[Path, tuple[Path, Path]] = {}  # A file that is named twice is done once.
    for source in sources:
        if not os.path.isdir(source):
            found.setdefault(source.absolute(), (source, Path(source.name)))
            continue
        prefix = _prefix(source, sources)
        for path in _images_in(source, output_folder, inputs):
            found.setdefault(path.absolute(), (path, prefix / path.relative_to(source)))
            inputs.roots.setdefault(path, source)
    inputs.images = dict(found.values())
    return inputs


def gather_others(inputs: Inputs, sources: Sequence[Path], output_folder: Path) -> None:
    """Add the rest of the library to ``inputs``, so that nothing is skipped any more."""

    def unlisted(path: Path, cause: str) -> None:
        if cause != NO_FILE:
            inputs.problems.setdefault(path, f"{path}: {cause}")

    inputs.skipped, images = [], {path.absolute() for path in inputs.images}
    for source in sources:
        if source.is_file() and not has_document_suffix(source):
            # A shell's pattern names sidecars too, and raw photos, which look like TIFFs inside.
            if source in inputs.images and (source.suffix or not format_found_in(source)):
                inputs.others[source] = inputs.images.pop(source)
        elif source.is_dir():
            if inputs.problems.get(source) == _holds_none(source):
                del inputs.problems[source]
            if source in inputs.problems:
                continue
            found = sorted(_walk(source, unlisted, _is_no_part_of_a_library, empty_folders=True))
            for path in _outside(output_folder, source, found):
                if path.absolute() not in images and path not in inputs.problems:
                    inputs.others[path] = _prefix(source, sources) / path.relative_to(source)
                    inputs.roots.setdefault(path, source)

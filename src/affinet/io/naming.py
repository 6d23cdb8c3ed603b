"""Which files to straighten, and where each result goes."""

import itertools
import os
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from affinet.io.finding import NO_FILE, has_document_suffix, visible_files
from affinet.io.formats import FORMAT_NAMES


@dataclass
class Inputs:
    """What the files and folders that a user named hold.

    Attributes:
        images: Each image, and its path relative to the output folder.
        skipped: Files in the folders that are not named like images.
        problems: What cannot be read, and folders that gave nothing, each with a message.
        roots: For each image that was found in a folder, the folder that the user named.
    """

    images: dict[Path, Path] = field(default_factory=dict)
    skipped: list[Path] = field(default_factory=list)
    problems: dict[Path, str] = field(default_factory=dict)
    roots: dict[Path, Path] = field(default_factory=dict)

    def folders_above(self, image: Path) -> list[Path]:
        """The folders that were searched on the way to an image."""
        if (root := self.roots.get(image)) is None:
            return []
        return [root / folder for folder in image.relative_to(root).parents]


def _real(path: Path) -> Path:
    return Path(os.path.realpath(path))  # `resolve` raises on a loop of links.


def _images_in(folder: Path, output_folder: Path | None, inputs: Inputs) -> list[Path]:
    """The images under a folder. What else is found there is added to ``inputs``."""
    problems: dict[Path, str] = {}
    try:
        files = [*visible_files(folder, problems.__setitem__), *problems]
    except OSError as error:
        inputs.problems[folder] = f"{folder}: {str(error.strerror).lower()}"
        return []
    if output_folder is not None and not _real(folder).is_relative_to(_real(output_folder)):
        results = _real(output_folder)  # Those of an earlier run are not inputs.
        files = [path for path in files if not _real(path.parent).is_relative_to(results)]
    images: list[Path] = []
    earlier_problems = len(inputs.problems)
    for path in sorted(files):
        if path in problems and (has_document_suffix(path) or problems[path] != NO_FILE):
            inputs.problems[path] = f"{path}: {problems[path]}"
        else:
            (images if has_document_suffix(path) else inputs.skipped).append(path)
    if not images and len(inputs.problems) == earlier_problems:
        inputs.problems[folder] = f"{folder} holds no {FORMAT_NAMES} files"
    return images


def gather_inputs(sources: Sequence[Path], output_folder: Path | None) -> Inputs:
    """Folders keep their layout; one named beside other sources also keeps its own name."""
    inputs = Inputs()
    found: dict[Path, tuple[Path, Path]] = {}  # A file that is named twice is done once.
    for source in sources:
        if not os.path.isdir(source):
            found.setdefault(source.absolute(), (source, Path(source.name)))
            continue
        prefix = Path(_real(source).name if len(sources) > 1 else "")
        for path in _images_in(source, output_folder, inputs):
            found.setdefault(path.absolute(), (path, prefix / path.relative_to(source)))
            inputs.roots.setdefault(path, source)
    inputs.images = dict(found.values())
    return inputs


def _identity(path: Path) -> str:
    # The disk may ignore case and the spelling of accents.
    return unicodedata.normalize("NFC", os.path.realpath(path)).casefold()


class OutputNames:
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

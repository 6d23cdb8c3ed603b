"""Which files to straighten, and where each result goes."""

import itertools
import os
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from affinet.files.finding import has_image_suffix, visible_files


@dataclass
class Inputs:
    """What the files and folders that a user named hold.

    Attributes:
        images: Each image, and its path relative to the output folder.
        skipped: Files in the folders that are not named like images.
        problems: Folders that gave nothing, each with the reason.
    """

    images: dict[Path, Path] = field(default_factory=dict)
    skipped: list[Path] = field(default_factory=list)
    problems: dict[Path, str] = field(default_factory=dict)


def _files_in(folder: Path, output_folder: Path | None) -> list[Path]:
    files = sorted(visible_files(folder))
    if output_folder is None or folder.resolve().is_relative_to(output_folder.resolve()):
        return files
    results = output_folder.resolve()  # Those of an earlier run are not inputs.
    return [path for path in files if not path.parent.resolve().is_relative_to(results)]


def gather_inputs(sources: Sequence[Path], output_folder: Path | None) -> Inputs:
    """Folders keep their layout; one named beside other sources also keeps its own name."""
    inputs = Inputs()
    found: dict[Path, tuple[Path, Path]] = {}  # A file that is named twice is done once.
    for source in sources:
        if not os.path.isdir(source):
            found.setdefault(source.absolute(), (source, Path(source.name)))
            continue
        try:
            files = _files_in(source, output_folder)
        except OSError as error:
            inputs.problems[source] = f"{error.filename}: {error.strerror}"
            continue
        prefix = Path(source.resolve().name if len(sources) > 1 else "")
        for path in filter(has_image_suffix, files):
            found.setdefault(path.absolute(), (path, prefix / path.relative_to(source)))
        inputs.skipped += itertools.filterfalse(has_image_suffix, files)
        if not any(map(has_image_suffix, files)):
            inputs.problems[source] = f"{source} holds no PNG, JPEG, TIFF, WebP, BMP or GIF files"
    inputs.images = dict(found.values())
    return inputs


def _identity(path: Path) -> str:
    # The disk may ignore case and the spelling of accents.
    return unicodedata.normalize("NFC", os.path.realpath(path)).casefold()


class OutputNames:
    """Hands out paths in a folder. A name that is taken gets a number: ``a.png``, ``a-2.png``.

    Args:
        overwrite: Reuse the names of files that were there before, unless they are ``inputs``.
    """

    def __init__(self, folder: Path, inputs: Iterable[Path], overwrite: bool) -> None:
        self.folder = folder
        self.overwrite = overwrite
        self.taken = set(map(_identity, inputs))

    def claim(self, relative: Path, suffix: str) -> Path:
        path = wanted = self.folder / relative.with_suffix(suffix)
        numbers = itertools.count(2)
        while _identity(path) in self.taken or (os.path.lexists(path) and not self.overwrite):
            path = wanted.with_stem(f"{wanted.stem}-{next(numbers)}")
        self.taken.add(_identity(path))
        return path

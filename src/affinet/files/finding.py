"""Finding the image files in a folder."""

import os
from collections.abc import Iterator
from pathlib import Path

SUFFIXES = frozenset(
    {".png", ".jpg", ".jpeg", ".jpe", ".jfif", ".tif", ".tiff", ".webp", ".bmp", ".gif"}
    | {".pbm", ".pgm", ".ppm", ".pnm"}
)
_SYSTEM_NAMES = frozenset({"__macosx", "@eadir", "$recycle.bin", "thumbs.db", "desktop.ini"})


def _is_stray(name: str) -> bool:
    return name.startswith(".") or name.lower() in _SYSTEM_NAMES


def _fail(error: OSError) -> None:
    raise error


def visible_files(folder: Path) -> Iterator[Path]:
    """Every file under ``folder`` but hidden and system files. Linked folders are followed once."""
    seen = {folder.resolve()}
    for root, folders, names in os.walk(folder, onerror=_fail, followlinks=True):
        candidates = [Path(root, name) for name in folders if not _is_stray(name)]
        folders.clear()
        for path in sorted(candidates, key=lambda path: (path.is_symlink(), path)):
            if path.resolve() not in seen:
                seen.add(path.resolve())
                folders.append(path.name)
        yield from (Path(root, name) for name in names if not _is_stray(name))


def has_image_suffix(path: Path) -> bool:
    return path.suffix.lower() in SUFFIXES


def find_images(folder: str | os.PathLike[str]) -> list[Path]:
    """The image files at any depth under ``folder``, sorted. Finding none is an error."""
    folder = Path(folder)
    if not folder.exists():
        raise FileNotFoundError(f"{folder}: no such folder")
    if not folder.is_dir():
        raise NotADirectoryError(f"{folder} is a file, but a folder of images is needed")
    paths = sorted(filter(has_image_suffix, visible_files(folder)))
    if not paths:
        raise ValueError(
            f"{folder} holds no images; looked at any depth for PNG, JPEG, TIFF, WebP, BMP, GIF "
            "and PNM files"
        )
    return paths

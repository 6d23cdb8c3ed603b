"""Finds MNIST and Fashion-MNIST in a folder that the user names, or downloads them once."""

import gzip
import hashlib
import os
import shutil
import time
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit
from urllib.request import url2pathname

import pooch

from affinet._cache import cache_folder
from affinet._progress import note, progress_bar
from affinet.data.idx import find_idx
from affinet.store.atomic import atomic_path

MIRROR_VARIABLE = "AFFINET_MIRROR"
# The largest file holds 47 MB when unpacked.
_MOST_BYTES = 64 * 2**20
_SECONDS_OF_SILENCE = 30.0
_SECONDS_PER_FILE = 1800.0
_FILES = {
    "train-images": "train-images-idx3-ubyte.gz",
    "train-labels": "train-labels-idx1-ubyte.gz",
    "t10k-images": "t10k-images-idx3-ubyte.gz",
    "t10k-labels": "t10k-labels-idx1-ubyte.gz",
}


@dataclass(frozen=True)
class DataSet:
    title: str
    mirrors: tuple[str, ...]
    digests: dict[str, str]
    """SHA-256 of each file's unpacked content, so that it does not matter who compressed it."""


DATA_SETS = {
    "mnist": DataSet(
        "MNIST",
        ("https://ossci-datasets.s3.amazonaws.com/mnist", "http://yann.lecun.com/exdb/mnist"),
        {
            "train-images": "ba891046e6505d7aadcbbe25680a0738ad16aec93bde7f9b65e87a2fc25776db",
            "train-labels": "65a50cbbf4e906d70832878ad85ccda5333a97f0f4c3dd2ef09a8a9eef7101c5",
            "t10k-images": "0fa7898d509279e482958e8ce81c8e77db3f2f8254e26661ceb7762c4d494ce7",
            "t10k-labels": "ff7bcfd416de33731a308c3f266cc351222c34898ecbeaf847f06e48f7ec33f2",
        },
    ),
    "fashion-mnist": DataSet(
        "Fashion-MNIST",
        ("http://fashion-mnist.s3-website.eu-central-1.amazonaws.com",),
        {
            "train-images": "c59f468a2f672dc815687fe0f83887768d799fd8a3f3276145d20f83aa44d888",
            "train-labels": "bad3541b69d912435c50bb6ba87bec294ff4f6a2e1246121d8633921760443d9",
            "t10k-images": "5b4141f0afbad91edebe8549f8fcffe087ea10ca49f1dbef5c9a5cd8815ce37b",
            "t10k-labels": "0402a96d92fd2663957122ceb108a494c5af83dab82d92729df917d7dec38c34",
        },
    ),
}


def _fault(path: Path, digest: str) -> str | None:
    """Return what is wrong with a file, or ``None`` if it is intact."""
    with path.open("rb") as file:
        packed = file.read(2) == b"\x1f\x8b"
        file.seek(0)
        try:
            content = (gzip.GzipFile(fileobj=file) if packed else file).read(_MOST_BYTES + 1)
        except (EOFError, gzip.BadGzipFile, zlib.error):
            return "it is cut short or damaged"
    return None if hashlib.sha256(content).hexdigest() == digest else "its checksum is wrong"


class _Meter:
    """A progress bar in the form that pooch takes. It stops a download that would never end."""

    def __init__(self, show: Callable[[float, str], None]) -> None:
        self.show, self.total, self.done = show, 0, 0
        self.deadline = time.monotonic() + _SECONDS_PER_FILE

    def update(self, count: int) -> None:
        self.done += count
        self.show(self.done / max(self.total, 1), f"{self.done:,} of {self.total:,}")
        if max(self.total, self.done) > _MOST_BYTES:
            raise ValueError(f"it is past the limit of {_MOST_BYTES:,} bytes")
        if time.monotonic() > self.deadline:
            raise TimeoutError(f"it took over {_SECONDS_PER_FILE:.0f} seconds")

    def reset(self) -> None:
        self.done = 0

    def close(self) -> None:
        pass


def _fetch(url: str, path: Path, digest: str, quiet: bool) -> None:
    # pooch.retrieve could only check the packed bytes, which differ from mirror to mirror.
    with atomic_path(path) as partial, progress_bar(path.name, quiet) as show:
        if (parts := urlsplit(url)).scheme == "file":
            shutil.copyfile(url2pathname(parts.path), partial)
        else:
            pooch.HTTPDownloader(_Meter(show), timeout=_SECONDS_OF_SILENCE)(url, partial, None)
        if fault := _fault(partial, digest):
            raise ValueError(fault)


def _download(name: str, stem: str, path: Path, quiet: bool) -> None:
    data_set = DATA_SETS[name]
    chosen = os.environ.get(MIRROR_VARIABLE, "").split()
    failures = []
    for mirror in [f"{base.rstrip('/')}/{name}" for base in chosen] or data_set.mirrors:
        url = f"{mirror}/{_FILES[stem]}"
        note(f"Downloading {url}", quiet)
        try:
            return _fetch(url, path, data_set.digests[stem], quiet)
        except (OSError, ValueError) as error:
            failures.append(f"{url}: {error}")
    raise OSError(
        f"could not download {data_set.title} ({'; '.join(failures)}). Give a folder that holds "
        f"its four IDX files, or set {MIRROR_VARIABLE} to a URL that has them under {name}/"
    )


def _checked(data_set: DataSet, folder: Path) -> Path:
    if not folder.is_dir():
        raise FileNotFoundError(f"{folder} is not a folder; {data_set.title} was looked for there")
    # torchvision keeps the files in ROOT/MNIST/raw.
    places = (folder, folder / "raw", folder / data_set.title.replace("-", "") / "raw")
    folder = next((place for place in places if find_idx(place, "train-images")), folder)
    for stem, digest in data_set.digests.items():
        path = find_idx(folder, stem)
        if path is None:
            raise FileNotFoundError(f"{folder} lacks {data_set.title}'s {_FILES[stem]}")
        if fault := _fault(path, digest):
            raise ValueError(f"{path} is not {data_set.title}'s file of that name: {fault}")
    return folder


def dataset_folder(name: str, folder: Path | None = None, *, quiet: bool = False) -> Path:
    """Return a folder that holds a data set's four IDX files, after verifying their checksums.

    Args:
        name: ``mnist`` or ``fashion-mnist``.
        folder: Where the files are; it is only read. Without it they are kept in the user's cache,
            and downloaded if need be. ``AFFINET_MIRROR`` replaces the usual servers by one or more
            URLs, separated by spaces, each with the files under ``NAME/``.
    """
    if name not in DATA_SETS:
        raise ValueError(f"name must be one of {', '.join(DATA_SETS)}; got {name!r}")
    if folder is not None:
        return _checked(DATA_SETS[name], Path(folder))
    cache = cache_folder() / name
    cache.mkdir(parents=True, exist_ok=True)
    for stem, digest in DATA_SETS[name].digests.items():
        path = find_idx(cache, stem) or cache / _FILES[stem]
        if not path.exists() or _fault(path, digest):
            _download(name, stem, path, quiet)
    return cache

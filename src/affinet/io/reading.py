"""Reading image files as people save them."""

import io
import os
import re
import stat
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import numpy as np
from PIL import Image

from affinet.errors import AffinetError
from affinet.io.formats import FORMAT_NAMES, FORMATS
from affinet.io.formats.base import Format, Refused
from affinet.io.picture import Picture
from affinet.io.pixel_limit import too_large

_HEAD = 1024  # Bytes that tell a format. A PDF may have junk before its header.


class BrokenImage(AffinetError, ValueError):
    """A file that cannot be read as an image. The message names the file and the cause."""


def _cause(error: Exception) -> str:
    if isinstance(error, Refused):
        return str(error)
    if isinstance(error, Image.DecompressionBombError):
        return f"the image is {too_large()}"
    if isinstance(error, OSError) and error.strerror:
        return error.strerror.lower()
    return f"cannot be decoded; it may be damaged or cut short ({str(error).strip()})"


@contextmanager
def _naming_file(path: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Decoders raise anything from SyntaxError to struct.error.
        raise BrokenImage(f"{path}: {_cause(error)}") from error


def _is_finite(page: Picture) -> bool:
    if page.samples.dtype.kind != "f":
        return True
    usable = np.isfinite(page.samples)
    if page.no_data is not None:
        colours = np.s_[..., : -1 if page.has_alpha else None]
        usable[colours] |= ~page.has_data(page.samples[colours])
    return bool(usable.all())


@dataclass(frozen=True)
class Document:
    """An open file, of the format that its content shows, whatever its name."""

    path: Path
    file: IO[bytes]
    format: Format

    def pages(self) -> Generator[Picture, None, None]:
        """Decode the pages, or an animation's frames, one at a time."""
        return (page for _, page in self.pages_near(1))

    def pages_near(self, wanted: int) -> Generator[tuple[int, Picture], None, None]:
        """The same with their numbers, less any before ``wanted`` that can be passed over."""
        with _naming_file(self.path):
            self.file.seek(0)
            for number, page in self.format.read_near(self.file, wanted):
                if not _is_finite(page):
                    raise Refused("the image holds NaN or infinite values")
                yield number, page

    def count_pages(self) -> int | None:
        """None if only decoding them all would tell."""
        with _naming_file(self.path):
            return self.format.count_pages(self.file)

    def check_rewritable(self) -> None:
        with _naming_file(self.path):
            self.format.check_rewritable(self.file)


def _open_nonblocking(path: str, flags: int) -> int:
    """Opening a pipe that nothing writes to would block for ever."""
    if not stat.S_ISFIFO(os.stat(path).st_mode):
        return os.open(path, flags)
    descriptor = os.open(path, flags | getattr(os, "O_NONBLOCK", 0))
    os.set_blocking(descriptor, True)
    return descriptor


def _recognised(path: Path, file: IO[bytes]) -> Document:
    head = file.read(_HEAD)
    if not head:
        raise Refused("the file is empty" if file.seekable() else "it is a pipe with nothing in it")
    for kind in FORMATS.values():
        if re.match(kind.signature, head, re.DOTALL):
            return Document(path, file if file.seekable() else io.BytesIO(head + file.read()), kind)
    raise Refused(f"not a readable {FORMAT_NAMES} file")


@contextmanager
def open_document(path: str | os.PathLike[str]) -> Iterator[Document]:
    """Open a file of any format that is read.

    Raises:
        BrokenImage: Here or from its pages, if the file is missing, damaged or no image, or a
            page is past the limit on pixels.
    """
    path = Path(path)
    with _naming_file(path):
        file = open(path, "rb", opener=_open_nonblocking)  # noqa: SIM115
    with file:
        with _naming_file(path):
            document = _recognised(path, file)
        yield document


def read_pages(path: str | os.PathLike[str]) -> Generator[Picture, None, None]:
    """A file's pages, one at a time."""
    with open_document(path) as document:
        yield from document.pages()


def read_picture(path: str | os.PathLike[str]) -> Picture:
    """The first page of a file."""
    with closing(read_pages(path)) as pages:
        return next(pages)

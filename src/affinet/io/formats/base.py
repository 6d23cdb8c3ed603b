"""What every file format provides."""

import math
import shutil
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from typing import IO, ClassVar, NamedTuple

from affinet.io import dropped
from affinet.io.correction import Correction
from affinet.io.picture import Picture
from affinet.io.pixel_limit import pixel_limit, too_large

# The kinds of metadata that a format may have a place for.
EVERYTHING = frozenset(
    {"ICC profile", "code points", dropped.HDR_LEVELS, "EXIF", "XMP", "IPTC", "comment", "PNG text"}
)


class Refused(ValueError):
    """A file is not damaged, but is not read. The message says why, without the file's name."""


def check_size(width: int, height: int) -> None:
    """Call before decoding a page."""
    if width * height > pixel_limit():
        raise Refused(f"{width} x {height} is {too_large()}")


class Outcome(NamedTuple):
    """What straightening makes of a file, as far as the choice of a format goes.

    Attributes:
        sample: One of its pages, as read.
        longest_side: Of any page, once straightened.
        exact: No page is resampled; whole pixels move.
    """

    sample: Picture
    pages: int
    longest_side: int
    exact: bool


class Format(ABC):
    """Reads a kind of file, and writes it or names the format that stands in for it."""

    name: ClassVar[str]
    suffixes: ClassVar[tuple[str, ...]]
    """In lower case, the usual one first."""
    signature: ClassVar[bytes]
    """A regular expression that the file's first bytes match."""
    longest_side: ClassVar[float] = math.inf
    holds: ClassVar[frozenset[str]] = frozenset()
    """The kinds of metadata that it writes, as :meth:`cannot_hold` names them."""

    @abstractmethod
    def read(self, file: IO[bytes]) -> Iterator[Picture]:
        """Decode the pages one at a time, each turned as its metadata asks."""

    def read_near(self, file: IO[bytes], number: int) -> Iterator[tuple[int, Picture]]:
        """Pages with their numbers from 1, starting as near before ``number`` as the format can."""
        return enumerate(self.read(file), 1)

    def check_rewritable(self, file: IO[bytes]) -> None:
        """Raise :class:`Refused` for a file that can be read, but must not be changed."""
        return

    def saved_as(self, outcome: Outcome) -> str:
        """The name of the format that a straightened file is written in."""
        return self.name if outcome.longest_side <= self.longest_side else "PNG"

    def encode(self, pages: Iterable[Picture], file: IO[bytes]) -> None:
        """Save pages whose metadata is up to date, with all of it that the format holds."""
        raise NotImplementedError

    def cannot_hold(self, page: Picture) -> list[str]:
        """The names of what :meth:`encode` leaves out of a page."""
        metadata = page.metadata
        parts = {
            "ICC profile": page.icc,
            dropped.HDR_LEVELS: metadata.light_levels,
            "EXIF": metadata.tags,
            "XMP": metadata.xmp,
            "IPTC": metadata.iptc,
            "comment": metadata.comment,
            "PNG text": metadata.text,
            "extra bands": page.extra_bands is not None,
        }
        names = [name for name, part in parts.items() if part and name not in self.holds]
        as_profile = "ICC profile" in self.holds and page.profile
        if metadata.code_points and not ("code points" in self.holds or as_profile):
            names.append(dropped.COLOUR_SPACE)
        return names

    def write(self, pages: Iterable[Picture], file: IO[bytes]) -> list[str]:
        """Save pages as one file. Returns the names of what could not be carried over."""
        names: list[str] = []

        def updated(page: Picture) -> Picture:
            page = page.with_updated_metadata()
            names.extend([*page.metadata.dropped, *self.cannot_hold(page)])
            return page

        self.encode(map(updated, pages), file)
        return list(dict.fromkeys(names))

    def rewrite(
        self,
        source: IO[bytes],
        pages: Iterable[Picture],
        corrections: Sequence[Correction | None],
        file: IO[bytes],
    ) -> list[str]:
        """Save ``source`` with its corrected ``pages``, which are computed only when asked for.

        A format that can turn a page without encoding it again overrides this.

        Returns:
            Plain names of whatever the source holds that could not be carried over.
        """
        if any(corrections):
            return self.write(pages, file)
        source.seek(0)  # Encoding a JPEG again would change its pixels.
        shutil.copyfileobj(source, file)
        return []

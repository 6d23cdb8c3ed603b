"""The orientation tag in TIFF directories, EXIF and XMP, edited so that no other byte moves."""

import re
import struct
from collections.abc import Iterator
from typing import NamedTuple

from PIL import ExifTags

_TAG = ExifTags.Base
_SHORT = 3
_INTEGERS = {1: "B", _SHORT: "H", 4: "I", 6: "b", 8: "h", 9: "i", 13: "I", 16: "Q", 18: "Q"}
# Each value is the one before it, and then a clockwise quarter turn. The second row is mirrored.
_CYCLES = (1, 6, 3, 8), (2, 7, 4, 5)
# Readers assume these values where the tag is absent.
_DEFAULTS = {_TAG.ResolutionUnit: 2, _TAG.YCbCrPositioning: 1}
_EMPTY_EXIF = b"MM\0*\0\0\0\0"
_TIFF_PREFIX = re.compile(rb"""xmlns:([\w.-]+)\s*=\s*["']http://ns\.adobe\.com/tiff/1\.0/["']""")


def rotated(orientation: object, quarter_turns: int) -> int:
    """The orientation after further clockwise quarter turns. An invalid one counts as upright."""
    cycle = _CYCLES[orientation in _CYCLES[1]]
    start = cycle.index(orientation) if orientation in cycle else 0
    return cycle[(start + quarter_turns) % 4]


def mirrored(orientation: int) -> int:
    """The orientation after the displayed image's left and right are exchanged."""
    flipped = orientation in _CYCLES[1]
    return _CYCLES[not flipped][-_CYCLES[flipped].index(orientation)]


def with_xmp_orientation(xmp: bytes, orientation: int) -> bytes:
    """A packet of the same length. One that states no orientation is left as it is."""
    prefixes = b"|".join(map(re.escape, {b"tiff", *_TIFF_PREFIX.findall(xmp)}))
    pattern = rb"""([\s<](?:%s):Orientation\s*(?:=\s*["']|(?:\s[^<>]*)?>)\s*)\d(?!\d)""" % prefixes
    return re.sub(pattern, rb"\g<1>%d" % orientation, xmp)


class Entry(NamedTuple):
    """One tag of a directory.

    Attributes:
        start: The position of the entry itself.
        values: The position of its values.
    """

    start: int
    kind: int
    length: int
    values: int


class Directories:
    """A TIFF or BigTIFF structure, which is also how EXIF is laid out, edited in place.

    A directory is addressed by its link: the position of the offset that points to it.
    """

    def __init__(self, data: bytearray) -> None:
        self.data, self.order = data, {b"II": "<", b"MM": ">"}[bytes(data[:2])]
        big = self._read("H", 2) == 43
        self.count_code, self.offset_code = "QQ" if big else "HI"
        self.count_size, self.offset_size = (8, 8) if big else (2, 4)
        self.entry_size, self.first = 4 + 2 * self.offset_size, self.offset_size

    def _read(self, code: str, position: int) -> int:
        return struct.unpack_from(self.order + code, self.data, position)[0]

    def _pack(self, code: str, *values: int) -> bytes:
        return struct.pack(self.order + code, *values)

    def target(self, link: int) -> int:
        """The position of the directory, or 0 if the link leads to none."""
        if link + self.offset_size > len(self.data):
            return 0
        position = self._read(self.offset_code, link)
        return position if 8 <= position <= len(self.data) - self.count_size else 0

    def _starts(self, link: int) -> range:
        """The positions of the entries, as far as they are there."""
        first = (position := self.target(link)) + self.count_size
        room = (len(self.data) - first) // self.entry_size
        count = min(self._read(self.count_code, position), room) if position else 0
        return range(first, first + count * self.entry_size, self.entry_size)

    def chain(self) -> Iterator[int]:
        """The links of the top-level directories. Each may be moved before the next is taken."""
        link, seen = self.first, set()
        while (position := self.target(link)) and position not in seen:
            yield link
            seen.add(position)
            link = self._starts(link).stop

    def entries(self, link: int, tag: int) -> list[Entry]:
        """The entries with this tag, of which a faulty writer may have left several."""
        found = []
        for start in self._starts(link):
            if self._read("H", start) == tag:
                kind, length = self._read("H", start + 2), self._read(self.offset_code, start + 4)
                values = start + 4 + self.offset_size
                if length * struct.calcsize(_INTEGERS.get(kind, "B")) > self.offset_size:
                    values = self._read(self.offset_code, values)
                found.append(Entry(start, kind, length, values))
        return found

    def integer(self, link: int, tag: int) -> int | None:
        """The tag's first value, if it has one and that is an integer."""
        for entry in reversed(self.entries(link, tag)):
            if entry.length and entry.kind in _INTEGERS:
                return self._read(_INTEGERS[entry.kind], entry.values)
        return None

    def sub_links(self, link: int) -> list[int]:
        """The links of a page's reduced copies and masks, where they hang below it."""
        links = [
            range(entry.values, len(self.data), self.offset_size)[: entry.length]
            for entry in self.entries(link, _TAG.SubIFDs)
            if struct.calcsize(_INTEGERS.get(entry.kind, "B")) == self.offset_size
        ]
        return [link for part in links for link in part if self.target(link)]

    def _orientation_entry(self, orientation: int) -> bytes:
        entry = self._pack(f"HH{self.offset_code}H", _TAG.Orientation, _SHORT, 1, orientation)
        return entry.ljust(self.entry_size, b"\0")

    def _table(self, starts: list[int], orientation: int) -> bytes:
        """These entries and the orientation's, in the order of their tags."""
        rows = [bytes(self.data[start : start + self.entry_size]) for start in starts]
        rows.append(self._orientation_entry(orientation))
        return b"".join(sorted(rows, key=lambda row: struct.unpack_from(self.order + "H", row)))

    def update_orientation(self, link: int, orientation: int) -> bool:
        """Overwrite the tag, and return whether the directory has it."""
        entries, new = self.entries(link, _TAG.Orientation), self._orientation_entry(orientation)
        for entry in entries:
            self.data[entry.start : entry.start + self.entry_size] = new
        return bool(entries)

    def set_orientation(self, link: int, orientation: int, limit: int | None = None) -> None:
        """Overwrite the tag or add it, within ``limit`` bytes for the whole structure.

        A directory that grows is copied to the end, so that all offsets in the file stay valid,
        even those inside a maker note.
        """
        if self.update_orientation(link, orientation):
            return
        starts, end = self._starts(link), len(self.data) + len(self.data) % 2
        following = self.target(starts.stop) if self.target(link) else 0
        directory = (
            self._pack(self.count_code, len(starts) + 1)
            + self._table(list(starts), orientation)
            + self._pack(self.offset_code, following)
        )
        if end + len(directory) <= (limit or 256**self.offset_size):
            self.data += bytes(end - len(self.data)) + directory
            self.data[link : link + self.offset_size] = self._pack(self.offset_code, end)
            return
        for tag, default in _DEFAULTS.items():
            if self.integer(link, tag) == default:
                spare = self.entries(link, tag)[-1].start
                kept = [start for start in starts if start != spare]
                self.data[starts.start : starts.stop] = self._table(kept, orientation)
                return
        raise ValueError("its metadata has no room for another tag")


def is_exif(exif: bytes) -> bool:
    return len(exif) >= 8 and exif[:4] in (b"II*\0", b"MM\0*")


def with_exif_orientation(exif: bytes, orientation: int) -> bytes:
    """EXIF of the same length, in which the image's and its thumbnail's tags are overwritten."""
    if not is_exif(exif):
        return exif
    directories = Directories(bytearray(exif))
    for link in directories.chain():
        directories.update_orientation(link, orientation)
    return bytes(directories.data)


def with_exif_orientation_added(exif: bytes, orientation: int, limit: int | None = None) -> bytes:
    """The same, but the image gets the tag if it lacks it. Empty bytes give new EXIF."""
    directories = Directories(bytearray(with_exif_orientation(exif or _EMPTY_EXIF, orientation)))
    directories.set_orientation(directories.first, orientation, limit)
    return bytes(directories.data)

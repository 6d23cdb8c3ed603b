"""Reading, writing and editing TIFF's directories of tags, which are EXIF's too.

Values stay bytes. Pillow would guess their types anew, turn accents into question marks, and write
no EXIF into a compressed TIFF. tifftools would move maker notes, which breaks their offsets.
"""

import os
import struct
from collections.abc import Callable, Iterable, Iterator
from typing import IO, NamedTuple

import numpy as np
from PIL import ExifTags

BYTE, ASCII, SHORT, LONG, RATIONAL, UNDEFINED, DOUBLE = 1, 2, 3, 4, 5, 7, 12
# For each type: the bytes in a number, and the numbers in a value.
_TYPES = dict.fromkeys((1, 2, 6, 7), (1, 1)) | {3: (2, 1), 8: (2, 1), 5: (4, 2), 10: (4, 2)}
_TYPES |= {4: (4, 1), 9: (4, 1), 11: (4, 1), 12: (8, 1)}
_NESTED = {
    0: (ExifTags.IFD.Exif, ExifTags.IFD.GPSInfo),
    ExifTags.IFD.Exif: (ExifTags.IFD.Interop,),
}
_TAG = ExifTags.Base
_INTEGERS = {1: "B", SHORT: "H", 4: "I", 6: "b", 8: "h", 9: "i", 13: "I", 16: "Q", 18: "Q"}
# Readers assume these values where the tag is absent.
_DEFAULTS = {_TAG.ResolutionUnit: 2, _TAG.YCbCrPositioning: 1}


class Value(NamedTuple):
    """A tag's value.

    Attributes:
        order: ``<`` or ``>``, as for ``struct``.
        offset: Where it lay, if not in its directory.
    """

    type: int
    data: bytes
    order: str = "<"
    offset: int | None = None

    def numbers(self) -> np.ndarray:
        kind = "f" if self.type in (11, DOUBLE) else "u"
        return np.frombuffer(self.data, f"{self.order}{kind}{_TYPES[self.type][0]}")

    def bytes_in(self, order: str) -> bytes:
        numbers = np.frombuffer(self.data, f"{self.order}u{_TYPES[self.type][0]}")
        return numbers.astype(numbers.dtype.newbyteorder(order)).tobytes()  # type: ignore[arg-type]


Directory = dict[int, "Value | Directory"]


def read_directory(
    file: IO[bytes], start: int, order: str, wanted: Callable[[int, int], bool], big: bool = False
) -> Directory:
    """The tags for which ``wanted(tag, type)``, and those of EXIF and GPS, but for bad ones."""
    end = budget = file.seek(0, os.SEEK_END)
    counter = struct.Struct(order + ("Q" if big else "H"))
    entry = struct.Struct(order + ("HHQ8s" if big else "HHI4s"))

    def read(offset: int, length: int) -> bytes:
        nonlocal budget  # Values that overlap could fill the memory.
        if offset + length > end or length > budget:
            return b""
        budget -= length
        file.seek(offset)
        return file.read(length)

    def directory(offset: int, parent: int) -> Directory:
        found: Directory = {}
        count = counter.unpack(head)[0] if offset and (head := read(offset, counter.size)) else 0
        entries = read(offset + counter.size, count * entry.size)
        for tag, kind, count, field in entry.iter_unpack(entries):
            pointer = int.from_bytes(field, "little" if order == "<" else "big")
            if tag in _NESTED.get(parent, ()):
                start = struct.unpack_from(order + "I", field)[0] if kind in (4, 13) else pointer
                if nested := directory(start, tag):
                    found[tag] = nested
            elif (parent or wanted(tag, kind)) and kind in _TYPES:
                length = count * _TYPES[kind][0] * _TYPES[kind][1]
                inline = length <= len(field)
                if data := field[:length] if inline else read(pointer, length):
                    found[tag] = Value(kind, data, order, None if inline else pointer)
        return found

    return directory(start, 0)


def _append(file: IO[bytes], data: bytes) -> int:
    end = file.seek(0, os.SEEK_END)
    file.write(bytes(end % 2) + data)
    return end + end % 2


def append_directory(
    file: IO[bytes],
    tags: Directory,
    order: str,
    entries: Iterable[bytes] = (),
    in_place: Value | None = None,
) -> int:
    """Write at the file's end, which is then the link to a next directory. Returns the start.

    Args:
        entries: Further ones, whose values are in the file already.
        in_place: A value that is in the file already, at its offset.
    """
    table = {struct.unpack_from(order + "H", entry)[0]: entry for entry in entries}
    for tag, value in tags.items():
        if isinstance(value, dict):
            start = append_directory(file, value, order, in_place=in_place)
            value = Value(LONG, struct.pack("<I", start))
        field = data = value.bytes_in(order)
        if len(data) > 4:
            offset = value.offset if value is in_place else _append(file, data)
            field = struct.pack(order + "I", offset)
        count = len(data) // (_TYPES[value.type][0] * _TYPES[value.type][1])
        table[tag] = struct.pack(order + "HHI4s", tag, value.type, count, field)
    rows = b"".join(table[tag] for tag in sorted(table))
    return _append(file, struct.pack(order + "H", len(table)) + rows + bytes(4))


def add_to_pages(file: IO[bytes], pages: Iterable[Directory]) -> None:
    """Give more tags to each page of a little-endian TIFF."""
    link = 4
    for tags in pages:
        file.seek(link)
        file.seek(*struct.unpack("<I", file.read(4)))
        entries = [file.read(12) for _ in range(*struct.unpack("<H", file.read(2)))]
        following = file.read(4)
        if tags:
            start = append_directory(file, tags, "<", entries)
            end = file.tell()
            file.seek(link)
            file.write(struct.pack("<I", start))
            file.seek(end - 4)
            file.write(following)
        link = file.tell() - 4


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


class TiffEditor:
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
        entry = self._pack(f"HH{self.offset_code}H", _TAG.Orientation, SHORT, 1, orientation)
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

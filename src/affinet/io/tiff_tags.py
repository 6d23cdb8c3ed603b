"""TIFF's directories of tags, which are EXIF's too.

Values stay bytes. Pillow would guess their types anew, turn accents into question marks, and write
no EXIF into a compressed TIFF. tifftools would move maker notes, which breaks their offsets.
"""

import os
import struct
from collections.abc import Callable, Iterable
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

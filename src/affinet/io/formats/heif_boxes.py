"""The boxes of HEIC and AVIF (ISO/IEC 23008-12), and rotation by each image's ``irot`` property."""

import re
import struct
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from affinet.io.exif import with_exif_orientation
from affinet.io.orientation import check_page_count, mirrored, rotated, with_xmp_orientation

_ESSENTIAL = 0x8000  # In an association, above the property's index.
_IN_FILE, _IN_IDAT = 0, 1
_CAMERA = re.compile(rb"cm(in|ex)|uuid(\x22\xcc\x04\xc7|\x43\x63\xe9\x14)")
_SAMSUNG_VIDEO = re.compile(rb"MotionPhoto_Datampv2")  # The video's position in the file follows.


class _Box(NamedTuple):
    kind: bytes
    start: int
    body: int
    end: int


class _Field(NamedTuple):
    """An integer in the file, with its place, so that it can be overwritten."""

    value: int
    start: int
    size: int


class _Location(NamedTuple):
    method: int
    base: _Field
    extents: list[tuple[_Field, int]]


class _Cursor:
    """Reads big-endian integers, one after another."""

    def __init__(self, data: bytearray, position: int) -> None:
        self.data, self.position = data, position

    def field(self, size: int) -> _Field:
        start, self.position = self.position, self.position + size
        if self.position > len(self.data):
            raise ValueError("it is cut short")
        return _Field(int.from_bytes(self.data[start : self.position]), start, size)

    def read(self, size: int) -> int:
        return self.field(size).value

    def version_and_flags(self) -> tuple[int, int]:
        return self.read(1), self.read(3)


def _boxes(data: bytes | bytearray, start: int, end: int) -> Iterator[_Box]:
    """The boxes in a range. Trailing bytes that are no box are left out."""
    while start + 8 <= end:
        (size, kind), body = struct.unpack_from(">I4s", data, start), start + 8
        if size == 1:
            (size,), body = struct.unpack_from(">Q", data, body), body + 8
        if not body <= (stop := start + size if size else end) <= end:
            return
        yield _Box(kind, start, body, stop)
        start = stop


def top_level_boxes(data: bytes | bytearray) -> dict[bytes, _Box]:
    return {box.kind: box for box in _boxes(data, 0, len(data))}


def _box(kind: bytes, body: bytes) -> bytes:
    return struct.pack(">I4s", 8 + len(body), kind) + body


class Heif:
    """The items of a file and their properties.

    Attributes:
        properties: Whole boxes. Associations count them from 1, so the first is a placeholder.
        associations: For each item, the indices of its properties in the order that they apply.
        references: For each kind of reference and each item, the items that it refers to.
    """

    def __init__(self, data: bytearray) -> None:
        self.data, self.top = data, top_level_boxes(data)
        self.meta = self.top[b"meta"]
        self.parts = {box.kind: box for box in _boxes(data, self.meta.body + 4, self.meta.end)}
        cursor, version = self._open(self.parts[b"pitm"])
        self.primary = cursor.read(4 if version else 2)
        self.kinds: dict[int, bytes] = {}
        self.hidden: set[int] = set()
        self._read_items()
        self.references: dict[bytes, dict[int, list[int]]] = defaultdict(dict)
        if b"iref" in self.parts:
            self._read_references()
        self.locations = dict(self._read_locations())
        self.tables = list(_boxes(data, self.parts[b"iprp"].body, self.parts[b"iprp"].end))
        ipco = {box.kind: box for box in self.tables}[b"ipco"]
        self.places = list(_boxes(data, ipco.body, ipco.end))
        self.properties = [b"", *(bytes(data[box.start : box.end]) for box in self.places)]
        self.associations = dict(self._read_associations())

    def _open(self, box: _Box) -> tuple[_Cursor, int]:
        cursor = _Cursor(self.data, box.body)
        return cursor, cursor.version_and_flags()[0]

    def _read_items(self) -> None:
        cursor, version = self._open(iinf := self.parts[b"iinf"])
        cursor.read(4 if version else 2)
        for box in _boxes(self.data, cursor.position, iinf.end):
            version, flags = (entry := _Cursor(self.data, box.body)).version_and_flags()
            item, _protection = entry.read(4 if version > 2 else 2), entry.read(2)
            self.kinds[item] = entry.read(4).to_bytes(4)
            if flags & 1:
                self.hidden.add(item)

    def _read_references(self) -> None:
        cursor, version = self._open(iref := self.parts[b"iref"])
        size = 4 if version else 2
        for box in _boxes(self.data, cursor.position, iref.end):
            entry = _Cursor(self.data, box.body)
            targets = self.references[box.kind].setdefault(entry.read(size), [])
            targets += [entry.read(size) for _ in range(entry.read(2))]

    def _read_locations(self) -> Iterator[tuple[int, _Location]]:
        cursor, version = self._open(self.parts[b"iloc"])
        offset_size, length_size = divmod(cursor.read(1), 16)
        base_size, index_size = divmod(cursor.read(1), 16)
        for _ in range(cursor.read(id_size := 4 if version > 1 else 2)):
            item, method = cursor.read(id_size), cursor.read(2) & 15 if version else _IN_FILE
            external, base, extents = cursor.read(2), cursor.field(base_size), []
            for _ in range(cursor.read(2)):
                cursor.read(index_size if version else 0)
                extents.append((cursor.field(offset_size), cursor.read(length_size)))
            if not external and method in (_IN_FILE, _IN_IDAT):
                yield item, _Location(method, base, extents)

    def _read_associations(self) -> Iterator[tuple[int, list[int]]]:
        for box in self.tables:
            if box.kind == b"ipma":
                version, flags = (cursor := _Cursor(self.data, box.body)).version_and_flags()
                for _ in range(cursor.read(4)):
                    item, count = cursor.read(4 if version else 2), cursor.read(1)
                    links = [cursor.read(1 + flags % 2) for _ in range(count)]
                    yield item, links if flags % 2 else [x & 0x7F | x >> 7 << 15 for x in links]

    def properties_of(self, item: int) -> list[bytes]:
        return [self.properties[link & ~_ESSENTIAL] for link in self.associations.get(item, [])]

    def kinds_of_properties(self, item: int) -> list[bytes]:
        return [box[4:8] for box in self.properties_of(item)]

    def orientation_of(self, item: int) -> int:
        """EXIF's value for the item's rotation and mirroring."""
        orientation = 1
        for box in self.properties_of(item):
            if box[4:8] == b"irot":
                orientation = rotated(orientation, -box[-1])
            elif box[4:8] == b"imir":  # Axis 0 exchanges top and bottom, and 1 left and right.
                orientation = rotated(mirrored(orientation), 0 if box[-1] & 1 else 2)
        return orientation

    def _spans(self, item: int) -> list[slice]:
        if (location := self.locations.get(item)) is None:
            return []
        origin = self.parts[b"idat"].body if location.method == _IN_IDAT else 0
        starts = [(origin + location.base.value + x.value, size) for x, size in location.extents]
        return [slice(start, start + size) for start, size in starts]

    def content(self, item: int) -> bytes:
        return b"".join(self.data[span] for span in self._spans(item))

    def overwrite(self, item: int, content: bytes) -> None:
        """Replace an item's content by as many other bytes."""
        for span in self._spans(item):
            size = len(self.data[span])
            self.data[span], content = content[:size], content[size:]

    def set_properties(self, changes: dict[tuple[int, int], bytes]) -> None:
        """Give items new properties, keyed by the item and the place in its list, and save them.

        A property is overwritten where all items that share it agree, so that nothing moves.
        """
        wanted: dict[int, set[bytes]] = defaultdict(set)
        for item, links in self.associations.items():
            for place, index in enumerate(link & ~_ESSENTIAL for link in links):
                wanted[index].add(changes.get((item, place), self.properties[index]))
        for index, box in enumerate(self.places, 1):
            if len(wanted[index]) == 1:
                self.data[box.start : box.end] = self.properties[index] = wanted[index].pop()
        for (item, place), new in changes.items():
            if self.properties_of(item)[place] != new:
                if new not in self.properties:
                    self.properties.append(new)
                links = self.associations[item]
                links[place] = links[place] & _ESSENTIAL | self.properties.index(new)
        if self.associations != dict(self._read_associations()):
            self._replace_tables()

    def _replace_tables(self) -> None:
        long_ids, wide = max(self.associations) > 0xFFFF, len(self.properties) > 0x80
        ipma = struct.pack(">B2xBI", long_ids, wide, len(self.associations))
        for item, links in sorted(self.associations.items()):
            ipma += item.to_bytes(4 if long_ids else 2) + bytes([len(links)])
            ipma += b"".join(x.to_bytes(2) if wide else bytes([x >> 8 | x & 0x7F]) for x in links)
        others = [box for box in self.tables if box.kind not in (b"ipco", b"ipma")]
        tables = _box(b"ipco", b"".join(self.properties)) + _box(b"ipma", ipma)
        new = _box(b"iprp", tables + b"".join(self.data[box.start : box.end] for box in others))
        old = self.parts[b"iprp"]
        growth = len(new) - (old.end - old.start)
        for field in self._fields_that_span(old.end):
            if (value := field.value + growth) >= 256**field.size:
                raise ValueError("its table of offsets has no room for a rotation")
            self.data[field.start : field.start + field.size] = value.to_bytes(field.size)
        self.data[old.start : old.end] = new

    def _fields_that_span(self, position: int) -> Iterator[_Field]:
        """The sizes and offsets that change when bytes are inserted into the property tables."""
        size = (header := _Cursor(self.data, self.meta.start)).field(4)
        if size.value == 1:
            header.read(4)
            yield header.field(8)
        elif size.value:
            yield size
        for method, base, extents in self.locations.values():
            if method == _IN_FILE and base.value >= position:
                yield base
            elif method == _IN_FILE:
                yield from (start for start, _ in extents if base.value + start.value >= position)
        if trailer := self.top.get(b"sefd") or self.top.get(b"mpvd"):
            for match in _SAMSUNG_VIDEO.finditer(self.data, trailer.body):
                if (video := _Cursor(self.data, match.end()).field(4)).value >= position:
                    yield video


def _parents(heif: Heif) -> dict[int, int]:
    """The image that each thumbnail, auxiliary image and part of an HDR image belongs to."""
    parents = {
        item: targets[0]
        for kind in (b"thmb", b"auxl")
        for item, targets in heif.references[kind].items()
    }
    for item, inputs in heif.references[b"dimg"].items():
        if heif.kinds[item] == b"tmap":  # Its inputs are the base image and the gain map.
            parents |= dict.fromkeys([item, *inputs[1:]], inputs[0])
    return parents


def _turns_by_item(heif: Heif, quarter_turns: Sequence[int]) -> dict[int, int]:
    """The rotation of each image but the tiles, which rotate as part of their grid."""
    parents = _parents(heif)
    tiles = {
        tile
        for item, inputs in heif.references[b"dimg"].items()
        for tile in inputs
        if heif.kinds[item] != b"tmap"
    }
    images = [item for item in sorted(heif.kinds) if b"ispe" in heif.kinds_of_properties(item)]
    pages = [heif.primary]
    if len(quarter_turns) > 1:
        pages += [
            item
            for item in images
            if item not in {heif.primary, *heif.hidden, *parents}
            # A spatial photo's other views, each with its camera, are not read as pages.
            and not any(_CAMERA.match(box, 4) for box in heif.properties_of(item))
        ]
    check_page_count(len(pages), quarter_turns)
    turns = dict(zip(pages, quarter_turns, strict=True))
    if any(turns[item] for item in tiles.intersection(pages[1:])):
        raise ValueError("one of its images is also a part of another")
    for item in set(images) - tiles - set(pages):
        page = item
        for _ in parents:  # A thumbnail may have an alpha plane, and a damaged file a cycle.
            page = parents.get(page, page)
        turns[item] = turns[page if page in pages else heif.primary]
    return {item: count for item, count in turns.items() if count}


def _rotation(heif: Heif, item: int, turns: int) -> tuple[int, bytes]:
    """The place of the item's ``irot`` in its list, which is made if need be, and its new value."""
    if b"irot" not in (kinds := heif.kinds_of_properties(item)):
        # Readers require the order of cropping, rotation and mirroring.
        place = kinds.index(b"imir") if b"imir" in kinds else len(kinds)
        heif.associations[item].insert(place, _ESSENTIAL)
        kinds.insert(place, b"irot")
    place = kinds.index(b"irot")
    old = heif.properties_of(item)[place] or _box(b"irot", b"\0")
    # The angle is counter-clockwise, and a mirror that comes after it reverses its effect.
    step = turns if kinds[place:].count(b"imir") % 2 else -turns
    return place, old[:-1] + bytes([(old[-1] + step) % 4])


def _update_metadata(heif: Heif, turns: dict[int, int]) -> None:
    parents = _parents(heif)
    for item, kind in heif.kinds.items():
        described = heif.references[b"cdsc"].get(item, [heif.primary])
        images = [image for image in described if image not in parents] or described
        image = heif.primary if heif.primary in images else images[0]
        if image not in turns or kind not in (b"Exif", b"mime"):
            continue
        content, orientation = heif.content(item), rotated(heif.orientation_of(image), turns[image])
        if kind == b"Exif":
            start = 4 + int.from_bytes(content[:4])
            start += 6 * content.startswith(b"Exif\0\0", start)
            content = content[:start] + with_exif_orientation(content[start:], orientation)
        else:
            content = with_xmp_orientation(content, orientation)
        heif.overwrite(item, content)


def rotate(data: bytearray, quarter_turns: Sequence[int], *, resize_hdr: bool) -> None:
    """Add clockwise quarter turns to each page. EXIF and XMP only repeat them, so get no new tag.

    Args:
        resize_hdr: Swap the stated sides of an HDR image that is derived from a rotated one.
    """
    if b"moov" in top_level_boxes(data):
        raise ValueError("it is an image sequence")
    heif = Heif(data)
    turns, changes = _turns_by_item(heif, quarter_turns), {}
    _update_metadata(heif, turns)
    for item, count in sorted(turns.items()):
        if heif.kinds[item] != b"tmap":
            place, box = _rotation(heif, item, count)
            changes[item, place] = box
        elif resize_hdr and count % 2:
            place = heif.kinds_of_properties(item).index(b"ispe")
            size = heif.properties_of(item)[place]
            changes[item, place] = size[:-8] + size[-4:] + size[-8:-4]
    heif.set_properties(changes)

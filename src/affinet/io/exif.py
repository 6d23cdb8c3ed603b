"""Reading EXIF, changing its orientation in place, and writing it anew for rewritten pixels."""

import io
import math
import re
import struct
from collections.abc import Iterable, Mapping
from dataclasses import replace
from fractions import Fraction
from typing import IO, Any

from PIL import ExifTags, Image, TiffTags

from affinet.io import georeference
from affinet.io.metadata import Dropped, Metadata
from affinet.io.orientation import Placement
from affinet.io.tiff_tags import (
    ASCII,
    LONG,
    RATIONAL,
    SHORT,
    Directory,
    TiffEditor,
    Value,
    append_directory,
    read_directory,
)

_TAG, _EXIF = ExifTags.Base, ExifTags.IFD.Exif
EXIF_MARK = b"Exif\0\0"
_EMPTY = b"MM\0*\0\0\0\0"
_UNITS_PER_INCH = {2: 1, 3: 2.54, 4: 25.4, 5: 25_400}
RESOLUTION = _TAG.XResolution, _TAG.YResolution, _TAG.ResolutionUnit
# The main directory's tags that stay true of a rewritten page, beside all text.
_DESCRIPTIVE = {
    *(_TAG.Orientation, *RESOLUTION, _TAG.PageNumber, _TAG.Rating, _TAG.RatingPercent),
    *(_TAG.WhitePoint, _TAG.PrimaryChromaticities, _TAG.TransferFunction, _TAG.PrintImageMatching),
    *(*range(_TAG.XPTitle, _TAG.XPSubject + 1), _TAG.XMLPacket, _TAG.IPTCNAA, _TAG.ImageResources),
    # Some programs put EXIF's tags here.
    *(_TAG.ExposureTime, _TAG.FNumber, _TAG.ExposureProgram, _TAG.ISOSpeedRatings),
    *range(_TAG.ExifVersion, _TAG.FocalLength + 1),
    *range(_TAG.UserComment, _TAG.SubsecTimeDigitized + 1),
    *(_TAG.ColorSpace, _TAG.ImageNumber, *range(_TAG.CustomRendered, _TAG.Gamma + 1)),
    *georeference.TAGS,
}
# These say how the pixels are stored, so that the writer replaces them and nothing is lost.
_STORAGE = {
    *range(_TAG.NewSubfileType, _TAG.PageName),
    *range(_TAG.FreeOffsets, _TAG.SubIFDs),
    *range(_TAG.InkSet, _TAG.ClipPath),
    *(_TAG.Indexed, _TAG.JPEGTables, *range(_TAG.JPEGProc, _TAG.ReferenceBlackWhite + 1)),
    *(_TAG.InterColorProfile, *range(32995, 32999), 0xEA1C),  # SGI's layout, and padding.
}
_TAG_NAMES = {
    _TAG.SubIFDs: Dropped.FURTHER_IMAGE,
    32932: "annotations",
    37724: "Photoshop layers",
    50844: Dropped.GEOREFERENCE,
    52545: Dropped.CREDENTIALS,
}
_SUBJECT_AREAS = 0x9214, 0xA214
_LATEST_MAKER_NOTE = 1 << 16  # Bytes of padding that it may take to keep one in its place.
# These count their offsets from their own start, so that they can be moved.
_MOVABLE_MAKER_NOTES = (
    *(b"Apple iOS", b"Nikon\0\2", b"FUJIFILM", b"OLYMPUS\0", b"OM SYSTEM", b"PENTAX \0"),
)
# Minolta and Sony overwrite the first byte of a preview.
_JPEG_START = re.compile(rb"\xd8\xff[\xc0\xc4\xdb\xe0-\xef\xfe]")
_JPEG_MARKER = re.compile(rb"\xff[^\x00\x01\xd0-\xd8\xff]")


def exif_of(source: Image.Image | bytes | None) -> dict[int, Any]:
    """The orientation and resolution tags. Damaged EXIF is no reason to refuse the pixels."""
    try:
        if isinstance(source, Image.Image):
            exif = source.getexif()
        else:
            exif = Image.Exif()
            exif.load(source or b"")
        return {tag: exif[tag] for tag in (_TAG.Orientation, *RESOLUTION) if tag in exif}
    except Exception:
        return {}


def as_dpi(across: Any, down: Any, units_per_inch: float = 1) -> tuple[float, float] | None:
    """None for what programs write when they know no resolution: 0, 1 or nonsense."""
    try:
        dpi = float(across) * units_per_inch, float(down) * units_per_inch
    except (TypeError, ValueError):
        return None
    return dpi if all(1 < dots < math.inf for dots in dpi) else None


def dpi_in(tags: Mapping[int, Any]) -> tuple[float, float] | None:
    across, unit = tags.get(_TAG.XResolution), tags.get(_TAG.ResolutionUnit, 2)
    return as_dpi(across, tags.get(_TAG.YResolution, across), _UNITS_PER_INCH.get(unit, 0))


def read_tags(
    file: IO[bytes], start: int, order: str, big: bool = False
) -> tuple[Directory, list[str]]:
    """A main directory's tags that can be carried over, and the names of those that cannot."""
    names = []

    def wanted(tag: int, kind: int) -> bool:
        if tag in _DESCRIPTIVE or (kind == ASCII and tag != _TAG.InkNames):
            return True
        if tag not in _STORAGE:
            known = TiffTags.TAGS_V2.get(tag)
            names.append(_TAG_NAMES.get(tag, f"TIFF tag {known.name if known else tag}"))
        return False

    return read_directory(file, start, order, wanted, big), names


def _decode(exif: bytes) -> tuple[Directory, list[str]]:
    """The same for a block of EXIF."""
    exif = exif.removeprefix(EXIF_MARK).removeprefix(EXIF_MARK)
    if len(exif) < 8 or not (order := {b"II": "<", b"MM": ">"}.get(exif[:2])):
        return {}, ["damaged EXIF"] if exif else []
    (start,) = struct.unpack_from(order + "I", exif, 4)
    tags, names = read_tags(io.BytesIO(exif), start, order)
    has_thumbnail = len(list(TiffEditor(bytearray(exif)).chain())) > 1
    return tags, names + [Dropped.PREVIEW] * has_thumbnail


def _as_bytes(value: object) -> bytes:
    return value.encode() if isinstance(value, str) else value if isinstance(value, bytes) else b""


def metadata_in_tags(tags: Directory, names: Iterable[str]) -> Metadata:
    """From what :func:`read_tags` returns."""
    tags = dict(tags)
    packet, iptc, resources = (
        getattr(tags.pop(tag, None), "data", b"")
        for tag in (_TAG.XMLPacket, _TAG.IPTCNAA, _TAG.ImageResources)
    )
    return Metadata(tags, packet, iptc=iptc).with_resources(resources).dropping(names)


def metadata_in_info(info: Mapping[Any, Any]) -> Metadata:
    """From a dict like the ``info`` of Pillow's images."""
    block, packet, comment = (_as_bytes(info.get(key)) for key in ("exif", "xmp", "comment"))
    found = metadata_in_tags(*_decode(block))
    return replace(found, xmp=packet or found.xmp, comment=comment)


def is_exif(exif: bytes) -> bool:
    return len(exif) >= 8 and exif[:4] in (b"II*\0", b"MM\0*")


def with_exif_orientation(exif: bytes, orientation: int) -> bytes:
    """EXIF of the same length, in which the image's and its thumbnail's tags are overwritten."""
    if not is_exif(exif):
        return exif
    editor = TiffEditor(bytearray(exif))
    for link in editor.chain():
        editor.update_orientation(link, orientation)
    return bytes(editor.data)


def with_exif_orientation_added(exif: bytes, orientation: int, limit: int | None = None) -> bytes:
    """The same, but the image gets the tag if it lacks it. Empty bytes give new EXIF."""
    editor = TiffEditor(bytearray(with_exif_orientation(exif or _EMPTY, orientation)))
    editor.set_orientation(editor.first, orientation, limit)
    return bytes(editor.data)


def jpeg_end(content: bytes, start: int = 0) -> int | None:
    """Where the JPEG stream that begins at ``start`` ends, if it does."""
    while marker := _JPEG_MARKER.search(content, start):
        if marker[0] == b"\xff\xd9":
            return marker.end()
        start = marker.end() + int.from_bytes(content[marker.end() : marker.end() + 2])
    return None


def _without_previews(note: bytes) -> bytes:
    """The JPEG streams are overwritten with zeros, so that the offsets in the note stay right."""
    blanked, end = bytearray(note), 0
    while found := _JPEG_START.search(note, end):
        start, end = max(found.start() - 1, 0), found.end()
        stop = jpeg_end(note, found.start()) or len(note)
        # Any three bytes can occur by chance, but not with a table and a scan after them.
        if all(marker in note[start:stop] for marker in (b"\xff\xdb\x00", b"\xff\xda\x00")):
            blanked[start:stop], end = bytes(stop - start), stop
    return bytes(blanked)


def _maker_note(tags: Directory) -> Value | None:
    note = nested.get(_TAG.MakerNote) if isinstance(nested := tags.get(_EXIF), dict) else None
    return note if isinstance(note, Value) else None


def has_unmovable_maker_note(tags: Directory) -> bool:
    """Whether there is one that may point into itself by offsets from the start of the EXIF."""
    note = _maker_note(tags)
    return bool(note and note.offset and not note.data.startswith(_MOVABLE_MAKER_NOTES))


def updated(
    tags: Directory, placement: Placement, size: tuple[int, int]
) -> tuple[Directory, list[str]]:
    """The tags of the page at its present (height, width), and the names of what had to go."""
    tags, names = dict(tags), []
    if _TAG.Orientation in tags:
        tags[_TAG.Orientation] = Value(SHORT, struct.pack("<H", 1))
    if placement.moved and georeference.TAGS & tags.keys():
        if (composed := georeference.composed(tags, placement.in_pixels(size))) is None:
            composed = {tag: value for tag, value in tags.items() if tag not in georeference.TAGS}
            names.append(Dropped.GEOREFERENCE)
        tags = composed
    if isinstance(old := tags.get(_EXIF), dict):
        tags[_EXIF] = new = dict(old)
        if placement.moved:
            names += [Dropped.SUBJECT_AREA for tag in _SUBJECT_AREAS if new.pop(tag, None)]
        for tag, side in zip((_TAG.ExifImageHeight, _TAG.ExifImageWidth), size, strict=True):
            if tag in new:
                new[tag] = Value(LONG, struct.pack("<I", side))
        if (note := _maker_note(tags)) and (data := _without_previews(note.data)) != note.data:
            new[_TAG.MakerNote] = note._replace(data=data)
            names.append(Dropped.PREVIEW)
    return tags, names


def _ratio(number: float) -> Value:
    ratio = Fraction(min(number, 2**31)).limit_denominator(max(1, min(10_000, int(2**31 / number))))
    return Value(RATIONAL, struct.pack("<II", *ratio.as_integer_ratio()))


def _block(tags: Directory, order: str, head: bytes = b"", in_place: Value | None = None) -> bytes:
    file = io.BytesIO(bytes(8) + head)
    start = append_directory(file, tags, order, in_place=in_place)
    magic = b"II*\0" if order == "<" else b"MM\0*"
    return magic + struct.pack(order + "I", start) + file.getvalue()[8:]


def encode(tags: Directory, dpi: tuple[float, float] | None, needs_dpi: bool = False) -> bytes:
    """The tags as a block of EXIF, which is empty if there are none.

    Args:
        needs_dpi: Add the resolution even if the tags had none.
    """
    had_dpi = _TAG.XResolution in tags
    tags = {tag: value for tag, value in tags.items() if tag not in RESOLUTION}
    if dpi and (needs_dpi or had_dpi):
        inch = Value(SHORT, struct.pack("<H", 2))
        tags.update(zip(RESOLUTION, (*map(_ratio, dpi), inch), strict=True))
    if not tags:
        return b""
    # A maker note points into itself, so it keeps its byte order and its place.
    note = _maker_note(tags)
    if note is None or note.offset is None or not 8 <= note.offset <= _LATEST_MAKER_NOTE:
        return EXIF_MARK + _block(tags, note.order if note else "<")
    if len(before := _block(tags, note.order, in_place=note)) <= note.offset:
        return EXIF_MARK + before.ljust(note.offset, b"\0") + note.data
    return EXIF_MARK + _block(tags, note.order, bytes(note.offset - 8) + note.data, note)

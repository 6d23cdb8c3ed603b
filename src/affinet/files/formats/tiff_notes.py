"""A TIFF page's description, artist, EXIF, XMP and the like."""

import json
from contextlib import suppress
from typing import IO, Any

from PIL import ExifTags

from affinet.files.directories import ASCII, UNDEFINED, Directory, Value, read_directory
from affinet.files.notes import Notes, is_descriptive
from affinet.files.picture import Picture

_DESCRIPTION = ExifTags.Base.ImageDescription
_XMP, _IPTC = ExifTags.Base.XMLPacket, ExifTags.Base.IPTCNAA
_BYTE = 1


def _is_wanted(tag: int, kind: int) -> bool:
    return tag in (_XMP, _IPTC) or is_descriptive(tag, kind)


def notes_of(page: Any, file: IO[bytes]) -> Notes:
    """Of one of tifffile's pages."""
    tiff = page.parent
    tags = read_directory(file, page.offset, tiff.byteorder, _is_wanted, tiff.is_bigtiff)
    # Some descriptions give the pixels' layout, and readers would trust the old one.
    if page.is_shaped or page.is_imagej or page.is_ome:
        tags.pop(_DESCRIPTION, None)
        with suppress(ValueError):
            if rest := {k: v for k, v in json.loads(page.description).items() if k != "shape"}:
                tags[_DESCRIPTION] = Value(ASCII, json.dumps(rest).encode() + b"\0")
    xmp, iptc = (getattr(tags.pop(tag, None), "data", b"") for tag in (_XMP, _IPTC))
    return Notes(tags, xmp, iptc)


def tags_of(page: Picture) -> Directory:
    notes, tags = page.notes, page.notes.tags_for(page.size)
    if notes.comment:
        tags.setdefault(_DESCRIPTION, Value(ASCII, notes.comment.rstrip(b"\0") + b"\0"))
    if notes.xmp:
        tags[_XMP] = Value(_BYTE, notes.xmp_for(page.size))
    if notes.iptc:
        tags[_IPTC] = Value(UNDEFINED, notes.iptc)
    return tags

"""What a file says about a page beside its pixels, and what of it is still true after a warp."""

import io
import re
import struct
from collections.abc import Mapping
from dataclasses import dataclass, field
from fractions import Fraction
from typing import IO, Any

from PIL import ExifTags

from affinet.files.directories import (
    ASCII,
    LONG,
    RATIONAL,
    SHORT,
    Directory,
    Value,
    append_directory,
    read_directory,
)

_TAG, _EXIF = ExifTags.Base, ExifTags.IFD.Exif
EXIF_MARK = b"Exif\0\0"
_RESOLUTION = _TAG.XResolution, _TAG.YResolution, _TAG.ResolutionUnit
# Beside all text. The main directory's other tags say how the pixels are stored.
_DESCRIPTIVE = {
    *(_TAG.Orientation, *_RESOLUTION, _TAG.PageNumber, _TAG.Rating, _TAG.RatingPercent),
    *(_TAG.WhitePoint, _TAG.PrimaryChromaticities, *range(_TAG.XPTitle, _TAG.XPSubject + 1)),
    *(_TAG.UserComment, _TAG.ColorSpace, _TAG.ImageNumber),  # Some programs put EXIF's here.
}
_TEXT_ABOUT_STORAGE = {_TAG.InkNames, 34737}  # The latter is GeoTIFF's.
_PLACES = 0x9214, 0xA214  # Of the subject, in pixels.
_LATEST_MAKER_NOTE = 1 << 12  # Bytes of padding that it may take to keep one in its place.
_STALE_XMP = (
    rb"(?:xmp|xap):(?:Thumbnails|PageInfo)|tiff:(?:[XY]Resolution|ResolutionUnit)"
    # These point to further images in the file, which are not written.
    rb"|xmpNote:HasExtendedXMP|G?Container:Directory|hdrgm:\w+|GCamera:(?:MotionPhoto|MicroVideo)\w*"
)


def is_descriptive(tag: int, kind: int) -> bool:
    return tag in _DESCRIPTIVE or (kind == ASCII and tag not in _TEXT_ABOUT_STORAGE)


def _exif_tags(exif: bytes) -> Directory:
    exif = exif.removeprefix(EXIF_MARK).removeprefix(EXIF_MARK)
    if len(exif) < 8 or not (order := {b"II": "<", b"MM": ">"}.get(exif[:2])):
        return {}
    (start,) = struct.unpack_from(order + "I", exif, 4)
    return read_directory(io.BytesIO(exif), start, order, is_descriptive)


def _ratio(number: float) -> Value:
    ratio = Fraction(min(number, 2**31)).limit_denominator(max(1, min(10_000, int(2**31 / number))))
    return Value(RATIONAL, struct.pack("<II", *ratio.as_integer_ratio()))


def _maker_note(tags: Directory) -> Value | None:
    note = nested.get(_TAG.MakerNote) if isinstance(nested := tags.get(_EXIF), dict) else None
    return note if isinstance(note, Value) else None


def _begin_exif(file: IO[bytes], note: Value | None) -> Value | None:
    """A camera's own notes point into themselves, so they keep their byte order and their place."""
    file.write(b"MM\0*\0\0\0\0" if note and note.order == ">" else b"II*\0\0\0\0\0")
    if note is None or note.offset is None or not 8 <= note.offset <= _LATEST_MAKER_NOTE:
        return None
    file.write(bytes(note.offset - 8) + note.data)
    return note


def _as_bytes(value: object) -> bytes:
    return value.encode() if isinstance(value, str) else value if isinstance(value, bytes) else b""


@dataclass(frozen=True)
class Notes:
    """A page's metadata as it was read, in a form that any format can take.

    Attributes:
        tags: EXIF's, or the descriptive ones of a TIFF.
        text: A PNG's, by keyword.
        comment: A JPEG's or a GIF's.
    """

    tags: Directory = field(default_factory=dict)
    xmp: bytes = b""
    iptc: bytes = b""
    text: Mapping[str, str] = field(default_factory=dict)
    comment: bytes = b""

    @classmethod
    def from_info(cls, info: Mapping[Any, Any]) -> "Notes":
        """From a dict like the ``info`` of Pillow's images."""
        exif, xmp, comment = (_as_bytes(info.get(key)) for key in ("exif", "xmp", "comment"))
        return cls(_exif_tags(exif), xmp, comment=comment)

    def tags_for(self, size: tuple[int, int]) -> Directory:
        """The tags of the page once it is upright and of this (height, width), less its DPI."""
        tags = {tag: value for tag, value in self.tags.items() if tag not in _RESOLUTION}
        if _TAG.Orientation in tags:
            tags[_TAG.Orientation] = Value(SHORT, struct.pack("<H", 1))
        if isinstance(old := tags.get(_EXIF), dict):
            tags[_EXIF] = new = {tag: value for tag, value in old.items() if tag not in _PLACES}
            for tag, side in zip((_TAG.ExifImageHeight, _TAG.ExifImageWidth), size, strict=True):
                if tag in new:
                    new[tag] = Value(LONG, struct.pack("<I", side))
        return tags

    def exif_for(
        self, size: tuple[int, int], dpi: tuple[float, float] | None, *, needs_dpi: bool = False
    ) -> bytes:
        """Those tags as EXIF, without a thumbnail; empty if there are none.

        Args:
            needs_dpi: Add the resolution even if the tags had none.
        """
        tags = self.tags_for(size)
        if dpi and (needs_dpi or _TAG.XResolution in self.tags):
            inch = Value(SHORT, struct.pack("<H", 2))
            tags.update(zip(_RESOLUTION, (*map(_ratio, dpi), inch), strict=True))
        if not tags:
            return b""
        file, note = io.BytesIO(), _maker_note(tags)
        order = note.order if note else "<"
        start = append_directory(file, tags, order, in_place=_begin_exif(file, note))
        file.seek(4)
        file.write(struct.pack(order + "I", start))
        return EXIF_MARK + file.getvalue()

    def xmp_for(self, size: tuple[int, int]) -> bytes:
        """The packet, brought up to date likewise. The rest of its text is not touched."""
        attribute = rb"""\s(?:%s)\s*=\s*(?:"[^"]*"|'[^']*')""" % _STALE_XMP
        element = rb"<(%s)(?:\s[^<>]*?)?(?:/>|(?<!/)>.*?</\1\s*>)" % _STALE_XMP
        xmp = re.sub(attribute + b"|" + element, b"", self.xmp, flags=re.DOTALL)
        for names, number in (
            (rb"tiff:Orientation", 1),
            (rb"tiff:ImageLength|exif:PixelYDimension", size[0]),
            (rb"tiff:ImageWidth|exif:PixelXDimension", size[1]),
        ):
            xmp = re.sub(rb"""((?:%s)\s*(?:=\s*["']|>)\s*)\d+""" % names, rb"\g<1>%d" % number, xmp)
        return xmp

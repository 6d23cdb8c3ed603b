"""What a file says about a page beside its pixels, and what of it is still true after a warp."""

import re
import struct
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from PIL import ExifTags

from affinet.io import dropped, exif, xmp
from affinet.io.colour import CodePoints
from affinet.io.placement import Placement
from affinet.io.tiff_tags import Directory

_TAG = ExifTags.Base
# Photoshop's image resources, by number.
_IPTC, _THUMBNAILS, _PATHS = 0x0404, (0x0409, 0x040C), range(0x07D0, 0x0BB8)
_COPIES = {0x03ED, 0x040F, 0x0422, 0x0424, 0x0425}  # Resolution, ICC, EXIF, XMP and a checksum.
_RESOURCE = re.compile(rb"8BIM(..)(.)", re.DOTALL)
_IPTC_PREVIEW = (b"\2\xc8", b"\2\xc9", b"\2\xca")  # Datasets 2:200 to 2:202.


def _as_bytes(value: object) -> bytes:
    return value.encode() if isinstance(value, str) else value if isinstance(value, bytes) else b""


def _resources(block: bytes) -> dict[int, bytes]:
    found, start = {}, 0
    while head := _RESOURCE.match(block, start):
        start = head.end() + (head[2][0] | 1)  # The name is padded to an even length.
        length = int.from_bytes(block[start : start + 4])
        found[int.from_bytes(head[1])] = block[start + 4 : start + 4 + length]
        start += 4 + length + length % 2
    return found


def _without_preview(iptc: bytes) -> bytes:
    kept, start = b"", 0
    while iptc[start : start + 1] == b"\x1c":
        length, data = int.from_bytes(iptc[start + 3 : start + 5]), start + 5
        if length & 0x8000:  # The length is in so many further bytes.
            data += length & 0x7FFF
            length = int.from_bytes(iptc[start + 5 : data])
        if iptc[start + 1 : start + 3] not in _IPTC_PREVIEW:
            kept += iptc[start : data + length]
        start = data + length
    return kept + iptc[start:]


@dataclass(frozen=True)
class Metadata:
    """A page's metadata, in a form that any format can take.

    It stays as it was read while the page is warped. :meth:`updated` then makes it true again.

    Attributes:
        tags: EXIF's, or the descriptive ones of a TIFF.
        extended_xmp: The part of a JPEG's XMP that did not fit in its segment.
        text: A PNG's, by keyword.
        comment: A JPEG's or a GIF's.
        code_points: The colour space, if the file gives it so.
        light_levels: An HDR picture's mastering display and content light levels, as the PNG
            chunks ``mDCV`` and ``cLLI``.
        dropped: The names of what the file holds that no rewrite carries over.
    """

    tags: Directory = field(default_factory=dict)
    xmp: bytes = b""
    extended_xmp: bytes = b""
    iptc: bytes = b""
    text: Mapping[str, str] = field(default_factory=dict)
    comment: bytes = b""
    code_points: CodePoints | None = None
    light_levels: Mapping[bytes, bytes] = field(default_factory=dict)
    placement: Placement = field(default_factory=Placement)
    dropped: tuple[str, ...] = ()

    @classmethod
    def from_tags(cls, tags: Directory, names: Iterable[str]) -> "Metadata":
        """From what ``exif.read_tags`` returns."""
        tags = dict(tags)
        packet, iptc, resources = (
            getattr(tags.pop(tag, None), "data", b"")
            for tag in (_TAG.XMLPacket, _TAG.IPTCNAA, _TAG.ImageResources)
        )
        return cls(tags, packet, iptc=iptc).with_resources(resources).dropping(names)

    @classmethod
    def from_info(cls, info: Mapping[Any, Any]) -> "Metadata":
        """From a dict like the ``info`` of Pillow's images."""
        block, packet, comment = (_as_bytes(info.get(key)) for key in ("exif", "xmp", "comment"))
        found = cls.from_tags(*exif.decode(block))
        return replace(found, xmp=packet or found.xmp, comment=comment)

    def dropping(self, names: Iterable[str]) -> "Metadata":
        return replace(self, dropped=tuple(dict.fromkeys([*self.dropped, *names])))

    def with_resources(self, block: bytes) -> "Metadata":
        """With the IPTC in a block of Photoshop's image resources. The others are dropped."""
        resources = _resources(block)
        found = replace(self, iptc=resources.pop(_IPTC, b"") or self.iptc)
        names = dict.fromkeys(_THUMBNAILS, dropped.PREVIEW)
        return found.dropping(
            names.get(number, "Photoshop paths" if number in _PATHS else "Photoshop settings")
            for number in resources
            if number not in _COPIES
        )

    @property
    def resources(self) -> bytes:
        """The IPTC as a block of Photoshop's image resources."""
        head = struct.pack(">4sHHI", b"8BIM", _IPTC, 0, len(self.iptc))
        return head + self.iptc + bytes(len(self.iptc) % 2)

    def updated(self, size: tuple[int, int]) -> "Metadata":
        """True of the page at its present (height, width), and with no picture of the old one."""
        tags, from_tags = exif.updated(self.tags, self.placement, size)
        packet, from_xmp = xmp.updated(self.xmp, self.extended_xmp, self.placement, size)
        iptc = _without_preview(self.iptc)
        text = {key: value for key, value in self.text.items() if not xmp.BASE64_IMAGE.match(value)}
        had_preview = iptc != self.iptc or len(text) != len(self.text)
        new = replace(self, tags=tags, xmp=packet, extended_xmp=b"", iptc=iptc, text=text)
        return new.dropping([*from_tags, *from_xmp, *[dropped.PREVIEW] * had_preview])

"""What a file says about a page beside its pixels, and the names of what a rewrite drops."""

import re
import struct
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace

import imagecodecs
import numpy as np

from affinet.io.orientation import Placement
from affinet.io.tiff_tags import Directory

_BT709, _UNSPECIFIED, _SRGB = 1, 2, 13
_D65, _C = (0.3127, 0.329), (0.31, 0.316)
# The (x, y) of white, red, green and blue, by their code in ITU-T H.273.
_PRIMARIES = {
    1: (*_D65, 0.64, 0.33, 0.3, 0.6, 0.15, 0.06),
    4: (*_C, 0.67, 0.33, 0.21, 0.71, 0.14, 0.08),
    5: (*_D65, 0.64, 0.33, 0.29, 0.6, 0.15, 0.06),
    6: (*_D65, 0.63, 0.34, 0.31, 0.595, 0.155, 0.07),
    7: (*_D65, 0.63, 0.34, 0.31, 0.595, 0.155, 0.07),
    8: (*_C, 0.681, 0.319, 0.243, 0.692, 0.145, 0.049),
    9: (*_D65, 0.708, 0.292, 0.17, 0.797, 0.131, 0.046),
    11: (0.314, 0.351, 0.68, 0.32, 0.265, 0.69, 0.15, 0.06),
    12: (*_D65, 0.68, 0.32, 0.265, 0.69, 0.15, 0.06),
    22: (*_D65, 0.63, 0.34, 0.295, 0.605, 0.155, 0.077),
}
# Transfer functions likewise: the exponent, the offset, and the end and slope of the linear part.
_CURVES = dict.fromkeys((1, 6, 14, 15), (1 / 0.45, 0.099, 0.081, 4.5)) | {
    4: (2.2, 0, 0, 1),
    5: (2.8, 0, 0, 1),
    7: (1 / 0.45, 0.1115, 0.0912, 4),
    8: (1, 0, 0, 1),
    _SRGB: (2.4, 0.055, 0.04045, 12.92),
}
_FIXED_DATE = struct.pack(">6H", 2000, 1, 1, 0, 0, 0)  # The same input must give the same bytes.
BASE64_IMAGE = re.compile(r"\s*(data:image/[\w+]+;base64,)?(/9j/|iVBORw0KGgo)")
# Photoshop's image resources, by number.
_IPTC, _THUMBNAILS, _PATHS = 0x0404, (0x0409, 0x040C), range(0x07D0, 0x0BB8)
_COPIES = {0x03ED, 0x040F, 0x0422, 0x0424, 0x0425}  # Resolution, ICC, EXIF, XMP and a checksum.
_RESOURCE = re.compile(rb"8BIM(..)(.)", re.DOTALL)
_IPTC_PREVIEW = (b"\2\xc8", b"\2\xc9", b"\2\xca")  # Datasets 2:200 to 2:202.


@dataclass(frozen=True)
class CodePoints:
    """A colour space as HEIF's ``nclx`` box and PNG's ``cICP`` chunk give it, in H.273's codes."""

    primaries: int
    transfer: int
    full_range: bool = True

    @classmethod
    def unless_srgb(cls, primaries: int, transfer: int) -> "CodePoints | None":
        """None for sRGB, which is what viewers assume of a file that declares nothing."""
        primaries = _BT709 if primaries == _UNSPECIFIED else primaries
        transfer = _SRGB if transfer == _UNSPECIFIED else transfer
        return None if (primaries, transfer) == (_BT709, _SRGB) else cls(primaries, transfer)

    def icc_profile(self, grey: bool) -> bytes | None:
        """None if a profile cannot express it, as for the HDR transfer functions."""
        if not (self.full_range and self.primaries in _PRIMARIES and self.transfer in _CURVES):
            return None
        exponent, offset, knee, slope = _CURVES[self.transfer]
        coded = np.linspace(0, 1, 1024)
        linear = np.where(
            coded < knee, coded / slope, ((coded + offset) / (1 + offset)) ** exponent
        )
        white, *colours = np.c_[np.reshape(_PRIMARIES[self.primaries], (4, 2)), np.ones(4)].tolist()
        profile = imagecodecs.cms_profile(
            "gray" if grey else "rgb",
            whitepoint=white,
            primaries=None if grey else np.ravel(colours).tolist(),
            transferfunction=(linear * 65535).round().astype(np.uint16),
        )
        return profile[:24] + _FIXED_DATE + profile[36:]


class Dropped:
    """The names under which a result lists what a rewrite could not carry over."""

    PREVIEW = "embedded preview"
    GAIN_MAP = "HDR gain map"
    DEPTH_MAP = "depth map"
    VIDEO = "motion video"
    THERMAL = "thermal data"
    FURTHER_IMAGE = "further image"
    CREDENTIALS = "content credentials"
    TRAILER = "data after the image"
    REGION = "image region"
    SUBJECT_AREA = "subject area"
    COLOUR_SPACE = "colour space"
    HDR_LEVELS = "HDR light levels"
    DEPTH = "bits beyond 8 a sample"
    GEOREFERENCE = "georeference"
    NO_DATA = "no-data value"


_SIGNS = {
    Dropped.GAIN_MAP: rb"hdr-gain-map|hdrgainmap|HDRGainMap|urn:iso:std:iso:ts:21496",
    Dropped.DEPTH_MAP: rb"[dD]epth_?[mM]ap|depthData|hevc:2015:auxid:2|auxiliary:depth",
    Dropped.VIDEO: rb"ftyp(?:mp4|iso|qt  )",
    "segmentation mask": rb":aux:\w*matte",
}


def recognised_in(content: bytes) -> list[str]:
    """The names of what a part of a file holds, as far as its bytes show."""
    return [name for name, sign in _SIGNS.items() if re.search(sign, content)]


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

    It stays as it was read while the page is warped. It is brought up to date on saving.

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

    def dropping(self, names: Iterable[str]) -> "Metadata":
        return replace(self, dropped=tuple(dict.fromkeys([*self.dropped, *names])))

    def with_resources(self, block: bytes) -> "Metadata":
        """With the IPTC in a block of Photoshop's image resources. The others are dropped."""
        resources = _resources(block)
        found = replace(self, iptc=resources.pop(_IPTC, b"") or self.iptc)
        names = dict.fromkeys(_THUMBNAILS, Dropped.PREVIEW)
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

    def without_previews(self) -> "Metadata":
        """With no picture of the old page in its IPTC or its text."""
        iptc = _without_preview(self.iptc)
        text = {key: value for key, value in self.text.items() if not BASE64_IMAGE.match(value)}
        had_preview = iptc != self.iptc or len(text) != len(self.text)
        return replace(self, iptc=iptc, text=text).dropping([Dropped.PREVIEW] * had_preview)

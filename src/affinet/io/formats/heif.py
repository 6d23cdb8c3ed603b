"""What HEIC and AVIF share: their boxes, and the format that stands in for them."""

import struct
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

import numpy as np

from affinet.io import dropped
from affinet.io.colour import CodePoints
from affinet.io.formats.base import Outcome
from affinet.io.formats.jpeg import Jpeg
from affinet.io.metadata import Metadata

# EXIF's orientation for each count of anticlockwise quarter turns, alone or then mirrored.
_ORIENTATIONS = {b"": (1, 8, 3, 6), b"\0": (4, 5, 2, 7), b"\1": (2, 7, 4, 5)}


def stand_in(outcome: Outcome) -> str:
    """The format for a phone's photo: as for a JPEG, unless that cannot hold it."""
    page = outcome.sample
    if outcome.pages > 1:
        return "TIFF"
    is_hdr = page.metadata.code_points and not page.profile
    if page.has_alpha or page.samples.dtype != np.uint8 or is_hdr:
        return "PNG"
    return Jpeg().saved_as(outcome)


def _boxes(content: bytes, start: int = 0) -> Iterator[tuple[bytes, bytes]]:
    while start + 8 <= len(content):
        (length, kind), head = struct.unpack_from(">I4s", content, start), 8
        if length == 1:
            length, head = int.from_bytes(content[start + 8 : start + 16]), 16
        end = start + length if length >= head else len(content)
        yield kind, content[start + head : end]
        start = end


def _primary_properties(meta: dict[bytes, bytes]) -> Iterator[tuple[bytes, bytes]]:
    """Other items, such as a gain map, have their own colour spaces."""
    with suppress(KeyError, IndexError):  # A sequence may have no primary image.
        primary, parts = int.from_bytes(meta[b"pitm"][4:]), dict(_boxes(meta[b"iprp"]))
        properties, table = list(_boxes(parts[b"ipco"])), parts[b"ipma"]
        item_size, index_size, start = 4 if table[0] else 2, 1 + table[3] % 2, 8
        while start < len(table):
            item = int.from_bytes(table[start : start + item_size])
            first = start + item_size + 1
            start = first + table[first - 1] * index_size
            for at in range(first, start, index_size) if item == primary else ():
                if index := int.from_bytes(table[at : at + index_size]) % (1 << 8 * index_size - 1):
                    yield properties[index - 1]


def with_boxes(metadata: Metadata, content: bytes) -> Metadata:
    """With what the file's boxes say of its primary image, and the names of its other parts."""
    top = {kind: body for kind, body in _boxes(content) if kind != b"mdat"}
    meta = dict(_boxes(top.get(b"meta", b""), 4))
    names = dropped.recognised_in(meta.get(b"iprp", b""))
    for name, is_there in (
        (dropped.GAIN_MAP, b"tmap" in meta.get(b"iinf", b"")),
        (dropped.PREVIEW, b"thmb" in meta.get(b"iref", b"")),
        (dropped.REGION, b"rgan" in meta.get(b"iinf", b"")),
        (dropped.VIDEO, b"mpvd" in top or b"MotionPhoto_Data" in top.get(b"sefd", b"")),
        (dropped.CREDENTIALS, b"c2pa" in top.get(b"uuid", b"")),
        ("sound", b"soun" in top.get(b"moov", b"")),
    ):
        names += [name] * is_there
    found = {
        body[:4] if kind == b"colr" else kind: body for kind, body in _primary_properties(meta)
    }
    code_points, levels = metadata.code_points, {}
    # Beside a profile, the code points only say how to get from YCbCr to RGB.
    if len(nclx := found.get(b"nclx", b"")) >= 8 and not {b"prof", b"rICC"} & found.keys():
        code_points = CodePoints.unless_srgb(*struct.unpack_from(">HH", nclx, 4))
    if len(display := found.get(b"mdcv", b"")) == 24:  # PNG has red first, and HEIF green.
        levels[b"mDCV"] = display[8:12] + display[:8] + display[12:]
    if len(light := found.get(b"clli", b"")) == 4:
        levels[b"cLLI"] = struct.pack(">II", *(10_000 * n for n in struct.unpack(">HH", light)))
    mirror = bytes(byte % 2 for byte in found.get(b"imir", b"")[:1])
    orientation = _ORIENTATIONS[mirror][int.from_bytes(found.get(b"irot", b"")) % 4]
    placement = replace(metadata.placement, orientation=orientation)
    metadata = replace(metadata, code_points=code_points, light_levels=levels, placement=placement)
    return metadata.dropping(names)

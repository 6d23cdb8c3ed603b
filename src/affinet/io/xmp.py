"""Bringing an XMP packet up to date after a page's pixels were rewritten."""

import hashlib
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from lxml import etree

from affinet.io.metadata import BASE64_IMAGE, Dropped
from affinet.io.orientation import Placement

_RDF = "{http://www.w3.org/1999/02/22-rdf-syntax-ns#}"
_NOTE = "http://ns.adobe.com/xmp/note/"
# Properties are matched by namespace, since a file may choose any prefix.
_PREFIXES = {
    "http://ns.adobe.com/xap/1.0/": "xmp",
    "http://ns.adobe.com/tiff/1.0/": "tiff",
    "http://ns.adobe.com/exif/1.0/": "exif",
    "http://ns.adobe.com/camera-raw-settings/1.0/": "crs",
    "http://ns.adobe.com/hdr-gain-map/1.0/": "hdrgm",
    "http://ns.adobe.com/xap/1.0/sType/Dimensions#": "stDim",
    "http://ns.adobe.com/xmp/sType/Area#": "stArea",
    _NOTE: "xmpNote",
    "http://www.metadataworkinggroup.com/schemas/regions/": "mwg-rs",
    "http://ns.microsoft.com/photo/1.2/t/Region#": "MPReg",
    "http://iptc.org/std/Iptc4xmpExt/2008-02-29/": "Iptc4xmpExt",
    "http://ns.acdsee.com/regions/": "acdsee-rs",
    "http://darktable.sf.net/": "darktable",
    "http://ns.apple.com/HDRGainMap/1.0/": "HDRGainMap",
    "http://ns.google.com/photos/1.0/camera/": "GCamera",
    "http://ns.google.com/photos/1.0/container/": "Container",
    "http://ns.google.com/photos/1.0/depthmap/": "GDepth",
    "http://ns.google.com/photos/1.0/focus/": "GFocus",
    "http://ns.google.com/photos/1.0/image/": "GImage",
    "http://ns.google.com/photos/1.0/panorama/": "GPano",
    "http://ns.google.com/photos/dd/1.0/device/": "Device",
}
# Written anew, or pointers to parts of the file that its reader has named as dropped.
_BOOKKEEPING = (
    "tiff:([XY]Resolution|ResolutionUnit)|xmpNote:HasExtendedXMP|Container:.*"
    "|hdrgm:.*|HDRGainMap:.*|GCamera:(MotionPhoto|MicroVideo).*"
)
_OTHER_IMAGES = {
    "xmp:(Thumbnails|PageInfo)|GImage:.*": Dropped.PREVIEW,
    "GDepth:.*|GFocus:.*|Device:.*": Dropped.DEPTH_MAP,
}
_POSITIONS = {
    "exif:Subject(Area|Location)": Dropped.SUBJECT_AREA,
    "Iptc4xmpExt:ImageRegion|acdsee-rs:Regions": Dropped.REGION,
    "GPano:.*": "panorama projection",
    "darktable:(history.*|mask.*)": "darktable edits",
}
_CAMERA_RAW = {
    "crs:(Crop.*|HasCrop)": "Camera Raw crop",
    "crs:(.*BasedCorrections|Retouch.*|RedEye.*|Upright.*|Perspective.*)": "Camera Raw local edits",
}
_DEFAULTS = re.compile(r"(false|[-+]?0*\.?0*)", re.IGNORECASE)
_OUTLINE = np.linspace(0, 2 * np.pi, 360, endpoint=False)


class _Property(NamedTuple):
    """An element, or one of its attributes. RDF lets a simple value be either."""

    element: Any
    attribute: str | None = None

    @property
    def name(self) -> str:
        namespace, _, name = (self.attribute or self.element.tag).rpartition("}")
        if not namespace:  # A prefix that was never declared is part of the name.
            return name
        own = (prefix for prefix, uri in self.element.nsmap.items() if uri == namespace[1:])
        return f"{_PREFIXES.get(namespace[1:]) or next(own, '')}:{name}"

    @property
    def text(self) -> str:
        return (self.element.get(self.attribute) if self.attribute else self.element.text) or ""

    def set(self, text: str) -> None:
        if self.attribute:
            self.element.set(self.attribute, text)
        else:
            self.element.text = text

    def remove(self) -> None:
        if self.attribute:
            del self.element.attrib[self.attribute]
        elif (parent := self.element.getparent()) is not None:
            parent.remove(self.element)


def _properties(root: Any, pattern: str = ".*") -> list[_Property]:
    found = (
        _Property(element, attribute)
        for element in root.iter(etree.Element)
        for attribute in (None, *element.attrib)
    )
    return [item for item in found if re.fullmatch(pattern, item.name)]


def _parse(packet: bytes) -> tuple[Any, bool]:
    """As much of the packet as can be read, or None, and whether that is all of it."""
    parser = etree.XMLParser(recover=True, resolve_entities=False, huge_tree=True)
    # Programs pad packets with zeros, and UTF-16 needs its own.
    packet = packet if b"<\0" in packet[:8] else packet.replace(b"\0", b"").strip()
    try:
        root = etree.fromstring(packet, parser)
    except etree.XMLSyntaxError:
        return None, False
    if root is None:
        return None, False
    whole = not parser.error_log.filter_from_fatals()
    for element in root.iter(etree.Element):
        # lxml reads an attribute whose prefix was never declared, but cannot change it.
        valid = {k: v for k, v in element.attrib.items() if ":" not in k.rpartition("}")[2]}
        if len(valid) < len(element.attrib):
            element.attrib.clear()
            element.attrib.update(valid)
            whole = False
    return root, whole


def _serialised(root: Any) -> bytes:
    return etree.tostring(root.getroottree(), encoding="utf-8", xml_declaration=False)


def _moved_box(box: np.ndarray, matrix: np.ndarray) -> np.ndarray | None:
    """A box (centre x, centre y, width, height) after the warp, or None if it is out of view."""
    # The ellipse in the box is warped, since a box around the warped corners would swell.
    outline = box[:2] + box[2:] / 2 * np.c_[np.cos(_OUTLINE), np.sin(_OUTLINE)]
    points = np.c_[outline, np.ones(len(outline))] @ matrix.T
    if not (points[:, 2] > 0).all():  # It reaches beyond the horizon.
        return None
    points = points[:, :2] / points[:, 2:]
    if not (np.abs(points.mean(0) - 0.5) <= 0.5).all():
        return None
    low, high = points.min(0).clip(0, 1), points.max(0).clip(0, 1)
    return np.r_[(low + high) / 2, high - low]


def _numbers(texts: list[str]) -> np.ndarray:
    """NaN stands for what is no number, so that the region is found to be out of view."""
    is_number = re.compile(r"\s*[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d\d?)?\s*").fullmatch
    return np.array([float(text) if is_number(text) else np.nan for text in texts])


def _remove_region(part: Any) -> None:
    items = part.xpath("ancestor-or-self::rdf:li[1]", namespaces={"rdf": _RDF[1:-1]})
    _Property(items[0] if items else part).remove()


def _fields(structure: Any, prefix: str) -> dict[str, _Property]:
    return {item.name.partition(":")[2]: item for item in _properties(structure, f"{prefix}:.*")}


def _move_regions(root: Any, placement: Placement, size: tuple[int, int]) -> Iterator[str]:
    """Those of the Metadata Working Group, and Microsoft's."""
    for applied in _properties(root, "mwg-rs:AppliedToDimensions"):
        if {"h", "w"} <= (sides := _fields(applied.element, "stDim")).keys():
            height, width = _numbers([sides["h"].text, sides["w"].text])
            rows, columns = placement.stored_size(size)
            # The standard measures on the stored pixels, but some programs use those displayed.
            if placement.orientation > 4 and (height - width) * (rows - columns) < 0:
                placement = replace(placement, size=placement.size or size, orientation=1)
            sides["h"].set(str(size[0]))
            sides["w"].set(str(size[1]))
    for area in _properties(root, "mwg-rs:Area"):
        fields = _fields(area.element, "stArea")
        texts = {"w": "0", "h": "0"} | {key: item.text for key, item in fields.items()}
        box = _numbers([texts.get(key, "") for key in "xywh"])
        # A circle's diameter is a share of a side that the standard does not name.
        movable = "d" not in fields and texts.get("unit", "normalized") == "normalized"
        if not movable or (moved := _moved_box(box, placement.in_fractions(size))) is None:
            _remove_region(area.element)
            yield Dropped.REGION
            continue
        for key, number in zip("xywh", moved, strict=True):
            if key in fields:
                fields[key].set(f"{number:.6f}")
    for rectangle in _properties(root, "MPReg:Rectangle"):
        box, moved = _numbers(rectangle.text.split(",")), None
        if len(box) == 4:
            moved = _moved_box(np.r_[box[:2] + box[2:] / 2, box[2:]], placement.in_fractions(size))
        if moved is None:
            _remove_region(rectangle.element)
            yield Dropped.REGION
        else:
            rectangle.set(", ".join(f"{n:.6f}" for n in (*moved[:2] - moved[2:] / 2, *moved[2:])))


def _remove_stale(root: Any, moved: bool) -> Iterator[str]:
    stale = _OTHER_IMAGES | (_POSITIONS if moved else {})
    # Settings that were applied already are the picture's history, and no program acts on them.
    if moved and not any(p.text == "True" for p in _properties(root, "crs:AlreadyApplied")):
        stale |= _CAMERA_RAW
    for item in _properties(root):
        name = item.name
        kind = next((kind for pattern, kind in stale.items() if re.fullmatch(pattern, name)), None)
        kind = kind or (Dropped.PREVIEW if BASE64_IMAGE.match(item.text) else None)
        is_structure = not item.attribute and (len(item.element) or item.element.attrib)
        if kind and (is_structure or not _DEFAULTS.fullmatch(item.text.strip())):
            yield kind
        if kind or re.fullmatch(_BOOKKEEPING, name):
            item.remove()


def updated(
    packet: bytes, extension: bytes, placement: Placement, size: tuple[int, int]
) -> tuple[bytes, list[str]]:
    """The packet for the page as it is now, and the names of what had to go.

    Args:
        extension: A JPEG's extended XMP, which is merged into the packet.
        size: The page's present (height, width).
    """
    if not packet.strip(b"\0 \n"):
        return b"", []
    root, whole = _parse(packet)
    if root is None:
        return b"", ["damaged XMP"]
    if extension:
        more, also_whole = _parse(extension)
        graph = next(root.iter(f"{_RDF}RDF"), None)
        whole = whole and also_whole and graph is not None
        if more is not None and graph is not None:
            graph.extend([part for other in more.iter(f"{_RDF}RDF") for part in other])
    names = [*([] if whole else ["damaged XMP"]), *_remove_stale(root, placement.moved)]
    if placement.moved:
        names += _move_regions(root, placement, size)
    for pattern, number in (
        ("tiff:Orientation", 1),
        ("tiff:ImageLength|exif:PixelYDimension", size[0]),
        ("tiff:ImageWidth|exif:PixelXDimension", size[1]),
    ):
        for item in _properties(root, pattern):
            item.set(str(number))
    return _serialised(root), names


def split(packet: bytes, limit: int) -> tuple[bytes, bytes, bytes]:
    """Move the largest properties into a JPEG's extended XMP until the rest fits in ``limit``.

    Returns:
        The rest, the extension, which is empty if all fits, and the extension's identifier.
    """
    if len(packet) <= limit:
        return packet, b"", b""
    root, _ = _parse(packet)
    descriptions = root.xpath("//rdf:RDF/rdf:Description", namespaces={"rdf": _RDF[1:-1]})
    if not descriptions:
        return packet, b"", b""
    extension = etree.Element("{adobe:ns:meta/}xmpmeta", nsmap={"x": "adobe:ns:meta/"})
    graph = etree.SubElement(extension, f"{_RDF}RDF", nsmap={"rdf": _RDF[1:-1]})
    prefixes = {key: uri for old in descriptions for key, uri in old.nsmap.items()}
    target = etree.SubElement(graph, f"{_RDF}Description", {f"{_RDF}about": ""}, prefixes)
    pointer = etree.SubElement(
        descriptions[0], f"{{{_NOTE}}}HasExtendedXMP", {}, {"xmpNote": _NOTE}
    )
    pointer.text = "0" * 32
    items = [_Property(old, key) for old in descriptions for key in old.attrib if _RDF not in key]
    items += [_Property(child) for old in descriptions for child in old if child is not pointer]
    items.sort(key=lambda item: len(item.text if item.attribute else etree.tostring(item.element)))
    while items and len(_serialised(root)) > limit:
        if (item := items.pop()).attribute:
            target.set(item.attribute, item.text)
            item.remove()
        else:
            target.append(item.element)
    moved = _serialised(extension)
    pointer.text = hashlib.md5(moved, usedforsecurity=False).hexdigest().upper()
    return _serialised(root), moved, pointer.text.encode()

"""HEIC and AVIF. They are encoded only on request, since few programs open them."""

import io
import re
import struct
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from types import ModuleType
from typing import IO, Any

import imagecodecs
import numpy as np
from PIL import AvifImagePlugin, ExifTags

from affinet._extras import require
from affinet.io import exif
from affinet.io.formats.base import Format, Outcome, PillowFormat, Refused, check_size
from affinet.io.formats.heif_boxes import Heif, rotate, top_level_boxes
from affinet.io.formats.jpeg import Jpeg
from affinet.io.metadata import CodePoints, Dropped, Metadata, recognised_in
from affinet.io.orientation import orientation_in
from affinet.io.picture import Picture, unpremultiplied, widened

_QUALITY = 90  # A file does not tell its own.
_TILE = 512  # As phones write it. HEVC's levels do not allow a large photo in one piece.
_MOST_UNTILED = 8192
_EXIF_ITEM = re.compile(rb"(?:\0{4}|Exif\0\0)(?=II\*\0|MM\0\*)")


def _substitute_format(outcome: Outcome) -> str:
    """The format for a phone's photo: as for a JPEG, unless that cannot hold it."""
    page = outcome.sample
    if outcome.pages > 1:
        return "TIFF"
    is_hdr = page.metadata.code_points and not page.profile
    if page.has_alpha or page.samples.dtype != np.uint8 or is_hdr:
        return "PNG"
    return Jpeg().saved_as(outcome)


def _other_parts(content: bytes) -> list[str]:
    """The names of what the file holds beside its images."""
    boxes = top_level_boxes(content).items()
    top = {kind: content[box.body : box.end] for kind, box in boxes if kind != b"mdat"}
    signs = {
        Dropped.VIDEO: b"mpvd" in top or b"MotionPhoto_Data" in top.get(b"sefd", b""),
        Dropped.CREDENTIALS: b"c2pa" in top.get(b"uuid", b""),
        "sound": b"soun" in top.get(b"moov", b""),
    }
    return [name for name, is_there in signs.items() if is_there]


def _with_boxes(metadata: Metadata, content: bytes) -> Metadata:
    """With what the file's boxes say of its primary image, and the names of its other parts."""
    try:
        heif = Heif(bytearray(content))
        properties = heif.properties_of(heif.primary)  # A gain map has its own colour space.
    except (LookupError, ValueError, struct.error):  # A sequence may have no primary image.
        return metadata.dropping(_other_parts(content))
    names = recognised_in(b"".join(heif.properties))
    names += [Dropped.GAIN_MAP] * (b"tmap" in heif.kinds.values())
    names += [Dropped.PREVIEW] * (b"thmb" in heif.references)
    names += [Dropped.REGION] * (b"rgan" in heif.kinds.values())
    found = {box[8:12] if box[4:8] == b"colr" else box[4:8]: box[8:] for box in properties}
    code_points, levels = metadata.code_points, {}
    # Beside a profile, the code points only say how to get from YCbCr to RGB.
    if len(nclx := found.get(b"nclx", b"")) >= 8 and not {b"prof", b"rICC"} & found.keys():
        code_points = CodePoints.unless_srgb(*struct.unpack_from(">HH", nclx, 4))
    if len(display := found.get(b"mdcv", b"")) == 24:  # PNG has red first, and HEIF green.
        levels[b"mDCV"] = display[8:12] + display[:8] + display[12:]
    if len(light := found.get(b"clli", b"")) == 4:
        levels[b"cLLI"] = struct.pack(">II", *(10_000 * n for n in struct.unpack(">HH", light)))
    placement = replace(metadata.placement, orientation=heif.orientation_of(heif.primary))
    metadata = replace(metadata, code_points=code_points, light_levels=levels, placement=placement)
    return metadata.dropping([*names, *_other_parts(content)])


def _pillow_heif() -> ModuleType:
    try:
        return require("pillow_heif", "heic", "pillow-heif")
    except ModuleNotFoundError as error:
        raise Refused(f"it is a HEIC file, and {error}") from error


def _heic_metadata(info: dict[str, Any], content: bytes) -> Metadata:
    metadata = exif.metadata_in_info(info)
    if nclx := info.get("nclx_profile"):
        codes = nclx["color_primaries"], nclx["transfer_characteristics"]
        metadata = replace(metadata, code_points=CodePoints.unless_srgb(*codes))
    metadata = metadata.dropping("Apple's or other private metadata" for _ in info["metadata"])
    if info["primary"]:
        return _with_boxes(metadata, content)
    # EXIF repeats the rotation box, which is read only for the primary image.
    orientation = orientation_in(exif.exif_of(info["exif"]))
    return replace(metadata, placement=replace(metadata.placement, orientation=orientation))


def _decode_heic(image: Any, content: bytes) -> Picture:
    check_size(*image.size)
    info, samples = image.info, np.atleast_3d(np.array(image))
    if samples.dtype == np.uint16:
        samples = widened(samples, info["bit_depth"])
    if "a" in image.mode:
        samples = unpremultiplied(samples)
    # The decoder has applied the file's own orientation, which EXIF only repeats.
    dpi, metadata = exif.dpi_in(exif.exif_of(info["exif"])), _heic_metadata(info, content)
    return Picture(
        samples,
        ("L", "LA", "RGB", "RGBA")[samples.shape[-1] - 1],
        Heic.name,
        dpi=(dpi[1], dpi[0]) if dpi and metadata.placement.orientation > 4 else dpi,
        icc=info.get("icc_profile"),
        options={key: info[key] for key in ("bit_depth", "chroma") if key in info},
        metadata=metadata,
    )


def _heic_info(page: Picture) -> dict[str, Any]:
    metadata = page.metadata
    codes = metadata.code_points or CodePoints(1, 13)
    info = {
        "exif": exif.encode(metadata.tags, page.dpi, needs_dpi=True),
        "xmp": metadata.xmp,
        "icc_profile": page.icc,
        "bit_depth": page.options.get("bit_depth"),
        "tile_size": _TILE * (max(page.size) > _MOST_UNTILED),
        "color_primaries": codes.primaries,
        "transfer_characteristics": codes.transfer,
        "matrix_coefficients": 6,  # BT.601, which every decoder has.
        "full_range_flag": 1,
    }
    return {key: value for key, value in info.items() if value}


class Heic(Format):
    """Needs the ``heic`` extra."""

    name = "HEIC"
    suffixes = (".heic", ".heif", ".hif")
    signature = rb"....ftyp(hei[cxms]|hev[cxms]|mif1|msf1)"
    has_orientation = True
    holds = frozenset({"ICC profile", "code points", "EXIF", "XMP"})

    def read(self, file: IO[bytes]) -> Iterator[Picture]:
        content = file.read()
        images = _pillow_heif().open_heif(content, convert_hdr_to_8bit=False, hdr_to_16bit=False)
        # A spatial photo's other images, each with its camera, show the same scene again.
        pages = [image for image in images if image.info["primary"] or "heif" not in image.info]
        others = [Dropped.FURTHER_IMAGE] * (len(pages) < len(images))
        for image in sorted(pages, key=lambda image: not image.info["primary"]):
            page = _decode_heic(image, content)
            yield replace(page, metadata=page.metadata.dropping(others))

    def saved_as(self, outcome: Outcome) -> str:
        return _substitute_format(outcome)

    def encode(self, pages: Iterable[Picture], file: IO[bytes]) -> None:
        images, chromas = _pillow_heif().HeifFile(), []
        for page in pages:
            deep = page.samples.dtype == np.uint16
            mode = ("I" if page.mode == "L" else page.mode) + ";16" if deep else page.mode
            content = page.samples.astype("<u2" if deep else "u1").tobytes()
            images.add_frombytes(mode, page.size[::-1], content).info.update(_heic_info(page))
            chroma = page.options.get("chroma", 420)
            # Colour that had half the columns would now need half the rows, which HEVC lacks.
            chromas.append(444 if chroma == 422 and page.transposed else chroma)
        images.save(file, quality=_QUALITY, chroma=max(chromas))  # type: ignore[type-var]

    def set_orientation(self, data: bytearray, quarter_turns: Sequence[int]) -> None:
        # An HDR image is derived from the rotated base image and gain map.
        rotate(data, quarter_turns, resize_hdr=True)


def _depth(content: bytes) -> int:
    """The most bits that any stream declares. Neither library tells."""
    flags = [byte[0] for byte in re.findall(rb"av1C\x81.(.)", content, re.DOTALL)]
    return max((8 + 2 * (flag & 0x60).bit_count() for flag in flags), default=8)


class Avif(PillowFormat):
    """Pillow opens 10 and 12 bits as 8, so imagecodecs decodes those."""

    name = "AVIF"
    suffixes = (".avif",)
    signature = rb"....ftyp(....){0,13}avi[fs]"
    opener = AvifImagePlugin.AvifImageFile
    has_orientation = True
    holds = frozenset({"ICC profile", "code points", "EXIF", "XMP"})

    def read(self, file: IO[bytes]) -> Iterator[Picture]:
        content = file.read()
        is_deep_sequence = b"avis" in content[:64] and _depth(content) > 8
        for page in super().read(io.BytesIO(content)):
            metadata = _with_boxes(page.metadata, content)
            yield replace(page, metadata=metadata.dropping([Dropped.DEPTH] * is_deep_sequence))

    def metadata(self, image: Any, file: IO[bytes]) -> Metadata:
        # To add the rotation box to the EXIF, Pillow writes every tag anew, and spoils accents.
        file.seek(0)
        block, content = image.info.get("exif", b""), file.read()
        if block not in content:
            block = content[item.end() :] if (item := _EXIF_ITEM.search(content)) else b""
        return exif.metadata_in_info(image.info | {"exif": block})

    def decode(self, image: Any, file: IO[bytes]) -> Picture:
        file.seek(0)
        if image.is_animated or (bits := _depth(content := file.read())) == 8:
            return super().decode(image, file)
        samples = np.atleast_3d(imagecodecs.avif_decode(content))
        if samples.dtype == np.uint16:  # Or only a gain map was deep.
            samples = widened(samples, bits)
        return Picture(samples, ("L", "LA", "RGB", "RGBA")[samples.shape[-1] - 1], self.name)

    def orientation(self, image: Any) -> int:
        # Only the file's own orientation counts, and Pillow has put that into the EXIF.
        return orientation_in(exif.exif_of(image.info.get("exif")))

    def saved_as(self, outcome: Outcome) -> str:
        return "PNG" if outcome.pages > 1 else _substitute_format(outcome)

    def save_options(self, page: Picture) -> dict[str, Any]:
        if page.samples.dtype != np.uint8:
            raise ValueError("only 8 bits are written; leave out --keep-format")
        # To take an orientation out, Pillow would write all the tags anew, and spoil accents.
        tags = {k: v for k, v in page.metadata.tags.items() if k != ExifTags.Base.Orientation}
        block = exif.encode(tags, page.dpi, needs_dpi=True)
        # A file does not tell its quality. Threads would make the bytes depend on the machine.
        own = {"quality": 90, "max_threads": 1, "exif": block, "icc_profile": page.icc}
        return super().save_options(page) | own

    def encode(self, pages: Iterable[Picture], file: IO[bytes]) -> None:
        pages = list(pages)
        super().encode(pages, encoded := io.BytesIO())
        content = encoded.getvalue()
        if (codes := pages[0].metadata.code_points) and not pages[0].icc:
            # Pillow always declares sRGB. The box outranks what the stream itself says.
            box = b"colrnclx" + struct.pack(">HH", codes.primaries, codes.transfer)
            content = content.replace(b"colrnclx\0\1\0\x0d", box)
        file.write(content)

    def set_orientation(self, data: bytearray, quarter_turns: Sequence[int]) -> None:
        # libavif requires an HDR image to state the size of its base image as stored.
        rotate(data, quarter_turns, resize_hdr=False)

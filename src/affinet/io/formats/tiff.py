"""TIFF, through tifffile. libtiff does what that cannot: faxes, and odd colour spaces."""

import io
import json
import struct
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache
from typing import IO, Any

import imagecodecs
import numpy as np
import tifffile
from PIL import ExifTags, TiffImagePlugin
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC, PLANARCONFIG

from affinet.io import exif
from affinet.io.formats import tiff_jpeg
from affinet.io.formats.base import Format, Refused, check_size
from affinet.io.metadata import Dropped, Metadata
from affinet.io.orientation import (
    Placement,
    check_page_count,
    flips,
    orientation_in,
    rotated,
    with_xmp_orientation,
)
from affinet.io.picture import Picture, unpremultiplied, widened
from affinet.io.pillow_images import picture_of, to_pillow
from affinet.io.tiff_tags import ASCII, BYTE, UNDEFINED, Directory, TiffEditor, Value, add_to_pages

_TAG = ExifTags.Base
_MODES: dict[int, str] = {
    PHOTOMETRIC.MINISWHITE: "L",
    PHOTOMETRIC.MINISBLACK: "L",
    PHOTOMETRIC.PALETTE: "P",
    PHOTOMETRIC.RGB: "RGB",
    PHOTOMETRIC.SEPARATED: "CMYK",
}
# Under Pillow's names. Any other compression but JPEG is written as Deflate.
_KEPT_COMPRESSIONS: dict[str, int] = {
    "raw": COMPRESSION.NONE,
    "packbits": COMPRESSION.PACKBITS,
    "tiff_lzw": COMPRESSION.LZW,
    "group3": COMPRESSION.CCITT_T4,
    "group4": COMPRESSION.CCITT_T6,
}
# After a bad line in a fax libtiff finds the next one, where tifffile loses the rest of the page.
_LEFT_TO_LIBTIFF = ("CCITT", "OJPEG", "THUNDERSCAN")
_VITAL_TAGS = frozenset(
    getattr(_TAG, name)
    for name in (
        *("BitsPerSample", "SampleFormat", "ColorMap", "JPEGTables", "XResolution", "YResolution"),
        *("StripOffsets", "StripByteCounts", "TileOffsets", "TileByteCounts"),
    )
)
_REDUCED_OR_MASK, _OLD_REDUCED = 0b101, 2
_NO_DATA = 42113
_WHOLE_BYTES = 8, 16, 24, 32, 64  # Bits in a sample.
_MOST_CHANNELS = 8
_LARGE = 1 << 25  # Pixels.


def _is_cut(page: Any) -> bool:
    """Whether pixels, or tags that they need, lie past the end. tifffile drops such tags."""
    handle, layout = page.parent.filehandle, page.parent.tiff
    handle.seek(page.offset)
    (count,) = struct.unpack(layout.tagnoformat, handle.read(layout.tagnosize))
    entries = handle.read(count * layout.tagsize)
    codes = np.frombuffer(entries, f"{layout.byteorder}u2")[:: layout.tagsize // 2].tolist()
    if any(code not in page.tags for code in _VITAL_TAGS.intersection(codes)):
        return True
    # Some programs overstate the length of raw pixels, and reading too few of those raises.
    ends = map(sum, zip(page.dataoffsets, page.databytecounts, strict=False))
    return page.compression != COMPRESSION.NONE and max(ends, default=0) > handle.size


def _directories(tiff: tifffile.TiffFile) -> Iterator[Any]:
    """Every page, thumbnail and mask. tifffile only logs a cut file."""
    seen, handle, layout = set(), tiff.filehandle, tiff.tiff
    for page in tiff.pages:
        if page.offset in seen:
            return
        seen.add(page.offset)
        page = page.aspage()
        if _is_cut(page):
            raise EOFError("a page runs past the end of the file")
        yield page
    if not seen:
        raise EOFError("it has no pages")
    handle.seek(tiff.pages.next_page_offset or 0)
    if struct.unpack(layout.offsetformat, handle.read(layout.offsetsize))[0] not in {0, *seen}:
        raise EOFError(f"what follows page {len(seen)} is missing")


def _pages(tiff: tifffile.TiffFile) -> Iterator[tuple[int, Any, list[str]]]:
    """The pages with their indices, and the names of the thumbnails and masks after each."""
    directories = enumerate(_directories(tiff))
    (index, page), following = next(directories), list[str]()
    for next_index, other in directories:
        if other.is_reduced or other.is_mask:
            following.append("transparency mask" if other.is_mask else Dropped.PREVIEW)
        else:
            yield index, page, following
            index, page, following = next_index, other, []
    yield index, page, following


def _mode(page: Any) -> str | None:
    """The mode of the colours that tifffile gives, if it is to decode the page."""
    if getattr(page.compression, "name", "").startswith(_LEFT_TO_LIBTIFF):
        return None
    in_colour = page.photometric in (PHOTOMETRIC.RGB, PHOTOMETRIC.YCBCR)
    if in_colour and page.compression == COMPRESSION.JPEG:
        return "RGB" if page.planarconfig == PLANARCONFIG.CONTIG else None
    return _MODES.get(page.photometric)


def _split(page: Any, colours: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """``(H, W, colours)``, alpha as ``(H, W, 0 or 1)``, and the other bands."""
    count, kinds = page.samplesperpixel, page.extrasamples
    alphas = [colours + n for n, kind in enumerate(kinds) if kind != EXTRASAMPLE.UNSPECIFIED]
    if not kinds and count == colours + 1:
        alphas = [colours]  # Not every program says what the channel is.
    if page.imagedepth > 1 or count > _MOST_CHANNELS or (colours == 1 and count > 2 + len(alphas)):
        raise Refused(f"a stack of shape {page.shape} is no picture; save its planes as pages")
    planes = page.asarray(squeeze=False)[:, 0]
    samples = np.moveaxis(planes, 0, -1).reshape(*planes.shape[1:3], count)
    if samples.dtype.kind == "c":
        raise Refused("its samples are complex numbers")
    if count < colours:
        raise ValueError(f"{count} channels are too few for its colours")
    if page.bitspersample == 24 and samples.dtype.kind == "u":  # tifffile reverses their bytes.
        samples = samples.byteswap() >> (8 if page.parent.byteorder == "<" else 0)
    samples = samples.view(np.uint8) if samples.dtype == bool else samples
    others = [band for band in range(colours, count) if band not in alphas[:1]]
    return samples[..., :colours], samples[..., alphas[:1]], samples[..., others]


def _decode(page: Any, mode: str) -> Picture:
    colours, alpha, bands = _split(page, len(mode))
    bits, palette = page.bitspersample, None
    packed = colours.dtype.kind == "u" and bits in set(range(1, 16)) - {8}
    alpha, bands = (widened(alpha, bits), widened(bands, bits)) if packed else (alpha, bands)
    if mode == "P":
        table = page.colormap.T
        table = (table >> 8 if table.max() > 255 else table).astype(np.uint8)
        if bits <= 8 and not alpha.size and not bands.size:
            palette = table[np.unique(colours)]
        if (alpha.size or bands.size) and alpha.dtype == np.uint16:
            table = table * np.uint16(257)
        colours, mode = table[colours[..., 0]], "RGB"
    elif packed:
        colours = widened(colours, bits)
    samples = np.dstack([colours, alpha]) if alpha.size else colours
    if alpha.size and EXTRASAMPLE.ASSOCALPHA in page.extrasamples:
        samples = unpremultiplied(samples)
    mode += "A" * alpha.shape[-1]
    bilevel, extra_bands = bits == 1 and mode == "L", bands if bands.size else None
    picture = Picture(samples, mode, Tiff.name, bilevel, palette, extra_bands=extra_bands)
    if page.photometric == PHOTOMETRIC.MINISWHITE:
        samples[..., 0] = samples.dtype.type(sum(picture.levels)) - samples[..., 0]
    return picture


def _is_plain_ycbcr(page: Any) -> bool:
    return page.photometric == PHOTOMETRIC.YCBCR and page.compression not in tiff_jpeg.COMPRESSIONS


def _decode_ycbcr(content: bytes, index: int, orientation: object) -> Picture:
    """libtiff undoes any subsampling. It also mirrors the page by its tag, which is undone here."""
    samples = imagecodecs.tiff_decode(content, index=index, asrgb=True)[..., :3]
    down, across = flips(orientation)
    return Picture(samples[::down, ::across], "RGB", Tiff.name)


def _metadata(page: Any, file: IO[bytes]) -> Metadata:
    tiff = page.parent
    tags, names = exif.read_tags(file, page.offset, tiff.byteorder, tiff.is_bigtiff)
    # Some descriptions give the pixels' layout, and readers would trust the old one.
    if page.is_shaped or page.is_imagej or page.is_ome:
        tags.pop(_TAG.ImageDescription, None)
        names += ["ImageJ description"] * page.is_imagej + ["OME description"] * page.is_ome
        with suppress(ValueError):
            if rest := {k: v for k, v in json.loads(page.description).items() if k != "shape"}:
                tags[_TAG.ImageDescription] = Value(ASCII, json.dumps(rest).encode() + b"\0")
    return exif.metadata_in_tags(tags, names)


def _with_no_data(picture: Picture, page: Any) -> Picture:
    """GDAL's tag is a number as text. It is dropped if the samples are not saved as stored."""
    tags = dict(picture.metadata.tags)
    if not isinstance(tag := tags.pop(_NO_DATA, None), Value):
        return picture
    dtype, inverts = picture.samples.dtype, page.photometric == PHOTOMETRIC.MINISWHITE
    if inverts or page.photometric == PHOTOMETRIC.PALETTE or page.bitspersample not in _WHOLE_BYTES:
        metadata = replace(picture.metadata, tags=tags).dropping([Dropped.NO_DATA])
        return replace(picture, metadata=metadata)
    with suppress(ValueError):
        value = float(tag.data.partition(b"\0")[0].replace(b",", b"."))
        if dtype.kind == "f":  # Programs round the largest float32 when they print it.
            most = float(np.finfo(dtype).max)
            return replace(
                picture, no_data=value if np.isinf(value) else np.clip(value, -most, most)
            )
        if value.is_integer() and np.iinfo(dtype).min <= value <= np.iinfo(dtype).max:
            return replace(picture, no_data=value)
    return picture  # No sample can have that value.


def _tags_to_write(metadata: Metadata) -> Directory:
    tags = {tag: value for tag, value in metadata.tags.items() if tag not in exif.RESOLUTION}
    if metadata.comment:
        comment = Value(ASCII, metadata.comment.rstrip(b"\0") + b"\0")
        tags.setdefault(_TAG.ImageDescription, comment)
    if metadata.xmp:
        tags[_TAG.XMLPacket] = Value(BYTE, metadata.xmp)
    if metadata.iptc:
        tags[_TAG.IPTCNAA] = Value(UNDEFINED, metadata.iptc)
    return tags


def _options(page: Any) -> dict[str, object]:
    if page.compression in tiff_jpeg.COMPRESSIONS:
        return {"jpeg": tiff_jpeg.Encoding.of(page)}
    kept = [name for name, code in _KEPT_COMPRESSIONS.items() if code == page.compression]
    return {"compression": kept[0]} if kept else {}


def _tags(page: Any) -> dict[int, Any]:
    tags = {code: page.tags.valueof(code) for code in (_TAG.Orientation, _TAG.ResolutionUnit)}
    for code in _TAG.XResolution, _TAG.YResolution:
        value = page.tags.valueof(code)
        is_ratio = isinstance(value, tuple) and len(value) == 2 and value[1]
        tags[code] = value[0] / value[1] if is_ratio else value
    return {code: value for code, value in tags.items() if value is not None}


def _encode(page: Picture) -> bytes:
    encoded, compression = io.BytesIO(), str(page.options.get("compression"))
    jpeg, bands = page.options.get("jpeg"), page.extra_bands
    if page.samples.dtype == np.uint8 and page.mode != "CMYKA" and bands is None and not jpeg:
        options: dict[str, Any] = {"dpi": page.dpi, "icc_profile": page.profile}
        options["compression"] = page.options.get("compression", "tiff_adobe_deflate")
        to_pillow(page).save(encoded, "TIFF", **{k: v for k, v in options.items() if v})
        return encoded.getvalue()
    samples = page.samples if bands is None else np.dstack([page.samples, bands])
    kinds = ["unassalpha"] * page.has_alpha + ["unspecified"] * (samples.shape[2] - len(page.mode))
    options = {
        "data": samples if samples.shape[2] > 1 else samples[..., 0],
        "photometric": {"L": "minisblack", "R": "rgb", "C": "separated"}[page.mode[0]],
        "planarconfig": "contig" if samples.shape[2] > 1 else None,
        "extrasamples": kinds or None,
        "compression": _KEPT_COMPRESSIONS.get(compression, COMPRESSION.ADOBE_DEFLATE),
    }
    if isinstance(jpeg, tiff_jpeg.Encoding):
        options |= jpeg.write_options(page)
    tifffile.imwrite(
        encoded,
        byteorder="<",
        resolution=page.dpi,
        iccprofile=page.profile,
        metadata=None,
        **options,
    )
    return encoded.getvalue()


def _is_page(tiff: TiffEditor, link: int) -> bool:
    """Whether a directory is a page, and not a reduced copy or a mask of the one before it."""
    if kind := tiff.integer(link, _TAG.NewSubfileType):
        return link == tiff.first or not kind & _REDUCED_OR_MASK
    return link == tiff.first or tiff.integer(link, _TAG.SubfileType) != _OLD_REDUCED


class _Appender(TiffImagePlugin.AppendingTiffWriter):
    def close(self) -> None:
        """Do nothing: on collection, Pillow would mistake the tags added since for a new page."""


class Tiff(Format):
    name = "TIFF"
    suffixes = (".tif", ".tiff")
    signature = rb"II[*+]\x00|MM\x00[*+]"
    has_orientation = True
    holds = frozenset({"ICC profile", "EXIF", "XMP", "IPTC", "comment", "extra bands"})

    def read(self, file: IO[bytes]) -> Iterator[Picture]:
        @cache
        def in_pillow() -> TiffImagePlugin.TiffImageFile:
            file.seek(0)
            return TiffImagePlugin.TiffImageFile(file)

        @cache
        def content() -> bytes:
            file.seek(0)
            return file.read()

        with tifffile.TiffFile(file, name="image") as tiff:
            for index, page, following in _pages(tiff):
                check_size(page.imagewidth, page.imagelength)
                tags, mode = _tags(page), _mode(page)
                orientation = orientation_in(tags, page.tags.valueof(_TAG.XMLPacket))
                icc, dpi = page.tags.valueof(_TAG.InterColorProfile), exif.dpi_in(tags)
                if _is_plain_ycbcr(page):
                    picture = _decode_ycbcr(content(), index, tags.get(_TAG.Orientation))
                    picture = picture.oriented(orientation)
                elif mode is None:
                    in_pillow().seek(index)
                    picture = picture_of(in_pillow())
                    if in_pillow().mode == "LAB":  # It becomes sRGB, which has fewer colours.
                        icc, following = None, [*following, Dropped.COLOUR_SPACE]
                    if page.imagewidth * page.imagelength > _LARGE:
                        in_pillow.cache_clear()  # It holds the pixels too.
                else:
                    picture = _decode(page, mode).oriented(orientation)
                metadata = _metadata(page, file).dropping(following)
                picture = replace(
                    picture,
                    dpi=(dpi[1], dpi[0]) if dpi and orientation > 4 else dpi,
                    icc=icc,
                    options=_options(page),
                    metadata=replace(metadata, placement=Placement(orientation)),
                )
                yield _with_no_data(picture, page)

    def cannot_hold(self, page: Picture) -> list[str]:
        metadata, names = page.metadata, super().cannot_hold(page)
        if metadata.comment and _TAG.ImageDescription in metadata.tags:
            names.append("comment")
        return names + ["offsets in the maker note"] * exif.has_unmovable_maker_note(metadata.tags)

    def encode(self, pages: Iterable[Picture], file: IO[bytes]) -> None:
        """Pages are encoded one by one, so each keeps its depth, resolution and compression."""
        writer, tags = _Appender(file), []
        for page in pages:
            writer.write(_encode(page))
            writer.newFrame()
            tags.append(_tags_to_write(page.metadata))
        add_to_pages(file, tags)

    def set_orientation(self, data: bytearray, quarter_turns: Sequence[int]) -> None:
        tiff = TiffEditor(data)
        check_page_count(sum(_is_page(tiff, link) for link in tiff.chain()), quarter_turns)
        remaining, turns, orientation = iter(quarter_turns), 0, 1
        for link in tiff.chain():
            packets = [
                slice(entry.values, entry.values + entry.length)
                for entry in tiff.entries(link, _TAG.XMLPacket)
            ]
            if _is_page(tiff, link):
                turns, old = next(remaining), tiff.integer(link, _TAG.Orientation)
                tags: dict[int, int] = {} if old is None else {_TAG.Orientation: old}
                xmp = bytes(data[packets[0]]) if packets else None
                orientation = rotated(orientation_in(tags, xmp), turns)
            if turns:
                for span in packets:
                    data[span] = with_xmp_orientation(bytes(data[span]), orientation)
                tiff.set_orientation(link, orientation)
                for below in tiff.sub_links(link):
                    tiff.set_orientation(below, orientation)

"""TIFF, through tifffile. Pillow's libtiff does what that cannot: faxes, and odd colour spaces."""

import io
import struct
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cache
from typing import IO, Any

import numpy as np
import tifffile
from PIL import ExifTags, TiffImagePlugin
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC, PLANARCONFIG

from affinet.files.directories import add_to_pages
from affinet.files.formats.base import Format, Refused, check_size
from affinet.files.formats.tiff_notes import notes_of, tags_of
from affinet.files.metadata import dpi_in, orientation_in
from affinet.files.picture import Picture, unpremultiplied, widened
from affinet.files.pillow_images import picture_of, to_pillow

_TAG = ExifTags.Base
_MODES: dict[int, str] = {
    PHOTOMETRIC.MINISWHITE: "L",
    PHOTOMETRIC.MINISBLACK: "L",
    PHOTOMETRIC.PALETTE: "P",
    PHOTOMETRIC.RGB: "RGB",
    PHOTOMETRIC.SEPARATED: "CMYK",
}
# Under Pillow's names. Any other compression is written as Deflate.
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


def _pages(tiff: tifffile.TiffFile) -> Iterator[tuple[int, Any]]:
    """The pages but thumbnails and masks, with their indices. tifffile only logs a cut file."""
    seen, handle, layout = set(), tiff.filehandle, tiff.tiff
    for index, page in enumerate(tiff.pages):
        if page.offset in seen:
            return
        seen.add(page.offset)
        page = page.aspage()
        if _is_cut(page):
            raise EOFError("a page runs past the end of the file")
        if index == 0 or not (page.is_reduced or page.is_mask):
            yield index, page
    if not seen:
        raise EOFError("it has no pages")
    handle.seek(tiff.pages.next_page_offset or 0)
    if struct.unpack(layout.offsetformat, handle.read(layout.offsetsize))[0] not in {0, *seen}:
        raise EOFError(f"what follows page {len(seen)} is missing")


def _mode(page: Any) -> str | None:
    """The mode of the colours that tifffile gives, if it is to decode the page."""
    if getattr(page.compression, "name", "").startswith(_LEFT_TO_LIBTIFF):
        return None
    in_colour = page.photometric in (PHOTOMETRIC.RGB, PHOTOMETRIC.YCBCR)
    if in_colour and page.compression == COMPRESSION.JPEG:
        return "RGB" if page.planarconfig == PLANARCONFIG.CONTIG else None
    return _MODES.get(page.photometric)


def _split(page: Any, colours: int) -> tuple[np.ndarray, np.ndarray]:
    """``(H, W, colours)`` and alpha, ``(H, W, 0 or 1)``."""
    count, kinds = page.samplesperpixel, page.extrasamples
    alphas = [colours + n for n, kind in enumerate(kinds) if kind != EXTRASAMPLE.UNSPECIFIED]
    if not alphas and count == colours + 1 and (colours == 1 or not kinds):
        alphas = [colours]  # Not every program says what the channel is.
    if page.imagedepth > 1 or count > _MOST_CHANNELS or (colours == 1 and count > 1 + len(alphas)):
        raise Refused(f"a stack of shape {page.shape} is no picture; save its planes as pages")
    planes = page.asarray(squeeze=False)[:, 0]
    samples = np.moveaxis(planes, 0, -1).reshape(*planes.shape[1:3], count)
    if samples.dtype.kind == "c":
        raise Refused("its samples are complex numbers")
    if count < colours:
        raise ValueError(f"{count} channels are too few for its colours")
    samples = samples.view(np.uint8) if samples.dtype == bool else samples
    return samples[..., :colours], samples[..., alphas[:1]]


def _decode(page: Any, mode: str) -> Picture:
    colours, alpha = _split(page, len(mode))
    bits, palette = page.bitspersample, None
    packed = colours.dtype.kind == "u" and bits in set(range(1, 16)) - {8}
    alpha = widened(alpha, bits) if packed else alpha
    if mode == "P":
        table = page.colormap.T
        table = (table >> 8 if table.max() > 255 else table).astype(np.uint8)
        if bits <= 8 and not alpha.size:
            palette = table[np.unique(colours)]
        if alpha.size and alpha.dtype == np.uint16:
            table = table * np.uint16(257)
        colours, mode = table[colours[..., 0]], "RGB"
    elif packed:
        colours = widened(colours, bits)
    samples = np.dstack([colours, alpha]) if alpha.size else colours
    if alpha.size and EXTRASAMPLE.ASSOCALPHA in page.extrasamples:
        samples = unpremultiplied(samples)
    mode += "A" * alpha.shape[-1]
    picture = Picture(samples, mode, Tiff.name, bits == 1 and mode == "L", palette)
    if page.photometric == PHOTOMETRIC.MINISWHITE:
        samples[..., 0] = samples.dtype.type(sum(picture.levels)) - samples[..., 0]
    return picture


def _tags(page: Any) -> dict[int, Any]:
    tags = {code: page.tags.valueof(code) for code in (_TAG.Orientation, _TAG.ResolutionUnit)}
    for code in _TAG.XResolution, _TAG.YResolution:
        value = page.tags.valueof(code)
        is_ratio = isinstance(value, tuple) and len(value) == 2 and value[1]
        tags[code] = value[0] / value[1] if is_ratio else value
    return {code: value for code, value in tags.items() if value is not None}


def _encode(page: Picture) -> bytes:
    encoded, compression = io.BytesIO(), str(page.options.get("compression"))
    if page.samples.dtype == np.uint8 and page.mode != "CMYKA":
        options: dict[str, Any] = {"dpi": page.dpi, "icc_profile": page.icc}
        options["compression"] = page.options.get("compression", "tiff_adobe_deflate")
        to_pillow(page).save(encoded, "TIFF", **{k: v for k, v in options.items() if v})
    else:
        tifffile.imwrite(
            encoded,
            page.samples[..., 0] if page.mode == "L" else page.samples,
            byteorder="<",
            photometric={"L": "minisblack", "R": "rgb", "C": "separated"}[page.mode[0]],
            planarconfig=None if page.mode == "L" else "contig",
            extrasamples=["unassalpha"] if page.has_alpha else None,
            compression=_KEPT_COMPRESSIONS.get(compression, COMPRESSION.ADOBE_DEFLATE),
            resolution=page.dpi,
            iccprofile=page.icc,
            metadata=None,
        )
    return encoded.getvalue()


class _Appender(TiffImagePlugin.AppendingTiffWriter):
    def close(self) -> None:
        """Do nothing: on collection, Pillow would mistake the tags added since for a new page."""


class Tiff(Format):
    name = "TIFF"
    suffixes = (".tif", ".tiff")
    signature = rb"II[*+]\x00|MM\x00[*+]"

    def read(self, file: IO[bytes]) -> Iterator[Picture]:
        @cache
        def in_pillow() -> TiffImagePlugin.TiffImageFile:
            file.seek(0)
            return TiffImagePlugin.TiffImageFile(file)

        with tifffile.TiffFile(file, name="image") as tiff:
            for index, page in _pages(tiff):
                check_size(page.imagewidth, page.imagelength)
                tags, mode = _tags(page), _mode(page)
                orientation = orientation_in(tags, page.tags.valueof(_TAG.XMLPacket))
                icc = page.tags.valueof(_TAG.InterColorProfile)
                if mode is None:
                    in_pillow().seek(index)
                    picture = picture_of(in_pillow())
                    dpi = replace(picture, dpi=dpi_in(tags)).oriented(orientation).dpi
                    icc = None if in_pillow().mode == "LAB" else icc
                    if page.imagewidth * page.imagelength > _LARGE:
                        in_pillow.cache_clear()  # It holds the pixels too.
                else:
                    picture = replace(_decode(page, mode), dpi=dpi_in(tags)).oriented(orientation)
                    dpi = picture.dpi
                kept = [k for k, code in _KEPT_COMPRESSIONS.items() if code == page.compression]
                options: dict[str, object] = {"compression": kept[0]} if kept else {}
                yield replace(
                    picture, dpi=dpi, icc=icc, options=options, notes=notes_of(page, file)
                )

    def write(self, pages: Iterable[Picture], file: IO[bytes]) -> None:
        """Pages are encoded one by one, so each keeps its depth, resolution and compression."""
        writer, tags = _Appender(file), []
        for page in pages:
            writer.write(_encode(page))
            writer.newFrame()
            tags.append(tags_of(page))
        add_to_pages(file, tags)

"""HEIC, through the ``heic`` extra. It is written only on request, since few programs open it."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from types import ModuleType
from typing import IO, Any

import numpy as np

from affinet._extras import require
from affinet.io import dropped, exif
from affinet.io.colour import CodePoints
from affinet.io.formats.base import Format, Outcome, Refused, check_size
from affinet.io.formats.heif import stand_in, with_boxes
from affinet.io.metadata import Metadata
from affinet.io.picture import Picture, unpremultiplied, widened

_QUALITY = 90  # A file does not tell its own.
_TILE = 512  # As phones write it. HEVC's levels do not allow a large photo in one piece.
_MOST_UNTILED = 8192


def _library() -> ModuleType:
    try:
        return require("pillow_heif", "heic", "pillow-heif")
    except ModuleNotFoundError as error:
        raise Refused(f"it is a HEIC file, and {error}") from error


def _metadata(info: dict[str, Any], content: bytes) -> Metadata:
    metadata = Metadata.from_info(info)
    if nclx := info.get("nclx_profile"):
        codes = nclx["color_primaries"], nclx["transfer_characteristics"]
        metadata = replace(metadata, code_points=CodePoints.unless_srgb(*codes))
    metadata = metadata.dropping("Apple's or other private metadata" for _ in info["metadata"])
    if info["primary"]:
        return with_boxes(metadata, content)
    # EXIF repeats the rotation box, which is read only for the primary image.
    orientation = exif.orientation_in(exif.exif_of(info["exif"]))
    return replace(metadata, placement=replace(metadata.placement, orientation=orientation))


def _decode(image: Any, content: bytes) -> Picture:
    check_size(*image.size)
    info, samples = image.info, np.atleast_3d(np.array(image))
    if samples.dtype == np.uint16:
        samples = widened(samples, info["bit_depth"])
    if "a" in image.mode:
        samples = unpremultiplied(samples)
    # The decoder has applied the file's own orientation, which EXIF only repeats.
    dpi, metadata = exif.dpi_in(exif.exif_of(info["exif"])), _metadata(info, content)
    return Picture(
        samples,
        ("L", "LA", "RGB", "RGBA")[samples.shape[-1] - 1],
        Heic.name,
        dpi=(dpi[1], dpi[0]) if dpi and metadata.placement.orientation > 4 else dpi,
        icc=info.get("icc_profile"),
        options={key: info[key] for key in ("bit_depth", "chroma") if key in info},
        metadata=metadata,
    )


def _info(page: Picture) -> dict[str, Any]:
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
    name = "HEIC"
    suffixes = (".heic", ".heif", ".hif")
    signature = rb"....ftyp(hei[cxms]|hev[cxms]|mif1|msf1)"
    holds = frozenset({"ICC profile", "code points", "EXIF", "XMP"})

    def read(self, file: IO[bytes]) -> Iterator[Picture]:
        content = file.read()
        images = _library().open_heif(content, convert_hdr_to_8bit=False, hdr_to_16bit=False)
        # A spatial photo's other images, each with its camera, show the same scene again.
        pages = [image for image in images if image.info["primary"] or "heif" not in image.info]
        others = [dropped.FURTHER_IMAGE] * (len(pages) < len(images))
        for image in sorted(pages, key=lambda image: not image.info["primary"]):
            page = _decode(image, content)
            yield replace(page, metadata=page.metadata.dropping(others))

    def saved_as(self, outcome: Outcome) -> str:
        return stand_in(outcome)

    def encode(self, pages: Iterable[Picture], file: IO[bytes]) -> None:
        images, chromas = _library().HeifFile(), []
        for page in pages:
            deep = page.samples.dtype == np.uint16
            mode = ("I" if page.mode == "L" else page.mode) + ";16" if deep else page.mode
            content = page.samples.astype("<u2" if deep else "u1").tobytes()
            images.add_frombytes(mode, page.size[::-1], content).info.update(_info(page))
            chroma = page.options.get("chroma", 420)
            # Colour that had half the columns would now need half the rows, which HEVC lacks.
            chromas.append(444 if chroma == 422 and page.transposed else chroma)
        images.save(file, quality=_QUALITY, chroma=max(chromas))  # type: ignore[type-var]

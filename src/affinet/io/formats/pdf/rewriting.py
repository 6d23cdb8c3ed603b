"""Saving a PDF with its pages corrected, and every image stream as it was."""

from collections.abc import Sequence
from typing import IO, Any

import pikepdf
from pikepdf import Array, Matrix, Name, Rectangle, Stream

from affinet.io.correction import Correction
from affinet.io.formats.pdf.annotations import move_annotations, unshare_annotations
from affinet.io.formats.pdf.content import move_content
from affinet.io.formats.pdf.geometry import plan, rectangle, sides, written
from affinet.io.formats.pdf.opening import (
    check_intact,
    check_may_change,
    opened,
    reachable,
    remove_usage_rights,
)
from affinet.io.formats.pdf.references import move_references
from affinet.io.formats.pdf.rendering import surveys

_NEVER_DECODED = ("/DCTDecode", "/JPXDecode", "/JBIG2Decode", "/CCITTFaxDecode")


def _move_boxes(page: Any, matrix: Matrix, before: Rectangle, after: Rectangle) -> None:
    if after != before:
        page.MediaBox = written(sides(after))
        if "/CropBox" in page:
            page.CropBox = written(sides(after))
    left, bottom, right, top = sides(after)
    for key in "/BleedBox", "/TrimBox", "/ArtBox":
        if box := rectangle(page.get(key)):
            x0, y0, x1, y1 = sides(matrix.transform(box))
            x0, y0, x1, y1 = max(x0, left), max(y0, bottom), min(x1, right), min(y1, top)
            page[key] = written((x0, y0, x1, y1) if x0 < x1 and y0 < y1 else sides(after))


def _would_be_recoded(part: Any) -> bool:
    """Whether it is an image that qpdf encodes anew when asked to compress streams."""
    if not isinstance(part, Stream) or part.get("/Subtype") != Name.Image:
        return False
    filters = part.get("/Filter", Array())
    codecs = set(map(str, filters if isinstance(filters, Array) else [filters]))
    return filters != Name.FlateDecode and codecs.isdisjoint(_NEVER_DECODED)


def rewrite(
    source: IO[bytes], corrections: Sequence[Correction | None], file: IO[Any]
) -> list[str]:
    """Returns the names of what could not be carried over."""
    wanted = {index: one for index, one in enumerate(corrections) if one}
    moves = {
        index: plan(found.frame, found.pixels, wanted[index])
        for index, found in zip(wanted, surveys(source, list(wanted)), strict=True)
    }
    with opened(source) as pdf:
        dropped = ["usage rights"] if remove_usage_rights(pdf) else []
        check_may_change(pdf, only_rotate=not any(move.shifts for move in moves.values()))
        pages = list(pdf.pages)
        move_references(pdf, {pages[index].obj.objgen: move for index, move in moves.items()})
        if any(move.shifts for move in moves.values()):
            unshare_annotations(pdf)
        ends: dict[int, Stream] = {}
        for index, (before, after, matrix, shifts) in moves.items():
            page = pages[index]
            if after.rotate != before.rotate:
                page.obj.Rotate = after.rotate
            if shifts:
                move_content(pdf, page, matrix, before.box, ends)
                move_annotations(pdf, page.obj, matrix, before.box)
                _move_boxes(page.obj, matrix, before.box, after.box)
        pdf.get_warnings()  # Those of untidy content, which is copied as it is.
        pdf.save(
            file,  # type: ignore[arg-type]
            # Object streams need compressing again, but qpdf has one switch for all streams.
            compress_streams=not any(map(_would_be_recoded, reachable(pdf))),
            stream_decode_level=None if pdf.is_encrypted else pikepdf.StreamDecodeLevel.none,
            encryption=pdf.is_encrypted,
            fix_metadata_version=False,
            linearize=pdf.is_linearized,
            deterministic_id=not pdf.is_encrypted,  # qpdf cannot do both.
        )
        check_intact(pdf)  # qpdf only warns of a stream that it could not read.
    return dropped

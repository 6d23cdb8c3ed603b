"""Saving a PDF with a matrix around what each page draws. Only perspective changes an image."""

import warnings
import zlib
from collections.abc import Sequence
from itertools import accumulate
from typing import IO, Any

import pikepdf
from pikepdf import Array, Dictionary, Matrix, Name, Rectangle, Stream, Token, TokenType

from affinet.io.correction import Correction
from affinet.io.formats.pdf.annotations import move_annotations, unshare_annotations
from affinet.io.formats.pdf.geometry import (
    clip,
    matrix_in,
    operands,
    plan,
    rectangle,
    sides,
    written,
)
from affinet.io.formats.pdf.opening import (
    check_intact,
    check_may_change,
    opened,
    reachable,
    remove_usage_rights,
)
from affinet.io.formats.pdf.photos import show_only
from affinet.io.formats.pdf.references import move_references
from affinet.io.formats.pdf.rendering import corrected_photos, surveys
from affinet.io.metadata import Dropped

_NEVER_DECODED = ("/DCTDecode", "/JPXDecode", "/JBIG2Decode", "/CCITTFaxDecode")


def _open_states(page: pikepdf.Page) -> int | None:
    """How many ``q`` the content leaves open. None if it has a ``Q`` too many, or may have."""
    try:
        with warnings.catch_warnings(action="ignore"):
            found = pikepdf.parse_content_stream(page, "q Q")
    except (pikepdf.PdfError, TypeError):
        return None
    depths = list(accumulate((1 if str(one.operator) == "q" else -1 for one in found), initial=0))
    return depths[-1] if min(depths) == 0 else None


def _moved_pattern(pdf: pikepdf.Pdf, pattern: Any, matrix: Matrix) -> Any:
    if isinstance(pattern, Stream):
        entries = {key: value for key, value in pattern.items() if key != "/Length"}
        pattern = pdf.make_stream(pattern.read_raw_bytes(), entries)
    elif isinstance(pattern, Dictionary):
        pattern = Dictionary(dict(pattern.items()))
    else:
        return pattern
    pattern.Matrix = written((matrix_in(pattern) @ matrix).shorthand, 8)
    return pattern


class _PatternMover(pikepdf.TokenFilter):
    """Makes content select moved copies of its patterns, which it adds under new names."""

    def __init__(self, pdf: pikepdf.Pdf, page: Any, patterns: Any, matrix: Matrix) -> None:
        super().__init__()
        self._pdf, self._patterns, self._matrix = pdf, patterns, matrix
        self._prefix = f"/Moved{page.objgen[0]}."
        self._held: list[Token] = []  # A name, until the next token shows what it names.
        self.names: dict[bytes, Name] = {}

    def _moved(self, token: Token) -> Token:
        old: Any = pikepdf.Object.parse(token.raw_value)
        if old not in self._patterns:
            return token
        if (key := token.raw_value) not in self.names:
            new = f"{self._prefix}{len(self.names)}"
            while new in self._patterns:
                new += "+"
            self._patterns[new] = _moved_pattern(self._pdf, self._patterns[old], self._matrix)
            self.names[key] = Name(new)
        return Token(TokenType.name_, self.names[key].unparse())

    def handle_token(self, token: Any = None) -> Any:
        if self._held and token.type_ in (TokenType.space, TokenType.comment):
            self._held.append(token)
            return None
        done, self._held = self._held, []
        if token.type_ == TokenType.name_:
            self._held = [token]
            return done
        if done and token.raw_value in (b"scn", b"SCN"):
            done[0] = self._moved(done[0])
        return [*done, token]


def _with_moved_patterns(pdf: pikepdf.Pdf, page: pikepdf.Page, matrix: Matrix) -> Stream | None:
    """The page's content anew, if it paints with patterns.

    The page's own patterns are fixed to the page, whatever ``cm`` says. The old names must keep
    their meaning: other pages share them, and a form that inherits one moves it along already.
    """
    resources = page.obj.get("/Resources")
    patterns = resources.get("/Pattern") if isinstance(resources, Dictionary) else None
    if not isinstance(patterns, Dictionary):
        return None
    content = page.get_filtered_contents(mover := _PatternMover(pdf, page.obj, patterns, matrix))
    return pdf.make_stream(zlib.compress(content), Filter=Name.FlateDecode) if mover.names else None


def _move_content(
    pdf: pikepdf.Pdf, page: pikepdf.Page, matrix: Matrix, shown: Rectangle, ends: dict[int, Stream]
) -> None:
    """Draw the page through ``matrix``, and no more of it than was ``shown``.

    Args:
        ends: The streams made so far that close so many states, which pages share.
    """
    contents = page.obj.get("/Contents")
    if not isinstance(contents, Array | Stream):
        return
    streams = list(contents) if isinstance(contents, Array) else [contents]
    if (repainted := _with_moved_patterns(pdf, page, matrix)) is not None:
        streams = [repainted]
    start = b"%b cm %b\n" % (operands(matrix.shorthand, 6), clip(shown))
    # A stray Q would undo a matrix that follows a q, but does nothing to one that stands alone.
    if (depth := _open_states(page)) is not None:
        if depth not in ends:
            ends[depth] = pdf.make_stream(b"\nQ" * (depth + 1))
        start, streams = b"q " + start, [*streams, ends[depth]]
    page.obj.Contents = Array([pdf.make_stream(start), *streams])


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
    slanted = {index: one for index, one in wanted.items() if not one.is_affine}
    photos = dict(zip(slanted, corrected_photos(source, slanted), strict=True)) if slanted else {}
    with opened(source) as pdf:
        dropped = ["usage rights"] if remove_usage_rights(pdf) else []
        dropped += [Dropped.COLOUR_SPACE] * any(not one.keeps_colours for one in photos.values())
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
            if index in photos:
                show_only(pdf, page, photos[index], after)
            elif shifts:
                _move_content(pdf, page, matrix, before.box, ends)
                move_annotations(pdf, page.obj, matrix, before.box)
            if shifts:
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

"""Putting a matrix around what a page draws."""

import warnings
from itertools import accumulate
from typing import Any

import pikepdf
from pikepdf import Array, Dictionary, Matrix, Rectangle, Stream

from affinet.files.formats.pdf.geometry import clip, matrix_in, operands, written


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


def _move_patterns(pdf: pikepdf.Pdf, page: Any, matrix: Matrix) -> None:
    """Patterns are fixed to the page, whatever ``cm`` says. Other pages may share them."""
    resources = page.get("/Resources")
    patterns = resources.get("/Pattern") if isinstance(resources, Dictionary) else None
    if isinstance(patterns, Dictionary) and len(patterns):
        moved = {name: _moved_pattern(pdf, one, matrix) for name, one in patterns.items()}
        page.Resources = Dictionary({**dict(resources.items()), "/Pattern": Dictionary(moved)})


def move_content(
    pdf: pikepdf.Pdf, page: pikepdf.Page, matrix: Matrix, shown: Rectangle, ends: dict[int, Stream]
) -> None:
    """Draw the page through ``matrix``, and no more of it than was ``shown``. No stream is edited.

    Args:
        ends: The streams made so far that close so many states, which pages share.
    """
    contents = page.obj.get("/Contents")
    if not isinstance(contents, Array | Stream):
        return
    streams = list(contents) if isinstance(contents, Array) else [contents]
    start = b"%b cm %b\n" % (operands(matrix.shorthand, 6), clip(shown))
    # A stray Q would undo a matrix that follows a q, but does nothing to one that stands alone.
    if (depth := _open_states(page)) is not None:
        if depth not in ends:
            ends[depth] = pdf.make_stream(b"\nQ" * (depth + 1))
        start, streams = b"q " + start, [*streams, ends[depth]]
    page.obj.Contents = Array([pdf.make_stream(start), *streams])
    _move_patterns(pdf, page.obj, matrix)

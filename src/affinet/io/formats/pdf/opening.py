"""Opening a PDF as viewers do, and refusing one that cannot be saved again without loss."""

import io
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any

import pikepdf
from pikepdf import Array, Dictionary, Stream

from affinet.io.formats.base import Refused

_DECRYPT = "remove the encryption first, as with `qpdf --decrypt`"
_REBUILDING = "Attempting to reconstruct cross-reference table"
# Faults that common programs make, and that lose nothing. After others, qpdf may drop an object.
_HARMLESS = re.compile(
    "object has offset 0|reported number of objects|duplicated key|xref entry for the xref stream"
    "|extraneous whitespace|stream keyword (not )?followed by|expected endobj"
    "|accepting invalid xref table entry|out of range"
    "|(MediaBox|Resources) is (undefined|missing)|/Type key should be|creating a new page object"
    "|is direct; converting to indirect|Annots .*(duplicate|removing)"
    "|expected endstream|attempting to recover stream length|recovered stream length"
    f"|startxref was more than|recovered trailer has no /Root|file is damaged|{_REBUILDING}"
)
_OBJECT = re.compile(rb"\d\s+\d+\s+obj\b")
_USAGE_RIGHTS = ("/UR", "/UR3")


def reachable(pdf: pikepdf.Pdf) -> Iterator[Any]:
    """Every array, dictionary and stream that is in use, once. No stream's data is read."""
    waiting: list[Any] = [pdf.trailer]
    seen = set()
    while waiting:
        yield (parent := waiting.pop())
        for child in parent if isinstance(parent, Array) else (v for _, v in parent.items()):
            if isinstance(child, Array | Dictionary | Stream) and child.objgen not in seen:
                waiting.append(child)
                if child.is_indirect:
                    seen.add(child.objgen)


def damaged(complaint: object) -> Refused:
    cause = re.sub(r"^.*?>( \(.*?\)|,[^:]*)?: ", "", str(complaint))  # Without the stream's repr.
    return Refused(
        f"the PDF is damaged or cut short ({cause}); `qpdf in.pdf out.pdf` may repair it"
    )


def _is_cut_short(file: IO[bytes]) -> bool:
    """Whether objects follow the last ``startxref``. Other trailing bytes do no harm."""
    size, length = file.seek(0, io.SEEK_END), 1 << 12
    while True:
        file.seek(max(size - length, 0))
        _, found, rest = file.read().rpartition(b"startxref")
        if found or length >= size:
            return not found or _OBJECT.search(rest) is not None
        length *= 16


@contextmanager
def opened(file: IO[Any]) -> Iterator[pikepdf.Pdf]:
    # Recovery would turn such a file into a whole one, with pages or a revision missing.
    recover = not _is_cut_short(file)
    file.seek(0)
    try:
        with pikepdf.open(file, attempt_recovery=recover) as pdf:  # type: ignore[arg-type]
            yield pdf
    except pikepdf.PasswordError as error:
        raise Refused(f"the PDF is encrypted with a password; {_DECRYPT}") from error
    except pikepdf.PdfError as error:
        if "encryption" in str(error):
            raise Refused(f"the PDF is encrypted; {_DECRYPT}") from error
        raise damaged(error) from error


def check_intact(pdf: pikepdf.Pdf) -> None:
    """Refuse a file if what has been read of it so far is damaged."""
    warnings = pdf.get_warnings()
    for warning, following in zip(warnings, [*warnings[1:], ""], strict=False):
        # A wrong offset is mended by rebuilding the table, which warns of what it cannot find.
        if not _HARMLESS.search(warning) and _REBUILDING not in following:
            raise damaged(warning)
    if not len(pdf.pages):
        raise Refused("the PDF has no pages")


def remove_usage_rights(pdf: pikepdf.Pdf) -> bool:
    """Remove the signature that unlocks features of Adobe Reader, and say if there was one.

    It vouches for no content. Any change voids it, and Reader then shows an error.
    """
    permissions = pdf.Root.get("/Perms")
    if not isinstance(permissions, Dictionary):
        return False
    found = [key for key in _USAGE_RIGHTS if key in permissions]
    for key in found:
        del permissions[key]
    return bool(found)


def check_may_change(pdf: pikepdf.Pdf, only_rotate: bool) -> None:
    """Refuse to change a file that is signed, or whose owner forbids it.

    Args:
        only_rotate: No more than ``/Rotate`` changes, which has a permission of its own.
    """
    if any(isinstance(part, Dictionary) and "/ByteRange" in part for part in reachable(pdf)):
        raise Refused("the PDF is digitally signed, and any change would void the signature")
    if not pdf.is_encrypted or pdf.owner_password_matched or pdf.allow.modify_other:
        return
    if not pdf.allow.modify_assembly:
        raise Refused(
            "the PDF is encrypted, and its permissions forbid changes; its owner can lift them"
        )
    if not only_rotate:
        raise Refused(
            "the PDF is encrypted, and its permissions allow pages to be rotated but not deskewed; "
            "use --correct quarter-turns"
        )


def check_rewritable(file: IO[bytes]) -> None:
    """Refuse a file that allows no change at all, or is damaged anywhere."""
    with opened(file) as pdf:
        remove_usage_rights(pdf)
        check_may_change(pdf, only_rotate=True)
        check_intact(pdf)

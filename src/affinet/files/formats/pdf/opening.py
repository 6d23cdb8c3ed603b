"""Opening a PDF, and refusing one that cannot be saved again without loss."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any

import pikepdf
from pikepdf import Array, Dictionary, Stream

from affinet.files.formats.base import Refused

_DECRYPT = "remove the encryption first, as with `qpdf --decrypt`"
# Faults that common programs make, and that lose nothing. After others, qpdf may drop an object.
_HARMLESS = re.compile(
    "object has offset 0|reported number of objects|duplicated key|xref entry for the xref stream"
    "|extraneous whitespace|stream keyword (not )?followed by|expected endobj"
    "|accepting invalid xref table entry|out of range"
    "|(MediaBox|Resources) is (undefined|missing)|/Type key should be|creating a new page object"
    "|is direct; converting to indirect|Annots .*(duplicate|removing)"
)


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


def _damaged(complaint: object) -> Refused:
    cause = re.sub(r"^.*?>( \(.*?\)|,[^:]*)?: ", "", str(complaint))  # Without the stream's repr.
    return Refused(
        f"the PDF is damaged or cut short ({cause}); `qpdf in.pdf out.pdf` may repair it"
    )


@contextmanager
def opened(file: IO[Any]) -> Iterator[pikepdf.Pdf]:
    file.seek(0)
    try:
        # Recovery would turn a file that is cut short into a whole one with pages missing.
        with pikepdf.open(file, attempt_recovery=False) as pdf:  # type: ignore[arg-type]
            yield pdf
    except pikepdf.PasswordError as error:
        raise Refused(f"the PDF is encrypted with a password; {_DECRYPT}") from error
    except pikepdf.PdfError as error:
        if "encryption" in str(error):
            raise Refused(f"the PDF is encrypted; {_DECRYPT}") from error
        raise _damaged(error) from error


def check_intact(pdf: pikepdf.Pdf) -> None:
    """Refuse a file if what has been read of it so far is damaged."""
    for warning in pdf.get_warnings():
        if not _HARMLESS.search(warning):
            raise _damaged(warning)
    if not len(pdf.pages):
        raise Refused("the PDF has no pages")


def check_unlocked(file: IO[bytes]) -> None:
    """Refuse a file that is encrypted, signed or damaged anywhere."""
    with opened(file) as pdf:
        if pdf.is_encrypted:
            raise Refused(f"the PDF is encrypted, though it opens without a password; {_DECRYPT}")
        if any(isinstance(part, Dictionary) and "/ByteRange" in part for part in reachable(pdf)):
            raise Refused("the PDF is digitally signed, and any change would void the signature")
        check_intact(pdf)

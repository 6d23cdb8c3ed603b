"""Files that viewers open are straightened whole, and keep their protection."""

import io
import re

import pikepdf
import pytest
from pdf_files import (
    SHAPES,
    as_bytes,
    image_streams,
    new_pdf,
    pictures,
    reopened,
    rewritten,
    scanned,
    shown,
    turning,
    wrong_pixels,
)
from pikepdf import Dictionary, Encryption, Name, Permissions
from text_pages import page

from affinet.io.formats import FORMATS
from affinet.io.formats.base import Refused

CONTENTS = [SHAPES + b" %d 100 9 40 re f" % (40 * n) for n in (1, 2, 3)]


def saved(**options):
    return as_bytes(new_pdf(*CONTENTS), compress_streams=False, **options)


def revised():
    """The last page gets its content from an incremental update."""
    old = as_bytes(new_pdf(*CONTENTS[:2], b""))
    with reopened(old) as pdf:
        number, trailer = pdf.pages[2].Contents.objgen[0], pdf.trailer
        trailer.Prev = int(old.split()[-2])
        body = b"%d 0 obj\n<</Length %d>>\nstream\n" % (number, len(CONTENTS[2]))
        body += CONTENTS[2] + b"\nendstream\nendobj\n"
        table = b"xref\n%d 1\n%010d 00000 n \ntrailer\n" % (number, len(old)) + trailer.unparse()
    return old + body + table + b"\nstartxref\n%d\n%%%%EOF\n" % len(old + body)


def with_startxref_off(data, by):
    head, _, tail = data.rpartition(b"startxref")
    return head + b"startxref\n%d\n%%%%EOF\n" % (int(tail.split()[0]) + by)


LAYOUTS = {
    "plain": saved,
    "object streams": lambda: saved(object_stream_mode=pikepdf.ObjectStreamMode.generate),
    "linearized": lambda: saved(linearize=True),
    "revised": revised,
}
FLAWS = {
    "zeros after": lambda data: data + bytes(70_000),
    "HTML after": lambda data: data + b"<p>Your download has begun.</p>\n" * 99,
    "startxref late": lambda data: with_startxref_off(data, 1),
    "startxref early": lambda data: with_startxref_off(data, -7),
    "all offsets": lambda data: data.replace(b"\n", b"\n%added\n", 1),
    "length": lambda data: re.sub(rb"/Length \d\d\b(?= ?>>)", b"/Length 10", data),
}


@pytest.mark.parametrize("flaw", FLAWS)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_flaw_that_viewers_forgive_loses_no_page(layout, flaw):
    whole = LAYOUTS[layout]()
    flawed = FLAWS[flaw](whole)
    assert flawed != whole
    FORMATS["PDF"].check_rewritable(io.BytesIO(flawed))
    result = rewritten(flawed, 5, None, 5)
    with pikepdf.open(io.BytesIO(result), attempt_recovery=False) as pdf:
        assert (len(pdf.pages), pdf.get_warnings()) == (3, [])
    for index, degrees in enumerate([5, 0, 5]):
        assert wrong_pixels(shown(whole, index), shown(result, index), degrees) == 0


@pytest.mark.parametrize("layout", ["plain", "linearized"])
def test_a_file_that_lacks_its_end_or_a_page_is_refused(layout):
    whole = LAYOUTS[layout]()
    last_page = list(re.finditer(rb"\d+ 0 obj\s*<< /Contents.*?endobj", whole, re.DOTALL))[-1]
    for data in whole[: last_page.end()], whole.replace(last_page[0], b""):
        with pytest.raises(Refused, match="damaged or cut short"):
            pictures(data)


@pytest.mark.parametrize(
    "cipher", [{"R": 6}, {"R": 4}, {"R": 3, "aes": False, "metadata": False}], ids=str
)
def test_a_file_with_only_an_owner_password_stays_encrypted(cipher):
    allow = Permissions(extract=False, print_highres=False)
    source = as_bytes(scanned(page()), encryption=Encryption("owner", "", allow=allow, **cipher))
    result = rewritten(source, 5)
    with reopened(source) as old, pikepdf.open(io.BytesIO(result), password="owner") as new:
        assert new.owner_password_matched
        assert (new.allow, new.encryption.R) == (old.allow, cipher["R"])
    assert image_streams(result) == image_streams(source)
    assert wrong_pixels(shown(source), shown(result), 5) == 0


def test_permission_to_rotate_is_no_permission_to_deskew():
    allow = Permissions(modify_other=False, modify_assembly=True)
    source = as_bytes(new_pdf(), encryption=Encryption("owner", "", allow=allow))
    with reopened(rewritten(source, 90)) as result:
        assert result.pages[0].Rotate == 90
    with pytest.raises(Refused, match="rotated but not deskewed"):
        rewritten(source, 5)


def test_usage_rights_are_removed_and_named_but_a_certificate_is_respected():
    pdf = new_pdf()
    signature = Dictionary(Type=Name.Sig, ByteRange=[0, 1, 2, 3], Contents=b"\0")
    pdf.Root.Perms = Dictionary(UR3=signature)
    FORMATS["PDF"].check_rewritable(source := io.BytesIO(as_bytes(pdf)))
    correction, file = turning(pictures(pdf)[0].size, 5), io.BytesIO()
    assert FORMATS["PDF"].rewrite(source, [], [correction], file) == ["usage rights"]
    assert b"/ByteRange" not in file.getvalue()
    pdf.Root.Perms.DocMDP = signature
    with pytest.raises(Refused, match="digitally signed"):
        FORMATS["PDF"].check_rewritable(io.BytesIO(as_bytes(pdf)))

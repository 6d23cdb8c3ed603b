"""Rendering PDF pages, and refusing files."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pikepdf
import pytest
import torch
from pdf_files import SHAPES, as_bytes, new_pdf, pictures, rewritten, scanned
from pikepdf import Dictionary, Name
from PIL import Image
from text_pages import page

import affinet as an
from affinet.io.finding import find_images
from affinet.io.formats.pdf import rendering
from affinet.io.pixel_limit import limited_to

LEVEL = b"BT /F 12 Tf 100 150 Td (Some words) Tj ET "


@pytest.mark.parametrize("dpi", [100, 203, 300])
def test_a_scan_is_read_as_its_own_pixels(dpi):
    scan = page().convert("1")
    (picture,) = pictures(scanned(scan, dpi=dpi))
    assert picture.dpi == pytest.approx((dpi, dpi), rel=1e-3)
    assert np.array_equal(picture.samples[..., 0] > 0, np.asarray(scan))


@pytest.mark.parametrize(
    ("pixels", "dpi", "expected"),
    [
        ((4000, 5000), 600, (2500, 2000)),
        ((1500, 2000), 72, (2000, 1500)),  # A photo, at a pixel a point.
        ((30, 40), 10, (800, 600)),  # A backdrop.
    ],
)
def test_the_resolution_is_the_scans_within_reason(pixels, dpi, expected):
    assert pictures(scanned(Image.new("1", pixels), dpi=dpi))[0].size == expected


def test_a_scan_is_found_inside_a_form_and_a_fax_is_made_square():
    source, pdf = scanned(Image.new("1", (600, 300))), new_pdf(b"0.5 0 0 1 0 0 cm /Scan Do")
    form = pdf.copy_foreign(source.pages[0].as_form_xobject())
    pdf.pages[0].Resources.XObject, pdf.pages[0].MediaBox = {"/Scan": form}, [0, 0, 216, 216]
    assert pictures(pdf)[0].size == (600, 600)


def test_the_unit_of_length_counts():
    assert pictures(new_pdf(MediaBox=[0, 0, 36, 72], UserUnit=4))[0].size == (800, 400)


@pytest.mark.parametrize("box", [(14400, 14400), (200000, 3), (595, 842)])
def test_a_page_of_any_size_is_rendered_within_the_limit(box):
    with limited_to(40_000):
        (picture,) = pictures(new_pdf(MediaBox=[0, 0, *box], UserUnit=75000))
    assert 20_000 < picture.size[0] * picture.size[1] <= 40_000


def test_read_image_renders_only_the_page_asked_for(tmp_path, monkeypatch):
    new_pdf(b"", SHAPES, b"").save(path := tmp_path / "a.pdf")
    assert an.read_image(path).shape == (1, 833, 556)
    calls, render = [], rendering._render
    monkeypatch.setattr(rendering, "_render", lambda *args: calls.append(1) or render(*args))
    assert an.read_image(path, page=2)[:, 720, 140].tolist() == [0, 0, 1]
    assert len(calls) == 1
    with pytest.raises(ValueError, match="no page 9; its last is page 3"):
        an.read_image(path, page=9)


def test_threads_may_read_at_once(tmp_path):
    scanned(page()).save(path := tmp_path / "a.pdf")
    with ThreadPoolExecutor(4) as pool:
        first, *others = pool.map(an.read_image, [path] * 16)
    assert all(torch.equal(first, other) for other in others)


def test_a_long_file_is_opened_no_more_often_than_a_shorter_one(monkeypatch):
    """Each opening reads the whole file's index, so their number must not grow with the file."""
    openings, real = [], rendering.pdfium.PdfDocument
    monkeypatch.setattr(rendering.pdfium, "PdfDocument", lambda f: openings.append(f) or real(f))
    counts = []
    for pages in 128, 384:
        openings.clear()
        rewritten(new_pdf(*[b""] * pages, MediaBox=[0, 0, 9, 9]), *[90] * pages)
        counts.append(len(openings))
    assert 0 < counts[1] <= counts[0]


@pytest.mark.parametrize("name", ["a.pdf", "no\u00a0break.pdf"])
def test_pdfium_calls_no_python_in_which_an_interrupt_would_be_lost(name, tmp_path, monkeypatch):
    given, real = [], rendering.pdfium.PdfDocument
    monkeypatch.setattr(rendering.pdfium, "PdfDocument", lambda f: given.append(f) or real(f))
    new_pdf().save(path := tmp_path / name)
    assert an.read_image(path).shape == (3, 833, 556)
    assert given in ([str(path.resolve())], [path.read_bytes()])


def signed():
    pdf = new_pdf()
    value = Dictionary(ByteRange=[0, 1, 2, 3], Contents=b"\0")
    field = pdf.make_indirect(Dictionary(FT=Name.Sig, T="signature", V=value))
    pdf.Root.AcroForm = Dictionary(Fields=[Dictionary(T="group", Kids=[field])])
    return as_bytes(pdf)


def locked(user):
    allow = pikepdf.Permissions(modify_other=False, modify_assembly=False)
    return as_bytes(new_pdf(), encryption=pikepdf.Encryption("owner", user, allow=allow))


REFUSED = {
    "password": (lambda: locked("user"), "encrypted with a password"),
    "owner": (lambda: locked(""), "permissions forbid changes"),
    "signed": (signed, "digitally signed"),
    "cut": (lambda: as_bytes(scanned(page(), page()))[:-3000], "damaged or cut short"),
    "header": (lambda: b"%PDF-1.7\n", "damaged or cut short"),
    "empty": (lambda: as_bytes(pikepdf.new()), "has no pages"),
}


def test_a_refused_file_is_named_with_the_cause_and_the_rest_are_done(tmp_path):
    (folder := tmp_path / "in").mkdir()
    files = {name: make() for name, (make, _) in REFUSED.items()}
    for name, data in files.items():
        (folder / f"{name}.pdf").write_bytes(data)
    unsigned = new_pdf(LEVEL)
    unsigned.Root.AcroForm = Dictionary(Fields=[Dictionary(FT=Name.Sig, T="to be signed")])
    (folder / "z.PDF").write_bytes(b"junk\n" + as_bytes(unsigned))
    results = an.straighten(folder, tmp_path / "out", model="text", quiet=True)
    errors = {one.input: one.error for one in results if isinstance(one, an.Failure)}
    for name, (_, cause) in REFUSED.items():
        path = folder / f"{name}.pdf"
        assert errors[str(path)].startswith(f"{path}: the PDF ")
        assert cause in errors[str(path)]
        assert "_io." not in errors[str(path)]
        assert path.read_bytes() == files[name]
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["z.PDF"]


@pytest.mark.parametrize("name", ["owner", "signed"])
def test_a_file_that_must_not_change_can_still_be_looked_at(name, tmp_path):
    (path := tmp_path / "a.pdf").write_bytes(REFUSED[name][0]())
    assert an.read_image(path).shape == (3, 833, 556)
    assert isinstance(an.straighten(path, model="text", quiet=True)[0], an.PageResult)


def test_folders_of_examples_hold_no_pdfs(tmp_path):
    new_pdf().save(tmp_path / "licence.pdf")
    with pytest.raises(ValueError, match=r"holds no images.* or PNM files"):
        find_images(tmp_path)
    page().save(tmp_path / "a.png")
    assert find_images(tmp_path) == [tmp_path / "a.png"]
    assert len(an.data.ImageFolder(tmp_path)) == 1


def test_the_libraries_load_only_for_a_pdf():
    code = (
        "import sys, affinet.cli.main, affinet.tasks.straighten;"
        "assert not {'pikepdf', 'pypdfium2', 'ocrmypdf'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)

"""The plugin, in the real OCRmyPDF."""

import os
import shutil
import signal
import subprocess
import sys
from dataclasses import replace
from importlib.metadata import entry_points
from types import SimpleNamespace

import numpy as np
import pypdfium2 as pdfium
import pytest
import torch
from pdf_files import new_pdf, scanned, shown
from PIL import Image, ImageDraw, ImageOps
from text_pages import miss, page, turned

import affinet as an
from affinet.pages.rendering.pages import render_page

pytest.importorskip("ocrmypdf", reason="OCRmyPDF is not installed")
from affinet import ocrmypdf as plugin

needs_tesseract = pytest.mark.skipif(not shutil.which("tesseract"), reason="needs tesseract-ocr")
DEFAULTS = SimpleNamespace()


def run(folder, *arguments):
    command = [sys.executable, "-m", "ocrmypdf", "--plugin", "affinet.ocrmypdf", *arguments]
    command += ["--output-type", "pdf", "--optimize", "0", "in.pdf", "out.pdf"]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True)


@needs_tesseract
@pytest.mark.parametrize("workers", ["--use-threads", "--no-use-threads"])
def test_ocrmypdf_reads_pages_that_tesseract_alone_cannot_level(workers, tmp_path):
    sheet = render_page("prose", 200, inches=(2.5, 3), worn=False)
    scanned(*(turned(sheet.image, n) for n in (115, -93, 180)), dpi=200).save(tmp_path / "in.pdf")
    done = run(tmp_path, "--rotate-pages", "--deskew", "--jobs", "2", workers)
    assert done.returncode == 0, done.stderr
    found = an.straighten(tmp_path / "out.pdf", model="text", quiet=True)
    assert max(miss(one.angle, 0) for one in found) < 0.3
    words = set(sheet.text.split())
    with pdfium.PdfDocument(tmp_path / "out.pdf") as document:
        for one in document:
            assert len(words & set(one.get_textpage().get_text_range().split())) > 0.7 * len(words)


@needs_tesseract
def test_forked_workers_do_not_wait_for_their_parents_threads(tmp_path):
    scanned(turned(page(), 3), turned(page(), -3)).save(tmp_path / "in.pdf")
    code = (
        "import multiprocessing, ocrmypdf, torch;"
        "multiprocessing.set_start_method('fork');"
        "torch.set_num_threads(2); torch.ones(1 << 20).sin();"
        "ocrmypdf.ocr('in.pdf', 'out.pdf', plugins=['affinet.ocrmypdf'], deskew=True,"
        " use_threads=False, jobs=2, output_type='pdf', optimize=0, progress_bar=False);"
        "assert torch.get_num_threads() == 2"
    )
    with subprocess.Popen([sys.executable, "-c", code], cwd=tmp_path, process_group=0) as child:
        try:
            assert child.wait(300) == 0
        except subprocess.TimeoutExpired:
            os.killpg(child.pid, signal.SIGKILL)
            raise


@needs_tesseract
def test_a_typeset_page_follows_its_text_and_corners_are_not_cut_off(tmp_path):
    sheet = render_page("prose", 200, inches=(2.5, 3), worn=False)
    scan = turned(sheet.image, 12).convert("RGB")
    for x in 4, scan.width - 24:
        for y in 4, scan.height - 24:
            ImageDraw.Draw(scan).rectangle((x, y, x + 20, y + 20), "red")
    pdf = scanned(scan, dpi=200)
    caption = b"BT /F 9 Tf 50 60 Td (Figure 1: the letter as it came) Tj ET"
    content = b"0 -1 1 0 0 200 cm q 0.7 0 0 0.7 10 80 cm /Scan Do Q " + caption
    report = new_pdf(content, MediaBox=[0, 0, 300, 200])
    figure = report.copy_foreign(pdf.pages[0].as_form_xobject())
    report.pages[0].Resources.XObject = {"/Scan": figure}
    report.pages.extend(pdf.pages)
    report.save(tmp_path / "in.pdf")
    done = run(tmp_path, "--rotate-pages", "--deskew", "--force-ocr")
    assert done.returncode == 0, done.stderr
    result = (tmp_path / "out.pdf").read_bytes()

    def marks(pdf, index):
        """In each quarter of the page, where the red is and how much."""
        pixels = np.asarray(shown(pdf, index), int)
        red = np.argwhere(pixels[..., 0] - pixels[..., 1] > 128)
        quarters = (red > red.mean(0)) @ [1, 2]
        return np.array([[*red[quarters == n].mean(0), sum(quarters == n)] for n in range(4)])

    report.pages[0].Rotate = 270
    assert marks(result, 0)[:, :2] == pytest.approx(marks(report, 0)[:, :2], abs=2)
    areas = marks(result, 1)[:, 2]
    assert areas.min() > 0.8 * areas.max() > 80
    assert miss(an.straighten(tmp_path / "out.pdf", model="text", quiet=True)[1].angle, 0) < 0.3
    # The hidden text lies on the print, though the scan was scaled down to fit.
    rows, columns = np.nonzero(np.asarray(shown(result, 1)).max(-1) < 90)
    with pdfium.PdfDocument(result) as document:
        text = document[1].get_textpage()
        letters = [n for n in range(text.count_chars()) if text.get_text_range(n, 1).isalpha()]
        boxes = np.array([text.get_charbox(n) for n in letters])
    assert 2 * boxes[:, 0].min() == pytest.approx(columns.min(), abs=6)
    assert 2 * np.ptp(boxes[:, 1::2]) == pytest.approx(np.ptp(rows), abs=12)


def test_a_scanners_dark_border_may_be_cut_off(tmp_path):
    scan = ImageOps.expand(turned(page(), 3), 12, "black")
    scan.save(path := tmp_path / "page.png")
    assert plugin._Engine.get_deskew(path, DEFAULTS) == pytest.approx(-3, abs=0.3)
    with Image.open(path) as after:
        assert after.size == scan.size


@needs_tesseract
@pytest.mark.parametrize(("model", "cause"), [("digits", "not a model of pages"), ("no.x", "no.x")])
def test_a_wrong_model_is_a_bad_argument(model, cause, tmp_path):
    scanned(page()).save(tmp_path / "in.pdf")
    done = run(tmp_path, "--deskew", "--affinet-model", model)
    assert (done.returncode, cause in done.stderr, "Traceback" in done.stderr) == (1, True, False)


@pytest.mark.parametrize(("angle", "quarter", "skew"), [(0, 0, 0), (95, 270, -5), (-100, 90, 10)])
def test_the_turn_is_split_into_ocrmypdfs_two_answers(angle, quarter, skew, tmp_path):
    turned(page(), angle).save(path := tmp_path / "page.png")
    found = plugin._Engine.get_orientation(path, DEFAULTS)
    assert (found.angle, found.confidence > 14) == (quarter, True)
    assert plugin._Engine.get_deskew(path, DEFAULTS) == pytest.approx(skew, abs=0.3)


def test_a_blank_page_gets_no_answer(tmp_path):
    Image.new("L", (300, 400), 255).save(path := tmp_path / "page.png")
    assert plugin._Engine.get_orientation(path, DEFAULTS) == (0, 0)
    assert plugin._Engine.get_deskew(path, DEFAULTS) == 0


def test_an_unsure_page_gets_no_answer(tmp_path, monkeypatch):
    doubtful = an.load("text")
    doubtful.min_confidence = torch.inf
    monkeypatch.setattr(plugin, "_model", lambda name: doubtful)
    turned(page(), 95).save(path := tmp_path / "page.png")
    assert plugin._Engine.get_orientation(path, DEFAULTS) == (0, 0)
    assert plugin._Engine.get_deskew(path, DEFAULTS) == 0


def test_a_page_that_is_only_levelled_gets_its_skew_but_no_orientation(tmp_path, monkeypatch):
    estimate = plugin._estimate

    def levelled(*arguments):
        return replace(estimate(*arguments), levelled_only=torch.tensor([True]))

    monkeypatch.setattr(plugin, "_estimate", levelled)
    turned(page(), 80).save(path := tmp_path / "page.png")
    assert plugin._Engine.get_orientation(path, DEFAULTS) == (0, 0)
    assert plugin._Engine.get_deskew(path, DEFAULTS) == pytest.approx(10, abs=0.3)


def test_installing_does_not_switch_it_on():
    assert not [one for one in entry_points(group="ocrmypdf") if "affinet" in one.value]

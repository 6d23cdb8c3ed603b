"""The plugin, in the real OCRmyPDF."""

import shutil
import subprocess
import sys
from importlib.metadata import entry_points
from types import SimpleNamespace

import pypdfium2 as pdfium
import pytest
import torch
from pdf_files import scanned
from PIL import Image
from text_pages import miss, page, turned

import affinet as an
from affinet.data.text.pages import render_page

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
    doubtful.min_confidence = 2
    monkeypatch.setattr(plugin, "_model", lambda name: doubtful)
    turned(page(), 95).save(path := tmp_path / "page.png")
    assert plugin._Engine.get_orientation(path, DEFAULTS) == (0, 0)
    assert plugin._Engine.get_deskew(path, DEFAULTS) == 0


def test_a_page_that_is_only_levelled_gets_its_skew_but_no_orientation(tmp_path, monkeypatch):
    estimate = plugin._estimate

    def levelled(*arguments):
        found = estimate(*arguments)
        found.levelled_only = torch.tensor([True])
        return found

    monkeypatch.setattr(plugin, "_estimate", levelled)
    turned(page(), 80).save(path := tmp_path / "page.png")
    assert plugin._Engine.get_orientation(path, DEFAULTS) == (0, 0)
    assert plugin._Engine.get_deskew(path, DEFAULTS) == pytest.approx(10, abs=0.3)


def test_installing_does_not_switch_it_on():
    assert not [one for one in entry_points(group="ocrmypdf") if "affinet" in one.value]

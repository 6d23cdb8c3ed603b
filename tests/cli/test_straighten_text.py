import json
import math
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from text_pages import miss, page, sheared, turned

from affinet.files.reading import read_pages

SCANS = Path(__file__).parents[3] / "shared" / "data" / "pages"


@pytest.fixture
def straighten(affinet):
    def run(*arguments):
        result = affinet("straighten", *arguments, "--model", "text", "--json")
        assert result.status == 0, result.err
        return [json.loads(line) for line in result.out.splitlines()]

    return run


def test_straight_and_blank_files_are_copied_and_the_reason_given(straighten):
    page().save("a.jpg")
    Image.new("L", (200, 300), 240).save("b.jpg")
    lines = straighten("a.jpg", "b.jpg", "-o", "out")
    assert [line["reason"] for line in lines] == ["straight", "no text"]
    for line in lines:
        assert Path(line["output"]).read_bytes() == Path(line["input"]).read_bytes()


def test_a_fax_keeps_its_depth_and_its_resolutions_turn_with_it(straighten):
    upright = page(dpi=200).convert("1", dither=Image.Dither.NONE)
    first, second = upright.rotate(90, expand=True), turned(upright.convert("L"), 160).convert("1")
    first.save("a.tif", save_all=True, append_images=[second], dpi=(196, 204), compression="group4")
    lines = straighten("a.tif", "-o", "out")
    on_paper = 180 - math.degrees(math.atan(math.tan(math.radians(20)) * 196 / 204))
    assert miss(lines[1]["angle"], on_paper) < 0.1
    quarter, oblique = read_pages("out/a.tif")
    assert (quarter.dpi, oblique.dpi) == ((204, 196), (196, 204))
    assert quarter.bilevel
    assert oblique.bilevel
    assert np.array_equal(quarter.samples[..., 0] > 0, upright)


def test_a_quarter_turn_of_a_jpeg_is_saved_without_loss(straighten):
    page().rotate(180).save("a.jpg")
    (line,) = straighten("a.jpg", "-o", "out")
    assert Path(line["output"]) == Path("out/a.png")
    assert np.array_equal(Image.open("out/a.png"), np.array(Image.open("a.jpg"))[::-1, ::-1])


def test_shear_tolerance_and_limits_are_options(straighten, affinet):
    turned(sheared(page(), 12), 1).save("a.png")
    options = [("--tolerance", 2), ("--max-angle", 0.5), ("--tolerance", 2, "--shear")]
    lines = [straighten("a.png", "--estimate-only", *extra)[0] for extra in options]
    assert [line.get("reason") for line in lines] == ["straight", "past a limit", None]
    assert affinet("straighten", "a.png", "-m", "digits", "--shear", "-o", "out").status == 2


@pytest.mark.skipif(not shutil.which("tesseract"), reason="Tesseract is not installed")
def test_tesseract_reads_a_straightened_page(straighten, monkeypatch):
    monkeypatch.setenv("OMP_THREAD_LIMIT", "1")
    page("sparse", 200).save("upright.png")
    turned(page("sparse", 200), 205).save("a.png")
    straighten("a.png", "-o", "out")
    upright, crooked, mended = (
        subprocess.run(["tesseract", name, "-"], capture_output=True, text=True).stdout.split()
        for name in ("upright.png", "a.png", "out/a.png")
    )
    assert mended == upright != crooked


@pytest.mark.skipif(not SCANS.is_dir(), reason="the real scans are not here")
def test_a_real_scan_comes_back_from_any_angle(straighten):
    scan = Image.open(SCANS / "zanotti-78.jpg").convert("L")
    turned(scan, -147).save("a.bmp")
    unturned, crooked = straighten(SCANS / "zanotti-78.jpg", "a.bmp", "--estimate-only")
    assert abs(unturned["angle"]) < 3
    assert miss(crooked["angle"], unturned["angle"] - 147) < 0.1

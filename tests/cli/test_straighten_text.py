import json
import math
import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps
from text_pages import miss, page, sheared, turned

from affinet.canonical import TiledCanonicalizer
from affinet.io.reading import read_pages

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
    assert miss(lines[1]["applied_angle"], on_paper) < 0.1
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


def test_a_pipelines_options_are_flags(straighten):
    turned(page(), 183).save("a.jpg")
    flags = "--correct", "quarter-turns", "--canvas", "keep", "--keep-format", "--jobs", 2
    (line,) = straighten("a.jpg", "-o", "out", *flags, "--max-pixels", 200_000)
    assert miss(line["angle"], 183) < 0.2
    assert (line["output"], line["matrix"][0][:2]) == ("out/a.jpg", [-1, 0])
    assert (line["levelled_only"], line["up_confidence"] > 0.5) == (False, True)


@pytest.mark.parametrize("flag", [("--correct", "skew"), ("--canvas", "crop")])
def test_a_flag_for_pages_is_refused_for_other_models(affinet, flag):
    status, _, err = affinet("straighten", "a.png", "-m", "digits", "-o", "out", *flag)
    assert status == 2
    assert f"{flag[0]} is not an option" in err or f"{flag[0]} must be one of grow;" in err


@pytest.mark.parametrize(
    ("options", "said"),
    [
        (("--correct", "quarter-turns"), "a.png: turned +90.0°, confidence"),
        (("--tolerance", 5), "a.png: turned +90.0°, confidence"),
        (("--correct", "skew"), "a.png: turned +3.0°, confidence"),
        (("--max-angle", 45), "a.png: confidence"),
    ],
)
def test_the_line_says_what_was_applied(affinet, options, said):
    turned(page(), 93).save("a.png")
    assert affinet("straighten", "a.png", "-m", "text", "-o", "out", *options).out.startswith(said)


def test_a_straight_page_is_said_to_be_cropped_only(affinet):
    ImageOps.expand(page(), 30, 0).save("a.png")
    out = affinet("straighten", "a.png", "-m", "text", "-o", "out", "--canvas", "crop").out
    assert out.endswith(", cropped only -> out/a.png\n")


def test_a_page_whose_top_is_unknown_is_said_to_be_levelled_only(affinet, monkeypatch):
    turned(page(), 3).save("a.png")
    page().save("b.png")
    command = "straighten", "a.png", "b.png", "-m", "text", "--estimate-only"
    assert affinet(*command).err.endswith("1 to straighten, 1 left alone, 0 failed\n")
    propose = TiledCanonicalizer.propose

    def unsure(*arguments):
        return [replace(one, levelled_only=torch.tensor([True])) for one in propose(*arguments)]

    monkeypatch.setattr(TiledCanonicalizer, "propose", unsure)
    _, out, err = affinet(*command)
    crooked, level = out.splitlines()
    assert crooked.endswith(", levelled only: cannot tell which way is up")
    assert level.endswith(", left alone (straight): cannot tell which way is up")
    assert err.endswith("0 failed; 2 levelled only (cannot tell which way is up)\n")

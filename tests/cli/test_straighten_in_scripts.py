import io
import json
import os
import sys
from pathlib import Path

import numpy as np
import pytest
from pdf_files import pictures, scanned
from PIL import Image
from text_pages import page, turned

from affinet.cli.main import main
from affinet.io.reading import read_pages


def upside_down(name, **options):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    page().rotate(180).save(name, **options)
    return name


def files_in(folder):
    return {str(path.relative_to(folder)) for path in Path(folder).rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("source", "output", "kind"),
    [("a.jpg", "b.JPEG", "JPEG"), ("a.jpg", "sub/b.png", "PNG"), ("a.png", "b.tif", "TIFF")],
)
def test_one_input_may_be_written_to_a_file_whose_suffix_gives_the_format(
    affinet, source, output, kind
):
    assert affinet("straighten", upside_down(source), "-o", output).out.endswith(f"-> {output}\n")
    assert Image.open(output).format == kind
    assert np.abs(np.array(Image.open(output), int) - page()).mean() < 3


def test_an_output_file_is_replaced_only_on_request_and_never_if_it_is_the_input(affinet):
    scanned(page().rotate(180)).save("a.pdf")
    Path("b.pdf").write_text("mine")
    command = "straighten", "a.pdf", "-o"
    assert "--overwrite replaces it" in affinet(*command, "b.pdf").err
    assert Path("b.pdf").read_text() == "mine"
    assert "--in-place" in affinet(*command, "./a.pdf", "--overwrite").err
    assert affinet(*command, "b.pdf", "--overwrite").status == 0
    assert affinet(*command, "b.pdf", "--skip-done")[:2] == (0, "")
    assert sorted(os.listdir()) == ["a.pdf", "b.pdf"]


@pytest.mark.parametrize(
    ("arguments", "status", "cause"),
    [
        ("a.png b.tif -o c.pdf", 2, "needs a single input file"),
        (". -o -", 2, "needs a single input file"),
        ("a.png -o c.pdf", 1, "the output is named as a PDF"),
        ("b.tif -o c.png", 1, "cannot hold its several pages"),
        ("a.png -o c.png --copy-others", 2, "needs an output folder"),
        ("- --in-place", 2, "cannot replace standard input"),
        ("a.png --in-place --review r.html", 2, "review first"),
        ("a.png --review b.tif", 2, "--review must name a file that ends in .html"),
        ("- --estimate-only --apply -", 2, "--apply cannot read standard input"),
        ("a.png -o out --pages 3-1", 2, "--pages must be"),
        ("b.tif -o out --pages 3-", 1, "it has 2 pages, of which --pages selects none"),
        ("a.png -o out --max-skew 50", 2, "--max-skew must be"),
        ("a.png -o out --max-skew 5 -m digits", 2, "--max-skew needs a model of pages"),
        ("a.png -o out --instances", 2, "--instances needs a model of one reference"),
    ],
)
def test_what_cannot_be_done_is_refused_and_writes_nothing(affinet, arguments, status, cause):
    upside_down("a.png")
    upside_down("b.tif", save_all=True, append_images=[page().copy()])
    run = affinet("straighten", *arguments.split())
    assert (run.status, run.out) == (status, "")
    assert cause in run.err
    assert files_in(".") == {"a.png", "b.tif"}


def test_a_slash_makes_any_name_a_folder(affinet):
    affinet("straighten", upside_down("a.png"), "-o", "b.png/")
    assert files_in("b.png") == {"a.png"}


@pytest.fixture
def piped(capsysbinary, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)

    def run(content, *arguments):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(content)))
        with pytest.raises(SystemExit) as stop:
            main(["straighten", "-", *arguments])
        return stop.value.code, *capsysbinary.readouterr()

    return run


def test_standard_output_carries_the_image_in_its_own_format_and_nothing_else(piped):
    content = Path(upside_down("a.jpg")).read_bytes()
    status, out, err = piped(content, "-o", "-", "--json")
    assert (status, out[:2], out[-2:]) == (0, b"\xff\xd8", b"\xff\xd9")
    assert np.abs(np.array(Image.open(io.BytesIO(out)), int) - page()).mean() < 3
    result = json.loads(err.splitlines()[0])
    assert (result["input"], result["output"]) == ("-", "-")
    assert piped(content, "-o", "out")[0] == 0
    assert files_in(".") == {"a.jpg", "out/stdin.png"}


def test_bad_standard_input_gives_no_output(piped):
    status, out, err = piped(b"text", "-o", "-", "--json")
    assert (status, out) == (1, b"")
    assert err.startswith(b"error: -: not a readable")


def test_corrections_may_be_piped_in(affinet, monkeypatch):
    line = json.dumps({"input": upside_down("a.png"), "page": 1, "angle": 90})
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(line.encode())))
    assert "turned +90.0°" in affinet("straighten", "a.png", "-o", "out", "--apply", "-").out


def test_copy_others_completes_a_library(affinet):
    upside_down("in/2024/a.png")
    others = {"2024/a.xmp", "2024/.picasa.ini", "videos/clip.mov", ".albums/cover.png"}
    for name in *others, "Thumbs.db":
        Path("in", name).parent.mkdir(exist_ok=True)
        Path("in", name).write_text(name)
    Path("in/empty").mkdir()
    os.utime("in/videos/clip.mov", (1e9, 1e9))
    os.chmod("in/2024/a.xmp", 0o600)
    command = "straighten", "in", "-o", "in/out", "--copy-others", "--skip-done"
    assert "Copied 4 other files" in affinet(*command).err
    assert "Copied" not in affinet(*command).err
    assert files_in("in/out") == {"2024/a.png", *others}
    assert all(Path("in/out", name).read_text() == name for name in others)
    assert Path("in/out/empty").is_dir()
    assert os.stat("in/out/videos/clip.mov").st_mtime == 1e9
    assert os.stat("in/out/2024/a.xmp").st_mode & 0o077 == 0


def test_copy_others_takes_named_files_and_replaces_nothing(affinet):
    Path("out").mkdir()
    for name in "a.xmp", "out/a.xmp":
        Path(name).write_text(name)
    named = upside_down("a.png"), "a.xmp", upside_down("a.dng", format="TIFF")
    assert affinet("straighten", *named, "-o", "out", "--copy-others").status == 0
    texts = [Path("out", name).read_text() for name in ("a.xmp", "a-2.xmp")]
    assert texts == ["out/a.xmp", "a.xmp"]
    assert Path("out/a.dng").read_bytes() == Path("a.dng").read_bytes()


def test_a_file_that_fails_is_copied_until_it_has_a_result(affinet):
    content = Path(upside_down("in/a.png")).read_bytes()
    command = "straighten", "in", "-o", "out", "--copy-others"
    run = affinet(*command, "--max-pixels", 100)
    assert (run.status, "Copied 1 failed file" in run.err) == (1, True)
    assert Path("out/a.png").read_bytes() == content
    assert affinet(*command, "--skip-done").status == 0
    assert affinet(*command, "--overwrite", "--max-pixels", 100).status == 1
    assert files_in("out") == {"a.png"}
    np.testing.assert_array_equal(Image.open("out/a.png"), page())
    affinet("straighten", "in", "-o", "in", "--copy-others")
    assert Path("in/a.png").read_bytes() == content


@pytest.mark.parametrize("name", ["a.tif", "a.pdf"])
def test_pages_that_are_not_selected_are_kept_and_not_reported(affinet, name):
    wrong = page().rotate(180)
    wrong.save(name, save_all=True, append_images=[wrong.copy() for _ in range(4)], resolution=100)
    out = affinet("straighten", name, "-o", "out", "--pages", "4, 1-2,9-", "--json").out
    assert [json.loads(line)["page"] for line in out.splitlines()] == [1, 2, 4]
    written = (
        read_pages("out/a.tif") if name == "a.tif" else pictures(Path("out/a.pdf").read_bytes())
    )
    upright = [np.abs(one.samples[..., 0].astype(int) - page()).mean() < 3 for one in written]
    assert upright == [True, True, False, True, False]


def test_max_skew_blocks_no_quarter_turn(affinet):
    for angle in 3, 20, 93, 110:
        turned(page(), angle).save(f"{angle:03}.png")
    out = affinet("straighten", ".", "--estimate-only", "--max-skew", 5, "--json").out
    lines = [json.loads(line) for line in out.splitlines()]
    assert [round(line["applied_angle"]) for line in lines] == [3, 0, 93, 90]
    assert [round(line["angle"]) for line in lines] == [3, 20, 93, 110]
    assert lines[1]["reason"] == "past a limit"
    assert "skew past a limit" in affinet("straighten", "110.png", "-o", "out", "--max-skew", 5).out
    np.testing.assert_array_equal(Image.open("out/110.png"), np.rot90(Image.open("110.png"), -1))

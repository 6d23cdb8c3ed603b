import json
import os
from dataclasses import asdict
from pathlib import Path

import numpy as np
import pytest
from pdf_files import image_streams, pictures, scanned
from PIL import Image
from text_pages import miss, page, turned

import affinet as an
from affinet.io.reading import read_pages


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("in").mkdir()
    page().save("in/a.png")


def write(*lines):
    texts = [line if isinstance(line, str) else json.dumps(line) for line in lines]
    Path("c.jsonl").write_text("\n".join(texts))


def applied(*lines, **options):
    write(*lines)
    return an.straighten("in", "out", apply="c.jsonl", **options)


def line(name="in/a.png", page=1, **fields):
    return {"input": name, "page": page, **fields}


def test_an_angle_replaces_the_estimate_and_other_pages_keep_theirs():
    turned(page(), 7).save("in/b.tif", save_all=True, append_images=[turned(page(), 7)])
    a, first, second = applied(line(angle=90), line("./in/b.tif", 2, angle=-3), max_angle=20)
    assert (a.angle, a.applied_angle, a.confidence) == (90, 90, 1)
    np.testing.assert_array_equal(Image.open(a.output), page().rotate(-90, expand=True))
    assert (miss(first.applied_angle, 7) < 0.3, second.applied_angle) == (True, -3)


def test_an_angle_is_measured_after_exif_orientation():
    exif = Image.Exif()
    exif[0x0112] = 6
    page().transpose(Image.Transpose.ROTATE_90).save("in/a.png", exif=exif)
    (result,) = applied(line(angle=180))
    np.testing.assert_array_equal(
        next(read_pages(result.output)).samples[..., 0], page().rotate(180)
    )


def test_unedited_json_gives_the_same_files_and_an_edited_angle_is_applied():
    turned(page(), 7).save("in/b.png")
    turned(page(), 100).save("in/c.png")
    Path("in/broken.png").write_text("text")
    first = an.straighten("in", "first", max_angle=20)
    lines = {result.input: asdict(result) for result in first}
    assert (lines["in/c.png"]["changed"], round(lines["in/c.png"]["angle"])) == (False, 100)
    applied(*lines.values())  # Without the limit, so the model alone would rotate c.png.
    for name in "a.png", "b.png", "c.png":
        assert Path("out", name).read_bytes() == Path("first", name).read_bytes()

    def turn(name, **edit):
        results = applied(lines[name] | edit, max_angle=20)
        return round(next(one for one in results if one.input == name).applied_angle)

    assert turn("in/c.png", angle=90) == 90
    assert turn("in/c.png", changed=True) == 100
    assert turn("in/b.png", changed=False) == 0


def test_corners_give_the_paper_from_the_front():
    corners = [[40, 30], [280, 50], [300, 380], [20, 360]]
    (result,) = applied(line(corners=corners), canvas="crop")
    ends = np.c_[corners, np.ones(4)] @ np.transpose(result.matrix)
    width, height = Image.open(result.output).size
    expected = np.array([[0, 0], [width, 0], [width, height], [0, height]]) - 0.5
    np.testing.assert_allclose(ends[:, :2] / ends[:, 2:], expected, atol=0.01)
    assert result.corners == corners


@pytest.mark.parametrize("rotate", [0, 90])
def test_corners_resample_a_pdf_page_only_if_it_is_a_single_photo(rotate):
    photo = page().convert("RGB")
    photo.paste((255, 0, 0), (60, 60, 80, 80))
    pdf = scanned(photo, photo)
    pdf.pages[1].contents_add(b"0 0 5 5 re f")
    for one in pdf.pages:
        one.Rotate = rotate
    pdf.save("in/b.pdf")
    corners = [[40, 30], [280, 50], [310, 310], [10, 290]]
    _, *results = applied(*(line("in/b.pdf", number, corners=corners) for number in (1, 2)))
    assert [result.resampled for result in results] == [True, None]
    assert [result.matrix[2] == [0, 0, 1] for result in results] == [False, True]
    before, after = Path("in/b.pdf").read_bytes(), Path("out/b.pdf").read_bytes()
    assert len(set(image_streams(after)) - set(image_streams(before))) == 1

    def red_spot(picture):
        red, green = picture.samples[..., 0].astype(int), picture.samples[..., 1]
        return np.argwhere(red - green > 150).mean(0)[::-1]

    for result, old, new in zip(results, pictures(before), pictures(after), strict=True):
        x, y, w = np.array(result.matrix) @ [*red_spot(old), 1]
        np.testing.assert_allclose(
            red_spot(new) * old.dpi[0] / new.dpi[0], (x / w, y / w), atol=1.5
        )


@pytest.mark.parametrize(
    ("wrong", "cause"),
    [
        ('{"input": "in/a.png",', "not JSON"),
        ("[1]", "must be a JSON object"),
        ("[" * 100_000, "not JSON"),
        (line("in/gone.png", angle=1), "in/gone.png is not among the inputs"),
        (line(page=2, angle=1), "has no page 2, only 1 page"),
        (line("in/b.pdf", 3, angle=1), "has no page 3, only 2 pages"),
        (line(page=0, angle=1), '"page" must be'),
        (line(page=True, angle=1), '"page" must be'),
        ({"input": "in/a.png", "angle": 1}, 'needs "page"'),
        (line(), 'either "angle" or "corners"'),
        (line(angle="90"), '"angle" must be a number'),
        (line(angle=float("nan")), '"angle" must be a number'),
        (line(corners=[[0, 0], [9, 0], [9, 9]]), "four points"),
        (line(corners=[[0, 0], [0, 9], [9, 9], [9, 0]]), "clockwise"),
        (line(angle=1, corners=[[0, 0], [9, 0], [9, 9], [0, 9]]), "remove one"),
        (line("in/b.pdf", angle=2), "line 1 gives page 1 of in/b.pdf another correction"),
        (line(angle=1, sha256="0123"), "has changed since it was reviewed"),
        (line(angle=1, output="in/a.png"), "before --in-place replaced it"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_wrong_line_is_named_and_nothing_is_written(wrong, cause):
    scanned(page(), page()).save("in/b.pdf")
    with pytest.raises(ValueError, match=r"c\.jsonl, line 3: ") as raised:
        applied(line("in/b.pdf", angle=1), "", wrong, review="review.html")
    assert cause in str(raised.value)
    assert sorted(os.listdir()) == ["c.jsonl", "in"]


def test_an_empty_file_is_refused():
    with pytest.raises(ValueError, match="holds no corrections"):
        applied("")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_the_file_may_be_saved_as_on_windows(encoding):
    Path("in/a.png").rename("in/e\u0301.png")
    text = json.dumps(line("in/\u00e9.png", angle=180), ensure_ascii=False)
    Path("c.jsonl").write_bytes(f"{text}\r\n\r\n".encode(encoding))
    assert an.straighten("in", apply="c.jsonl")[0].applied_angle == 180


def test_skip_done_repeats_only_the_files_whose_corrections_have_changed():
    page(seed=1).save("in/b.png")
    an.straighten("in", "out")
    options = {"skip_done": True, "overwrite": True}
    assert [result.output for result in applied(line(angle=180), **options)] == ["out/a.png"]
    assert applied(line(angle=180), **options) == []


def test_a_corrected_result_replaces_the_earlier_one_in_another_format():
    for name in "b", "c":
        turned(page(), 7).save(f"in/{name}.jpg")
    an.straighten("in", "out")
    Path("out/c.jpg").write_text("edited since")
    applied(line("in/b.jpg", angle=90), line("in/c.jpg", angle=90), overwrite=True)
    assert sorted(os.listdir("out")) == ["a.png", "b.png", "c.jpg", "c.png"]


def test_in_place_a_correction_is_not_applied_twice():
    write(line(angle=90))
    for keep_format in False, False, True:
        an.straighten("in", apply="c.jsonl", in_place=True, keep_format=keep_format)
        np.testing.assert_array_equal(Image.open("in/a.png"), page().rotate(-90, expand=True))

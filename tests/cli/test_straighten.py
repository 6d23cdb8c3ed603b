import json
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps
from pins import pin, pin_canonicalizer

import affinet as an
from affinet.data.folder import ImageFolder
from affinet.data.sample import sample_digits
from affinet.io.formats.base import Format
from affinet.io.reading import read_pages, read_picture
from affinet.pictures import to_tensor


@pytest.fixture
def straighten(affinet, monkeypatch):
    monkeypatch.setattr("affinet.tasks.loading.load", lambda name, backbone: pin_canonicalizer())

    def run(*arguments, status=0):
        result = affinet("straighten", *arguments, "--model", "pins", "--json")
        assert result.status == status, result.err
        return [json.loads(line) for line in result.out.splitlines()]

    return run


def save(image, name, **options):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    image.save(name, **options)
    return name


def stands_upright(path):
    shown = to_tensor(read_picture(path)).mean(0)
    ink = (shown - shown[0, 0]).abs()
    expected = pin_canonicalizer()(torch.tensor(np.array(pin()))[None, None]).image[0, 0]
    return (ink / ink.max() - expected).abs().sum() < 0.3 * expected.sum()


def test_json_gives_the_counter_clockwise_angle_and_the_matrix_that_was_applied(straighten):
    image = pin(30, canvas=(300, 200), corner=(190, 20))
    (line,) = straighten(save(image, "a.png"), "-o", "out")
    keys = ["input", "page", "output", "changed", "matrix", "angle", "confidence", "applied_angle"]
    assert list(line) == keys
    assert line["applied_angle"] == pytest.approx(line["angle"], abs=1e-3)
    assert (line["input"], line["page"], line["changed"]) == ("a.png", 1, True)
    assert line["angle"] == pytest.approx(30, abs=1)
    assert stands_upright(line["output"])
    ys, xs = np.nonzero(np.array(image) > 127)
    x, y, _ = np.array(line["matrix"]) @ [xs.mean(), ys.mean(), 1]
    assert (x, y) == pytest.approx((15.5, 15.5), abs=0.1)


def test_coordinates_are_those_after_exif_orientation(straighten):
    image, exif = pin(-50, canvas=(120, 70)), Image.Exif()
    exif[0x0112] = 6
    save(image.transpose(Image.Transpose.ROTATE_90), "tagged.png", exif=exif)
    plain, tagged = straighten(save(image, "plain.png"), "tagged.png", "--estimate-only")
    assert tagged["matrix"] == plain["matrix"]
    assert tagged["output"] is None
    assert len(list(Path().iterdir())) == 2


@pytest.mark.parametrize(
    ("name", "mode"),
    [("a.png", "RGB"), ("a.JPG", "CMYK"), ("a.gif", "P"), ("a.tif", "1"), ("a.webp", "RGB")],
)
def test_the_output_keeps_mode_ink_and_paper(straighten, name, mode):
    page = ImageOps.colorize(pin(120), black=(250, 240, 200), white=(20, 30, 120))
    page = page.quantize(8) if mode == "P" else page.convert(mode, dither=Image.Dither.NONE)
    (line,) = straighten(save(page, name, lossless=True), "-o", "out")
    assert stands_upright(line["output"])
    with Image.open(line["output"]) as result:
        assert result.mode == mode
        corners = (np.array(image.convert("RGB"))[0, 0] for image in (result, page))
        np.testing.assert_allclose(*corners, atol=4)


@pytest.mark.parametrize("ink", ["black", "white"])
def test_ink_on_a_clear_background_stays_so(straighten, ink):
    image = Image.new("RGBA", (64, 64), ink)
    image.putalpha(pin(-100))
    (line,) = straighten(save(image, "a.png"), "-o", "out")
    assert stands_upright(line["output"])
    assert read_picture(line["output"]).samples[0, 0, 3] == 0


def test_each_page_is_straightened_and_a_blank_one_kept(straighten):
    pages = [Image.new("L", (40, 50), 200), pin(-170)]
    save(pin(70), "a.tif", save_all=True, append_images=pages, dpi=(300, 300))
    lines = straighten("a.tif", "-o", "out", "--size", "48x40")
    assert [(line["page"], line["changed"]) for line in lines] == [(1, True), (2, False), (3, True)]
    assert lines[1]["confidence"] == 0
    written = list(read_pages("out/a.tif"))
    assert [page.size for page in written] == [(40, 48), (50, 40), (40, 48)]
    for page, line in zip(written, lines, strict=True):
        (a, b, _), (c, d, _), _ = line["matrix"]
        assert page.dpi == pytest.approx((300 * abs(a * d - b * c) ** 0.5,) * 2, rel=1e-3)


@pytest.mark.parametrize("limit", [("--max-angle", 45), ("--max-zoom", 1.1)])
def test_an_image_past_a_limit_is_copied_and_its_angle_still_given(straighten, limit):
    (line,) = straighten(save(pin(60), "a.jpg"), "-o", "out", *limit)
    assert (line["changed"], line["matrix"]) == (False, np.eye(3).tolist())
    assert line["angle"] == pytest.approx(60, abs=1)
    assert Path("out/a.jpg").read_bytes() == Path("a.jpg").read_bytes()


def test_an_unsure_image_is_left_alone(straighten):
    noise = np.random.default_rng(0).integers(0, 255, (40, 40), np.uint8)
    files = save(pin(60), "a.png"), save(Image.fromarray(noise), "b.png")
    lines = straighten(*files, "--estimate-only", "--min-confidence", 0.5)
    assert [line["changed"] for line in lines] == [True, False]


def test_two_digits_are_left_alone_unless_the_best_guess_is_asked_for(affinet):
    digits = sample_digits()[0][:20]
    pairs = torch.cat([digits, digits.roll(1, 0)], 3)
    for number, pair in enumerate(pairs):
        save(Image.fromarray(pair[0].numpy()), f"in/{number}.png")
    command = "straighten", "in", "-m", "digits", "--estimate-only"
    assert affinet(*command).out.count("left alone (unsure)") >= 12
    assert "left alone" not in affinet(*command, "--min-confidence", 0).out
    assert an.load("digits").estimate(pairs).changed.all()


def test_what_is_not_carried_over_is_named(straighten, affinet, monkeypatch):
    rewrite, lost = Format.rewrite, ["depth map", "video"]
    monkeypatch.setattr(Format, "rewrite", lambda *given: [*rewrite(*given), *lost])
    assert straighten(save(pin(30), "a.bmp"), "-o", "out")[0]["dropped"] == lost
    _, out, err = affinet("straighten", "a.bmp", "-m", "pins", "-o", "other")
    assert out.endswith("; not carried over: depth map, video -> other/a.bmp\n")
    assert err.endswith("; 1 file with data that was not carried over\n")


def test_broken_files_are_named_and_the_rest_done(straighten):
    save(pin(), "in/[b] é (1)/z.PNG")
    for name in ("a.png", ".DS_Store", "._z.PNG", "notes.txt"):
        Path("in", name).write_text("text")
    Path("empty").mkdir()
    empty, good, broken, missing = straighten("empty", "in", "gone.png", "-o", "out", status=1)
    for line, name in (empty, "empty"), (broken, "in/a.png"), (missing, "gone.png"):
        assert list(line) == ["input", "error"]
        assert line["input"] == name
        assert name in line["error"]
    assert ImageFolder("out").paths == [Path(good["output"])] == [Path("out/in/[b] é (1)/z.PNG")]


@pytest.mark.parametrize("extra", [[], ["--overwrite"]])
def test_no_input_or_other_output_is_overwritten(straighten, extra):
    names = ["a/x.png", "b/x.png", "b/X.png", "b/x-2.png"]
    before = [Path(save(pin(20 * n), name)).read_bytes() for n, name in enumerate(names)]
    outputs = [line["output"] for line in straighten(*names, "-o", "b", *extra)]
    assert len({name.lower() for name in outputs} - {name.lower() for name in names}) == 4
    assert Path(names[0]).read_bytes() == before[0]
    assert Path(names[3]).read_bytes() == before[3]


def test_earlier_results_are_no_inputs_and_are_replaced_only_on_request(straighten):
    save(pin(10), "in/a.png")
    runs = [straighten("in", "-o", "in/out", *extra) for extra in ([], [], ["--overwrite"])]
    assert [Path(line["output"]).name for (line,) in runs] == ["a.png", "a-2.png", "a.png"]


def test_a_file_name_cannot_steer_the_terminal(affinet):
    name = save(pin(), "[red]\x1b[2J.png")
    out = affinet("straighten", name, "-m", "digits", "--estimate-only").out
    assert out.startswith(r"[red]\x1b[2J.png: ")


def test_turned_digits_off_centre_on_paper_become_readable(affinet):
    digits, labels = (x[:30] for x in sample_digits())
    for number, digit in enumerate(digits):
        large = Image.fromarray(digit[0].numpy()).resize((70, 70), Image.Resampling.BICUBIC)
        page = Image.new("L", (260, 180))
        page.paste(large.rotate(47 * number, Image.Resampling.BICUBIC, expand=True), (140, 10))
        save(ImageOps.colorize(page, (240, 235, 220), (30, 30, 70)), f"in/{number:02}.jpg")
    assert affinet("straighten", "in", "-m", "digits", "-o", "out").status == 0
    grey = torch.stack(list(ImageFolder("out"))).mean(1, keepdim=True)
    assert grey.median() > 0.85
    ink = ((grey.median() - grey) / (grey.median() - grey.min())).clamp(0, 1)
    assert (an.load("digits-classifier")(ink).argmax(1) == labels).sum() >= 24


def test_skip_done_continues_a_run(straighten, affinet):
    straighten(save(pin(10), "in/a.png"), "-o", "out")
    save(pin(50), "in/b.png")
    assert [line["output"] for line in straighten("in", "-o", "out", "--skip-done")] == [
        "out/b.png"
    ]
    assert affinet("straighten", "in", "-m", "pins", "--estimate-only", "--skip-done").status == 2


def test_an_output_that_is_a_loop_of_links_ends_in_one_line(affinet):
    save(pin(10), "in/a.png")
    Path("loop").symlink_to("loop")
    status, _, err = affinet("straighten", "in", "-m", "digits", "-o", "loop")
    assert status == 1
    assert err == "error: cannot write to loop: loop is a link to nothing, or a loop of links\n"

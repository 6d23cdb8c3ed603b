import errno
import os
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from pins import pin, pin_canonicalizer
from text_pages import page

import affinet as an
from affinet.io.correction import Correction
from affinet.io.reading import open_document, read_picture
from affinet.io.writing import Rewrite
from affinet.objects.verification import Calibration
from affinet.pages.rendering.fonts import Fonts
from affinet.pictures import corrected

needs_pipes = pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="there are no named pipes")


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def straighten(*arguments, **options):
    return an.straighten(*arguments, **{"model": pin_canonicalizer()} | options)


def save(*names, start=20):
    for number, name in enumerate(names):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        pin(start + 25 * number).save(name)
    return names


def outputs(results):
    return {result.input: result.output for result in results}


def interrupt(_):
    raise KeyboardInterrupt


@pytest.fixture
def locked(monkeypatch):
    """Folders named so cannot be listed. Permissions would not stop root."""
    scandir = os.scandir

    def refusing(path):
        if str(path).endswith("locked"):
            raise PermissionError(errno.EACCES, "Permission denied", str(path))
        return scandir(path)

    monkeypatch.setattr("os.scandir", refusing)


def test_there_is_a_result_for_each_page_and_a_failure_for_each_bad_file():
    pin(40).save("a.tif", save_all=True, append_images=[Image.new("L", (9, 9))])
    seen = []
    turned, blank, missing = straighten(["a.tif", Path("gone.png")], on_file=seen.append)
    assert seen == [[turned, blank], [missing]]
    assert (turned.page, turned.output, turned.angle) == (1, None, pytest.approx(40, abs=1))
    assert (blank.page, blank.reason) == (2, an.Reason.BLANK)
    assert missing == an.Failure("gone.png", "gone.png: no such file or directory")
    assert os.listdir() == ["a.tif"]


def test_the_model_is_a_name_a_file_or_a_canonicalizer():
    (canon := an.load("digits")).save("mine.safetensors")
    models = "digits", Path("mine.safetensors"), canon
    first, *others = (an.straighten(*save("a.png"), model=model) for model in models)
    assert others == [first, first]


def test_the_callers_canonicalizer_is_not_changed():
    canon = an.load("text").train()
    canon.limits = an.Limits(angle=1)
    before = canon.shear, canon.tolerance, canon.min_confidence, canon.limits
    page().rotate(180).save("a.png")
    options = {"shear": True, "tolerance": 3, "min_confidence": 0.1, "max_shear": 9}
    for training in True, False:
        (result,) = an.straighten("a.png", model=canon.train(training), **options)
        assert result.reason is an.Reason.PAST_LIMIT
        assert (canon.shear, canon.tolerance, canon.min_confidence, canon.limits) == before
        assert canon.training == training


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"shear": True}, "shear is not an option of this model"),
        ({"model": "text", "tolerance": 50}, "from 0 to 45"),
        ({"model": torch.nn.Identity()}, "got Identity"),
        ({"max_zoom": 0.5}, "max_zoom must be at least 1"),
        ({"size": 0}, "above 0"),
        ({"size": 99_999}, "past the limit"),
        ({"skip_done": True}, "out is None"),
        ({"sources": torch.zeros(1, 1, 8, 8)}, "call the canonicalizer"),
    ],
)
def test_a_wrong_argument_is_refused_before_any_file(options, cause):
    with pytest.raises((ValueError, TypeError), match=cause):
        straighten(**{"sources": "a.png"} | options)


@pytest.mark.parametrize("target", ["out", "nowhere", "a.png"])
def test_an_output_that_links_to_no_folder_is_named(target):
    save("a.png")
    Path("out").symlink_to(target)
    with pytest.raises(OSError, match="out"):
        straighten(".", "out")


def test_a_name_that_another_run_takes_meanwhile_is_not_overwritten(monkeypatch):
    monkeypatch.setattr("os.fsync", lambda _: Path("out/a.png").write_text("another run's"))
    assert outputs(straighten(save("a.png"), "out")) == {"a.png": "out/a-2.png"}
    assert Path("out/a.png").read_text() == "another run's"
    assert sorted(os.listdir("out")) == ["a-2.png", "a.png"]


def test_each_input_keeps_its_own_name_whatever_comes_before_it():
    Path("in").mkdir()
    for name in "a.jpg", "a.png", "a-2.png":
        page().rotate(180).save(f"in/{name}")
    assert outputs(an.straighten("in", "out", model="text")) == {
        "in/a.jpg": "out/a-3.png",
        "in/a.png": "out/a.png",
        "in/a-2.png": "out/a-2.png",
    }


def test_a_failed_write_names_both_files_and_the_rest_are_done():
    save("in/a/x.png", "in/b.png")
    Path("out").mkdir()
    Path("out/a").touch()
    failure, result = straighten("in", "out")
    assert failure.error == "in/a/x.png: out/a/x.png cannot be written: out/a is no folder"
    assert result.output == "out/b.png"


@pytest.mark.parametrize("overwrite", [False, True])
def test_an_interrupted_run_is_continued(overwrite):
    names = save("a/x.png", "b/x.png", "c/x.png")
    with pytest.raises(KeyboardInterrupt):
        straighten(names[1:], "out", on_file=interrupt)
    again = straighten(names, "out", skip_done=True, overwrite=overwrite)
    assert outputs(again) == {"a/x.png": "out/x-2.png", "c/x.png": "out/x-3.png"}
    assert straighten(names, "out", skip_done=True) == []
    assert len(os.listdir("out")) == 3


def test_a_result_with_another_suffix_counts_as_done():
    pin(30).save("a.avif")
    assert outputs(straighten("a.avif", "out")) == {"a.avif": "out/a.jpg"}
    assert outputs(straighten(["a.avif", *save("a.jpg")], "out", skip_done=True)) == {
        "a.jpg": "out/a-2.jpg"
    }


def test_a_changed_input_or_a_lost_result_is_not_done():
    names = save("a.png", "b.png", "c.png")
    straighten(names, "out")
    save("a.png", start=-61)
    Path("out/b.png").unlink()
    again = straighten(names, "out", skip_done=True)
    assert outputs(again) == {"a.png": "out/a-2.png", "b.png": "out/b.png"}


def test_results_beside_their_inputs_are_not_straightened_again():
    save("in/a.png")
    straighten("in", "in")
    assert straighten("in", "in", skip_done=True) == []


def test_without_the_ledger_no_result_is_written_twice(monkeypatch):
    names = save("a/x.png", "b/x.png", "c/x.png")
    first = straighten(names[:2], "out")
    monkeypatch.setenv("XDG_CACHE_HOME", os.path.abspath(names[0]))  # No folder can be made there.
    assert straighten(names, "out", skip_done=True)[:2] == first
    assert len(os.listdir("out")) == 3


def test_an_unreadable_folder_is_named_and_the_rest_done(locked):
    save("in/locked/a.png", "in/z/a.png")
    failure, result = straighten("in", "out")
    assert failure == an.Failure("in/locked", "in/locked: permission denied")
    assert result.output == "out/z/a.png"


def test_an_unreadable_class_is_named_and_shifts_no_label(locked):
    save("in/cat/a.png", "in/locked/a.png", "in/zebra/a.png")
    with pytest.warns(UserWarning, match="locked is left out: permission denied"):
        assert an.data.ImageFolder("in").labels() == [0, 2]


@needs_pipes
def test_a_pipe_blocks_nothing():
    save("in/z.png")
    for name in "in/m.png", "in/m.ttf":
        os.mkfifo(name)
    for sources in "in", ["in/m.png", "in/z.png"]:
        failure, result = straighten(sources, "out")
        assert (type(failure), failure.input, result.changed) == (an.Failure, "in/m.png", True)
    with pytest.warns(UserWarning, match="not a regular file"):
        assert len(an.data.ImageFolder("in")) == 1
    assert "not a regular file" in Fonts([Path("in/m.ttf")]).broken[0]


@needs_pipes
def test_an_image_can_still_be_piped_in():
    reader, writer = os.pipe()
    with open(writer, "wb") as pipe:
        pin(40).save(pipe, "PNG")
    with open(reader):
        (result,) = straighten(f"/dev/fd/{reader}", "out")
    assert read_picture(result.output).size == (32, 32)


@pytest.mark.parametrize(("suffix", "width"), [("jpg", 65_501), ("gif", 65_536), ("webp", 16_384)])
def test_a_page_too_large_for_its_format_is_saved_as_png(suffix, width):
    (result,) = straighten(save(f"a.{suffix}"), "out", size=(2, width))
    picture = read_picture(result.output)
    assert (result.output, picture.format, picture.size) == ("out/a.png", "PNG", (2, width))


def test_a_canvas_that_would_fill_the_memory_is_refused():
    with open_document(*save("a.png")) as document:
        rewrite = Rewrite(document, corrected)
        rewrite.add(next(document.pages()), Correction(np.eye(3), (40_000, 40_000), np.ones(1)))
        with pytest.raises(ValueError, match="40,000 x 40,000, past the limit"):
            rewrite.write(Path("b.png"))


def test_an_encoder_that_fails_midway_leaves_the_old_file_and_no_other(monkeypatch):
    def fail(self, pages, file):
        file.write(b"half")
        raise KeyError("odd")

    straighten(save("a.png"), "out")
    before = Path("out/a.png").read_bytes()
    monkeypatch.setattr("affinet.io.formats.png.Png.write", fail)
    (failure,) = straighten("a.png", "out", overwrite=True)
    assert failure.error == "a.png: cannot be saved as PNG: 'odd'"
    assert [path.read_bytes() for path in Path("out").iterdir()] == [before]


@pytest.mark.parametrize("name", ["v1-whitening", "v1-judged", "v2-whitening", "v2-crop"])
def test_a_model_of_an_earlier_release_leaves_a_file_alone_at_a_very_low_confidence(name):
    canon = an.load(Path(__file__).parents[1] / "zoo" / "formats" / f"{name}.safetensors")
    canon.min_confidence, canon.limits = 0.0, None
    canon.pooling.register_forward_hook(
        lambda _, __, modes: [mode._replace(confidence=1e-4 * mode.confidence) for mode in modes]
    )
    canon.judge = None
    assert an.straighten(*save("a.png"), model=canon)[0].reason is an.Reason.UNSURE
    assert an.straighten("a.png", model=canon, min_confidence=0)[0].changed


@pytest.mark.parametrize(("highest", "changed"), [(0.38, True), (0.18, False)])
def test_a_cautious_calibration_is_allowed_for_but_a_useless_model_is_not(highest, changed):
    canon = pin_canonicalizer()
    canon.calibration = Calibration([0.5], [highest])
    assert straighten(*save("a.png"), model=canon)[0].changed == changed

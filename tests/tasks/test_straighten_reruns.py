"""What counts as done, with other settings, other runs, and inputs that change."""

import copy
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from threading import Barrier

import pytest
import torch
from PIL import Image
from pins import pin, pin_canonicalizer
from text_pages import page

import affinet as an
from affinet.io import output
from affinet.io.writing import Rewrite
from affinet.tasks.straightening import run


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pin(30).save("a.bmp")


def resume(source="a.bmp", out="out", **options):
    return an.straighten(source, out, skip_done=True, **{"model": pin_canonicalizer()} | options)


def edit(name="a.bmp"):
    """Other pixels, with the same size and modification time."""
    before = os.stat(name)
    pin(-70).save(name)
    os.utime(name, ns=(before.st_atime_ns, before.st_mtime_ns))


def replace(name="a.bmp"):
    pin(-70).save("new.bmp")
    os.replace("new.bmp", name)


def test_every_option_that_affects_the_result_is_compared():
    page().rotate(180).save("a.png")
    options = {
        "size": 64,
        "shear": True,
        "tolerance": 1,
        "correct": "skew",
        "canvas": "keep",
        "min_confidence": 0.1,
        "max_angle": 9,
        "max_skew": 9,
        "pages": "1",
        "max_shear": 9,
        "max_zoom": 2,
        "keep_format": True,
    }
    text = an.load("text")
    assert resume("a.png", model="digits")
    assert resume("a.png", model=text)
    for name, value in options.items():
        assert resume("a.png", model=text, **{name: value}), name
        assert resume("a.png", model=text, **{name: value}) == [], name
    assert resume("a.png", model="text", jobs=2, max_pixels=10**7, device="cpu", quiet=True) == []


def test_a_model_is_known_by_its_weights_and_settings_and_not_by_its_name():
    canon = an.load("digits")
    canon.save("mine.safetensors")
    assert resume(model="digits")
    assert resume(model="mine.safetensors") == resume(model=canon) == []
    tuned, pooled = copy.deepcopy(canon), copy.deepcopy(canon)
    with torch.no_grad():
        next(tuned.parameters()).mul_(1.01)
    tuned.save("mine.safetensors")
    pooled.pooling.bandwidth = 0.4
    assert resume(model="mine.safetensors")
    assert resume(model=pooled)


def test_the_settings_of_a_users_own_module_are_compared():
    canon = pin_canonicalizer()
    for canon.network.power in 1, 2:
        assert resume(model=canon)
        assert resume(model=canon) == []


def test_other_settings_replace_a_result_only_with_overwrite():
    names = [resume(size=size, overwrite=size == 9)[0].output for size in (7, 8, 9)]
    assert names == ["out/a.bmp", "out/a-2.bmp", "out/a.bmp"]
    assert resume(size=7)[0].output == "out/a-3.bmp"


def test_a_result_of_other_settings_beside_its_input_is_no_input():
    resume(".", ".")
    assert [result.input for result in resume(".", ".", size=9)] == ["a.bmp"]


def test_content_decides_what_is_done_and_times_do_not():
    resume()
    for name in "a.bmp", "out/a.bmp":
        os.utime(name, (1e9, 1e9))
    assert resume() == []
    edit()
    assert resume()[0].angle == pytest.approx(-70, abs=1)


def test_runs_at_once_write_one_result_even_if_their_bytes_differ(monkeypatch):
    together, write = Barrier(4), Rewrite.write

    def salted(self, path):  # As an encrypted PDF is.
        dropped = write(self, path)
        with path.open("ab") as file:
            file.write(path.name.encode())
        together.wait(60)
        return dropped

    monkeypatch.setattr(Rewrite, "write", salted)
    with ThreadPoolExecutor(4) as pool:
        runs = list(pool.map(lambda _: resume(quiet=True), range(4)))
    assert [result.output for (result,) in runs] == ["out/a.bmp"] * 4
    assert os.listdir("out") == ["a.bmp"]


def test_a_result_that_another_machine_names_first_is_not_written_again(monkeypatch):
    rename = output.rename_if_free

    def beaten(draft, target):
        Path("out/a.bmp").write_bytes(draft.read_bytes())
        return rename(draft, target)

    monkeypatch.setattr(output, "rename_if_free", beaten)
    assert resume()[0].output == "out/a.bmp"
    assert os.listdir("out") == ["a.bmp"]


@pytest.mark.parametrize("change", [edit, replace, lambda: Path("a.bmp").write_text("cut")])
@pytest.mark.parametrize("moment", [(Rewrite, "add"), (output.Draft, "write")])
def test_an_input_that_changes_meanwhile_fails_and_is_not_done(monkeypatch, change, moment):
    step = getattr(*moment)
    with monkeypatch.context() as patch:
        patch.setattr(*moment, lambda *arguments: (step(*arguments), change())[0])
        (failure,) = resume()
    assert "a.bmp: it was changed, replaced or removed" in failure.error
    assert os.listdir("out") == []
    assert resume()


def test_an_input_that_changes_while_its_result_waits_fails(monkeypatch):
    finished = run._finished

    def late(source, draft, answer, folder):
        return finished(source, draft, lambda: (answer(), replace())[0], folder)

    monkeypatch.setattr(run, "_finished", late)
    assert "it was changed" in resume()[0].error
    assert os.listdir("out") == []


def test_an_untouched_copy_keeps_its_modification_time():
    Image.new("L", (9, 9)).save("blank.png")
    for name in "a.bmp", "blank.png":
        os.utime(name, (1e9, 1e9))
    for overwrite in False, True:
        an.straighten(["a.bmp", "blank.png"], "out", model=pin_canonicalizer(), overwrite=overwrite)
        assert os.stat("out/blank.png").st_mtime == 1e9 < os.stat("out/a.bmp").st_mtime

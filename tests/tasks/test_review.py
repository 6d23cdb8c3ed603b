"""The review page, in headless Chromium."""

import io
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from pdf_files import scanned
from PIL import Image
from text_pages import miss, page, turned

import affinet as an
from affinet.io.reading import read_picture
from affinet.tasks.review import page as review_page
from affinet.tasks.review.page import Review
from affinet.tasks.straightening.file import Drafted, Plan, Task
from affinet.tasks.straightening.previews import preview_of

FLAGS = [
    f"--disable-{name}"
    for name in ("gpu", "quic", "background-networking", "component-update", "sync")
]


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("in").mkdir()


@pytest.fixture(scope="module")
def browser():
    api = pytest.importorskip("playwright.sync_api")
    if not (program := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("Chromium is not on the PATH")
    with api.sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=FLAGS)


@pytest.fixture
def opened(browser):
    """Opens review.html, which must raise no error and ask for nothing else."""
    tab, faults = browser.new_page(viewport={"width": 1400, "height": 900}, offline=True), []
    tab.set_default_timeout(120_000)
    tab.on("pageerror", faults.append)
    tab.on("console", lambda message: message.type == "error" and faults.append(message.text))
    tab.on("request", lambda one: one.url.endswith("/review.html") or faults.append(one.url))

    def open_it():
        tab.goto(Path("review.html").absolute().as_uri())
        return tab

    yield open_it
    tab.close()
    assert faults == []


def press(tab, keys):
    for key in keys.split():
        tab.keyboard.press(key)


def saved(tab):
    with tab.expect_download() as download:
        press(tab, "s")
    download.value.save_as("corrections.jsonl")
    return [json.loads(line) for line in Path("corrections.jsonl").read_text().splitlines()]


def drag(tab, start, end):
    tab.mouse.move(*start)
    tab.mouse.down()
    tab.mouse.move(*end, steps=2)
    tab.mouse.up()


def shown_after(tab):
    return Image.open(io.BytesIO(tab.locator("#after .stage").screenshot()))


def likeness(first, second):
    small = (np.ravel(one.convert("L").resize((40, 40), Image.BOX)) for one in (first, second))
    return np.corrcoef(*small)[0, 1]


def test_corrections_by_keyboard_are_shown_saved_and_applied(opened):
    turned(page(), 3).save("in/a.png")
    scanned(page(), turned(page(), 100)).save("in/b.pdf")
    turned(page(), -4).save("in/c.png")
    an.straighten("in", review="review.html", max_angle=20)
    tab = opened()
    assert tab.inner_text("#about h2") == "in/b.pdf page 2"
    assert tab.inner_text("#badge") == "past a limit"
    press(tab, "g b Enter")
    assert tab.inner_text("#tally").startswith("1 of 1 doubtful page checked")
    tab.select_option("#filter", "files")
    press(tab, "Home r Shift+ArrowRight ArrowLeft")
    expected = shown_after(tab)
    press(tab, "ArrowDown Enter End 0")
    tab.on("dialog", lambda dialog: dialog.accept())
    tab.reload()  # The work is not lost.
    assert [line["page"] for line in saved(tab)] == [1, 1, 2, 1]

    a, first, second, c = an.straighten("in", "out", apply="corrections.jsonl", max_angle=20)
    assert miss(a.applied_angle, 3 + 90 + 0.9) < 0.3
    assert miss(second.applied_angle, 100) < 0.3
    assert (first.changed, c.changed) == (False, False)
    assert likeness(expected, Image.open(a.output)) > 0.95 > likeness(expected, Image.open(a.input))


def test_corners_and_skew_are_dragged_with_the_mouse(opened):
    for name in "a", "b":
        page().save(f"in/{name}.png")
    an.straighten("in", review="review.html", canvas="crop")
    tab = opened()
    tab.click("#grid")
    tab.click("#corners")
    stage = tab.locator("#before .stage").bounding_box()
    wanted = np.array([[0.2, 0.1], [0.8, 0.15], [0.95, 0.9], [0.05, 0.8]])
    for handle, (x, y) in zip(tab.locator(".corner").all(), wanted, strict=True):
        box = handle.bounding_box()
        target = stage["x"] + x * stage["width"], stage["y"] + y * stage["height"]
        drag(tab, (box["x"] + box["width"] / 2, box["y"] + box["height"] / 2), target)
    tab.click("#right")
    expected = shown_after(tab)
    tab.click("#accept")
    box = tab.locator("#after .stage").bounding_box()
    x, y = box["x"] + box["width"] / 2, box["y"] + box["height"] / 2
    drag(tab, (x + 200, y), (x + 200, y + 20))
    a, b = saved(tab)
    np.testing.assert_allclose(a["corners"], np.roll(wanted, 1, 0) * page().size - 0.5, atol=1.5)
    assert b["angle"] == pytest.approx(np.degrees(np.arctan(0.1)), abs=0.3)
    result, _ = an.straighten("in", "out", apply="corrections.jsonl", canvas="crop")
    assert likeness(expected, Image.open(result.output)) > 0.95


def test_file_names_stay_text(opened):
    Path("in/<").mkdir()
    name = "in/</script><img src=x onerror=alert(1)><!-- pictures -->\"'&amp; HASH \\ é\n\u202e.png"
    page().rotate(180).save(name)
    Path("in/<b>broken.png").write_text("text")
    an.straighten("in", review="review.html")
    tab = opened()
    assert tab.text_content("#name") == name.replace("\n\u202e", r"\u000a\u202e")
    assert tab.text_content("#failures").startswith("in/<b>broken.png: not a readable")
    press(tab, "Enter")
    assert [line["input"] for line in saved(tab)] == [name]
    assert an.straighten(name, apply="corrections.jsonl")[0].changed


def test_five_thousand_pages_put_few_pictures_in_the_document(opened):
    page().resize((32, 40)).save("in/a.png")
    preview = preview_of(read_picture("in/a.png"), None)
    results = (
        an.PageResult("in/a.png", number, None, False, [], 0, 1, an.Reason.STRAIGHT)
        for number in range(1, 5001)
    )
    with Review(Path("review.html"), "grow", None) as review:
        plans = [Plan(result, None, preview) for result in results]
        review.add(Task(Path("in/a.png"), "in/a.png", None, {}), Drafted(plans), [])
        review.write(quiet=True)
    tab = opened()
    press(tab, "o End r")
    assert tab.inner_text(".card[aria-selected=true] .name") == "p. 5000 · a.png"
    assert tab.locator("img").count() < 100
    assert saved(tab) == [{"input": "in/a.png", "page": 5000, "angle": 90}]


def test_a_review_keeps_to_its_size_and_to_its_inputs_privacy(monkeypatch):
    for name in "a", "b":
        page(dpi=300).save(f"in/{name}.png")
    sizes = []
    for most in review_page.PICTURE_BYTES, 40_000:
        monkeypatch.setattr(review_page, "PICTURE_BYTES", most)
        an.straighten("in", review="review.html")
        lines = Path("review.html").read_text().splitlines()
        sizes.append(sum(len(line) for line in lines if 'id="picture-' in line) * 3 / 4)
        os.chmod("in/b.png", 0o600)
    assert sizes[1] < 40_200 < sizes[0] / 2
    assert os.name != "posix" or os.stat("review.html").st_mode & 0o077 == 0


def test_a_continued_run_reviews_the_files_that_were_done_before(opened):
    for name in "a", "b":
        page().rotate(180).save(f"in/{name}.png")
    an.straighten("in/a.png", "in")
    (result,) = an.straighten("in", "in", skip_done=True, review="review.html")
    assert result.output == "in/b-2.png"
    assert opened().locator(".card .name").all_inner_texts() == ["a.png", "b.png"]


def test_only_a_review_is_replaced():
    Path("review.html").write_text("mine")
    with pytest.raises(FileExistsError, match="is not a review"):
        an.straighten("in", review="review.html")

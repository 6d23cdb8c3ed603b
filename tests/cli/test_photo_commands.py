import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from photo_scenes import TINY_BACKBONE, landscapes, real_portrait, shipped_photos
from PIL import ExifTags, Image

import affinet as an
from affinet.photos import backbone
from affinet.photos.canonicalizer import PhotoCanonicalizer
from affinet.photos.head import Peak, TurnHead


def test_a_library_is_turned_upright_and_keeps_its_exif(affinet):
    shipped_photos()
    exif, library, out = Image.Exif(), Path("holiday"), Path("out")
    exif[ExifTags.Base.Model] = "A camera"
    library.mkdir()
    for turns in range(4):
        real_portrait().rotate(90 * turns, expand=True).save(library / f"{turns}.jpg", exif=exif)
    rings = Image.radial_gradient("L").point(lambda level: 8 * level % 256)
    rings.save(library / "rings.jpg")
    result = affinet("straighten", library, "--model", "photos", "-o", out)
    assert (result.status, result.out.count("(unsure)")) == (0, 1)
    for name in ("0.jpg", "rings.jpg"):
        assert (out / name).read_bytes() == (library / name).read_bytes()
    for name in ("1.jpg", "2.jpg", "3.jpg"):
        assert (an.read_image(out / name) - an.read_image(library / "0.jpg")).abs().mean() < 0.02
        assert Image.open(out / name).getexif()[ExifTags.Base.Model] == "A camera"


@pytest.fixture
def turn(affinet, monkeypatch):
    """Straighten a file with a model of photos that finds the given angle, and give the JSON."""
    canon = PhotoCanonicalizer(backbone.Backbone.named(TINY_BACKBONE), TurnHead(1)).eval()
    monkeypatch.setattr("affinet.tasks.loading.load", lambda name, backbone: canon)

    def run(name, angle, *options):
        def peaks(self, image, count):
            found = 90 * round(angle / 90) if self.correct == "quarter-turns" else angle
            return [Peak(found, 1.0, False)]

        monkeypatch.setattr(type(canon), "_peaks", peaks)
        result = affinet("straighten", name, "-m", "any", "-o", "out", "--json", *options)
        assert result.status == 0, result.err
        return json.loads(result.out)

    return run


def stored(path):
    return np.array(Image.open(path))


@pytest.mark.parametrize("options", [(), ("--correct", "all"), ("--canvas", "crop")])
@pytest.mark.parametrize("turns", [1, 2, 3])
@pytest.mark.parametrize("size", [(60, 41), (2401, 1800)])  # The second is estimated on a copy.
def test_a_quarter_turn_rewrites_only_the_orientation(turn, size, turns, options):
    real_portrait().resize(size).save("a.jpg")
    line = turn("a.jpg", 90 * turns, *options)
    assert (line["output"], line["applied_angle"] % 360) == ("out/a.jpg", 90 * turns)
    assert np.array_equal(stored("out/a.jpg"), stored("a.jpg"))
    assert an.read_image("out/a.jpg").equal(an.read_image("a.jpg").rot90(-turns, (1, 2)))


@pytest.mark.parametrize(
    ("name", "options"), [("a.png", ()), ("a.bmp", ()), ("a.jpg", ("--turn-pixels",))]
)
def test_otherwise_a_quarter_turn_moves_whole_pixels(turn, name, options):
    real_portrait().resize((60, 41)).save(name)
    assert np.array_equal(stored(turn(name, 90, *options)["output"]), np.rot90(stored(name), -1))


@pytest.mark.parametrize(
    ("options", "applied", "resampled"),
    [
        ((), 90, False),
        (("--size", 32), 90, True),
        (("--turn-pixels",), 104, True),
        (("--correct", "all"), 104, True),
        (("--correct", "skew"), 14, True),
        (("--canvas", "crop"), 104, True),
        (("--canvas", "crop", "--correct", "quarter-turns"), 90, False),
    ],
)
def test_a_photo_is_tilted_only_on_request(turn, options, applied, resampled):
    real_portrait().resize((60, 41)).save("a.jpg")
    line = turn("a.jpg", 104, *options)
    assert line["applied_angle"] == pytest.approx(applied, abs=1e-3)
    assert np.array_equal(stored(line["output"]), stored("a.jpg")) != resampled


def test_turning_the_pixels_is_another_result_for_skip_done(turn):
    real_portrait().resize((60, 41)).save("a.jpg")
    options = "--skip-done", "--correct", "quarter-turns"
    assert turn("a.jpg", 90, *options)["output"] == "out/a.jpg"
    assert turn("a.jpg", 90, *options, "--turn-pixels")["output"] == "out/a.png"


def test_a_fitted_head_works_with_a_backbone_that_has_moved(affinet):
    Path("mine").mkdir()
    for index, photo in enumerate((255 * landscapes(20)).byte().permute(0, 2, 3, 1)):
        Image.fromarray(photo.numpy()).save(f"mine/{index}.png")
    first = shutil.copytree(TINY_BACKBONE, Path("first"))
    fit = ["fit", "mine", "-o", "head.safetensors", "--backbone", first]
    assert affinet(*fit, "--angle", 30).status == 2
    result = affinet(*fit, "--steps", 60)
    assert (result.status, "2 photos held out" in result.out) == (0, True)

    moved = first.rename("second")
    backbone._opened.cache_clear()  # As in a new process.
    straighten = ["straighten", "mine/0.png", "mine/1.png", "-m", "head.safetensors"]
    result = affinet(*straighten, "--estimate-only")
    assert (result.status, "--backbone FOLDER" in result.err) == (1, True)
    result = affinet(*straighten, "--estimate-only", "--json", "--backbone", moved, "--jobs", 2)
    assert [abs(json.loads(line)["angle"]) < 10 for line in result.out.splitlines()] == [True] * 2

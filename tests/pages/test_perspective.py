"""Photographed pages, drawn here by a pinhole camera of the tests' own."""

import copy
import math
from functools import cache

import cv2
import numpy as np
import pikepdf
import pypdfium2 as pdfium
import pytest
import torch
from PIL import ExifTags, Image, ImageDraw
from text_pages import page, sheared, turned

import affinet as an
from affinet.pages.perspective.segmenting import segment

SIZE = (900, 1100)
WOOD, PALE = (120, 80, 50), (215, 215, 210)


def sheet(kind="prose"):
    return np.array(page(kind, 130, inches=(5, 3.8)))


def through(matrix, points):
    return cv2.perspectiveTransform(np.array([points], float), np.asarray(matrix).astype(float))[0]


def corners_of(image):
    return np.array([[0, 0], [1, 0], [1, 1], [0, 1]]) * image.shape[1::-1] - 0.5


def photo(paper, turn, slant, *, zoom=0.85, aside=0, desk=WOOD, lens=28):
    """An RGB photo, and the corners of the grey paper in it."""
    focal = lens * math.hypot(*SIZE) / 43.27
    pitch, spin = (cv2.Rodrigues(np.radians(x))[0] for x in ([-slant, 0, 0], [0, 0, -turn]))
    axes = (pitch @ spin)[:, :2]
    origin = [aside, 0, focal / zoom] - axes @ paper.shape[::-1] / 2
    matrix = [[focal, 0, SIZE[1] / 2], [0, focal, SIZE[0] / 2], [0, 0, 1]] @ np.c_[axes, origin]
    grain = cv2.resize(np.random.default_rng(0).normal(1, 0.05, (30, 8)), SIZE[::-1])
    ink, mask = (
        cv2.warpPerspective(np.float32(x), matrix, SIZE[::-1]) for x in (paper, np.ones_like(paper))
    )
    image = (grain * (1 - mask))[..., None] * desk + 0.95 * ink[..., None]
    return image.clip(0, 255).astype(np.uint8), through(matrix, corners_of(paper))


def worst_edge(matrix, corners):
    """The degrees by which it ends off upright."""
    sides = np.diff(through(matrix, corners[[0, 1, 2, 3, 0]]), axis=0)
    turns = np.degrees(np.arctan2(sides[:, 1], sides[:, 0])) - [0, 90, 180, 270]
    return np.abs((turns + 180) % 360 - 180).max()


@cache
def plain():
    return an.load("text")


@pytest.fixture
def canon():
    canon = copy.copy(plain())
    canon.perspective = True
    return canon


@pytest.fixture
def straightened(tmp_path):
    def run(image, name="in.png", perspective=True, saving=None, **options):
        Image.fromarray(np.asarray(image)).save(tmp_path / name, **saving or {})
        options |= {"model": plain(), "perspective": perspective, "overwrite": True}
        (result,) = an.straighten(tmp_path / name, tmp_path / "out", **options)
        is_pdf = name.endswith(".pdf")
        return result, None if is_pdf else np.array(Image.open(result.output).convert("L"))

    return run


@pytest.mark.parametrize(
    ("turn", "slant", "desk"), [(20, 35, WOOD), (-128, 45, PALE), (181, 20, WOOD)]
)
def test_the_paper_is_found_and_put_upright(canon, turn, slant, desk):
    image, corners = photo(sheet(), turn, slant, desk=desk)
    found = canon.estimate(image)
    assert np.abs(found.corners[0].numpy() - corners).max() < 1.5
    assert worst_edge(found.matrix[0], corners) < 0.3
    assert not found.rotation_only
    assert worst_edge(plain().estimate(image).matrix[0], corners) > 4


def test_the_marks_follow_an_oblique_rotation():
    image = np.float32(photo(sheet(), 0, 30, zoom=0.7)[0][:, 100:1000] / 255)

    def rotated(x):
        turn = cv2.getRotationMatrix2D([(len(x) - 1) / 2] * 2, 37, 1)
        return cv2.warpAffine(x, turn, x.shape[:2], borderMode=cv2.BORDER_REPLICATE)

    before, after = (np.float32(segment(x)[..., 0] > 0.5) for x in (image, rotated(image)))
    assert np.abs(rotated(before) - after).mean() < 0.25 * np.abs(before - after).mean()


def test_a_crop_is_the_paper_alone_in_its_true_proportions(straightened):
    paper = sheet()
    _, out = straightened(photo(paper, 65, 40)[0], canvas="crop")
    assert out.shape[1] / out.shape[0] == pytest.approx(3.8 / 5, rel=0.01)
    inner = out[2:-2, 2:-2]
    assert min(inner[[0, -1]].min(), inner[:, [0, -1]].min()) > 200
    small = [cv2.resize(x, (120, 160), interpolation=cv2.INTER_AREA).ravel() for x in (out, paper)]
    assert np.corrcoef(*small)[0, 1] > 0.95


def test_the_focal_length_in_exif_settles_the_proportions(straightened):
    """With two sides parallel in the photo, its geometry does not give the focal length."""
    image, exif = photo(sheet(), 0, 45, lens=70, zoom=1)[0], Image.Exif()
    exif.get_ifd(ExifTags.IFD.Exif)[ExifTags.Base.FocalLengthIn35mmFilm] = 70
    shapes = [
        straightened(image, "in.jpg", saving=x, canvas="crop")[1].shape
        for x in ({"exif": exif}, {})
    ]
    told, guessed = (abs(width / height / (3.8 / 5) - 1) for height, width in shapes)
    assert told < 0.015 < 0.1 < guessed


def test_a_thumb_over_a_corner_does_not_move_it(canon):
    image, corners = photo(sheet(), 10, 30)
    cv2.line(image, corners[2].astype(int).tolist(), SIZE[::-1], (205, 150, 125), 70)
    assert np.abs(canon.estimate(image).corners[0].numpy() - corners).max() < 2


@pytest.mark.parametrize(("kind", "turn"), [("prose", 25), ("columns", -100), ("table", 160)])
def test_without_edges_the_content_gives_the_perspective(canon, kind, turn):
    paper = np.array(page(kind, 130, inches=(8, 8)))
    image, corners = photo(np.pad(paper, 900, constant_values=255), turn, 30, zoom=1.2)
    whole = np.zeros(np.add(paper.shape, 1800))
    inner = corners_of(whole) + 1100 * np.array([[1, 1], [-1, 1], [-1, -1], [1, -1]])
    inner = through(cv2.getPerspectiveTransform(*np.float32([corners_of(whole), corners])), inner)
    found = canon.estimate(image)
    assert found.corners.isnan().all()
    assert (
        worst_edge(found.matrix[0], inner)
        < 1.5
        < 4
        < worst_edge(plain().estimate(image).matrix[0], inner)
    )


def test_paper_that_runs_out_of_the_photo_is_cropped_where_its_edges_show(straightened):
    image, corners = photo(np.hstack([sheet(), sheet()]), 0, 30, aside=230, zoom=1)
    result, out = straightened(image, canvas="crop")
    assert (result.corners, result.rotation_only) == (None, False)
    assert worst_edge(result.matrix, corners) < 1
    top_left, _, _, bottom_left = through(result.matrix, corners)
    assert np.abs([*top_left, bottom_left[1] - len(out)]).max() < 0.02 * len(out)


def test_a_blank_card_is_squared_by_the_smallest_rotation(canon):
    image, corners = photo(np.full((400, 600), 250), 20, 35)
    found = canon.estimate(image)
    assert worst_edge(found.matrix[0], corners) < 0.3
    assert found.levelled_only


def test_one_line_gets_its_rotation_only_and_says_so(straightened):
    line = Image.new("L", (600, 500), 255)
    line.paste(page("prose", 130, inches=(5, 3.8)).crop((0, 150, 494, 195)), (50, 220))
    result, _ = straightened(turned(line, 12))
    assert result.rotation_only
    assert result.applied_angle == pytest.approx(12, abs=0.5)


def framed_page():
    image = page("prose", 130, inches=(5, 3.8)).copy()
    ImageDraw.Draw(image).rectangle((90, 160, 400, 420), 90, 0, 3)
    return image


FLAT = {
    "straight": lambda: page("columns", 130),
    "oblique": lambda: turned(page("table", 130), 143),
    "on a black bed": lambda: turned(page("prose", 130), 8, fill=10),
    "sideways on a bed": lambda: np.pad(np.rot90(sheet()), 90, constant_values=30),
    "with a picture": lambda: turned(framed_page(), 2),
    "slightly sheared": lambda: sheared(page("prose", 130), 1),
    "blank": lambda: np.full((300, 200), 240, np.uint8),
    "tiny": lambda: np.eye(20, dtype=np.uint8) * 255,
}


@pytest.mark.parametrize("name", FLAT)
def test_a_flat_scan_comes_out_as_without_the_option(straightened, name):
    canvas = "crop" if "bed" in name or "picture" in name else "grow"
    result, out = straightened(FLAT[name](), canvas=canvas)
    usual, expected = straightened(FLAT[name](), perspective=False, canvas=canvas)
    assert (result.matrix, result.reason, result.rotation_only) == (
        usual.matrix,
        usual.reason,
        True,
    )
    assert np.array_equal(out, expected)


def test_a_frontal_photo_is_cropped_to_its_paper(straightened):
    _, out = straightened(photo(sheet(), 92, 0, zoom=1)[0], canvas="crop")
    assert out.shape == pytest.approx(sheet().shape, abs=4)


def test_the_lines_of_a_curled_page_end_no_steeper(canon):
    paper = np.pad(np.array(page("prose", 130, inches=(6, 5))), 30, constant_values=255)
    ys, xs = np.float32(np.indices(paper.shape))

    def sag(x, y):
        return 60 * (1 - x / paper.shape[1]) ** 4 * (2 * y / len(paper) - 1)

    image = cv2.remap(
        paper, xs, ys + sag(xs, ys), cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE
    )
    grid = np.stack([xs, ys - sag(xs, ys)], 2)[100:-100:50, 80:-80:50]

    def steepness(model):
        steps = np.diff(
            through(model.estimate(image).matrix[0], grid.reshape(-1, 2)).reshape(grid.shape),
            axis=1,
        )
        return np.sqrt(np.square(steps[..., 1] / steps[..., 0]).mean())

    assert steepness(canon) <= 1.02 * steepness(plain())


def test_a_batch_may_mix_photos_with_blanks_and_maps_back(canon):
    image, corners = photo(sheet(), 30, 35)
    view = canon(
        torch.from_numpy(np.stack([image, np.full_like(image, 200)])).permute(0, 3, 1, 2) / 255
    )
    assert view.rotation_only.tolist() == [False, True]
    assert view.reason == [None, an.Reason.NO_TEXT]
    left, top, right, bottom = (
        through(view.transform.matrix[0], corners)[[0, 2]].round().astype(int).ravel()
    )
    mask = torch.zeros(2, 1, *view.image.shape[2:], dtype=torch.bool)
    mask[..., top:bottom, left:right] = True
    true = cv2.fillConvexPoly(np.zeros(SIZE, np.uint8), corners.round().astype(np.int32), 1) > 0
    assert (view.restore(mask)[0, 0].numpy() != true).sum() < 0.02 * true.sum()


def test_skew_alone_keeps_the_page_on_its_side(canon):
    image, corners = photo(sheet(), 100, 30)
    canon.correct = "skew"
    assert worst_edge(canon.estimate(image).matrix[0], np.roll(corners, -1, 0)) < 0.3


def test_a_photo_in_a_pdf_is_resampled_and_a_scan_is_not(straightened):
    result, _ = straightened(photo(sheet(), 200, 35)[0], "photo.pdf", canvas="crop")
    assert result.resampled
    with pdfium.PdfDocument(result.output) as pdf:
        shown = np.array(pdf[0].render().to_pil().convert("L"))
    assert shown.shape[1] / shown.shape[0] == pytest.approx(3.8 / 5, rel=0.02)
    assert abs(plain().estimate(shown).angle) < 0.5

    result, _ = straightened(turned(page(), 4), "scan.pdf")
    assert (result.changed, result.resampled) == (True, None)
    with pikepdf.open(result.input) as before, pikepdf.open(result.output) as after:
        streams = [
            [
                x.read_raw_bytes()
                for x in pdf.objects
                if isinstance(x, pikepdf.Stream) and "/Width" in x
            ]
            for pdf in (before, after)
        ]
    assert streams[0] == streams[1]

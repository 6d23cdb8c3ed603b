"""Drawn likenesses of what users bring: trays, cut-outs, forms, dim frames and oblique views."""

import json

import cv2
import numpy as np
import pytest
import torch
from part_frames import BRACKET, drawn, pose
from PIL import Image

import affinet as an
from affinet.cli.main import main
from affinet.parts.fit import untrained
from affinet.parts.pyramid import Pyramid, normalised
from affinet.parts.reference import read_reference
from affinet.parts.refinement import Refiner


def texture(seed, width, height):
    """Overlapping ellipses of all shades."""
    rng, image = np.random.default_rng(seed), np.full((height, width), 128, np.uint8)
    for _ in range(width * height // 90):
        centre, axes = rng.integers((width, height)).tolist(), rng.integers(2, 13, 2).tolist()
        cv2.ellipse(image, (centre, axes, rng.uniform(0, 180)), rng.uniform(10, 245), -1)
    return cv2.GaussianBlur(image, (0, 0), 0.8)


def placing(image, angle, zoom, centre):
    middle = (np.array(image.shape[::-1]) - 1) / 2
    matrix = np.r_[cv2.getRotationMatrix2D(middle.tolist(), angle, zoom), [[0, 0, 1]]]
    matrix[:2, 2] += centre - middle
    return matrix


def laid(scene, image, matrix):
    zoom = abs(np.linalg.det(matrix[:2, :2])) ** 0.5
    image = cv2.GaussianBlur(image, (0, 0), 0.4 / zoom)
    size, border = scene.shape[::-1], cv2.BORDER_TRANSPARENT
    return cv2.warpPerspective(image, matrix, size, scene.copy(), borderMode=border)


def error(matrix, truth, image):
    """The farthest that a corner of the reference is misplaced, in the frame's pixels."""
    corners = np.array([[[0.0, 0], [1, 0], [1, 1], [0, 1]]]) * image.shape[::-1]
    found = cv2.perspectiveTransform(corners, np.linalg.inv(np.asarray(matrix, float)))
    return np.linalg.norm(found - cv2.perspectiveTransform(corners, truth), axis=2).max()


def run(capsys, *arguments):
    with pytest.raises(SystemExit, match="0"):
        main([str(argument) for argument in arguments])
    return capsys.readouterr().out.splitlines()


@pytest.fixture(scope="module")
def cut_out():
    image = texture(0, 300, 240)[60:130, 80:170]
    return image, an.fit_reference(image, quiet=True)


def test_a_template_that_was_cut_from_a_picture_needs_no_mask(cut_out):
    (image, canon), picture = cut_out, texture(0, 300, 240)
    moved = placing(picture, 127, 1.15, (170, 160))
    found = canon.estimate(laid(texture(1, 340, 320), picture, moved))
    assert canon.mask.all()
    assert error(found.matrix[0], moved @ [[1, 0, 80], [0, 1, 60], [0, 0, 1]], image) < 0.3
    assert canon.instances(texture(1, 340, 320)) == []


def test_a_tiny_template_is_not_found_in_noise_or_on_a_mere_edge():
    image = np.full((20, 34), 30, np.uint8)
    cv2.fillPoly(image, [np.array([[0, 2], [14, 10], [0, 17]])], 200)
    cv2.circle(image, (28, 8), 7, 140, -1)
    scene = cv2.circle(np.full((150, 200), 30, np.uint8), (140, 80), 30, 170, -1)
    scene = laid(scene, image, truth := placing(image, 50, 1, (45, 70)))
    scene = (scene + np.random.default_rng(0).normal(0, 4, scene.shape)).astype(np.uint8)
    (view,) = an.fit_reference(image, quiet=True).instances(scene)
    assert error(view.transform.matrix[0], truth, image) < 1


@pytest.mark.parametrize("kind", ["edge", "stripes", "marked stripes", "blurred spots"])
def test_a_template_that_can_slide_is_unsure(kind):
    rng, (y, x) = np.random.default_rng(0), np.mgrid[:150, :180]
    scene = np.tanh(0.9 * x + 0.43 * y - 113) if kind == "edge" else np.sin(0.27 * x + 0.2 * y)
    if kind == "marked stripes":
        scene[55:70, 60:80], scene[85:95, 105:125] = 1.5, -1.5
    if kind == "blurred spots":
        scene = cv2.resize(rng.uniform(-2, 2, (7, 8)), (180, 150), interpolation=cv2.INTER_CUBIC)
    first, frame = (128 + 45 * scene + rng.normal(0, 1, (2, 150, 180))).clip(0, 255).astype("u1")
    found = untrained(read_reference(first[30:120, 30:150], None)).estimate(frame)
    assert bool(found.changed) == (kind not in ("edge", "stripes"))


def test_the_command_writes_every_part_of_a_tray_of_finely_lined_ones(tmp_path, capsys):
    part = np.full((110, 210), 150, np.uint8)
    for inset in range(3, 36, 4):
        outline = [[60 + inset // 2, inset], [150 - inset // 2, inset]]
        outline += [[210 - 2 * inset, 110 - inset], [2 * inset, 110 - inset]]
        cv2.polylines(part, [np.array(outline)], True, 90, 1, cv2.LINE_AA)
    cv2.rectangle(part, (88, 46), (118, 64), 230, -1)
    places = [(110 + 211 * x, 60 + 111 * y) for x in range(4) for y in range(5)]
    truths = [placing(part, 180 * (index % 3 == 1), 1, x) for index, x in enumerate(places)]
    tray = np.full((570, 860), 150, np.uint8)
    for truth in truths:
        tray = laid(tray, part, truth)
    Image.fromarray(part).save(reference := tmp_path / "part.png")
    Image.fromarray(tray).save(frame := tmp_path / "tray.png")
    run(capsys, "fit", reference, "--reference", "-o", model := tmp_path / "part.safetensors")
    options = "--model", model, "-o", tmp_path / "out", "--instances", "--json"
    results = [json.loads(line) for line in run(capsys, "straighten", frame, *options)]
    assert [result["instance"] for result in results] == list(range(1, 21))
    for truth in truths:
        assert min(error(result["matrix"], truth, part) for result in results) < 0.5
    for result in results:
        assert np.abs(np.array(Image.open(result["output"]), float) - part).mean() < 6


def test_the_limit_on_overlap_drops_the_part_that_lies_under_another(cut_out):
    image, canon = cut_out
    under, over = placing(image, 0, 1, (90, 80)), placing(image, 0, 1, (160, 80))
    frame = laid(laid(texture(2, 260, 170), image, under), image, over)
    assert len(canon.instances(frame)) == 2
    canon.max_overlap = 0.1
    (view,) = canon.instances(frame)
    canon.max_overlap = 0.5
    assert error(view.transform.matrix[0], over, image) < 0.3


def form(seed=0, filled=False, lower=0):
    """A page whose second paragraph may be set so many pixels lower."""
    rng, page = np.random.default_rng(seed), np.full((780, 560), 255, np.uint8)
    for row in range(20):
        words = "".join(rng.choice(list("abcdefghikmnoprstuvwy    "), 30 if row > 7 else 52))
        cv2.putText(
            page, words, (40, 60 + 33 * row + lower * (row > 11)), 0, 0.55, 0, 1, cv2.LINE_AA
        )
    for x, y in np.mgrid[380:530:36, 340:720:34].reshape(2, -1).T.tolist():
        cv2.circle(page, (x, y), 10, 0, -1 if filled and (x + y) % 3 else 1, cv2.LINE_AA)
    return page


@pytest.fixture(scope="module")
def blank_form():
    return an.fit_reference(form(), quiet=True)


def scanned(page, zoom, angle=2.0):
    paper = np.full((round(820 * zoom), round(600 * zoom)), 255, np.uint8)
    feed = np.diag([1, 1.006, 1])  # A scanner's feed is never exact.
    truth = feed @ placing(page, angle, zoom, np.array(paper.shape[::-1]) / 2)
    return laid(paper, page, truth), truth


@pytest.mark.parametrize(("zoom", "angle"), [(0.52, 2), (1, 183), (1.9, -3)])
def test_a_filled_form_at_another_resolution_loses_no_confidence(blank_form, zoom, angle):
    scan, truth = scanned(form(filled=True), zoom, angle)
    found = blank_form.estimate(scan)
    assert found.confidence == 1
    assert error(found.matrix[0], truth, form()) < 0.5


def test_a_form_is_not_aligned_by_a_paragraph_that_moved_nor_to_another_form(blank_form):
    scan, truth = scanned(form(lower=14), 0.8)
    assert error(blank_form.estimate(scan).matrix[0], truth, form()) < 0.5
    assert not blank_form.estimate(scanned(form(seed=1), 0.8)[0]).changed


def test_a_page_with_only_a_few_lines_is_found_at_another_resolution():
    page = cv2.rectangle(np.full((700, 520), 255, np.uint8), (40, 50), (480, 650), 0, 2)
    page[150:152, 40:480] = page[150:650, 160:162] = 0
    truth = placing(page, 3, 0.6, (170, 230))
    scan = laid(np.full((460, 340), 255, np.uint8), page, truth)
    assert error(an.fit_reference(page, quiet=True).estimate(scan).matrix[0], truth, page) < 0.5


def test_only_a_form_gets_the_affine_group_unasked(blank_form, cut_out):
    assert (blank_form.group.name, blank_form.ranges.scale) == ("affine", (0.5, 2))
    assert (cut_out[1].group.name, cut_out[1].ranges.scale) == ("similarity", (0.8, 1.25))


def test_one_range_on_the_command_line_leaves_the_other_as_it_suits_a_page(tmp_path, capsys):
    Image.fromarray(form()).save(page := tmp_path / "form.png")
    options = "--reference", "--group", "affine", "--shear", 5
    run(capsys, "fit", page, *options, "-o", model := tmp_path / "m.safetensors")
    assert an.load(model).ranges == an.PoseRanges(scale=(0.5, 2), shear=5)


def test_the_resolutions_of_the_files_give_the_scale_and_a_wrong_one_does_no_harm(tmp_path):
    image = texture(3, 90, 70)
    Image.fromarray(image).save(tmp_path / "reference.png", dpi=(100, 100))
    an.fit_reference(tmp_path / "reference.png", quiet=True).save(
        model := tmp_path / "m.safetensors"
    )
    truth = placing(image, 33, 1, (80, 75))
    scene = laid(texture(4, 160, 150), image, truth)

    def found(across, down, dpi):
        frame = Image.fromarray(scene).resize((160 * across, 150 * down), Image.Resampling.BICUBIC)
        frame.save(tmp_path / "frame.png", dpi=dpi)
        (result,) = an.straighten(tmp_path / "frame.png", model=model, quiet=True)
        zoom = [[across, 0, (across - 1) / 2], [0, down, (down - 1) / 2], [0, 0, 1]]
        return result.changed and error(result.matrix, zoom @ truth, image) < 1

    assert found(3, 3, (300, 300))
    assert found(4, 2, (400, 200))
    assert found(1, 1, (300, 300))
    assert not found(3, 3, (100, 100))


@pytest.mark.parametrize("gain", [1, 256])
def test_contrast_does_not_matter(gain):
    def counts(matrix):
        return (255 * drawn((BRACKET, matrix))[0]).round().numpy().astype(np.uint16) * gain

    canon = an.fit_reference(counts(pose()), quiet=True)
    assert canon.plain
    for frame in counts(truth := pose(40, 1.1, (70, 80))), counts(truth) // gain + 3000:
        found = canon.estimate(frame)
        assert found.confidence == 1
        np.testing.assert_allclose(found.matrix[0].numpy() @ truth, pose(), atol=0.3)


def from_the_side(image, tilt, spin, centre):
    turn = cv2.Rodrigues(np.radians([0.6 * tilt, 0.8 * tilt, 0]))[0]
    plane = np.c_[turn[:, :2], [0, 0, 500]]
    camera = np.array([[500, 0, centre[0]], [0, 500, centre[1]], [0, 0, 1]])
    matrix = camera @ plane @ placing(image, spin, 1, (0, 0))
    return matrix / matrix[2, 2]


@pytest.fixture(scope="module")
def poster(tmp_path_factory):
    image, path = texture(5, 200, 160), tmp_path_factory.mktemp("poster") / "m.safetensors"
    an.fit_reference(image, "projective", quiet=True).save(path)
    return image, an.load(path)


@pytest.mark.parametrize(("tilt", "spin"), [(35, 20), (60, -130)])
def test_a_view_from_the_side_needs_the_projective_group(poster, tilt, spin):
    image, canon = poster
    frame = laid(texture(6, 380, 320), image, truth := from_the_side(image, tilt, spin, (190, 160)))
    view = canon(frame)
    assert error(view.transform.matrix[0], truth, image) < 0.5
    assert np.abs(255 * view.image[0, 0].numpy() - image)[4:-4, 4:-4].mean() < 12
    affine = an.canonical.ReferenceCanonicalizer(None, image.shape, group="affine", plain=False)
    affine.load_state_dict(canon.state_dict())
    assert error(affine.estimate(frame).matrix[0], truth, image) > 3


def test_a_poster_is_found_if_the_frame_shows_only_a_piece_and_not_if_it_shows_none(poster):
    image, canon = poster
    truth = np.diag([2, 2, 1]) @ from_the_side(image, 30, 10, (20, 30))
    found = canon.estimate(laid(np.zeros((170, 200), np.uint8), image, truth))
    middle = found.matrix[0].numpy() @ truth @ [120, 100, 1]
    np.testing.assert_allclose(middle[:2] / middle[2], [120, 100], atol=0.3)
    assert not canon.estimate(texture(6, 240, 200)).changed


def test_a_smooth_slope_does_not_vouch_for_a_pose_that_only_one_corner_supports():
    image = np.linspace(20, 235, 200)[:, None] + np.random.default_rng(0).normal(0, 1, (200, 200))
    image[:30, :30] += (texture(5, 30, 30) - 128.0) / 4
    image = image.clip(0, 255).astype(np.uint8)
    finder = untrained(
        read_reference(image, np.ones_like(image) * 255), "projective", 1, None
    ).finder
    truth = np.array([[1.0, 0, 40], [0, 1, 40], [0, 0, 1]])
    frame = Pyramid(normalised(laid(texture(6, 280, 280), image, truth) / np.float32(255)))
    refiner = Refiner(finder.template, finder.symmetries, 1, frame)

    def match(start):
        found = refiner.as_picture(start @ finder.template.to_reference, False, True)
        matrix = np.linalg.inv(found.placement @ finder.template.to_part)
        return found.confidence, error(matrix, truth, image)

    confidence, miss = match(truth)
    assert confidence > 0.5
    assert miss < 1
    confidence, miss = match(truth @ [[1, 0, 0], [0, 1, 0], [3e-4, 3e-4, 1]])
    assert confidence < 0.5 or miss < 3, "accepted, though its far corner is well off"


def test_a_part_without_texture_is_found_from_the_side():
    reference = (255 * drawn((BRACKET, pose(zoom=1.8)))[0]).byte().numpy()
    canon, truth = (
        an.fit_reference(reference, "projective", quiet=True),
        from_the_side(reference, 50, 70, (110, 100)),
    )
    found = canon.estimate(laid(np.full((200, 220), reference[0, 0]), reference, truth))
    assert error(found.matrix[0], truth, reference) < 1.5


@pytest.mark.parametrize("fills_it", [False, True])
def test_a_large_reference_is_kept_in_proportion(tmp_path, monkeypatch, fills_it):
    monkeypatch.setattr("affinet.parts.window.MOST_PIXELS", 30_000)
    if fills_it:
        image = cv2.resize(texture(7, 150, 110), None, fx=4, fy=4, interpolation=cv2.INTER_CUBIC)
    else:
        image = (255 * drawn((BRACKET, pose()))[0]).byte().numpy()
        image = np.pad(image, [(200, 90), (50, 350)], "edge")
    an.fit_reference(image, quiet=True).save(path := tmp_path / "m.safetensors")
    canon = an.load(path)
    assert path.stat().st_size < 5 * 30_000 + 5_000
    assert canon.window.step == (3 if fills_it else 1)
    assert canon.mask.shape == canon.size == image.shape
    truth = placing(image, 20, 1, (380, 330))
    view = canon(laid(np.full((660, 760), image[0, 0]), image, truth))
    assert view.image.shape[2:] == image.shape
    assert error(view.transform.matrix[0], truth, image) < (0.5 if fills_it else 1.5)


def test_a_reference_past_the_limit_is_refused_at_once():
    with pytest.raises(ValueError, match="past the limit"):
        an.fit_reference(torch.zeros(1, 1, 1, dtype=torch.uint8).expand(1, 20_000, 20_000))

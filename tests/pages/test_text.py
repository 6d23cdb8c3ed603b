import copy
import pickle
from random import Random

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw, ImageOps
from text_pages import batch, miss, page, sheared, turned

import affinet as an
from affinet.geometry.poses import rotation_degrees
from affinet.pages.rendering.pictures import as_image, photograph, specks
from affinet.pages.rendering.typesetting import Box, Setter, prose


@pytest.fixture(scope="module")
def shipped():
    return an.load("text")


@pytest.fixture
def canon(shipped):
    return copy.copy(shipped)


@pytest.mark.parametrize(
    ("kind", "dpi", "angle"),
    [("prose", 100, 137.3), ("prose", 300, -179.4), ("table", 150, 45), ("receipt", 200, -71.8)],
)
def test_the_angle_is_found_at_any_resolution(canon, kind, dpi, angle):
    found = canon.estimate(batch(turned(page(kind, dpi), angle)))
    assert miss(found.angle, angle) < 0.1
    assert found.changed


def test_the_second_stage_brings_the_precision(canon):
    rough = an.canonical.TiledCanonicalizer(canon.network).eval()
    pages = {angle: batch(turned(page(), angle)) for angle in (23, 71, 200)}
    fine, coarse = (
        max(miss(model.estimate(images).angle, angle) for angle, images in pages.items())
        for model in (canon, rough)
    )
    assert fine < 0.05 < coarse < 6


def test_a_small_angle_is_not_drawn_to_the_grid_or_the_scanners_edge(canon):
    image = ImageOps.expand(turned(page(), 0.4), 12, 0)
    assert miss(canon.estimate(batch(image)).angle, 0.4) < 0.05


def test_columns_whose_lines_do_not_meet_give_no_tilt(canon):
    ink = np.zeros((700, 1100), np.uint8)
    setter = Setter(ink, None, 24, Random(0))
    prose(setter, Box(40, 40, 530, 660))
    prose(setter, Box(565, 47, 1060, 660))
    assert miss(canon.estimate(batch(turned(Image.fromarray(255 - ink), 8))).angle, 8) < 0.05


def test_one_line_on_a_large_page_is_found(canon):
    image = Image.new("L", (1500, 1700), 255)
    image.paste(turned(page("sparse", 150), -160), (800, 100))
    assert miss(canon.estimate(batch(image)).angle, -160) < 0.3


def test_light_on_dark_is_read_alike(canon):
    images = batch(turned(page(), 100))
    assert miss(canon.estimate(255 - images).angle, float(canon.estimate(images).angle)) < 1e-3


@pytest.mark.parametrize("quarters", range(4))
def test_straight_pages_and_quarter_turns_keep_every_value(canon, quarters):
    upright = 0.9 * batch(page()) / 255 + 0.01 * torch.rand(1, 1, 320, 400)
    view = canon(upright.rot90(quarters, (2, 3)))
    assert torch.equal(view.image, upright)
    assert view.changed.item() == (quarters > 0)


def test_no_ink_is_lost_and_the_corners_take_the_papers_colour(canon):
    paper = (240, 225, 190)
    image = ImageOps.colorize(turned(page(), 30).crop((90, 90, 400, 380)), "black", paper)
    images = batch(image) / 255
    view = canon(images)
    colour = torch.tensor(paper)[:, None, None] / 255
    torch.testing.assert_close(view.image[0, :, :1, :1], colour, atol=0.01, rtol=0)
    assert 0.97 < (colour - view.image).sum() / (colour - images).sum() < 1.03
    assert (view.restore(view.image) - images).abs().mean() < 0.02


def test_shear_is_undone_only_on_request(canon):
    images = batch(turned(sheared(page(), 15), 50))
    level = canon.estimate(images).matrix[0, :2, :2]
    torch.testing.assert_close(level @ level.T, torch.eye(2))
    assert miss(rotation_degrees(level), 50) < 0.1
    canon.shear = True
    extra = canon.estimate(images).matrix[0, :2, :2] @ level.T
    assert extra[0, 1].atan().rad2deg() == pytest.approx(15, abs=0.3)
    assert not canon.estimate(batch(page())).changed


def test_slanted_letters_within_straight_margins_are_not_shear(canon):
    image = Image.new("L", (700, 700), 255)
    for row in range(18):
        ink = np.zeros((34, 600), np.uint8)
        setter = Setter(ink, None, 24, Random(0))
        setter.rng = Random(row)
        prose(setter, Box(2, 0, 590, 34))
        image.paste(sheared(Image.fromarray(255 - ink), 13), (40, 40 + 34 * row))
    canon.shear = True
    assert not canon.estimate(batch(image)).changed


def dirty_paper():
    noise = np.random.default_rng(0).normal(0.15, 0.02, (500, 400))
    back = 0.06 * (1 - np.array(ImageOps.mirror(page().resize((400, 500)))) / 255)
    image = as_image(1 - noise - back - specks((500, 400), 30, Random(0), 60))
    ImageDraw.Draw(image).circle((30, 200), 9, 0)
    ImageDraw.Draw(image).polygon([(400, 0), (385, 0), (394, 500), (400, 500)], 10)
    return image


@pytest.mark.parametrize(
    "make",
    [
        dirty_paper,
        lambda: as_image(photograph((400, 400), 40, Random(1))),
        lambda: Image.new("RGB", (300, 1), "ivory"),
        lambda: as_image(np.random.default_rng(0).random((90, 3))),
    ],
)
def test_a_page_without_text_gets_no_angle(canon, make):
    images = batch(make())
    view = canon(images)
    assert (view.valid.item(), view.angle.item(), view.confidence.item()) == (False, 0, 0)
    assert torch.equal(view.image, images / 255)


def test_a_batch_shares_a_canvas_and_a_bad_image_spoils_no_other(canon):
    good = batch(page()).flip(2, 3).double() / 255
    view = canon(torch.cat([good, torch.full_like(good, torch.nan)]))
    assert view.valid.tolist() == [True, False]
    assert torch.equal(view.image[:1], good.flip(2, 3))
    assert canon(good[:0]).image.shape == (0, 1, 320, 400)


def test_limits_and_confidence_leave_a_page_alone_and_still_give_its_angle(canon):
    images = batch(turned(page(), 100))
    canon.limits = an.Limits(angle=45)
    limited = canon.estimate(images)
    canon.limits, canon.min_confidence = None, torch.inf
    for found in (limited, canon.estimate(images)):
        assert torch.equal(found.matrix[0], torch.eye(3))
        assert miss(found.angle, 100) < 0.1


def test_it_wraps_a_model_at_a_given_size_with_several_poses(canon):
    images = (batch(turned(page(), -120)) / 255).requires_grad_()
    first, second = canon.views(images, 2, size=(64, 48))
    assert first.image.shape == second.image.shape == (1, 1, 64, 48)
    assert first.confidence > 0.8 > 0.2 > second.confidence
    with torch.autocast("cpu"):
        restored = an.Canonicalized(canon, torch.nn.Identity(), output="equivariant")(images)
    assert (restored - images).abs().mean() < 0.02
    restored.sum().backward()
    assert images.grad.abs().sum() > 0


def test_saved_and_pickled_copies_keep_their_settings(canon, tmp_path):
    canon.shear, canon.tolerance = True, 2.0
    canon.save(tmp_path / "mine.safetensors")
    for twin in (an.load(tmp_path / "mine.safetensors"), pickle.loads(pickle.dumps(canon))):
        assert isinstance(twin, an.BaseCanonicalizer)
        assert twin.shear
        assert not twin.estimate(batch(turned(page(), 1.5))).changed


def test_training_mode_changes_neither_the_answer_nor_the_model(canon):
    twin, images = copy.deepcopy(canon).train(), batch(turned(page("sparse"), 70))
    assert torch.equal(twin.estimate(images).matrix, canon.estimate(images).matrix)
    assert all(map(torch.equal, twin.buffers(), canon.buffers()))


def test_export_is_refused_with_the_reason(canon, tmp_path):
    with pytest.raises(ValueError, match="depend on the image"):
        an.export(canon, tmp_path / "text.pt2", batch(page()))

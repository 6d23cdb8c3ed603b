"""What every family of canonicalizer promises. A new family adds a line to ``FAMILIES``."""

import copy
from pathlib import Path

import pytest
import torch
from text_pages import batch, page, sheared, turned
from torch import nn

import affinet as an
from affinet import Reason
from affinet.data.sample import sample_digits

FORMATS = Path(__file__).parents[1] / "zoo" / "formats"


def sideways_digits():
    return (sample_digits()[0][:2] / 255).rot90(1, (2, 3))


def oblique_pages():
    return batch(turned(page(), 80), turned(page(seed=1), 80)) / 255


# A model, two images that it turns by over 20 degrees, and what it calls an empty image.
FAMILIES = {
    "objects": ("digits", sideways_digits, Reason.BLANK),
    "cropped objects": (FORMATS / "v1-crop.safetensors", sideways_digits, Reason.BLANK),
    "pages": ("text", oblique_pages, Reason.NO_TEXT),
}


@pytest.fixture(params=FAMILIES)
def family(request):
    return FAMILIES[request.param]


@pytest.fixture
def canon(family):
    return an.load(family[0])


@pytest.fixture
def images(family):
    return family[1]()


def classifier():
    return nn.Sequential(nn.AdaptiveAvgPool2d(4), nn.Flatten(), nn.Linear(16, 3))


def test_it_is_a_canonicalizer_whose_estimate_is_its_view(canon, images):
    assert isinstance(canon, an.Canonicalizer)
    view, estimate = canon(images), canon.estimate(images)
    assert view.reason == estimate.reason == [None, None]
    assert view.changed.all()
    assert view.image.shape[2:] == estimate.size == view.transform.output_size
    assert torch.equal(view.transform.matrix, estimate.matrix)
    assert ((view.confidence > 0) & (view.confidence <= 1)).all()


def test_it_is_saved_with_its_settings(canon, images, tmp_path):
    canon.limits, canon.min_confidence = an.Limits(zoom=500), 0.01
    canon.save(tmp_path / "saved.safetensors")
    again = an.load(tmp_path / "saved.safetensors")
    assert (type(again), again.limits, again.min_confidence) == (type(canon), canon.limits, 0.01)
    assert torch.equal(again(images).image, canon(images).image)
    assert torch.equal(copy.deepcopy(canon)(images).image, canon(images).image)


@pytest.mark.parametrize(
    ("name", "value", "reason"),
    [("limits", an.Limits(angle=5), Reason.PAST_LIMIT), ("min_confidence", 1.01, Reason.UNSURE)],
)
def test_an_image_left_alone_is_not_turned_and_has_a_reason(canon, images, name, value, reason):
    free = canon(images)
    setattr(canon, name, value)
    view = canon(images)
    assert view.reason == [reason, reason]
    assert view.valid.all()
    assert not view.changed.any()
    linear = view.transform.matrix[:, :2, :2]
    torch.testing.assert_close(linear / linear[:, :1, :1], torch.eye(2).expand(2, 2, 2))
    assert torch.equal(view.angle, free.angle)


@pytest.mark.parametrize("value", [0.5, torch.nan, torch.inf])
def test_an_empty_image_gets_the_identity_and_spoils_no_other(family, canon, images, value):
    alone = canon(images[:1])
    images[1] = value
    view = canon(images)
    assert view.reason == [None, family[2] if value == 0.5 else Reason.NOT_FINITE]
    assert (view.valid.tolist(), view.confidence[1].item()) == ([True, False], 0)
    assert torch.equal(view.transform.matrix[1], torch.eye(3))
    assert view.image.isfinite().all()
    torch.testing.assert_close(view.angle[0], alone.angle[0], atol=1e-2, rtol=0)


def test_an_empty_batch_gives_an_empty_view(canon, images):
    view = canon(images[:0])
    assert (len(view.image), view.reason) == (0, [])


def test_restore_undoes_the_view(canon, images):
    view = canon(images)
    points = torch.tensor([[[9.0, 12.0], [15.0, 11.0]]]).expand(2, -1, -1)
    back = view.restore({"points": view.transform.points(points), "masks": view.image > 0.5})
    torch.testing.assert_close(back["points"], points, atol=1e-2, rtol=0)
    assert back["masks"].shape == images.shape


def test_the_wrapper_shows_its_model_the_view(canon, images):
    model = classifier()
    torch.testing.assert_close(an.Canonicalized(canon, model)(images), model(canon(images).image))
    assert an.Canonicalized(canon, model, poses=2)(images).shape == (2, 3)
    same = an.Canonicalized(canon, nn.Identity(), output="equivariant")(images)
    assert same.shape == images.shape


@pytest.mark.parametrize("size", [None, 32])
def test_it_is_evaluated_with_a_classifier(canon, images, size):
    upright = canon(images).image.detach()
    report = an.evaluate(canon, upright, classifier(), [0, 1], size=size, quiet=True)
    assert len(report.trials["angle_error"]) == 2
    assert report.accuracy["warped"].keys() == {"alone", "wrapped"}


def test_a_level_page_that_is_sheared_past_the_limit_is_not_called_straight():
    canon = an.load("text")
    canon.shear, canon.limits = True, an.Limits(shear=1)
    assert canon(batch(sheared(page(), 3))).reason == [Reason.PAST_LIMIT]
    assert canon(batch(page())).reason == [Reason.STRAIGHT]

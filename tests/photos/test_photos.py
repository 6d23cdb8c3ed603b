import copy
import math

import pytest
import torch
from photo_scenes import fitted_on_landscapes, landscapes, real_portrait, rolled, shipped_photos
from PIL import Image
from torch import nn
from torch.testing import assert_close

import affinet as an
from affinet import Reason
from affinet.photos import canonicalizer
from affinet.photos.backbone import disc
from affinet.photos.head import Peak, edge_directions, peaks_of


@pytest.fixture
def canon():
    return copy.deepcopy(fitted_on_landscapes())


def will_find(canon, *angles):
    """Fix the next estimates, for tests of what is done with them rather than of the training."""
    waiting = iter(angles)
    canon._peaks = lambda image, count: [Peak(next(waiting), 1.0, False)]


def off_by(angles):
    return ((angles + 180) % 360 - 180).abs()


def bell(centre, degrees):
    return -((off_by(torch.arange(360.0) - centre) / degrees) ** 2) / 2


@pytest.mark.parametrize("correct", ["all", "quarter-turns"])
@pytest.mark.parametrize("size", [(96, 96), (75, 130)])
def test_a_quarter_turn_of_any_picture_shifts_the_answer_exactly(canon, correct, size):
    canon.correct = correct
    picture = torch.rand(1, 3, *size).cumsum(2).cumsum(3).sin() / 2 + 0.5
    first = canon.estimate(picture)
    for quarters in (1, 2, 3):
        found = canon.estimate(picture.rot90(quarters, (2, 3)))
        assert off_by(found.angle - first.angle - 90 * quarters) < 0.01
        assert_close(found.confidence, first.confidence, atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("native", "threshold", "leads", "looks"),
    [
        (True, 0.88, [3], "rough"),
        (True, 0.88, [0.1], "rough, exact"),
        (True, 0.88, [-0.1, 2], "rough, exact, closer rough"),
        (True, 0.88, [-3, -2], "rough, closer rough"),
        (True, 0.88, [-3, -0.1], "rough, closer rough, closer exact"),
        (True, 0.0, [-3, 2], "rough, closer exact"),
        (False, 0.88, [-0.1, 2], "exact, closer exact"),
    ],
)
def test_rounding_never_decides(canon, monkeypatch, native, threshold, leads, looks):
    """``leads`` are each look's log odds, less those that it needs."""
    seen, needed = [], torch.tensor([canonicalizer._BEYOND_DOUBT, 0.88]).logit()

    def features_of(backbone, frame, *, round, rough):
        closer = int(frame.shape[-1] > backbone.side)
        seen.append("closer " * closer + ("rough" if rough else "exact"))
        error = -math.copysign(0.3, leads[closer]) * rough  # It reverses a small lead.
        scores = torch.full((1, 360), -torch.inf)
        scores[0, 0], scores[0, 90] = needed[closer] + leads[closer] + error, 0
        return scores

    monkeypatch.setattr(canonicalizer, "has_bfloat16", lambda: native)
    monkeypatch.setattr(canonicalizer, "features_of", features_of)
    canon.network, canon.min_confidence = nn.Identity(), threshold
    canon.network.trust = torch.ones(2)
    canon.frame_scores(landscapes(1))
    assert ", ".join(seen) == looks


def test_features_in_bfloat16_are_near_and_leave_the_backbone_as_it_was(canon):
    pictures = landscapes(2, size=(canon.backbone.side,) * 2)
    exact, rough = canon.backbone(pictures), canon.backbone(pictures, rough=True)
    assert 0 < (rough - exact).norm() < 0.05 * exact.norm()
    assert torch.equal(canon.backbone(pictures), exact)


def test_oblique_angles_are_found_where_an_untrained_head_fails(canon):
    angles = torch.tensor([-163.0, -118, -52, 24, 71, 139])
    photos = rolled(landscapes(6, seed=2), angles)
    assert off_by(canon.estimate(photos).angle - angles).median() < 10
    canon.network = an.canonical.TurnHead(canon.network.features)
    assert off_by(canon.estimate(photos).angle - angles).mean() > 30


def test_nothing_outside_the_disc_is_seen(canon):
    photo = rolled(landscapes(1, size=(200, 200)), torch.tensor([33.0]))
    outside = disc(208, photo)[4:-4, 4:-4] == 0
    framed = torch.where(outside, torch.rand(200, 200), photo)
    assert_close(canon.estimate(framed).angle, canon.estimate(photo).angle, atol=1e-2, rtol=0)


@pytest.mark.parametrize("angle", [0.0, 17.0, 45.0, 112.0])
def test_edges_are_counted_at_their_own_angle(angle):
    ys = torch.arange(280.0)[:, None].expand(1, 3, 280, 280)
    stripes = rolled((ys / 5).sin() / 2 + 0.5, torch.tensor([angle]))[..., 70:210, 70:210]
    assert edge_directions(stripes).argmax(2).tolist() == [[angle, angle]]


def test_peaks_lie_between_whole_degrees_and_share_the_chances():
    first, second = peaks_of(torch.logaddexp(bell(-130.4, 2) + 1.0986, bell(40, 2)), 2)
    assert (first.angle, second.angle) == pytest.approx((-130.4, 40), abs=0.2)
    assert (first.confidence, second.confidence) == pytest.approx((0.75, 0.25), abs=0.01)
    assert peaks_of(torch.logaddexp(bell(30, 2), bell(120, 2)), 1, 90)[0].confidence > 0.99


def test_a_vague_tilt_may_be_none_and_a_clear_one_may_not():
    assert peaks_of(bell(98, 6), 1)[0].may_be_level
    assert not peaks_of(bell(98, 1), 1)[0].may_be_level


def test_a_photo_on_its_side_comes_back_with_the_same_pixels(canon):
    photo = landscapes(1, seed=3, size=(90, 120))
    will_find(canon, 91.2, -0.8)
    assert torch.equal(canon(photo.rot90(1, (2, 3))).image, photo)
    assert canon(photo).reason == [Reason.STRAIGHT]


def test_skew_corrects_the_tilt_alone(canon):
    canon.correct = "skew"
    will_find(canon, 115.0)
    found = canon.estimate(rolled(landscapes(1), torch.tensor([115.0])))
    assert found.angle.item() == pytest.approx(115, abs=5)
    assert found.matrix[0, 1, 0].asin().rad2deg().item() == pytest.approx(25, abs=5)


def test_a_classifier_gets_a_full_crop_and_a_segmenter_every_pixel(canon):
    photo = landscapes(1, size=(80, 120))
    seen = an.Canonicalized(canon, nn.Identity(), size=80)(photo.rot90(1, (2, 3)))
    assert_close(seen, photo[..., 20:100])
    masks = an.Canonicalized(canon, torch.ones_like, 80, "equivariant")(photo.rot90(1, (2, 3)))
    assert_close(masks, torch.ones(1, 3, 120, 80))


def test_a_file_in_doubt_is_left_alone_while_a_model_gets_the_best_guess(canon, tmp_path):
    canon.network.trust *= 0.01
    canon.correct, sideways = "quarter-turns", landscapes(1)[0].rot90(1, (1, 2))
    Image.fromarray((255 * sideways).byte().permute(1, 2, 0).numpy()).save(tmp_path / "a.png")
    assert an.straighten(tmp_path, model=canon)[0].reason is Reason.UNSURE
    assert an.straighten(tmp_path, model=canon, min_confidence=0)[0].changed
    assert torch.equal(an.Canonicalized(canon, nn.Identity())(sideways), landscapes(1))
    canon.min_confidence = 0.1
    assert an.straighten(tmp_path, model=canon)[0].changed


def test_a_large_file_is_turned_without_loss(canon, tmp_path):
    upright = (255 * landscapes(1, size=(1701, 2400))[0]).byte().permute(1, 2, 0)
    Image.fromarray(upright.rot90(1).numpy()).save(tmp_path / "a.bmp")
    (found,) = an.straighten(tmp_path / "a.bmp", tmp_path / "out", model=canon, min_confidence=0)
    assert torch.equal((255 * an.read_image(found.output)).round().byte().permute(1, 2, 0), upright)


def test_a_cropped_photo_keeps_its_shape_and_has_no_added_corners(canon, tmp_path):
    tilted = rolled(landscapes(1, size=(300, 300)), torch.tensor([125.0]))[0, :, 60:240, 90:210]
    for name, photo in {"a": tilted, "b": landscapes(1)[0]}.items():
        samples = (255 * photo).byte().permute(1, 2, 0).numpy()
        Image.fromarray(samples).save(tmp_path / f"{name}.png")
    will_find(canon, 125.0, 0.5)
    found, level = an.straighten(
        tmp_path, tmp_path / "out", model=canon, canvas="crop", min_confidence=0
    )
    assert (found.angle, found.changed, level.changed) == (pytest.approx(125, abs=5), True, False)
    height, width = an.read_image(found.output).shape[1:]
    assert width / height == pytest.approx(1.5, abs=0.03)
    corners = torch.tensor([[x, y, 1.0] for x in (0, width - 1) for y in (0, height - 1)])
    sources = (corners @ torch.tensor(found.matrix).inverse().T)[:, :2]
    margins = torch.minimum(sources, torch.tensor([119, 179]) - sources)
    assert 1 < margins.min() < 4


def test_the_backbone_is_neither_trained_nor_saved(canon):
    assert all(name.startswith("network.") for name in canon.state_dict())
    assert not any(weight.requires_grad for weight in canon.backbone.open().model.parameters())


def test_exporting_is_refused_with_the_cause(canon, tmp_path):
    with pytest.raises(ValueError, match="cannot be exported"):
        an.export(canon, tmp_path / "a.pt2", landscapes(2))


def test_the_shipped_model_finds_a_real_photo_at_oblique_angles():
    angles, photos, portrait = [-140, -65, 30, 115], shipped_photos(), real_portrait()
    found = photos.estimate([portrait.rotate(angle, Image.Resampling.BICUBIC) for angle in angles])
    assert off_by(found.angle - torch.tensor(angles)).max() < 8
    assert photos.estimate(portrait).reason == [Reason.STRAIGHT]

"""The shipped digit models, on the sample digits."""

import pytest
import torch
from PIL import Image, ImageDraw, ImageFont
from torch.nn.functional import interpolate, pad
from torchvision.transforms.functional import pil_to_tensor

import affinet as an
from affinet.data.protocols import LEAK_FREE, WIDE, warp_digits
from affinet.geometry.poses import rotation_degrees

pytestmark = pytest.mark.usefixtures("_no_grad")


@pytest.fixture
def _no_grad():
    with torch.no_grad():
        yield


@pytest.fixture(scope="module")
def canon():
    return an.load("digits")


@pytest.fixture(scope="module")
def classifier():
    return an.load("digits-classifier")


@pytest.mark.parametrize(
    "settings",
    [{"protocol": LEAK_FREE}, {"protocol": WIDE, "pillow": True, "off_centre": 6}],
    ids=["leak-free", "wide"],
)
def test_straightening_rescues_the_classifier(canon, classifier, digits, digit_labels, settings):
    images, _ = warp_digits(digits[:200] * 255, **settings)
    start = (images.shape[-1] - 28) // 2
    alone = classifier(images[..., start : start + 28, start : start + 28]).argmax(1)
    behind = an.Canonicalized(canon, classifier)(images).argmax(1)
    assert (alone == digit_labels[:200]).float().mean() < 0.5
    assert (behind == digit_labels[:200]).float().mean() > 0.94


@pytest.mark.parametrize("margins", [[0, 0, 0, 0], [2, 1, 0, 3], [5, 4, 1, 1]])
def test_quarter_turns_of_the_pose_are_exact(canon, digits, margins):
    images = pad(digits[:16], margins)
    turn = torch.tensor([[0.0, 1, 0], [-1, 0, images.shape[-1] - 1], [0, 0, 1]])
    before, after = canon(images), canon(images.rot90(1, (2, 3)))
    pose = (after.transform.matrix @ turn)[:, :2, :2]
    torch.testing.assert_close(pose, before.transform.matrix[:, :2, :2], atol=1e-4, rtol=0)
    torch.testing.assert_close(after.image, before.image, atol=1e-3, rtol=0)
    torch.testing.assert_close(
        (after.angle - before.angle) % 360, torch.full((16,), 90.0), atol=0.01, rtol=0
    )


@pytest.mark.parametrize("zoom", [1, 5])
def test_more_background_changes_neither_pose_nor_view(canon, digits, zoom):
    images = interpolate(digits[:8], scale_factor=zoom, mode="bilinear")
    tight, loose = canon(images), canon(pad(images, [131, 7, 20, 64]))
    torch.testing.assert_close(loose.image, tight.image, atol=1e-3, rtol=0)
    torch.testing.assert_close(loose.angle, tight.angle, atol=0.01, rtol=0)


def test_dark_ink_on_shaded_dusty_paper_has_the_same_pose(canon, digits):
    ink = pad(interpolate(digits[:30], scale_factor=3, mode="bilinear"), [150, 10, 30, 90])
    paper = torch.tensor([0.9, 0.85, 0.75])[:, None, None] + torch.linspace(-0.03, 0.03, 244)
    scan = paper * (1 - 0.8 * ink) + 0.015 * torch.randn(30, 3, 204, 244)
    scan[..., 190:192, 20:22] = 0.2
    gaps = (canon(scan).angle - canon(digits[:30]).angle + 180) % 360 - 180
    assert (gaps.abs() < 10).float().mean() >= 0.9


def test_printed_digits_are_put_upright(canon):
    gaps = []
    for digit in "23457":
        page = Image.new("L", (300, 220), "white")
        ImageDraw.Draw(page).text((160, 70), digit, "black", ImageFont.load_default(70))
        turned = page.rotate(130, Image.Resampling.BICUBIC, expand=True, fillcolor="white")
        gaps.append(abs(canon(pil_to_tensor(turned)[None]).angle.item() - 130))
    assert sorted(gaps)[3] < 30


def test_warped_noise_gives_an_angle_at_chance(canon):
    offsets = torch.arange(28) - 13.5
    disc = offsets**2 + offsets[:, None] ** 2 < 100
    images, matrix = warp_digits(torch.rand(400, 1, 28, 28) * disc * 255)
    errors = rotation_degrees(canon(images).transform.matrix @ matrix).abs()
    assert 0.4 < (errors < 90).float().mean() < 0.6


def test_limits_and_threshold_leave_images_alone(digits):
    canon = an.load("digits")
    images = torch.cat([digits[:1], digits[:1].rot90(1, (2, 3))])
    canon.limits = an.Limits(angle=45)
    view = canon(images)
    assert view.changed.tolist() == [True, False]
    assert view.angle[1].item() == pytest.approx(90, abs=25)
    torch.testing.assert_close(view.image[1], images[1])
    canon.min_confidence = torch.inf
    assert not canon(images).changed.any()


def test_it_is_sure_of_digits_and_not_of_speckle_or_solids(canon, digits):
    speckle = (
        torch.rand(60, 1, 28, 28) < torch.linspace(0.02, 0.3, 60)[:, None, None, None]
    ).float()
    solids = []
    for corners in range(3, 9):
        picture = Image.new("L", (64, 64))
        ImageDraw.Draw(picture).regular_polygon((32, 32, 20), corners, 13, 200)
        solids.append(pil_to_tensor(picture))
    assert (canon(digits[:100]).confidence > 0.6).float().mean() > 0.9
    assert (canon(speckle).confidence > 0.6).float().mean() < 0.05
    assert canon(torch.stack(solids)).confidence.max() < 0.6


def test_a_state_dict_from_before_the_screen_loads_and_keeps_it(canon, digits):
    wrapped = an.Canonicalized(an.load("digits"), torch.nn.Flatten())
    old = {name: x for name, x in wrapped.state_dict().items() if ".screen." not in name}
    assert len(old) < len(wrapped.state_dict())
    wrapped.load_state_dict(old)
    assert torch.equal(wrapped.canon(digits[:2]).confidence, canon(digits[:2]).confidence)

import json
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from pins import pin, pin_canonicalizer
from torch import nn
from torch.utils.data import TensorDataset

import affinet as an
from affinet.data.sample import sample_digits
from affinet.evaluation.trials import _describe
from affinet.geometry.matrices import rotation
from affinet.objects.centring import CentreCrop

PINS = torch.tensor(np.array(pin())).expand(20, 1, 64, 64)


def evaluate(*arguments, **options):
    return an.evaluate(*arguments, **options, quiet=True)


def head_is_up(images):
    """Class 1 if the widest row is in the upper half."""
    return nn.functional.one_hot((images.sum((1, 3)).argmax(1) < 16).long(), 2).float()


def test_an_exact_canonicalizer_scores_no_error_and_an_idle_one_chance():
    canon = pin_canonicalizer()
    exact = evaluate(canon, PINS, head_is_up, [1] * 20, repeats=5)
    assert exact.pose["warped"]["median_angle_error"] < 1
    assert exact.pose["warped"]["median_scale_error"] < 0.02
    assert exact.accuracy["upright"] == {"alone": 1, "wrapped": 1}
    assert exact.accuracy["warped"]["wrapped"] == 1

    canon.min_confidence = torch.inf
    idle = evaluate(canon, PINS, repeats=5)
    torch.testing.assert_close(idle.trials["angle_error"], idle.trials["angle"].abs())
    assert 70 < idle.pose["warped"]["mean_angle_error"] < 110
    assert idle.accuracy is None
    assert idle.worst[0].angle_error == round(idle.trials["angle_error"].max().item(), 2)


def test_a_canonicalizer_that_is_always_off_is_charged_for_it():
    tilted = torch.tensor(np.array(pin(25))).expand(4, 1, 64, 64)
    for errors in evaluate(pin_canonicalizer(), tilted).pose.values():
        assert errors["median_angle_error"] == pytest.approx(25, abs=1)


@pytest.mark.parametrize(
    ("group", "applied", "absent"),
    [
        ("rotation", (180, (1, 1), 0), ["scale", "shear", "stretch"]),
        ("similarity", (180, (0.8, 1.2), 0), ["shear", "stretch"]),
        ("scale", (0, (0.8, 1.2), 0), ["angle", "15°", "shear", "stretch"]),
        ("affine", (180, (0.8, 1.2), 10), []),
    ],
)
def test_only_the_warps_that_were_applied_are_reported(group, applied, absent):
    canon = pin_canonicalizer()
    canon.group = an.Group(group)
    with warnings.catch_warnings(action="error"):
        report = evaluate(canon, PINS[:4])
    assert an.PoseRanges(**report.settings["ranges"]) == an.PoseRanges(*applied)
    words = ["angle", "15°", "scale", "shear", "stretch"]
    assert [word for word in words if word not in str(report)] == absent
    assert {"median_scale_error", "median_stretch_error"} <= report.pose["warped"].keys()


def test_asking_for_warps_outside_the_group_is_warned_of():
    with pytest.warns(UserWarning, match="no shear is applied.*similarity"):
        report = evaluate(pin_canonicalizer(), PINS[:4], ranges=an.PoseRanges(shear=30))
    assert report.trials["shear"].max() < 0.1


@pytest.mark.parametrize(
    ("angle", "mirrors", "chance"), [(180, False, 1 / 12), (30, True, 1 / 4), (10, False, 1)]
)
def test_chance_is_that_of_the_warps(angle, mirrors, chance):
    canon = pin_canonicalizer()
    canon.group, canon.ranges = an.Group("similarity", mirrors), an.PoseRanges(angle)
    report = evaluate(canon, PINS[:2])
    found = report.to_dict()["pose"]["warped"]["chance_within_15_degrees"]
    assert found == pytest.approx(chance, abs=0.003)
    (line,) = (line for line in str(report).splitlines() if "by chance" in line)
    assert f"{found:.1%}" in line


def test_a_report_replaces_only_an_earlier_report(tmp_path):
    report = evaluate(pin_canonicalizer(), PINS[:2])
    written = report.save(tmp_path)
    assert report.save(tmp_path) == written
    ours = {path: path.read_bytes() for path in written}
    Image.new("L", (9, 9)).save(tmp_path / "photo.png")
    photo, table = (tmp_path / "photo.png").read_bytes(), ours[written[0]]
    for path in written:
        for theirs in (photo, b"# Notes\n", b'{"pose": 1}', b"7", table + b"\nMy conclusion.\n"):
            path.write_bytes(theirs)
            with pytest.raises(FileExistsError, match=path.name):
                report.save(tmp_path)
            assert {path: path.read_bytes() for path in written} == ours | {path: theirs}
        path.write_bytes(ours[path])


def test_warps_are_described_by_their_turn_zoom_and_shear():
    shear = torch.tensor([[1.0, np.tan(np.radians(20))], [0, 1]]).float()
    turn = 1.5 * rotation(torch.tensor(-0.5))
    described = _describe(torch.stack([turn, shear]))
    assert described["angle"][0] == pytest.approx(np.degrees(0.5))
    assert described["scale"].tolist() == pytest.approx([1.5, 1])
    assert described["shear"].tolist() == pytest.approx([0, 20], abs=1e-3)


def test_the_disc_hides_every_pixel_from_beyond_the_border():
    canon = pin_canonicalizer()
    canon.centring, canon.group = CentreCrop(32, 1), an.Group("affine")
    frames = torch.zeros(200, 1, 40, 56)
    frames[..., [0, -1], :] = frames[..., [0, -1]] = 1
    ranges = an.PoseRanges(shift=0.05)

    def variation(mask):
        return canon.staging(ranges, mask, seed=0).warped(frames).images.std(0).max()

    assert variation(mask=True) < 0.02
    assert variation(mask=False) > 0.3


def test_the_disc_is_used_unless_the_background_is_plain():
    noise = torch.rand(4, 3, 32, 32, generator=torch.Generator().manual_seed(0))
    assert evaluate(pin_canonicalizer(), noise).settings["mask"]
    assert not evaluate(pin_canonicalizer(), PINS).settings["mask"]


def test_where_a_data_set_centres_its_ink_does_not_tell_the_pose():
    low = (PINS[:1] / 255).roll(8, -2).expand(200, -1, -1, -1)
    images, poses = pin_canonicalizer().staging(an.PoseRanges(), False, seed=0).warped(low)
    rows = torch.arange(images.shape[-2]) - (images.shape[-2] - 1) / 2
    height = (images.sum((1, 3)) * rows).sum(1) / images.sum((1, 2, 3))
    assert torch.corrcoef(torch.stack([height, poses[:, 1, 1]]))[0, 1].abs() < 0.2
    assert images[..., [0, -1], :].max() == images[..., [0, -1]].max() == 0


def test_mixed_sizes_repeat_exactly_and_the_model_is_left_as_it_was():
    items = [(pin(canvas=(64 + 9 * (n % 3), 64)), 1) for n in range(7)]
    model = nn.Sequential(nn.BatchNorm2d(1), nn.Flatten(), nn.Linear(32 * 32, 2))
    first, again, other = (evaluate(pin_canonicalizer(), items, model, seed=s) for s in (0, 0, 1))
    assert json.dumps(first.to_dict(), allow_nan=False) == json.dumps(again.to_dict())
    assert first.to_dict()["against"] != other.to_dict()["against"]
    assert model.training
    assert model[0].num_batches_tracked == 0


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ((PINS[:0],), "no readable image"),
        ((PINS[:, [0, 0]],), r"shape \(1 or 3, H, W\)"),
        ((PINS.float(),), r"or float in \[0, 1\]"),
        ((PINS, head_is_up), "accuracy needs labels"),
        ((PINS, head_is_up, [1]), "each of the 20 images needs a label"),
        ((PINS, head_is_up, [5] * 20), "classes 0 to 1, but a label is 5"),
        ((PINS, lambda images: images, [1] * 20), r"must return \(B, classes\)"),
        ((PINS, None, [1] * 20), "without a model"),
    ],
)
def test_bad_input_is_named(arguments, cause):
    with pytest.raises(ValueError, match=cause):
        evaluate(pin_canonicalizer(), *arguments)


def test_class_folders_that_cannot_be_the_models_are_warned_of(tmp_path):
    (tmp_path / "pins").mkdir()
    pin().save(tmp_path / "pins" / "a.png")
    with pytest.warns(UserWarning, match="2 classes but there are 1 class folders"):
        evaluate(pin_canonicalizer(), tmp_path, head_is_up)


def test_on_digits_wrapping_helps_and_error_falls_as_confidence_rises():
    digits = TensorDataset(*sample_digits())
    report = evaluate(an.load("digits"), digits, an.load("digits-classifier"), max_images=250)
    assert report.accuracy["upright"]["alone"] > 0.97
    assert report.accuracy["warped"]["alone"] < 0.6
    assert report.accuracy["warped"]["wrapped"] > 0.9
    errors = [fifth["mean_angle_error"] for fifth in report.to_dict()["against"]["confidence"]]
    assert errors[0] > 1.5 * errors[-1]


def test_the_rivals_win_back_what_a_model_that_knows_its_upright_loses():
    levels = torch.tensor([0.2, 0.4]).repeat(16)
    images = levels[:, None, None, None] + torch.linspace(0.4, 0, 32)[:, None].expand(1, 32, 32)

    def sure_only_when_upright(x):
        slope = (x[:, 0, 10, 15:17] - x[:, 0, 21, 15:17]).mean(1)
        bright = x[:, 0, 15:17, 15:17].mean((1, 2)) > 0.5
        upright = slope > 0.12
        lead = torch.where(upright, 9.0, -0.1) * (2 * bright - 1)
        return torch.stack([0 * lead, lead], 1)

    canon = an.load(Path(__file__).parents[1] / "zoo" / "formats" / "v1-crop.safetensors")
    given = (canon, images, sure_only_when_upright, [0, 1] * 16)
    report = an.evaluate(*given, size=32, mask=True, quiet=True)
    assert report.accuracy["warped"]["alone"] < 0.4
    assert report.to_dict()["rivals"] == {"mean_over_turns": 1, "surest_turn": 1}
    assert "Accuracy, surest of 8 turns" in str(report)
    assert an.evaluate(*given, size=32, turns=0, quiet=True).rivals is None

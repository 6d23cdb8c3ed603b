import pytest
import torch

from affinet.canonical import Calibration


def trials(count, chance_at):
    scores = torch.rand(count)
    return scores, torch.rand(count) < chance_at(scores)


def test_it_finds_the_chance_of_being_right_and_keeps_the_order():
    calibration = Calibration.measured(*trials(20_000, torch.square), images=20_000)
    scores = torch.linspace(0, 0.95, 200)
    torch.testing.assert_close(calibration(scores), scores.square(), atol=0.05, rtol=0)
    assert (calibration(torch.linspace(0, 1, 200)).diff() > 0).all()


def test_a_score_that_is_higher_on_wrong_poses_is_never_made_sure():
    calibration = Calibration.measured(*trials(2000, lambda score: 0.4 - 0.3 * score), images=2000)
    assert 0.15 < calibration(torch.ones(1)).item() < 0.3


@pytest.mark.parametrize(("images", "sure"), [(1, False), (10, False), (100, True)])
def test_many_poses_of_a_few_images_are_little_evidence(images, sure):
    calibration = Calibration.measured(torch.ones(800), torch.ones(800, dtype=torch.bool), images)
    assert (calibration(torch.ones(1)).item() >= 0.9) == sure


@pytest.mark.parametrize(
    ("scores", "shares"), [([], []), ([0.5, 0.5], [0, 1]), ([0.2, 0.5], [1, 0]), ([0.5], [2])]
)
def test_points_that_do_not_rise_are_refused(scores, shares):
    with pytest.raises(ValueError, match="rise"):
        Calibration(scores, shares)

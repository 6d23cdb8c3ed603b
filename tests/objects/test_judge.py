import pytest
import torch
from torch import nn

import affinet as an
from affinet.canonical import Judge, Pooled, Whitening
from affinet.geometry.matrices import rotation
from affinet.models import CompactCNN, PoseNet


class Top(nn.Module):
    """Reads ink at the top as kind 0, and ink on the left as kind 1, more weakly."""

    def forward(self, images):
        return torch.stack(
            [20 * images[:, 0, :4].amax((1, 2)), 5 * images[:, 0, :, :4].amax((1, 2))], 1
        )


def mode(degrees, confidence):
    pose = 2 * rotation(torch.tensor([float(degrees)]).deg2rad())
    return Pooled(pose, torch.zeros(1, 2), torch.tensor([confidence]))


def dots(*rows):
    image = torch.zeros(1, 1, 16, 16)
    for row in rows:
        image[..., row : row + 2, 7:9] = 1
    return image


def judged(**settings):
    judge = Judge(CompactCNN(side=16, widths=(4, 4, 4, 8)), **settings)
    return an.Canonicalizer(
        PoseNet(1, widths=[6, 8], depths=[1, 1]), Whitening(16), judge=judge
    ).eval()


def test_the_judge_overrules_the_pooling_with_a_half_turn():
    first = mode(0, 0.9)
    (best,) = Judge(Top(), modes=1)(dots(13), [first])
    torch.testing.assert_close(best.pose, -first.pose)
    assert best.confidence > 0.99


def test_without_half_turns_it_keeps_to_the_modes():
    first = mode(0, 0.9)
    (best,) = Judge(Top(), modes=1, half_turns=0)(dots(13), [first])
    torch.testing.assert_close(best.pose, first.pose)


def test_two_poses_that_read_alike_are_no_cause_for_doubt():
    best, other = Judge(Top(), modes=2, half_turns=0)(
        dots(1, 13), [mode(0, 0.5), mode(180, 0.5)], 2
    )
    assert best.confidence > 0.99
    assert other.confidence == pytest.approx(0.5, abs=0.01)
    torch.testing.assert_close(best.pose, -other.pose)


def test_two_poses_that_read_differently_are():
    class Even(Top):
        def forward(self, images):
            return super().forward(images) * torch.tensor([1, 4])

    (best,) = Judge(Even(), modes=2, half_turns=0)(dots(1), [mode(0, 0.5), mode(-90, 0.5)])
    assert best.confidence == pytest.approx(0.5, abs=0.01)


def test_a_judge_that_is_not_equivariant_leaves_the_canonicalizer_so(digits):
    canon, images = judged(trust=0.0).double(), digits[:8].double()
    view, turned = canon(images), canon(images.rot90(1, (2, 3)))
    torch.testing.assert_close(turned.image, view.image, atol=1e-6, rtol=0)
    torch.testing.assert_close(turned.confidence, view.confidence)
    seen = canon.vote(images)[0].image
    assert not torch.allclose(canon.judge.network(seen), canon.judge.network(seen.rot90(1, (2, 3))))


def test_views_are_distinct_and_best_first_beyond_the_judges_own_count(digits):
    views = judged(modes=2).views(digits[:4], 3)
    confidences = torch.stack([view.confidence for view in views])
    assert (confidences.diff(dim=0) <= 0).all()
    assert not torch.allclose(views[0].transform.matrix, views[1].transform.matrix)


@pytest.mark.parametrize("count", [0, 2])
def test_blank_images_and_empty_batches_pass(count):
    view = judged()(torch.zeros(count, 1, 20, 20))
    assert not view.valid.any()
    assert view.confidence.tolist() == [0] * count


def test_a_judge_is_saved_with_its_canonicalizer(digits, tmp_path):
    canon = judged(modes=2, trust=0.1)
    canon.save(tmp_path / "judged.safetensors")
    again = an.load(tmp_path / "judged.safetensors")
    assert again.judge.trust == 0.1
    assert torch.equal(again(digits[:4]).confidence, canon(digits[:4]).confidence)


@pytest.mark.parametrize("settings", [{"group": "scale"}, {"reflections": True}])
def test_a_judge_is_refused_where_turns_are_not_the_question(settings):
    with pytest.raises(ValueError, match="compares rotations"):
        an.Canonicalizer(PoseNet(), Whitening(), judge=Judge(Top()), **settings)

"""What holds for any weights."""

import copy
import pickle

import pytest
import torch

import affinet as an
from affinet.canonical import CentreCrop, DetPooling, ModePooling, Whitening
from affinet.geometry.matrices import rotation
from affinet.geometry.poses import pose_matrix
from affinet.geometry.warp import between, centre_of, warp
from affinet.models import PoseField, PoseNet

AFFINE = an.Group("affine")


def untrained(centring="whiten", pooling=None, group=AFFINE):
    layers = "similarity" if group.rotates else group.name
    crops = centring == "crop"
    network = PoseNet(1, layers, [6, 8], [1, 1], reflections=group.reflections, centres=crops)
    network.head.mixes.weight.data *= 10  # Or its votes are small enough to count as degenerate.
    step = Whitening(16, isotropic=not (group.shears and group.rotates))
    step = CentreCrop(16, 1, window=0.9) if crops else step
    return an.Canonicalizer(network, step, pooling, group=group).eval()


@pytest.fixture(params=["whiten", "crop"])
def canon(request):
    return untrained(request.param)


@pytest.mark.parametrize("pooling", [ModePooling, DetPooling])
@pytest.mark.parametrize("group", an.GROUPS, ids=str)
def test_the_pose_stays_in_its_group(group, pooling, digits):
    view = untrained("whiten", pooling(), group).double()(digits[:8].double())
    pose = view.transform.matrix[:, :2, :2]
    gram, det = pose.mT @ pose, torch.linalg.det(pose)
    assert view.valid.all()
    assert ((view.confidence >= 0) & (view.confidence <= 1)).all()
    assert group.reflections or (det > 0).all()
    assert group.scales == (not torch.allclose(det.abs(), torch.ones_like(det)))
    assert group.shears == (not torch.allclose(gram, det.abs()[:, None, None] * torch.eye(2)))
    assert group.rotates == bool(pose[:, 1, 0].any())


@pytest.mark.parametrize("group", an.GROUPS, ids=str)
def test_projection_commutes_with_the_group(group):
    poses = torch.randn(20, 2, 2, dtype=torch.float64)
    inside = group.sample(20, dtype=torch.float64)
    torch.testing.assert_close(group.project(poses @ inside), group.project(poses) @ inside)
    torch.testing.assert_close(group.project(inside), inside)


def test_whitening_leaves_only_a_rotation(digits):
    linear = pose_matrix(*torch.tensor([37.0, 2.2, 30.0, 15.0])).expand(8, 2, 2)
    matrix = between(linear, centre_of((28, 28), linear), torch.tensor([70.0, 55.0]))
    images = warp(digits[:8], matrix, (128, 140))

    def distortion(step):
        left = step(images, (28, 28)).linear @ linear @ step(digits[:8], (28, 28)).linear.inverse()
        return (left.mT @ left - torch.eye(2)).abs().amax((1, 2)).median()

    assert distortion(Whitening()) < 0.05
    assert distortion(Whitening(isotropic=True)) > 0.3


def test_mode_pooling_picks_a_side_and_knows_its_weight():
    turns = torch.tensor([0.0, 0.1, -0.1, torch.pi, torch.pi])
    field = PoseField(rotation(turns)[None])
    best, second = ModePooling()(field, 2)
    torch.testing.assert_close(best.pose[0], torch.eye(2), atol=0.02, rtol=0)
    torch.testing.assert_close(second.pose[0], -torch.eye(2), atol=0.02, rtol=0)
    assert [best.confidence.item(), second.confidence.item()] == pytest.approx([0.6, 0.4], abs=0.03)


@pytest.mark.parametrize("pooling", [ModePooling(), DetPooling().eval()], ids=["mode", "det"])
def test_pooling_commutes_with_affine_maps(pooling):
    poses = torch.eye(2) + 0.4 * torch.randn(5, 30, 2, 2, dtype=torch.float64)
    logits = torch.randn(5, 30, dtype=torch.float64)
    inverse = AFFINE.sample(5, dtype=torch.float64)
    (before,) = pooling(PoseField(poses, logits))
    (after,) = pooling(PoseField(poses @ inverse[:, None], logits))
    torch.testing.assert_close(after.pose, before.pose @ inverse)
    torch.testing.assert_close(after.confidence, before.confidence)


def test_quarter_turns_leave_the_view_alone(canon, digits):
    images = torch.nn.functional.pad(digits[:6], [3, 2, 0, 2]).double()
    views = [canon.double()(x).image for x in (images, images.rot90(1, (2, 3)))]
    torch.testing.assert_close(*views, atol=1e-6, rtol=0)


@pytest.mark.parametrize("level", [0.0, 0.37, 1.0])
@pytest.mark.parametrize("training", [False, True])
def test_a_blank_image_gives_the_identity_and_finite_gradients(canon, level, training):
    images = torch.full((2, 1, 31, 40), level, requires_grad=True)
    view = canon.train(training)(images)
    assert torch.equal(view.transform.matrix, torch.eye(3).expand(2, 3, 3))
    assert not view.confidence.any()
    assert not view.valid.any()
    (view.image.sum() + view.confidence.sum()).backward()
    assert all(x.grad.isfinite().all() for x in (images, *canon.parameters()))


@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_a_bad_value_is_flagged_and_stays_in_its_image(canon, poison, digits):
    images = digits[:3].clone()
    images[1, 0, 4, 5] = poison
    view, clean = canon(images), canon(digits[:3])
    assert view.valid.tolist() == [True, False, True]
    assert view.confidence[1] == 0
    torch.testing.assert_close(view.image[::2], clean.image[::2])
    view.image.sum().backward()
    assert all(parameter.grad.isfinite().all() for parameter in canon.parameters())


@pytest.mark.parametrize("shape", [(0, 1, 28, 28), (1, 1, 1, 1), (1, 3, 1, 9), (2, 3, 50, 17)])
def test_any_batch_and_size(canon, shape):
    view = canon(torch.rand(shape), size=(10, 12))
    assert view.image.shape == (*shape[:2], 10, 12)
    assert view.image.isfinite().all()
    assert view.confidence.shape == view.valid.shape == shape[:1]


def test_the_form_of_the_input_does_not_matter(canon, digits):
    images = digits[:4]
    expected = canon(images).transform.matrix
    with torch.autocast("cpu"):
        under_autocast = canon(images)
    for view in (
        under_autocast,
        canon((images * 255).round().byte()),
        canon(images.double()),
        canon(images.mT.contiguous().mT),
        canon(images.expand(-1, 3, -1, -1)),
        copy.deepcopy(canon)(images),
        pickle.loads(pickle.dumps(canon))(images),
    ):
        torch.testing.assert_close(view.transform.matrix.float(), expected, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize(
    ("images", "message"),
    [
        (torch.zeros(8, 28, 28), r"\(B, C, H, W\).*x\[:, None\]"),
        (torch.zeros(28, 28, 3), r"permute\(2, 0, 1\)"),
        (torch.zeros(3, 28, 28).numpy(), "one colour image or three grey ones"),
        ("digit.png", "read_image"),
        ([], "one or more"),
        ([torch.zeros(2, 8, 8), torch.zeros(3, 8, 8)], "same channels"),
        (torch.zeros(2, 28, 28, 3), "permute"),
        (torch.zeros(2, 1, 0, 5), "at least 1"),
        (torch.zeros(2, 1, 8, 8, dtype=torch.int64), "float in .* uint8, .* got torch.int64"),
        ([[0.0]], "got list"),
    ],
)
def test_bad_input_is_told_what_was_expected(images, message):
    with pytest.raises((ValueError, TypeError), match=message):
        untrained()(images)


def test_an_unknown_group_lists_the_known_ones():
    with pytest.raises(ValueError, match=r"'afine'.*affine, equiaffine"):
        an.Canonicalizer(PoseNet(), Whitening(), group="afine")


class Always(torch.nn.Module):
    def __init__(self, pose):
        super().__init__()
        self.pose = torch.as_tensor(pose)

    def forward(self, images):
        return an.models.PoseField(self.pose.expand(len(images), 1, 2, 2))


@pytest.mark.parametrize("pooling", [an.canonical.ModePooling, an.canonical.DetPooling])
@pytest.mark.parametrize("diagonal", [(1e-4, 1e-4), (1e8, 1e8), (1.0, 0.0), (torch.nan, 1.0)])
def test_a_degenerate_pose_gives_the_identity_and_says_so(digits, diagonal, pooling):
    network = Always(torch.tensor(diagonal).diag())
    view = an.Canonicalizer(network, an.canonical.Whitening(), pooling()).eval()(digits[:1])
    assert (view.reason, view.valid.item(), view.confidence.item()) == (["degenerate"], False, 0)
    assert torch.equal(view.transform.matrix[0], torch.eye(3))
    assert view.image.isfinite().all()

from dataclasses import replace
from functools import partial

import pytest
import torch
from safetensors.torch import save_file
from torch import nn
from torch.nn.functional import mse_loss, one_hot, pad
from torchvision.transforms import InterpolationMode
from torchvision.transforms.functional import affine

from affinet.data.sample import sample_digits
from affinet.geometry.poses import pose_matrix
from affinet.models import PoseField, PoseResNet
from affinet.reproduce import iclr
from affinet.reproduce.classifying import standardised
from affinet.reproduce.data.warps import PUBLISHED, random_affine, warp_about_ink
from affinet.reproduce.iclr import PoseRegression, canonicalizer, view_of
from affinet.reproduce.leak_free import centroid_errors
from affinet.reproduce.tables import TABLES
from affinet.reproduce.trial import Trial
from affinet.training import loop


def test_the_loss_and_its_gradient_are_the_papers():
    """Columns are covectors; the largest |det| wins, and a softmax passes the gradient on."""
    columns = (0.4 * torch.randn(3, 49, 2, 2)).requires_grad_()
    linear = PUBLISHED["gl2"].sample(3)
    areas = torch.linalg.det(columns).abs()
    soft = (10 * areas).softmax(1)
    choice = one_hot(areas.argmax(1), 49) + soft - soft.detach()
    pose = torch.einsum("bn,bnij->bji", choice, columns)
    expected = mse_loss(pose @ linear, torch.eye(2).expand(3, 2, 2))

    task = PoseRegression(lambda _: PoseField(columns.mT), torch.empty(0), "gl2")
    found = task.loss(torch.zeros(3, 1, 28, 28), linear)
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(*(torch.autograd.grad(x, columns) for x in (found, expected)))


def test_a_pose_times_its_warp_is_the_same_for_every_warp(digits):
    """So the loss can reach 0. With the pose transposed it could not."""
    task = PoseRegression(PoseResNet(depth=8, shortcut="average"), digits, "gl2").eval()
    turn = pose_matrix(*torch.tensor([90.0, 1, 0, 0]))
    upright = digits[:4]
    pose, turned = (task.pose(x) for x in (upright, affine(upright, 90, [0, 0], 1, [0, 0])))
    torch.testing.assert_close(turned @ turn, pose, atol=1e-3, rtol=1e-2)
    assert not torch.allclose(turned.mT @ turn, pose.mT, atol=1e-3, rtol=1e-2)


def test_the_view_is_a_bilinear_warp_of_the_image_padded_with_background(digits):
    padded = standardised(pad(digits[:1], [14] * 4))
    expected = affine(padded, 37, [0, 0], 0.9, [9, -7], InterpolationMode.BILINEAR)
    pose = pose_matrix(*torch.tensor([37.0, 0.9, 9, -7]))[None]
    for images in (digits[:1], pad(digits[:1], [14] * 4)):
        view = standardised(view_of(images, pose))
        torch.testing.assert_close(view, expected[..., 14:-14, 14:-14], atol=1e-3, rtol=0)


def test_the_true_pose_undoes_the_warps_that_mislead_a_classifier(tmp_path):
    trial, digits = Trial("long", 0, tmp_path, quiet=True), sample_digits()[0][:100]
    scored = digits, torch.arange(100)

    def nearest_upright_digit(images):
        return -torch.cdist(images.flatten(1), digits.flatten(1) / 255)

    assert iclr.true_pose_error(trial, nearest_upright_digit, "scale", scored) < 5
    assert iclr.published_errors(trial, nearest_upright_digit, ["scale"], scored)["scale"] > 20


def test_warping_about_the_ink_keeps_the_poses_and_loses_the_leak(digits):
    leaky, clean = (
        make(digits, PUBLISHED["gl2"], torch.Generator().manual_seed(0))
        for make in (random_affine, warp_about_ink)
    )
    assert leaky[1].equal(clean[1])
    assert (centroid_errors(*leaky) < 90).float().mean() > 0.97
    assert 0.42 < (centroid_errors(*clean) < 90).float().mean() < 0.58


@pytest.mark.parametrize(
    ("protocol", "weights", "epochs"), [("gl2", 387_220, 44), ("scale", 390_756, 20)]
)
def test_the_long_recipe_is_the_published_one_on_a_whole_shorter_schedule(
    tmp_path, monkeypatch, protocol, weights, epochs
):
    digits = torch.empty(50_000, 0)
    monkeypatch.setattr(Trial, "digits", lambda _, name, part: {"train": (digits, digits)}[part])
    task, _, recipe = iclr._pose_training(Trial("long", 0, tmp_path), protocol)
    assert type(task) is PoseRegression
    assert sum(weight.numel() for weight in task.parameters()) == weights
    assert (recipe.optimizer, recipe.batch_size, recipe.steps) == ("adamw", 128, epochs * 391)
    assert recipe.rates[0] == 1
    assert recipe.rates[-1] < 0.01


def test_a_long_run_keeps_its_curve_through_an_interruption(tmp_path, monkeypatch):
    def tiny(trial, examples, rates, *_):
        return loop.Recipe(2 * len(rates), batch_size=4, optimizer="adamw", rates=tuple(rates))

    def classifier(trial, protocol):
        assert (trial.budget, protocol) == ("cpu", "mild")
        model = trial.build(lambda: nn.Sequential(nn.Flatten(), nn.Linear(784, 10)))
        return iclr.Trained(model, "", loop.Recipe(1), 0.0)

    monkeypatch.setattr(Trial, "digits", lambda *_: tuple(x[:8] for x in sample_digits()))
    network = partial(PoseResNet, depth=8, width=4)
    changes = {"LONG_EPOCHS": {"gl2": 3}, "published_recipe": tiny, "plain_classifier": classifier}
    for name, value in {**changes, "PoseResNet": network}.items():
        monkeypatch.setattr(iclr, name, value)
    trial = Trial("long", 0, tmp_path / "broken", quiet=True)
    unbroken = canonicalizer(replace(trial, work=tmp_path / "unbroken"), "gl2")

    take_step, steps = loop.take_step, iter(range(3))

    def failing(*arguments):
        loss = take_step(*arguments)
        if next(steps, None) is None:
            raise KeyboardInterrupt
        return loss

    with monkeypatch.context() as patch:
        patch.setattr(loop, "SECONDS_BETWEEN_SAVES", 0)
        patch.setattr(loop, "take_step", failing)
        with pytest.raises(KeyboardInterrupt):
            canonicalizer(trial, "gl2")
    for outcome in (canonicalizer(trial, "gl2"), canonicalizer(trial, "gl2")):
        assert (outcome.curve, outcome.scores) == (unbroken.curve, unbroken.scores)
    assert unbroken.curve["step"] == [2, 4, 6]
    assert min(unbroken.curve["loss"] + unbroken.curve["mean_degrees"]) > 0
    assert {cell.score for cell in TABLES["iclr-leak"].cells} < unbroken.scores.keys()


def test_the_long_run_for_scale_scores_each_of_its_two_classifiers(tmp_path, monkeypatch):
    def always_one_digit(_, name, task, recipe):
        if name.startswith("plain"):
            [*task.model.parameters()][-1].data[{7_000: 3, 700: 5}[recipe.steps]] = 1e6
        names.append(name)
        return 0.0

    names, digits = [], (sample_digits()[0][:4], torch.tensor([3, 3, 3, 5]))
    monkeypatch.setattr(Trial, "digits", lambda *_: digits)
    monkeypatch.setattr(Trial, "train", always_one_digit)
    monkeypatch.setattr(iclr, "PoseResNet", partial(PoseResNet, depth=8, width=4))
    scores = canonicalizer(Trial("long", 0, tmp_path, quiet=True), "scale").scores
    assert scores.pop("scale-cpu-classifier") == 75
    assert set(scores.values()) == {25}
    # Kept weights are filed by these names.
    assert len(set(names)) == 3


def test_imagenet_weights_come_from_a_file_and_a_wrong_one_is_named(tmp_path, monkeypatch):
    def network(classes=10, **_):
        parts = {"conv1": nn.Linear(1, 1), "body": nn.Linear(2, 2), "fc": nn.Linear(2, classes)}
        return nn.ModuleDict(parts)

    monkeypatch.setattr(iclr, "ResNet", network)
    weights = network(1000).state_dict()
    save_file(weights, tmp_path / "model.safetensors")
    torch.save(weights, tmp_path / "model.pth")
    for name in ("model.safetensors", "model.pth"):
        model = iclr.pretrained_resnet(tmp_path / name)
        assert model.body.weight.equal(weights["body.weight"])
        assert not model.conv1.weight.equal(weights["conv1.weight"])
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(ValueError, match=r"notes\.txt does not hold"):
        iclr.pretrained_resnet(tmp_path / "notes.txt")

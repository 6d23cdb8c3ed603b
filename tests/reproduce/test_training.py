import math

import pytest
import torch
from torch import nn

from affinet.data.sample import sample_digits
from affinet.geometry.matrices import polar_angle
from affinet.invariants.jets import jet_of
from affinet.models import PolarCNN
from affinet.nn import InvarLayer
from affinet.reproduce import ablation, cvpr, invariant
from affinet.reproduce.classifying import Classify, ClassifyHardFirst, cosine, published_recipe
from affinet.reproduce.data.warps import PUBLISHED, random_affine
from affinet.reproduce.recipes import RECIPES
from affinet.reproduce.training.classifier import ClassifyTask, shaded
from affinet.reproduce.training.judge import JudgeTask
from affinet.reproduce.trial import Trial
from affinet.store.architecture import describe
from affinet.training import loop


@pytest.fixture
def trial(tmp_path):
    return Trial("smoke", 0, tmp_path, quiet=True)


def linear_task(trial):
    model = trial.build(lambda: nn.Sequential(nn.Flatten(), nn.Linear(784, 10)))
    return Classify(model, sample_digits(), lambda digits: digits / 255)


def judge_task(trial, bfloat16=False):
    def turned(digits):
        images, linear = random_affine(digits / 255, PUBLISHED["rs"])
        return images, polar_angle(linear)

    network = trial.build(lambda: PolarCNN(widths=(4, 8, 8, 32)))
    return JudgeTask(network, tuple(x[:64] for x in sample_digits()), turned, bfloat16)


def hard_first_task(trial):
    plain = linear_task(trial)
    return ClassifyHardFirst(plain.model, sample_digits(), plain.show, 0.1)


def faded_task(trial):
    return invariant._Faded(linear_task(trial).model, sample_digits(), 1.0, 6)


def mixed_gains(module):
    """Each layer's u_xy over its u_xx, on an image where the two are equal."""
    ys, xs = torch.meshgrid(*[torch.arange(-6.0, 7)] * 2, indexing="ij")
    layers = (layer for layer in module.modules() if isinstance(layer, InvarLayer))
    jets = (jet_of(((xs + ys) ** 2)[None, None], layer.derivatives.stencil) for layer in layers)
    return [(jet.uxy / jet.uxx)[0, 0, 6, 6].item() for jet in jets]


def test_a_published_schedule_changes_once_an_epoch(trial):
    recipe = published_recipe(trial, 100, cosine(4), 32, 1e-3, 0.0)
    rates = [recipe.rate_at(step / recipe.steps) for step in range(recipe.steps)]
    expected = [1e-3 * (1 + math.cos(math.pi * epoch / 4)) / 2 for epoch in range(4)]
    assert rates == pytest.approx([rate for rate in expected for _ in range(4)])


@pytest.mark.parametrize(
    ("make", "optimizer"),
    [
        (linear_task, "sgd"),
        (linear_task, "adamw"),
        (judge_task, "muon"),
        (hard_first_task, "adamw"),
        (faded_task, "adamw"),
    ],
)
def test_an_interrupted_trial_ends_where_an_unbroken_one_does(make, optimizer, trial, monkeypatch):
    recipe = loop.Recipe(6, batch_size=8, optimizer=optimizer)
    unbroken = make(trial)
    trial.train("unbroken", unbroken, recipe)

    take_step, steps = loop.take_step, iter(range(3))

    def failing(*arguments):
        if next(steps, None) is None:
            raise KeyboardInterrupt
        return take_step(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(loop, "SECONDS_BETWEEN_SAVES", 0)
        patch.setattr(loop, "take_step", failing)
        with pytest.raises(KeyboardInterrupt):
            trial.train("broken", make(trial), recipe)
    resumed = make(trial)
    seconds = trial.train("broken", resumed, recipe)
    torch.testing.assert_close(resumed.state_dict(), unbroken.state_dict(), rtol=0, atol=0)
    assert trial.train("broken", make(trial), recipe) == pytest.approx(seconds, abs=0.06)


@pytest.mark.parametrize("bfloat16", [False, True])
def test_a_judge_learns_which_way_is_up(trial, bfloat16):
    task = judge_task(trial, bfloat16)
    trial.train("judge", task, loop.Recipe(80, batch_size=32, learning_rate=2e-2))
    images, angles = task.turned(task.images)
    found = task.model.network.turns(images).logsumexp(2).argmax(1) * (math.pi / 6)
    # Chance is a quarter.
    assert ((found - angles).cos() > 0.707).float().mean() > 0.6


def test_a_judge_is_described_as_in_released_states(trial):
    assert describe(judge_task(trial).model) == {"class": "_Learner", "config": None}


def test_hard_examples_are_drawn_more_often_and_count_no_more(trial):
    learner = hard_first_task(trial).model
    places = torch.arange(500)
    for _ in range(8):
        learner.record(places, (places < 25).float())
    torch.manual_seed(0)
    draws = [learner.draw(16) for _ in range(400)]
    assert torch.cat([drawn < 25 for drawn, _ in draws]).float().mean() > 0.25
    assert sum(weights[drawn < 25].sum() for drawn, weights in draws) / 400 == pytest.approx(
        0.05, abs=0.015
    )


def test_faded_shading_ends_on_the_images_themselves(trial, monkeypatch):
    strengths = []
    monkeypatch.setattr(invariant, "shaded", lambda x, strength: strengths.append(strength) or x)
    trial.train("faded", faded_task(trial), loop.Recipe(6, batch_size=8))
    assert strengths == pytest.approx([1, 1, 1, 1, 2 / 3, 1 / 3, 0])


def test_blur_softens_what_a_classifier_is_shown_and_keeps_its_ink(trial, digits, digit_labels):
    model, shown = linear_task(trial).model, []
    model.register_forward_pre_hook(lambda _, inputs: shown.append(inputs[0]))
    for blur in (0.0, 0.3):
        task = ClassifyTask(model, (digits, digit_labels), (digits, digit_labels), blur=blur)
        torch.manual_seed(0)
        task(torch.arange(16))
    sharp, soft = shown
    torch.testing.assert_close(soft.sum((2, 3)), sharp.sum((2, 3)))
    assert soft.diff().square().sum() < 0.8 * sharp.diff().square().sum()


def test_the_two_stencil_runs_differ_in_nothing_else(tmp_path, monkeypatch):
    problem, seen = cvpr.problem_of(Trial("smoke", 0, tmp_path), "rs-mnist"), []
    monkeypatch.setattr(
        cvpr, "problem_of", lambda *given, **more: seen.append((given, more)) or problem
    )
    monkeypatch.setattr(cvpr, "error_of", lambda *_: 0.0)
    monkeypatch.setattr(Trial, "train", lambda _, *given: seen.append(given[:3]) or 0.0)
    for run in ("rs-mnist.invarlayer", "rs-mnist.published-stencils"):
        RECIPES[run](Trial("paper", 0, tmp_path))
    data, (name, ours, recipe), their_data, (their_name, theirs, their_recipe) = seen
    assert (data, recipe) == (their_data, their_recipe)
    assert name != their_name
    for weights in zip(ours.parameters(), theirs.parameters(), strict=True):
        assert torch.equal(*weights)
    assert mixed_gains(ours) == pytest.approx([1.0] * 3, rel=1e-3)
    assert mixed_gains(theirs) == pytest.approx([3.15] * 3, rel=0.02)


@pytest.mark.parametrize(("change", "gain"), [("narrow-stencils", 1), ("published-stencils", 3.15)])
def test_the_stencil_ablation_has_the_published_fault(change, gain, trial, monkeypatch):
    tasks = []
    monkeypatch.setattr(Trial, "train", lambda _, name, task, recipe: tasks.append(task) or 0.0)
    monkeypatch.setattr(ablation, "posed_errors", lambda *_: {})
    ablation.ablate(trial, change)
    gains = mixed_gains(tasks[0])
    assert gains == pytest.approx([gain] * max(len(gains), 6), rel=0.02)


@pytest.mark.parametrize(
    ("data", "method", "parameters", "steps", "rate"),
    [
        ("scale-mnist", "pdes", 484_330, 60, 2e-3),
        ("rs-mnist", "invarlayer", 480_640, 60, 8e-3),
        ("mnist-to-affnist", "invarlayer", 363_098, 90, 1e-3),
    ],
)
def test_the_paper_budget_is_the_published_setting(
    data, method, parameters, steps, rate, tmp_path, monkeypatch
):
    problem = cvpr.problem_of(Trial("smoke", 0, tmp_path), "rs-mnist")
    monkeypatch.setattr(cvpr, "problem_of", lambda *_, **__: problem)
    monkeypatch.setattr(cvpr, "error_of", lambda *_: 0.0)
    monkeypatch.setattr(Trial, "train", lambda *_: 0.0)
    outcome = cvpr.published_network(Trial("paper", 0, tmp_path), data, method)
    assert outcome.parameters == parameters
    # 16 images make an epoch of one step.
    assert outcome.settings["summary"].endswith(f"{steps} AdamW steps of 32")
    assert outcome.settings["learning_rate"] == rate


def test_denormals_are_flushed_during_a_step_and_kept_afterwards(trial):
    def tiny():
        return (torch.tensor(1e-30) * 1e-10).item()

    if not torch.set_flush_denormal(False):
        pytest.skip("this processor cannot flush denormals")
    task, seen = linear_task(trial), []
    task.register_forward_hook(lambda *_: seen.append(tiny()))
    trial.train("flushed", task, loop.Recipe(1))
    assert seen == [0]
    assert tiny() > 0


def test_shading_changes_the_tone_and_moves_no_ink(digits):
    before = torch.nn.functional.pad(digits[:50], [2] * 4)
    after = shaded(before, 1.0)
    assert (after - before).abs().amax((1, 2, 3)).min() > 0.05
    # Its blur reaches two pixels.
    assert not after[torch.nn.functional.max_pool2d(before, 5, 1, 2) == 0].any()
    torch.testing.assert_close(shaded(before, 0.0), before)

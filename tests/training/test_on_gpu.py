"""Training, and the shipped models, on a real GPU."""

import pytest
import torch
from part_frames import BRACKET, drawn, pose
from quick_fits import KINDS, fit_two_steps
from text_pages import batch, page, turned
from torch import nn

import affinet as an
from affinet.data.sample import sample_digits
from affinet.reproduce.classifying import Classify, GraphedClassify
from affinet.training.loop import Recipe, train

pytestmark = [
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"),
    pytest.mark.filterwarnings("ignore:This model"),
]


@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
def test_graphed_steps_are_the_plain_steps(optimizer):
    def trained(kind):
        torch.manual_seed(0)
        layers = an.InvarLayer(1, 16), nn.BatchNorm2d(16), nn.Flatten(), nn.Dropout(0.2)
        model = nn.Sequential(*layers, nn.Linear(16 * 28 * 28, 10)).cuda()
        task = kind(model, sample_digits(), lambda digits: digits / 255)
        train(task, Recipe(5, batch_size=8, learning_rate=1e-3, optimizer=optimizer), quiet=True)
        return model.state_dict()

    torch.testing.assert_close(trained(GraphedClassify), trained(Classify), atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_model_trains_on_the_gpu_by_default(kind, digits, tmp_path):
    before = torch.cuda.memory_stats().get("allocation.all.allocated", 0)
    canon = fit_two_steps(kind, digits, tmp_path)
    assert torch.cuda.memory_stats()["allocation.all.allocated"] > before
    assert all(weight.is_cpu and weight.isfinite().all() for weight in canon.parameters())
    assert canon.cuda()(drawn((BRACKET, pose(30)))[None].cuda()).image.isfinite().all()


@pytest.mark.parametrize("name", ["digits", "text"])
def test_a_shipped_canonicalizer_finds_the_same_poses(name, digits):
    images = digits[:16].rot90(1, (2, 3)) if name == "digits" else batch(turned(page(), 110))
    canon = an.load(name)
    expected, found = canon(images), canon.cuda()(images.cuda())
    assert ((found.angle.cpu() - expected.angle + 180) % 360 - 180).abs().median() < 0.5


@pytest.mark.parametrize("name", ["digits-classifier", "digits-invariant"])
def test_a_shipped_classifier_gives_the_same_classes(name, digits):
    model = an.load(name)
    expected, found = model(digits[:100]), model.cuda()(digits[:100].cuda())
    assert (found.argmax(1).cpu() == expected.argmax(1)).sum() >= 99

import huggingface_hub
import timm
import torch
from torch import nn

from affinet.tasks.loading import load_canonicalizer, load_classifier
from affinet.zoo.loading import WEIGHTS


class WithConstants(nn.Module):
    """Neither its constant nor the device of its ``arange`` is moved by ``.to``."""

    def __init__(self):
        super().__init__()
        self.linear, self.offset = nn.Linear(4, 3), torch.ones(3)

    def forward(self, images):
        ramp = torch.arange(3, device=images.device)
        return self.linear(images.flatten(1)) + self.offset + ramp


def test_an_exported_classifier_moves_whole_to_the_device(tmp_path):
    images = torch.zeros(2, 1, 2, 2)
    torch.export.save(torch.export.export(WithConstants(), (images,)), tmp_path / "model.pt2")
    model, size = load_classifier(str(tmp_path / "model.pt2"), torch.device("meta"))
    scores = model(images.to("meta"))
    assert (scores.device.type, scores.shape, size) == ("meta", (2, 3), (2, 2))


def test_a_checkpoint_moves_to_the_device():
    model, _ = load_classifier("digits-classifier", "meta")
    assert all(weight.is_meta for weight in model.parameters())


def test_names_on_the_command_line_carry_a_revision(monkeypatch):
    asked = []

    def download(repository, _name, revision):
        asked.append((repository, revision))
        return WEIGHTS / "digits.safetensors"

    def create(name, pretrained):
        asked.append(name)
        return nn.Identity()

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    monkeypatch.setattr(timm, "create_model", create)
    load_canonicalizer("owner/digits@0a1b")
    load_classifier("timm/resnet18.a1_in1k@0a1b")
    assert asked == [("owner/digits", "0a1b"), "hf-hub:timm/resnet18.a1_in1k@0a1b"]

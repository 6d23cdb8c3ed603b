"""What the command does with a model that is not worth using."""

from pathlib import Path

import pytest
import torch
from part_frames import BRACKET, drawn, pose
from photo_scenes import TINY_BACKBONE
from text_pages import page
from torchvision.transforms.functional import to_pil_image

import affinet as an
from affinet.objects import fit as objects_fit
from affinet.training import loop

pytestmark = pytest.mark.filterwarnings("always:This model")
KINDS = {
    "plain": ["noise", "--working-size=8", "--batch-size=4"],
    "reference": ["part.png", "--reference"],
    "text": ["scans", "--text", "--batch-size=4"],
    "backbone": ["noise", "--backbone", TINY_BACKBONE],
}
MODEL, LOG = Path("m.safetensors"), Path("m.safetensors.metrics.jsonl")


@pytest.fixture
def fit(affinet, monkeypatch):
    # A part is found even without training, so its failure has to be staged.
    monkeypatch.setattr("affinet.parts.fit.share_found", lambda *_: 0.0)
    Path("noise").mkdir()
    for index, image in enumerate(torch.rand(200, 3, 16, 16)):
        to_pil_image(image).save(f"noise/{index}.png")
    to_pil_image(drawn((BRACKET, pose()))).save("part.png")
    Path("scans").mkdir()
    page(dpi=75).save("scans/page.png")
    return lambda kind: affinet("fit", *KINDS[kind], "--steps=2", "-o", MODEL)


@pytest.mark.parametrize("kind", KINDS)
def test_the_earlier_model_and_its_metrics_are_kept_and_the_new_ones_go_beside_them(fit, kind):
    an.load("digits").save(MODEL)
    LOG.write_text('{"step": 9000, "seconds": 300}\n')
    before = MODEL.read_bytes(), LOG.read_bytes()
    result = fit(kind)
    assert result.status == 3
    assert "the earlier m.safetensors is kept" in result.err
    assert (MODEL.read_bytes(), LOG.read_bytes()) == before
    assert not an.load("m.rejected.safetensors").card["worth_using"]
    assert '"step": 2,' in Path("m.rejected.safetensors.metrics.jsonl").read_text()


def test_no_rejected_model_replaces_another_and_a_useful_one_replaces_the_first(fit, monkeypatch):
    Path("noise/cut.png").write_bytes(Path("part.png").read_bytes()[:60])
    assert [fit("plain").status for _ in range(3)] == [3] * 3
    names = {path.name for path in Path().glob("*.safetensors")}
    assert names == {"m.safetensors", "m.rejected.safetensors", "m.rejected-2.safetensors"}
    Path("noise/cut.png").unlink()
    monkeypatch.setattr(objects_fit, "_USEFUL", -1)
    assert fit("plain").status == 0
    assert an.load(MODEL).card["worth_using"]


def test_an_interruption_costs_the_earlier_model_none_of_its_metrics(fit, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    an.load("digits").save(MODEL)
    LOG.write_text(before := '{"step": 9000, "seconds": 300}\n')
    with monkeypatch.context() as patch:
        patch.setattr(loop, "take_step", interrupt)
        assert fit("plain").status == 130
    assert fit("plain").status == 3
    assert LOG.read_text() == before
    monkeypatch.setattr(objects_fit, "_USEFUL", -1)
    assert fit("plain").status == 0
    assert '"step": 2,' in LOG.read_text()
    assert not list(Path().glob("*.state*"))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--mask m.png", "--mask needs --reference"),
        ("--reference --angle 30", "no meaning with a reference"),
        ("--reference --group shear", "groups"),
        ("--text --reference", "--reference has no meaning with --text"),
        ("--text --scale 1 2", "--scale has no meaning with --text"),
        ("--backbone b --group scale", "the group is rotation"),
        ("--working-size 4", "from 8 to 128"),
    ],
)
def test_each_familys_rules_are_usage_errors(affinet, options, cause):
    to_pil_image(drawn((BRACKET, pose()))).save("part.png")
    source = "part.png" if options.startswith("--reference") else "."
    result = affinet("fit", source, "-o", MODEL, *options.split())
    assert (result.status, cause in result.err) == (2, True)

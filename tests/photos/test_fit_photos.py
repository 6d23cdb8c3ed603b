import sys

import huggingface_hub
import pytest
import torch
import transformers
from photo_scenes import TINY_BACKBONE, fitted_on_landscapes, landscapes

import affinet as an
from affinet.canonical import Backbone

QUICK = {"backbone": TINY_BACKBONE, "quiet": True}


def test_the_card_has_held_out_scores_and_a_verdict():
    card = fitted_on_landscapes().card
    assert (card["images"], card["held_out"], card["worth_using"]) == (90, 10, True)
    # Chance gives 0.25 and 90 degrees.
    assert card["scores"]["quarter_turns_right"] > 0.75
    assert card["scores"]["median_degrees"] < 30


def test_photos_with_no_up_are_not_worth_a_model():
    with pytest.warns(UserWarning, match="not worth using"):
        canon = an.fit(
            torch.rand(30, 3, 64, 64), validation=torch.rand(30, 3, 64, 64), steps=30, **QUICK
        )
    assert canon.estimate(torch.rand(8, 3, 64, 64)).confidence.max() < canon.file_confidence


def test_a_resumed_run_equals_an_unbroken_one_and_other_photos_are_refused(tmp_path):
    photos, state = landscapes(10), tmp_path / "state"
    an.fit(photos, steps=5, resume=state, **QUICK)
    resumed, unbroken = (an.fit(photos, steps=12, resume=x, **QUICK) for x in (state, False))
    torch.testing.assert_close(resumed.state_dict(), unbroken.state_dict(), atol=0, rtol=0)
    with pytest.raises(an.CheckpointError, match="different run"):
        an.fit(photos.flip(3), steps=12, resume=state, **QUICK)


@pytest.mark.parametrize("option", [{"group": "similarity"}, {"symmetry": 2}, {"size": 64}])
def test_options_that_do_not_apply_are_refused(option):
    with pytest.raises(ValueError, match=next(iter(option))):
        an.fit(landscapes(4), **option, **QUICK)


def test_other_weights_an_empty_folder_and_a_model_with_no_backbone_are_refused(tmp_path):
    with pytest.raises(ValueError, match=r"does not hold the weights.*dinov2-small"):
        an.load("photos", backbone=TINY_BACKBONE)
    with pytest.raises(FileNotFoundError, match=r"no config\.json"):
        an.load("photos", backbone=tmp_path)
    with pytest.raises(ValueError, match="digits has no backbone"):
        an.load("digits", backbone=tmp_path)


def test_with_no_hub_or_no_extra_the_error_says_what_to_do(monkeypatch):
    def offline(*_, **__):
        raise ConnectionError

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", offline)
    with pytest.raises(FileNotFoundError, match="--backbone FOLDER"):
        Backbone.named("someone/something")
    with pytest.raises(FileNotFoundError, match="is not a folder"):
        Backbone.named("./mistyped/folder")
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(ModuleNotFoundError, match=r"\.\[photos\]"):
        Backbone.named("someone/something")


@pytest.mark.parametrize("kind", ["resnet", "timm"])
def test_convolutional_and_timm_models_are_backbones_too(kind, tmp_path):
    if kind == "timm":
        import timm

        network = timm.create_model("test_resnet")
        timm.models._hub.save_for_hf(network, tmp_path, safe_serialization=True)
    else:
        config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1])
        transformers.ResNetModel(config).save_pretrained(tmp_path)
    canon = an.fit(landscapes(20), backbone=tmp_path, steps=40, quiet=True)
    assert canon.card["scores"]["quarter_turns_right"] == 1


def test_a_model_of_text_is_no_backbone(tmp_path):
    config = transformers.GPT2Config(vocab_size=8, n_embd=8, n_layer=1, n_head=1)
    transformers.GPT2Model(config).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="model of images"):
        Backbone.named(tmp_path)

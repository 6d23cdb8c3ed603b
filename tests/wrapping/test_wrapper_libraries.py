"""Other libraries' models, tiny and untrained, against their own preprocessing."""

import pytest
import torch
from moment_canonicalizer import SIZE, moment_canonicalizer, posed
from torch.testing import assert_close

from affinet import Canonicalized

TINY = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}


@pytest.fixture
def canon():
    torch.manual_seed(0)
    return moment_canonicalizer()


@pytest.fixture
def images():
    return posed()[0] * torch.tensor([1.0, 0.6, 0.2])[:, None, None]


def test_a_timm_model_gets_its_own_size_and_normalisation(canon, images):
    timm = pytest.importorskip("timm")
    model = timm.create_model("test_resnet").eval()
    config = timm.data.resolve_model_data_config(model)
    normalise = timm.data.create_transform(**config).transforms[-1]
    expected = model(normalise(canon(images, size=config["input_size"][1:]).image))
    assert_close(Canonicalized(canon, model)(images), expected)
    overridden = Canonicalized(canon, model, size=32, mean=0, std=1)
    assert_close(overridden(images), model(canon(images, size=32).image))


def test_a_timm_model_rebuilt_for_another_size_and_for_grey(canon, images):
    model = pytest.importorskip("timm").create_model("test_vit", img_size=32, in_chans=1)
    assert Canonicalized(canon, model)(images).shape == (3, 1000)


@pytest.mark.parametrize("processor_name", ["ViTImageProcessor", "MobileViTImageProcessor"])
def test_a_hugging_face_model_gets_what_its_processor_would_give(
    canon, images, tmp_path, processor_name
):
    hf = pytest.importorskip("transformers")
    side = {"height": 32, "width": 32}
    processor = getattr(hf, processor_name)(
        **{"size": side, "image_mean": [0.1, 0.2, 0.3], "image_std": [0.5, 0.3, 0.2]}
        if processor_name.startswith("ViT")
        else {"size": {"shortest_edge": 32}, "crop_size": side}  # this one swaps red and blue
    )
    processor.save_pretrained(tmp_path)
    hf.ViTForImageClassification(hf.ViTConfig(image_size=32, **TINY)).save_pretrained(tmp_path)
    model = hf.AutoModelForImageClassification.from_pretrained(tmp_path)
    seen = []
    model.register_forward_pre_hook(lambda _, args: seen.append(args[0]))
    answer = Canonicalized(canon, model)(images, labels=torch.tensor([0, 1, 1]))
    pictures = (255 * canon(images, size=32).image).round().byte()
    assert_close(seen[0], processor(pictures, return_tensors="pt").pixel_values, atol=0.011, rtol=0)
    assert (answer.logits.shape, answer.loss.shape) == ((3, 2), ())
    merged = Canonicalized(canon, model, poses=2)(images)
    assert_close(merged.logits.exp().sum(1), torch.ones(3))


def test_a_hugging_face_segmenters_coarse_logits_are_restored(canon, images):
    hf = pytest.importorskip("transformers")
    stages = {"hidden_sizes": [4] * 4, "depths": [1] * 4, "num_attention_heads": [1] * 4}
    config = hf.SegformerConfig(decoder_hidden_size=4, **stages)
    model = hf.SegformerForSemanticSegmentation(config).eval()
    with pytest.warns(UserWarning, match="no image processor"):
        answer = Canonicalized(canon, model, 64, "equivariant")(images)
    view = canon(images, size=64)
    assert type(answer).__name__ == "SemanticSegmenterOutput"
    assert answer["logits"] is answer.logits
    assert answer.logits.shape == (3, 2, *SIZE)
    assert_close(answer.logits, view.restore(model(view.image).logits))


def test_a_hugging_face_detectors_boxes_suit_its_post_processing(canon, images):
    hf = pytest.importorskip("transformers")
    config = hf.YolosConfig(image_size=[32, 32], num_detection_tokens=5, **TINY)
    model, processor = hf.YolosForObjectDetection(config).eval(), hf.YolosImageProcessor()
    robust = Canonicalized(canon, model, output="equivariant", mean=0, std=1)
    view = canon(images, size=32)
    got = processor.post_process_object_detection(robust(images), 0, [SIZE] * 3)
    in_view = processor.post_process_object_detection(model(view.image), 0, [(32, 32)] * 3)
    assert_close(got, view.restore(in_view), atol=1e-3, rtol=0)
    with pytest.raises(ValueError, match="poses=1"):
        Canonicalized(canon, model, output="equivariant", mean=0, std=1, poses=2)(images)


def test_a_torchvision_detector_predicts_and_trains_on_mixed_sizes(canon, images):
    detection = pytest.importorskip("torchvision.models.detection")
    backbone = torch.nn.Conv2d(3, 2, 8, 8)
    model = detection.MaskRCNN(
        backbone,
        num_classes=2,
        min_size=32,
        rpn_anchor_generator=detection.rpn.AnchorGenerator(((8,),), ((1.0,),)),
        box_detections_per_img=2,
    )
    robust = Canonicalized(canon, model, 32, "equivariant").eval()
    mixed = [images[0], images[1, :, 2:, 5:]]
    view = canon(images[:1], size=32)
    with torch.no_grad():
        found = robust(mixed)
        assert_close(found[:1], view.restore(model(view.image)))
    assert [one["masks"].shape for one in found] == [(2, 1, 60, 76), (2, 1, 58, 71)]

    box, label = torch.tensor([[25.0, 20, 50, 40]]), torch.tensor([1])
    targets = [{"boxes": box, "labels": label, "masks": (x[:1] > 0.3).byte()} for x in mixed]
    sum(robust.train()(mixed, targets).values()).backward()
    assert backbone.weight.grad.abs().sum() > 0


def test_a_processors_output_gives_what_the_images_give(canon, images):
    hf = pytest.importorskip("transformers")
    levels = {"mean": [0.1, 0.2, 0.3], "std": [0.5, 0.3, 0.2]}
    processor = hf.DetrImageProcessor(
        do_resize=False, image_mean=levels["mean"], image_std=levels["std"]
    )
    config = hf.YolosConfig(image_size=[32, 32], num_detection_tokens=5, **TINY)
    model = hf.YolosForObjectDetection(config).eval()
    robust = Canonicalized(canon, model, output="equivariant", **levels)
    pictures = (255 * images).round().byte()
    for batch in (list(pictures), [pictures[0], pictures[1, :, 2:, 5:]]):
        inputs = processor(batch, return_tensors="pt")
        got = robust(**inputs)
        for name in ("logits", "pred_boxes"):
            expected = torch.stack([one[name] for one in robust(batch)])
            assert_close(got[name], expected, atol=1e-4, rtol=0)
    assert not inputs["pixel_mask"].all()
    with pytest.raises(ValueError, match="list of the images"):
        robust(**inputs, labels=[])
    with pytest.raises(TypeError, match=r"robust\(\*\*inputs\)"):
        robust(inputs)
    with pytest.raises(TypeError, match="return_tensors"):
        robust(pixel_values=list(pictures))
    with pytest.raises(ValueError, match="mean= and std="):
        Canonicalized(canon, torch.nn.Identity())(**inputs)

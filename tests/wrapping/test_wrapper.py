import copy
import pickle

import pytest
import torch
from moment_canonicalizer import SIZE, figure, moment_canonicalizer, posed
from random_transforms import centroid
from torch import nn
from torch.nn.functional import avg_pool2d, interpolate, one_hot, pad
from torch.testing import assert_close

from affinet import Canonicalized, Limits


@pytest.fixture
def canon():
    return moment_canonicalizer()


@pytest.fixture
def classifier():
    torch.manual_seed(0)
    layers = [nn.Conv2d(1, 4, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(4), nn.Flatten()]
    return nn.Sequential(*layers, nn.Linear(64, 5)).eval()


def right_part(images):
    """A coarse segmenter that works only on upright figures."""
    coarse = avg_pool2d(images, 2)
    return coarse * (torch.arange(coarse.shape[-1]) >= coarse.shape[-1] / 2)


def relative(got, expected):
    return (got - expected).norm() / expected.norm()


def test_the_wrapped_model_is_invariant_and_the_bare_one_is_not(canon):
    def model(images):
        return avg_pool2d(images, 4).flatten(1)

    images, robust = posed()[0], Canonicalized(canon, model)
    assert relative(robust(images), robust(figure()).expand(3, -1)) < 0.05
    assert relative(model(images), model(figure()).expand(3, -1)) > 0.5


def test_the_wrapped_segmenter_is_equivariant_and_the_bare_one_is_not(canon):
    def error(model):
        return relative(model(images), transform.images(model(figure()).expand(3, -1, -1, -1)))

    images, transform = posed()
    assert error(Canonicalized(canon, right_part, 64, "equivariant")) < 0.08
    assert error(lambda x: interpolate(right_part(x), SIZE)) > 0.5


def test_the_model_sees_the_full_resolution(canon):
    images = interpolate(figure(), scale_factor=4, mode="bilinear")
    images = images * (0.5 + 0.5 * (torch.arange(304) % 6 < 3))
    fine = Canonicalized(canon, nn.Identity(), size=(168, 168))(images)
    enlarged = interpolate(canon(images).image, 168, mode="bilinear")
    assert fine.diff().abs().mean() > 3 * enlarged.diff().abs().mean()


def test_fine_tuning_reaches_both_parts_and_the_images(canon, classifier):
    robust, images = Canonicalized(canon, classifier).train(), posed()[0].requires_grad_()
    nn.functional.cross_entropy(robust(images), torch.tensor([0, 1, 2])).backward()
    for tensor in (canon.network.zoom, classifier[0].weight, images):
        assert tensor.grad.isfinite().all()
        assert tensor.grad.abs().sum() > 0


def test_normalisation_and_grey_to_colour(canon):
    images, mean, std = posed()[0], torch.tensor([0.1, 0.2, 0.3]), torch.tensor([1, 2, 4])
    seen = Canonicalized(canon, nn.Identity(), mean=mean, std=std)(images)
    assert_close(seen, (canon(images).image - mean[:, None, None]) / std[:, None, None])


def test_channels_follow_the_first_layer_unless_given(canon, classifier):
    grey = posed()[0]
    colour = grey.expand(-1, 3, -1, -1)
    robust = Canonicalized(canon, classifier)
    assert_close(robust(colour), robust(grey))
    assert_close(robust((255 * colour).round().byte()), robust(grey), atol=0.01, rtol=0)
    assert Canonicalized(canon, nn.Conv2d(3, 2, 1))(grey).shape == (3, 2, 28, 28)
    assert Canonicalized(canon, nn.Identity(), channels=1)(colour).shape == (3, 1, 28, 28)
    with pytest.raises(ValueError, match="takes 1 channels, but the images have 2"):
        robust(colour[:, :2])


def test_images_that_are_already_normalised_draw_a_warning(canon):
    with pytest.warns(UserWarning, match="leave that step out"):
        Canonicalized(canon, nn.Identity(), mean=0.45, std=0.2)((figure() - 0.45) / 0.2)


def test_limits_and_threshold_leave_images_alone_and_the_canonicalizer_as_it_was(canon):
    images = posed((10.0, 120.0))[0]
    straight = canon(images).image
    untouched = moment_canonicalizer(min_confidence=1.0)(images).image
    limits = Limits(angle=45)
    limited = Canonicalized(canon, nn.Identity(), limits=limits)
    assert_close(limited(images), torch.stack([straight[0], untouched[1]]))
    assert_close(Canonicalized(canon, nn.Identity(), min_confidence=0.9)(images), untouched)
    assert relative(untouched, straight) > 0.5
    assert (canon.limits, canon.min_confidence) == (None, 0)
    assert limited.canon.network.zoom is canon.network.zoom


def sure_only_if_bright_on_the_left(images):
    left = images[..., :14].amax((1, 2, 3)) > images[..., 14:].amax((1, 2, 3))
    return torch.where(left[:, None], torch.tensor([0.0, 20.0]), torch.tensor([0.2, 0.0]))


def test_a_second_pose_can_overrule_an_unsure_answer(canon):
    images, model = posed()[0], sure_only_if_bright_on_the_left
    assert Canonicalized(canon, model)(images).argmax(1).tolist() == [0, 0, 0]
    both = Canonicalized(canon, model, poses=2)(images)
    first, second = (view.confidence[0] for view in canon.views(images, 2))
    share, unsure, sure = first / (first + second), torch.tensor([0.2, 0]), torch.tensor([0, 20.0])
    expected = share * unsure.softmax(0) + (1 - share) * sure.softmax(0)
    assert both.argmax(1).tolist() == [1, 1, 1]
    assert_close(both.exp(), expected.expand(3, 2), atol=1e-4, rtol=0)
    mean = Canonicalized(canon, model, poses=2, combine="mean")(images)
    assert_close(mean, (share * unsure + (1 - share) * sure).expand(3, 2), atol=1e-3, rtol=0)
    binary = Canonicalized(canon, lambda x: model(x).diff(), poses=2)(images)
    assert_close(binary.sigmoid(), expected[1:].expand(3, 1), atol=1e-4, rtol=0)


def test_poses_are_merged_on_the_inputs_grid(canon):
    images, robust = posed()[0], {"size": 56, "output": "equivariant", "poses": 2}
    mean = Canonicalized(canon, nn.Identity(), combine="mean", **robust)(images)
    assert relative(mean, images) < 0.06
    labels = Canonicalized(canon, lambda x: 7 * (x[:, 0] > 0.3).long(), **robust)(images)
    assert labels.unique().tolist() == [0, 7]
    assert ((labels == 7) != (images[:, 0] > 0.3)).sum() < 0.1 * (labels == 7).sum()

    def segmenter(x):
        return {"out": 9.0 * one_hot((x[:, 0] > 0.3).long(), 2).permute(0, 3, 1, 2)}

    logits = Canonicalized(canon, segmenter, **robust)(images)["out"]
    assert_close(logits.exp().sum(1), torch.ones(3, *SIZE))
    assert (7 * logits.argmax(1) != labels).sum() < 0.1 * (labels == 7).sum()


def peak_detector(images):
    """Finds the brightest spot, and always makes up something at the top."""
    found = []
    for image in images:
        centre = centroid(image.double() ** 20).float() + 0.5
        boxes = torch.stack([torch.cat([centre - 3, centre + 3]), torch.tensor([12.0, 0, 16, 4])])
        found.append({"boxes": boxes, "scores": torch.tensor([0.9, 0.5]), "labels": torch.ones(2)})
    return found


def test_detections_follow_the_object_and_poses_that_agree_add_up(canon):
    pytest.importorskip("torchvision")
    images, transform = posed()
    spots = transform.points(torch.tensor([45.0, 30.0]).expand(3, 2)) + 0.5
    for poses, scores in [(1, [0.9, 0.5]), (2, [0.9, 0.3, 0.2])]:
        found = Canonicalized(canon, peak_detector, output="equivariant", poses=poses)(images)
        for one, spot in zip(found, spots, strict=True):
            assert_close(one["boxes"][0].view(2, 2).mean(0), spot, atol=0.3, rtol=0)
            assert_close(one["scores"], torch.tensor(scores), atol=0.01, rtol=0)


def test_targets_are_moved_into_the_view(canon):
    def loss(images, masks, *, weight):
        return weight.sum() * ((images[:, 0] > 0.3) != masks).float().mean()

    images = posed()[0]
    robust = Canonicalized(canon, loss, 56, "equivariant")
    assert robust(images, images[:, 0] > 0.3, weight=torch.ones(3)) < 0.06
    assert robust(images, images[:, 0].flip(-1) > 0.3, weight=torch.ones(3)) > 0.3


def test_a_list_may_mix_sizes(canon, classifier):
    images = posed()[0]
    mixed = [images[0], pad(images[1], [0, 9, 0, 4]), images[2]]
    robust = Canonicalized(canon, classifier)
    assert_close(robust(mixed), robust(images), atol=1e-4, rtol=0)
    segmenter = Canonicalized(canon, right_part, output="equivariant")
    masks = segmenter(mixed)
    assert [mask.shape for mask in masks] == [image.shape for image in mixed]
    assert_close(masks[1][:, :60, :76], segmenter(images)[1], atol=1e-4, rtol=0)


@pytest.mark.parametrize("poses", [1, 2])
def test_blank_and_nan_images_spoil_nothing(canon, classifier, poses):
    robust, images = Canonicalized(canon, classifier, poses=poses), posed()[0]
    expected = robust(images[2:])
    images[0], images[1, 0, 5, 5] = 0, torch.nan
    logits = robust(images)
    assert_close(logits[2:], expected)
    logits.sum().backward()
    assert all(p.grad.isfinite().all() for p in robust.parameters())


@pytest.mark.parametrize("output", ["invariant", "equivariant"])
@pytest.mark.parametrize("poses", [1, 2])
def test_it_behaves_like_any_module(canon, output, poses):
    robust = Canonicalized(canon, nn.Conv2d(3, 2, 2, 2).eval(), None, output, mean=0.5, poses=poses)
    images = posed()[0]
    expected = robust(images)
    assert not robust.training
    assert robust(images[:0]).shape == (0, *expected.shape[1:])
    assert_close(robust(images[:1]), expected[:1])
    assert_close(robust(images.mT.contiguous().mT), expected)
    assert_close(pickle.loads(pickle.dumps(robust))(images), expected)
    assert relative(copy.deepcopy(robust).double()(images.double()), expected) < 1e-3
    with torch.autocast("cpu", torch.bfloat16):
        assert relative(robust(images), expected) < 0.02


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"output": "covariant"}, "output must be"),
        ({"size": (3, 28, 28)}, "size must be"),
        ({"poses": 0}, "poses must be"),
        ({"combine": "max"}, "combine must be"),
        ({"std": 0.0}, "std above 0"),
        ({"mean": (0, 0), "std": (1, 1, 1)}, "one a channel"),
        ({"min_confidence": 50}, "from 0 to 1"),
        ({"limits": 30}, "Limits"),
        ({"field_type": "1 vector"}, "equivariant"),
    ],
)
def test_bad_options_are_refused_at_construction(canon, options, words):
    with pytest.raises((TypeError, ValueError), match=words):
        Canonicalized(canon, nn.Identity(), **options)


def test_swapped_arguments_and_restored_class_scores_are_named(canon, classifier):
    with pytest.raises(TypeError, match="comes first"):
        Canonicalized(classifier, canon)
    with pytest.raises(ValueError, match='output="invariant"'):
        Canonicalized(canon, classifier, output="equivariant")(figure())


def test_off_the_cpu_no_value_is_looked_at_and_arrays_follow_the_model(canon):
    """A meta tensor has no values, so whatever would wait for a GPU fails on it."""
    options = {"output": "equivariant", "mean": 0.5, "whole": True}
    robust, images = Canonicalized(canon, nn.Conv2d(1, 2, 1), **options).to("meta"), posed()[0]
    assert robust(images.to("meta")).shape == (3, 2, *SIZE)
    with pytest.warns(UserWarning, match="0 to 255"):
        assert robust(255 * images[0, 0].numpy()).is_meta

"""What every family of canonicalizer promises. A new family adds a line to ``FAMILIES``."""

import copy
import pickle
import sys
import warnings
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import torch
from own_family import LongAxis
from part_frames import BRACKET, drawn, pose
from photo_scenes import fitted_on_landscapes, landscapes, rolled
from PIL import ExifTags, Image
from text_pages import batch, page, sheared, turned
from torch import nn
from torch.nn.functional import pad
from torch.testing import assert_close
from torch.utils.data import DataLoader

import affinet as an
from affinet import Reason
from affinet.data.sample import sample_digits

FORMATS = Path(__file__).parents[1] / "zoo" / "formats"


def sideways_digits():
    return (sample_digits()[0][:2] / 255).rot90(1, (2, 3))


def oblique_digits():
    return rolled(sideways_digits(), torch.tensor([40.0, -50.0]))


def oblique_pages():
    return batch(turned(page(), 80), turned(page(seed=1), 80)) / 255


@cache
def fitted_bracket():
    return an.fit_reference(drawn((BRACKET, pose())), quiet=True)


def turned_brackets():
    return torch.stack([drawn((BRACKET, pose(angle))) for angle in (80, -130)])


def turned_landscapes():
    return rolled(landscapes(2, seed=1), torch.tensor([60.0, -130.0])).mean(1, keepdim=True)


# A model, two images that it turns by over 20 degrees, and what it calls an empty image.
FAMILIES = {
    "objects": ("digits", sideways_digits, Reason.BLANK),
    "cropped objects": (FORMATS / "v1-crop.safetensors", sideways_digits, Reason.BLANK),
    "pages": ("text", oblique_pages, Reason.NO_TEXT),
    "parts": (fitted_bracket, turned_brackets, Reason.BLANK),
    "photos": (fitted_on_landscapes, turned_landscapes, Reason.BLANK),
    "own": (lambda: LongAxis().eval(), oblique_digits, Reason.BLANK),
}


@pytest.fixture(params=FAMILIES)
def family(request):
    return FAMILIES[request.param]


@pytest.fixture
def canon(family):
    return copy.deepcopy(family[0]()) if callable(family[0]) else an.load(family[0])


@pytest.fixture
def images(family):
    return family[1]()


def classifier():
    return nn.Sequential(nn.AdaptiveAvgPool2d(4), nn.Flatten(), nn.Linear(16, 3))


def test_it_is_a_canonicalizer_whose_estimate_is_its_view(canon, images):
    assert isinstance(canon, an.BaseCanonicalizer)
    view, estimate = canon(images), canon.estimate(images)
    assert view.reason == estimate.reason == [None, None]
    assert view.changed.all()
    assert view.image.shape[2:] == estimate.size == view.transform.output_size
    assert torch.equal(view.transform.matrix, estimate.matrix)
    assert ((view.confidence > 0) & (view.confidence <= 1)).all()


def test_it_is_saved_with_its_settings(canon, images, tmp_path):
    canon.limits, canon.min_confidence = an.Limits(zoom=500), 0.01
    canon.save(tmp_path / "saved.safetensors")
    own = {"model": LongAxis} if isinstance(canon, LongAxis) else {}
    again = an.load(tmp_path / "saved.safetensors", **own)
    assert (type(again), again.limits, again.min_confidence) == (type(canon), canon.limits, 0.01)
    assert torch.equal(again(images).image, canon(images).image)
    assert torch.equal(copy.deepcopy(canon)(images).image, canon(images).image)


@pytest.mark.parametrize(
    ("name", "value", "reason"),
    [
        ("limits", an.Limits(angle=5), Reason.PAST_LIMIT),
        ("min_confidence", torch.inf, Reason.UNSURE),
    ],
)
def test_an_image_left_alone_is_not_turned_and_has_a_reason(canon, images, name, value, reason):
    free = canon(images)
    setattr(canon, name, value)
    view = canon(images)
    assert view.reason == [reason, reason]
    assert view.valid.all()
    assert not view.changed.any()
    linear = view.transform.matrix[:, :2, :2]
    assert_close(linear / linear[:, :1, :1], torch.eye(2).expand(2, 2, 2))
    assert torch.equal(view.angle, free.angle)


@pytest.mark.parametrize("value", [0.5, torch.nan, torch.inf])
def test_an_empty_image_gets_the_identity_and_spoils_no_other(family, canon, images, value):
    alone = canon(images[:1])
    images[1] = value
    view = canon(images)
    assert view.reason == [None, family[2] if value == 0.5 else Reason.NOT_FINITE]
    assert (view.valid.tolist(), view.confidence[1].item()) == ([True, False], 0)
    assert torch.equal(view.transform.matrix[1], torch.eye(3))
    assert view.image.isfinite().all()
    assert_close(view.angle[0], alone.angle[0], atol=1e-2, rtol=0)


def test_options_are_validated_on_assignment_and_keep_their_value(canon):
    before = {name: getattr(canon, name) for name in canon.OPTIONS}
    wrong = [("min_confidence", value) for value in (42, -0.1, 1.01, torch.nan, "0.5", None)]
    wrong += [("tolerance", -7), ("correct", "tilt"), ("shear", "yes"), ("limits", 30)]
    lacking = {"tolerance": 1, "correct": "skew", "shear": True}.items()
    for name, value in wrong + [pair for pair in lacking if pair[0] not in canon.OPTIONS]:
        with pytest.raises((ValueError, TypeError), match=f"^{name} "):
            setattr(canon, name, value)
    assert {name: getattr(canon, name) for name in canon.OPTIONS} == before


def test_a_file_gets_the_matrix_of_the_view(canon, images, tmp_path):
    Image.fromarray((255 * images[0, 0]).round().byte().numpy()).save(source := tmp_path / "a.png")
    options = {"model": canon, "min_confidence": 0, "turn_pixels": True, "quiet": True}
    (result,) = an.straighten(source, tmp_path / "out", **options)
    estimate = canon.estimate(an.read_image(source))
    assert_close(torch.tensor(result.matrix), estimate.matrix[0], atol=1e-3, rtol=0)
    assert an.read_image(result.output).shape[1:] == estimate.size


def test_an_empty_batch_gives_an_empty_view(canon, images):
    view = canon(images[:0])
    assert (len(view.image), view.reason) == (0, [])


def test_restore_undoes_the_view(canon, images):
    view = canon(images)
    points = torch.tensor([[[9.0, 12.0], [15.0, 11.0]]]).expand(2, -1, -1)
    back = view.restore({"points": view.transform.points(points), "masks": view.image > 0.5})
    assert_close(back["points"], points, atol=1e-2, rtol=0)
    assert back["masks"].shape == images.shape


def test_the_wrapper_shows_its_model_the_view(canon, images):
    model = classifier()
    assert_close(an.Canonicalized(canon, model)(images), model(canon(images).image))
    assert an.Canonicalized(canon, model, poses=2)(images).shape == (2, 3)
    same = an.Canonicalized(canon, nn.Identity(), output="equivariant")(images)
    assert same.shape == images.shape


@pytest.mark.parametrize("size", [None, 32])
def test_it_is_evaluated_with_a_classifier(canon, images, size):
    upright = canon(images).image.detach()
    report = an.evaluate(canon, upright, classifier(), [0, 1], size=size, quiet=True)
    assert len(report.trials["angle_error"]) == 2
    assert report.accuracy["warped"].keys() == {"alone", "wrapped"}


def forms_of(pixels):
    """One ``(H, W)`` uint8 array, as users may hold it."""
    locked, exif = pixels.copy(), Image.Exif()
    locked.flags.writeable = False
    exif[ExifTags.Base.Orientation] = 6
    sideways = Image.fromarray(np.rot90(pixels))
    sideways.info["exif"] = exif.tobytes()
    deep = pixels.astype(np.uint16) * 257
    arrays = [locked, pixels[::-1].copy()[::-1], deep, deep.astype(">u2"), pixels / 255]
    arrays += [pixels[None], pixels[None, ..., None], np.dstack([pixels] * 3)]
    pictures = [Image.fromarray(deep), Image.fromarray(pixels).convert("RGBA"), sideways]
    return [*arrays, *pictures, torch.tensor(pixels), torch.tensor(pixels)[None]]


def test_an_image_in_any_form_is_a_batch_of_one(canon, images):
    pixels = (255 * images[0, 0]).round().byte().numpy()
    expected, forms = canon(images[:1]), forms_of(pixels)
    with warnings.catch_warnings(action="error"):
        for form in forms:
            view = canon(form)
            assert (len(view.image), view.image.dtype) == (1, torch.float32)
            assert_close(view.image[:, :1], expected.image, atol=0.01, rtol=0)
    robust = an.Canonicalized(canon, classifier(), channels=1)
    assert_close(robust(forms[-4]), robust(images[:1]), atol=1e-3, rtol=0)
    assert_close(robust(forms[-4:]), robust(images[:1]).expand(4, -1), atol=1e-3, rtol=0)
    bits = np.asarray(Image.fromarray(pixels > 127))
    assert_close(canon.estimate(bits).matrix, canon.estimate((images[0] > 0.5).float()).matrix)


def test_a_list_may_mix_sizes_and_colours(canon, images):
    mixed = [images[0], pad(images[1], [0, 9, 2, 4], "replicate").expand(3, -1, -1)]
    view, estimate = canon(mixed), canon.estimate(mixed)
    assert view.image.shape == (2, 3, *estimate.size)
    assert view.reason == estimate.reason == [None, None]
    assert torch.equal(view.transform.matrix, estimate.matrix)
    points = torch.tensor([[[9.0, 12.0]]]).expand(2, -1, -1)
    back = view.restore({"out": view.image, "points": view.transform.points(points)})
    assert_close(back["points"], points, atol=1e-2, rtol=0)
    for i, image in enumerate(mixed):
        alone = canon(image)
        assert_close(view.transform[i].matrix, alone.transform.matrix)
        assert view.transform[i].input_size == image.shape[1:]
        assert_close(back["out"][i][0], alone.restore(alone.image)[0, 0], atol=0.05, rtol=0)
    assert canon.views(mixed, 2, 16)[1].image.shape == (2, 3, 16, 16)


def test_floats_up_to_255_draw_one_warning_that_names_the_cause(canon, images):
    for model in (canon, an.Canonicalized(canon, nn.Identity(), mean=0.5, std=0.2)):
        with pytest.warns(UserWarning, match="0 to 255") as caught:
            model(255 * images[0].numpy())
        assert len(caught) == 1


@pytest.mark.parametrize("size", [None, (40, 56)])
def test_a_whole_view_loses_no_pixel(canon, images, size):
    images = pad(images, [70, 0, 0, 0], "replicate")
    images[1] = 0.5
    view, usual = canon(images, size, whole=True), canon(images, size)
    assert view.transform.inverse().valid_mask().all()
    linear, before = (x.transform.matrix[0, :2, :2] for x in (view, usual))
    assert_close(linear / linear.norm(), before / before.norm())
    if usual.transform.inverse().valid_mask().all():
        assert torch.equal(view.transform.matrix, usual.transform.matrix)
    shown = an.Canonicalized(
        canon, torch.ones_like, size, "equivariant", whole=True, poses=2, combine="mean"
    )(images)
    assert_close(shown, torch.ones_like(images))


def test_upright_gives_the_view_and_leaves_the_canonicalizer_alone(canon, images):
    expected = canon(images[:1]).image[0]
    state = copy.deepcopy(canon.train().state_dict())
    step = pickle.loads(pickle.dumps(an.Upright(canon))).train()
    image, label = step(images[0].requires_grad_(), 7)
    assert_close(image, expected)
    assert (label, image.requires_grad) == (7, False)
    assert all(module.training for module in canon.modules())
    assert all(parameter.requires_grad for parameter in canon.parameters())
    assert_close(canon.state_dict(), state, atol=0, rtol=0)


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
def test_a_data_set_may_call_it_in_a_worker(canon, images):
    class Straightened:
        def __len__(self):
            return 1

        def __getitem__(self, index):
            view = canon(images[index][None])
            return view.image[0], canon.estimate(images[index]).angle

    loader = DataLoader(Straightened(), num_workers=1, multiprocessing_context="fork", timeout=60)
    ((image, _),) = loader
    assert_close(image, canon(images[:1]).image, atol=1e-3, rtol=0)


@pytest.fixture
def process_group(tmp_path, monkeypatch):
    if sys.platform != "linux":
        pytest.skip("names Linux's loopback interface")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    store = torch.distributed.FileStore(str(tmp_path / "store"), 1)
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    yield
    torch.distributed.destroy_process_group()


@pytest.mark.usefixtures("process_group")
def test_ddp_gives_the_gradients_of_one_process_and_none_to_unused_parameters(canon, images):
    alone = nn.Sequential(an.Canonicalized(canon, classifier())).eval()
    parallel = nn.parallel.DistributedDataParallel(copy.deepcopy(alone))
    for _ in range(2):
        parallel.zero_grad()
        parallel(images[:1]).sum().backward()
    alone(images[:1]).sum().backward()
    assert_close(*([x.grad for x in model.parameters()] for model in (parallel, alone)))
    assert all(parameter.requires_grad for parameter in parallel.parameters())


@pytest.mark.usefixtures("process_group")
def test_under_ddp_a_judge_still_learns_from_a_loss_of_its_own():
    canon, images = an.load("digits"), sideways_digits()
    parallel = nn.parallel.DistributedDataParallel(an.Canonicalized(canon, classifier()))
    answers = parallel(images)
    own = canon.judge.network(canon.centring(images, canon.size).image).square().sum()
    (answers.sum() + own).backward()
    assert all(parameter.grad.any() for parameter in canon.judge.parameters())


def test_scripting_is_refused_with_the_way_to_go(canon):
    for module in (canon, an.Canonicalized(canon, classifier()), nn.Sequential(canon)):
        with pytest.raises(RuntimeError, match=r"torch\.export"):
            torch.jit.script(module)


def test_a_level_page_that_is_sheared_past_the_limit_is_not_called_straight():
    canon = an.load("text")
    canon.shear, canon.limits = True, an.Limits(shear=1)
    assert canon(batch(sheared(page(), 3))).reason == [Reason.PAST_LIMIT]
    assert canon(batch(page())).reason == [Reason.STRAIGHT]

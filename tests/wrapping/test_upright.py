import subprocess
import sys

import numpy as np
import pytest
import torch
from moment_canonicalizer import SIZE, moment_canonicalizer, posed
from PIL import ExifTags, Image, ImageOps
from torch.testing import assert_close
from torch.utils.data import DataLoader

import affinet as an


@pytest.fixture
def step():
    return an.Upright(moment_canonicalizer(), 40)


@pytest.fixture
def pixels():
    """``(H, W)`` uint8: a dark figure on grey."""
    return (200 - 190 * posed()[0][0, 0].clamp(0, 1)).round().byte().numpy()


def straight(pixels):
    return 255 * moment_canonicalizer()(pixels, 40).image[0, 0].detach().numpy()


@pytest.mark.parametrize("mode", ["L", "LA", "RGB", "RGBA", "CMYK", "YCbCr", "I", "I;16", "F", "P"])
def test_a_pil_image_keeps_its_mode_and_background(step, pixels, mode):
    wide = {"I;16": pixels.astype(np.uint16) * 257, "F": pixels.astype(np.float32) / 255}
    image = Image.fromarray(wide[mode]) if mode in wide else Image.fromarray(pixels).convert(mode)
    result = step(image)
    assert (result.mode, result.size) == (mode, (40, 40))
    scale = {"I;16": 1 / 257, "F": 255}.get(mode)
    levels = np.asarray(result) * scale if scale else np.asarray(result.convert("L"))
    assert np.abs(levels - straight(pixels)).mean() < (3 if mode == "P" else 0.5)


def test_arrays_and_tensors_keep_their_layout_and_dtype(step, pixels):
    colour, tensor = np.dstack([pixels] * 3), torch.tensor(pixels)
    for image, white, shape in [
        (pixels, 255, (40, 40)),
        (colour[..., ::-1], 255, (40, 40, 3)),
        (np.stack([pixels] * 2), 255, (2, 40, 40)),
        ((pixels.astype(np.uint16) * 257).astype(">u2"), 65535, (40, 40)),
        (pixels[..., None] / 255, 1, (40, 40, 1)),
        (tensor[None], 255, (1, 40, 40)),
        ((tensor / 255).half().expand(2, 3, -1, -1), 1, (2, 3, 40, 40)),
    ]:
        result = step(image)
        assert (type(result), result.dtype, result.shape) == (type(image), image.dtype, shape)
        levels = np.asarray(result).astype(float) * 255 / white
        levels = levels[..., 0] if shape[-1] < 4 else levels
        assert np.abs(levels - straight(pixels)).max() < 1


def test_one_bit_images_stay_so(step, pixels):
    image = Image.fromarray(pixels > 150)
    expected = straight(pixels > 150) > 127.5
    assert step(image).mode == "1"
    assert (np.asarray(step(image)) == expected).all()
    assert (step(np.asarray(image)) == expected).all()


@pytest.mark.parametrize("orientation", range(1, 9))
def test_annotations_lie_on_a_pil_images_stored_pixels(step, pixels, orientation):
    image, exif = Image.fromarray(pixels), Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    image.info["exif"] = exif.tobytes()
    mask = Image.fromarray(7 * (pixels < 150).astype(np.uint8))
    result, moved = step(image, mask)
    assert np.abs(np.asarray(result) - straight(image)).max() < 1
    assert not result.getexif()
    shown = torch.tensor(np.asarray(ImageOps.exif_transpose(image)) < 150)
    expected = 7 * moment_canonicalizer()(image, 40).transform.masks(shown).numpy()
    assert (np.asarray(moved) == expected).all()


def test_named_annotations_move_and_the_rest_is_kept(step, pixels):
    transform = step.canon(pixels, 40).transform
    boxes, table = np.array([[20.0, 15, 50, 40]]), torch.ones(3, 4)
    target = {"boxes": boxes, "masks": torch.tensor(pixels < 150)[None], "table": table}
    sample = step({"target": target, "image": pixels, "name": "a.png", "label": 3})
    assert_close(sample["target"]["boxes"], transform.boxes(torch.tensor(boxes)).numpy())
    assert torch.equal(sample["target"]["masks"], transform.masks(target["masks"]))
    assert (sample["name"], sample["label"]) == ("a.png", 3)
    assert sample["target"]["table"] is table
    with pytest.warns(UserWarning, match="'bbox' looks like coordinates"):
        step(pixels, [{"bbox": [20.0, 15, 30, 25]}])


def test_masks_get_their_own_fill(pixels):
    step = an.Upright(moment_canonicalizer(), whole=True, mask_fill=255)
    assert np.unique(step(pixels, np.ones_like(pixels))[1]).tolist() == [1, 255]


def test_bad_samples_are_named(step, pixels):
    with pytest.raises(TypeError, match="PIL image, array or tensor"):
        step("a.png", 3)
    with pytest.raises(ValueError, match="first image's size"):
        step({"image": pixels, "mask": pixels[1:]})
    with pytest.raises(TypeError, match="must be a canonicalizer"):
        an.Upright("digits")


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_it_runs_in_compose_in_a_worker(step, pixels, start):
    v2 = pytest.importorskip("torchvision.transforms.v2")
    tv = pytest.importorskip("torchvision.tv_tensors")
    target = {
        "a": tv.BoundingBoxes([[20.0, 15, 50, 40]], format="XYXY", canvas_size=SIZE),
        "b": tv.Mask(pixels < 150),
        "c": tv.KeyPoints([[30.0, 30]], canvas_size=SIZE),
    }
    pipeline = v2.Compose([v2.ToImage(), step, v2.ToDtype(torch.float32, scale=True)])
    samples = [(Image.fromarray(pixels), target, 5)]
    ((image, moved, label),) = DataLoader(
        samples, None, collate_fn=pipeline, num_workers=1, multiprocessing_context=start
    )
    view = moment_canonicalizer()(pixels, 40)
    assert (type(image), label) == (tv.Image, 5)
    assert_close(image.as_subclass(torch.Tensor), view.image[0], atol=0.003, rtol=0)
    assert [type(x) for x in moved.values()] == [type(x) for x in target.values()]
    assert_close(moved, view.transform(target), atol=1e-3, rtol=0)
    assert moved["a"].canvas_size == (40, 40)


def test_it_needs_no_torchvision():
    code = "import sys, affinet; affinet.Upright; sys.exit('torchvision' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)

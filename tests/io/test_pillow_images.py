import numpy as np
import pytest
import torch
from PIL import Image, ImageOps

import affinet as an
from affinet.data.source import ImageSource
from affinet.io.pillow_images import picture_of

NOISE = np.random.default_rng(0).integers(0, 65535, (12, 17, 4), np.uint16)
MODES = {
    "png": ["1", "LA", "P", "RGBA", "I;16"],
    "tif": ["RGB", "RGBA", "CMYK", "I;16", "I", "F"],
    "jpg": ["RGB"],
    "pgm": ["I;16"],
}


@pytest.mark.parametrize(("suffix", "mode"), [(s, m) for s in MODES for m in MODES[s]])
def test_a_pil_image_in_a_dataset_gives_what_its_file_gives(tmp_path, suffix, mode):
    deep = mode.startswith(("I", "F"))
    made = Image.fromarray(NOISE[..., 0] if deep else NOISE.astype(np.uint8)).convert(mode)
    exif, path = Image.Exif(), tmp_path / f"a.{suffix}"
    exif[0x0112] = 6
    made.save(path, exif=exif)
    with Image.open(path) as image:
        for _ in range(2):
            assert torch.equal(ImageSource([image]).read(0), an.read_image(path))


@pytest.mark.parametrize("orientation", range(10))
def test_every_orientation_is_applied_and_the_image_left_as_it_was(orientation):
    image = Image.fromarray(NOISE.astype(np.uint8))
    image.getexif()[0x0112] = orientation
    image.info["exif"] = image.getexif().tobytes()
    np.testing.assert_array_equal(picture_of(image).samples, ImageOps.exif_transpose(image))
    assert (image.size, image.getexif()[0x0112]) == ((17, 12), orientation)


@pytest.mark.parametrize("dtype", ["<u2", ">u2"])
def test_16_bit_arrays_in_a_dataset_keep_their_depth(dtype):
    image = ImageSource([NOISE[..., :3].astype(dtype)]).read(0)
    np.testing.assert_allclose(image.permute(1, 2, 0), NOISE[..., :3] / 65535, atol=1e-7)


def test_read_image_counts_pages_from_one(tmp_path):
    first, second = (Image.new("L", (5, 3), shade) for shade in (0, 255))
    first.save(path := tmp_path / "a.tif", save_all=True, append_images=[second])
    assert torch.equal(an.read_image(path), torch.zeros(1, 3, 5))
    assert torch.equal(an.read_image(path, page=2), torch.ones(1, 3, 5))
    for page, cause in (0, "counted from 1"), (3, "its last is page 2"):
        with pytest.raises(ValueError, match=cause):
            an.read_image(path, page)

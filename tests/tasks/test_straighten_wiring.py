"""What ``straighten`` makes of a family's corners, instances and use of a page's metadata."""

import json
import os
from dataclasses import asdict
from pathlib import Path

import numpy as np
import pytest
import torch
from pdf_files import scanned
from PIL import Image

import affinet as an
from affinet.canonical import Proposal
from affinet.canonical.base import with_options
from affinet.canonical.files import PageImage
from affinet.canonical.options import CONFIDENCE, FLAG
from affinet.geometry.camera import front_view, mapped
from affinet.pictures import to_tensor

SPOTS = [(30, 20), (90, 50)]


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def frame(*spots):
    image = Image.new("L", (120, 80))
    for rank, (x, y) in enumerate(spots):
        image.paste(255 - 50 * rank, (x - 2, y - 2, x + 3, y + 3))
    return image


class Paper(an.BaseCanonicalizer):
    """Sees a page at half its size, and always finds the same corners there."""

    OPTIONS = an.BaseCanonicalizer.OPTIONS | {"perspective": FLAG}
    perspective = False
    CORNERS = np.array([[5.0, 5], [50, 8], [55, 35], [2, 30]])

    def read_page(self, page):
        return PageImage(to_tensor(page, 2), (0.5, 0.5))

    def propose(self, images, count):
        if not self.perspective:
            return [Proposal(torch.diag(torch.tensor([-1.0, -1, 1]))[None], torch.ones(1))]
        matrix = torch.from_numpy(front_view(self.CORNERS, images.shape[2:], None))
        found = {"corners": torch.tensor(self.CORNERS)[None], "rotation_only": torch.zeros(1) > 0}
        return [Proposal(matrix[None], torch.ones(1), **found)]


class Spots(an.BaseCanonicalizer):
    """Finds the bright spots, and shows 0.1 inch around each."""

    OPTIONS = an.BaseCanonicalizer.OPTIONS | {"max_overlap": CONFIDENCE}
    max_overlap, reach = 0.5, 5.5

    def for_page(self, page):
        return with_options(self, reach=page.dpi and round(page.dpi[0] / 10) + 0.5)

    def propose(self, images, count):
        return self.propose_instances(images)[:count]

    def propose_instances(self, image):
        region = self.reach * torch.tensor([[-1.0, -1], [1, -1], [1, 1], [-1, 1]])
        return [
            Proposal(torch.tensor([[[1.0, 0, -x], [0, 1, -y], [0, 0, 1]]]), value, region)
            for x, y in SPOTS
            for value in [image[:, 0, y, x]]
        ]


def test_corners_are_in_the_files_pixels_and_their_json_can_be_applied():
    frame(*SPOTS).save("a.png")
    (result,) = an.straighten("a.png", "first.png", model=Paper(), perspective=True)
    np.testing.assert_allclose(result.corners, 2 * Paper.CORNERS + 0.5)
    left, right = mapped(np.array(result.matrix), np.array(result.corners))[[[0, 3], [1, 2]], 0]
    np.testing.assert_allclose([np.ptp(left), np.ptp(right)], 0, atol=1e-6)
    x, y = mapped(np.array(result.matrix), np.array(SPOTS, float))[0].round()
    assert Image.open("first.png").getpixel((x, y)) > 200

    Path("c.jsonl").write_text(json.dumps(asdict(result)))
    an.straighten("a.png", "again.png", model=Paper(), perspective=True, apply="c.jsonl")
    assert Path("again.png").read_bytes() == Path("first.png").read_bytes()
    (plain,) = an.straighten("a.png", model=Paper())
    assert (plain.corners, plain.matrix[2]) == (None, [0, 0, 1])


def test_in_a_pdf_only_a_single_photo_gets_its_perspective_corrected():
    pdf = scanned(frame(*SPOTS), frame(*SPOTS))
    pdf.pages[1].contents_add(b"0 0 5 5 re f")
    pdf.save("a.pdf")
    photo, other = an.straighten("a.pdf", "b.pdf", model=Paper(), perspective=True)
    assert (photo.resampled, photo.rotation_only, len(photo.corners)) == (True, False, 4)
    assert (other.resampled, other.rotation_only, other.applied_angle) == (None, True, 180)


def test_each_instance_gets_a_file_at_the_pages_own_scale():
    frame(*SPOTS).save("a.tif", dpi=(80, 80), save_all=True, append_images=[frame(), frame(*SPOTS)])
    options = {"model": Spots(min_confidence=0.5), "instances": True}
    results = an.straighten("a.tif", "out", **options)
    expected = [(1, 1), (1, 2), (2, None), (3, 1), (3, 2)]
    assert [(result.page, result.instance) for result in results] == expected
    assert (results[2].reason, results[2].output) == ("unsure", None)
    assert sorted(os.listdir("out")) == ["a-1.tif", "a-2.tif", "a-p3-1.tif", "a-p3-2.tif"]
    second = Image.open(results[1].output)
    assert (second.size, second.getpixel((8, 8))) == ((17, 17), 205)
    np.testing.assert_allclose(np.mean(results[1].corners, 0), SPOTS[1])
    assert an.straighten("a.tif", "out", skip_done=True, **options) == []

    frame(SPOTS[0]).save("a.tif")
    an.straighten("a.tif", "out", overwrite=True, **options)
    assert os.listdir("out") == ["a-1.tif"]

"""Cropping to paper that is nearly as white as the scanner's lid."""

from functools import cache

import cv2
import numpy as np
import pytest
from PIL import Image
from text_pages import page

import affinet as an

BED = (900, 700)
model = cache(lambda: an.load("text"))


def scanned(paper, lid, shadow, angle=5.0, place=(150, 200), inches=(4, 3)):
    sheet = np.float32(page("prose", 100, inches=inches)) / 255
    matrix = cv2.getRotationMatrix2D((0, 0), angle, 1)
    matrix[:, 2] = place
    ink, mask = (cv2.warpAffine(x, matrix, BED[::-1]) for x in (sheet, np.ones_like(sheet)))
    cast = cv2.GaussianBlur(np.roll(mask, (2, 2), (0, 1)), (0, 0), 0.8)
    noise = np.random.default_rng(0).normal(0, 1, BED)
    return (paper * ink + (1 - mask) * (lid - shadow * cast) + noise).clip(0, 255).astype(np.uint8)


@pytest.fixture
def cropped(tmp_path):
    def run(image):
        Image.fromarray(image).save(tmp_path / "in.png")
        (result,) = an.straighten(
            tmp_path / "in.png", tmp_path / "out", model=model(), canvas="crop"
        )
        return np.array(Image.open(result.output))

    return run


@pytest.mark.parametrize(
    "scan",
    [
        {"paper": 238, "lid": 249, "shadow": 30},
        {"paper": 244, "lid": 250, "shadow": 0, "angle": -17},
        {"paper": 248, "lid": 238, "shadow": 0},
        {"paper": 245, "lid": 245, "shadow": 30},
        {"paper": 240, "lid": 248, "shadow": 20, "angle": 0, "place": (0, 0)},
    ],
    ids=["greyer", "no shadow", "whiter", "a shadow on two sides", "in the corner"],
)
def test_the_paper_is_found(cropped, scan):
    assert cropped(scanned(**scan)).shape == pytest.approx((400, 300), abs=10)


def test_paper_as_wide_as_the_glass_loses_the_lid_below_it(cropped):
    image = scanned(238, 248, 20, angle=0, place=(0, 0), inches=(5, 7))
    assert cropped(image).shape == pytest.approx((500, 700), abs=10)


def test_dust_is_cropped_and_writing_beside_the_paper_is_not(cropped):
    image = scanned(238, 249, 30, angle=0)
    image[800:802, 600:602] = 120
    cv2.putText(image, "17", (280, 700), 0, 0.6, 0)
    assert cropped(image).shape == pytest.approx((502, 300), abs=10)


@pytest.mark.parametrize("line", ["frame", "fold"])
def test_a_printed_frame_or_a_fold_is_no_edge(cropped, line):
    image = scanned(245, 245, 0, angle=0)
    if line == "frame":
        cv2.rectangle(image, (130, 180), (470, 620), 60, 1)
    else:
        image[700:702] -= 20
    assert cropped(image).shape == BED

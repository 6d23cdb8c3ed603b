"""Pages that a confident wrong answer would damage."""

import copy
from pathlib import Path
from random import Random

import matplotlib
import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw, ImageFilter, ImageFont, ImageOps, features
from text_pages import batch, miss, page, turned

import affinet as an
from affinet.geometry.poses import rotation_degrees
from affinet.pages.rendering.fonts import Fonts
from affinet.pages.rendering.pages import render_page
from affinet.pages.rules import find_rules

FONT = Path(matplotlib.get_data_path(), "fonts", "ttf", "DejaVuSans.ttf")
SYLLABICS = "".join(map(chr, range(0x1401, 0x1500, 3)))
TIFINAGH = "".join(map(chr, range(0x2D30, 0x2D60)))


@pytest.fixture(scope="module")
def shipped():
    return an.load("text")


@pytest.fixture
def canon(shipped):
    return copy.copy(shipped)


def applied(found):
    return float(rotation_degrees(found.matrix[0, :2, :2]))


def written_in(letters):
    rng, image = Random(0), Image.new("L", (700, 640), 255)
    font = ImageFont.truetype(FONT, 20, layout_engine=ImageFont.Layout.BASIC)
    for top in range(40, 590, 30):
        line = ""
        while font.getlength(line) < 540:
            line += "".join(rng.choices(letters, k=rng.randint(2, 6))) + " "
        ImageDraw.Draw(image).text((40, top), line, 0, font)
    return image


def chart():
    rng, image = Random(0), Image.new("L", (1100, 800), 255)
    draw, font = ImageDraw.Draw(image), ImageFont.truetype(FONT, 18)
    draw.rectangle((90, 50, 1050, 560), outline=0, width=2)
    for left in range(130, 1020, 64):
        draw.rectangle((left, rng.randint(90, 450), left + 40, 560), 120)
        label = Image.new("L", (200, 28))
        words = rng.choice(["Northern district", "Harbour and docks", "Upper valley road"])
        ImageDraw.Draw(label).text((0, 0), words, 255, font)
        label = label.rotate(45, Image.Resampling.BICUBIC, expand=True)
        image.paste(0, (left - 120, 550), label)
    return image


def score():
    rng, image = Random(0), Image.new("L", (1000, 1200), 255)
    draw = ImageDraw.Draw(image)
    for top in range(100, 1100, 130):
        for line in range(5):
            draw.line((70, top + 12 * line, 930, top + 12 * line), 0, 2)
        for x in range(110, 910, 47):
            y = top + 6 * rng.randint(-1, 9)
            draw.ellipse((x - 8, y - 6, x + 8, y + 6), 0)
            draw.line((x + 7, y, x + 7, y - 40), 0, 2)
    return image


@pytest.mark.parametrize("script", ["Hebr", "Cyrl", "Grek"])
@pytest.mark.parametrize("angle", [0, 180, -113])
def test_other_scripts_are_put_upright(canon, script, angle):
    if script == "Hebr" and not features.check("raqm"):
        pytest.skip("Pillow needs FriBiDi to shape text")
    image = render_page("prose", 150, Fonts([FONT], script), inches=(4, 4), worn=False).image
    found = canon.estimate(batch(turned(image, angle)))
    assert miss(applied(found), angle) < 0.2
    assert not found.levelled_only


@pytest.mark.parametrize("letters", [SYLLABICS, TIFINAGH], ids=["syllabics", "tifinagh"])
@pytest.mark.parametrize(("angle", "turn"), [(20, 20), (-160, 20), (177, -3)])
def test_an_unknown_script_is_levelled_by_the_smallest_turn(canon, letters, angle, turn):
    found = canon.estimate(batch(turned(written_in(letters), angle)))
    assert miss(applied(found), turn) < 0.2
    assert found.levelled_only
    assert found.up_confidence < canon.min_confidence <= found.confidence


@pytest.mark.parametrize("angle", [0, 90, 180])
def test_a_level_page_in_an_unknown_script_is_left_alone_with_the_reason(canon, angle):
    found = canon.estimate(batch(turned(written_in(SYLLABICS), angle)))
    assert found.reason == [an.Reason.WAY_UP_UNKNOWN]
    assert not found.changed


def test_a_chart_is_not_turned_by_its_slanted_labels(canon):
    assert not canon.estimate(batch(chart())).changed


@pytest.mark.parametrize("angle", [2.5, -177.5])
def test_a_score_is_levelled_and_not_flipped(canon, angle):
    found = canon.estimate(batch(turned(score(), angle)))
    assert miss(applied(found), 2.5) < 0.1
    assert found.levelled_only


def test_facing_pages_at_different_angles_are_left_alone(canon):
    spread = Image.new("L", (1300, 900), 255)
    for left, angle in (20, 2), (660, -2):
        spread.paste(turned(page(dpi=150, seed=left, inches=(5.5, 4)), angle), (left, 20))
    assert canon.estimate(batch(spread)).reason == [an.Reason.LINES_DISAGREE]


def test_the_back_of_a_page_has_no_text(canon):
    back = ImageOps.mirror(turned(page(dpi=200), 2)).filter(ImageFilter.GaussianBlur(1.2))
    noise = np.random.default_rng(0).normal(0, 2, back.size[::-1])
    image = Image.fromarray((205 + 0.15 * np.array(back) + noise).astype(np.uint8))
    assert canon.estimate(batch(image)).reason == [an.Reason.NO_TEXT]


@pytest.mark.parametrize(("correct", "turn"), [("all", 97), ("skew", 7), ("quarter-turns", 90)])
def test_a_part_of_the_turn_can_be_corrected(canon, correct, turn):
    canon.correct = correct
    found = canon.estimate(batch(turned(page(), 97)))
    assert miss(applied(found), turn) < 0.1
    assert miss(found.angle, 97) < 0.1


@pytest.mark.parametrize("angle", [0, 3, -31])
def test_rules_give_their_angle_and_noise_has_none(angle):
    rules = find_rules([batch(turned(score(), angle))[0, 0] / 255])
    assert miss(rules.turn, angle) < 1
    assert rules.thin >= 4
    assert find_rules([torch.rand(600, 600)]) is None

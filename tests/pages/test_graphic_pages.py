"""Pages on which a small part of the text runs another way than the page does."""

from pathlib import Path
from random import Random

import matplotlib
import numpy as np
import pytest
import torch
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from PIL import Image, ImageDraw, ImageFont
from text_pages import batch, miss, turned

import affinet as an
from affinet.pages.regions import area_covered
from affinet.pages.rendering.fonts import Fonts
from affinet.pages.rendering.scripts import label
from affinet.pages.rendering.sheets import graphic_sheet

FONT = Path(matplotlib.get_data_path(), "fonts", "ttf", "DejaVuSans.ttf")


@pytest.fixture(scope="module")
def canon():
    return an.load("text")


def applied(found):
    return np.degrees(np.arctan2(*found.matrix[0, 1, :2].tolist()))


def font(size):
    return ImageFont.truetype(FONT, size, layout_engine=ImageFont.Layout.BASIC)


def answer_sheet():
    """Pale numbered bubbles, with three lines of running text up the margin."""
    rng, sheet = Random(0), Image.new("L", (1000, 1300), 255)
    draw = ImageDraw.Draw(sheet)
    for question in range(144):
        left, y = 230 + 190 * (question // 36), 70 + 33 * (question % 36)
        draw.text((left, y), str(question + 1), 110, font(17), "rm")
        marked = rng.randrange(4)
        for choice, letter in enumerate("ABCD"):
            x = left + 24 + 31 * choice
            draw.ellipse((x - 12, y - 12, x + 12, y + 12), 30 if choice == marked else 255, 110)
            draw.text((x, y), letter, 30 if choice == marked else 110, font(15), "mm")
    margin = Image.new("L", (1200, 120), 255)
    lines = "\n".join(" ".join(label(rng) for _ in range(7)) for _ in range(3))
    ImageDraw.Draw(margin).text((0, 10), lines, 0, font(24), spacing=10)
    sheet.paste(margin.rotate(90, expand=True), (30, 50))
    return sheet


def line_chart(rotation):
    rng, figure = Random(1), Figure((10, 5), dpi=130, layout="tight")
    axes = figure.subplots()
    for _ in range(3):
        axes.plot([rng.uniform(0, 600) for _ in range(22)], marker="o", label=label(rng, 2))
    side = "right" if rotation > 0 else "left"
    axes.set_xticks(range(22), [label(rng, 2) for _ in range(22)], rotation=rotation, ha=side)
    axes.set_title("Votes in each district")
    axes.legend(loc="center left", bbox_to_anchor=(1, 0.5))
    axes.grid(axis="y")
    canvas = FigureCanvasAgg(figure)
    canvas.draw()
    return Image.fromarray(np.asarray(canvas.buffer_rgba())).convert("L")


@pytest.mark.parametrize("angle", [0, 90, 183.9, -52])
def test_an_answer_sheet_follows_its_questions_and_not_its_margin(canon, angle):
    found = canon.estimate(batch(turned(answer_sheet(), angle)))
    assert miss(applied(found), angle) < 0.3
    assert found.changed.item() == (angle != 0)


def test_a_sideways_sheet_whose_margin_is_upright_is_put_upright_or_left_alone(canon):
    found = canon.estimate(batch(turned(answer_sheet(), -90)))
    assert min(miss(applied(found), angle) for angle in (0, -90)) < 0.3


@pytest.mark.parametrize("rotation", [20, 45, -45, 60, 90])
def test_a_chart_is_not_rotated_to_suit_its_labels(canon, rotation):
    assert not canon.estimate(batch(line_chart(rotation))).changed


def test_a_crooked_chart_is_deskewed_by_its_axes(canon):
    found = canon.estimate(batch(turned(line_chart(45), 6)))
    assert miss(applied(found), 6) < 0.7


def test_tiles_count_by_the_area_that_they_cover():
    shape, steps = torch.Size((1000, 1000)), torch.linspace(0, 1, 60)
    crowded = torch.stack([50 + 0 * steps, 400 + 200 * steps], 1)
    spread = torch.cartesian_prod(*[torch.tensor([250.0, 500, 750])] * 2)
    assert area_covered(spread, 1.0, shape) > 2 * area_covered(crowded, 1.0, shape)
    assert area_covered(spread[:0], 1.0, shape) == 0


def test_every_training_graphic_shows_print_at_its_places():
    rng, fonts = Random(0), Fonts([FONT])
    for sheet in (graphic_sheet(fonts, rng) for _ in range(25)):
        near = [sheet.image[y - 12 : y + 12, x - 12 : x + 12] for x, y in sheet.places.astype(int)]
        assert np.median([np.ptp(patch) for patch in near]) > 10

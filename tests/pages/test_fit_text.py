import shutil
from pathlib import Path
from random import Random

import matplotlib
import numpy as np
import pytest
import torch
from PIL import Image
from text_pages import batch, miss, page, turned

import affinet as an
from affinet.cli.main import main
from affinet.geometry.poses import rotation_degrees
from affinet.pages.rendering.corpus import Corpus, text_size_of
from affinet.pages.rendering.fonts import Fonts
from affinet.pages.rendering.pages import EMPTY_KINDS, TEXT_KINDS, render_page
from affinet.pages.rendering.typesetting import Box, Setter, prose
from affinet.pages.tiling import standardised
from affinet.store.checkpoint import CheckpointError

pytestmark = pytest.mark.filterwarnings("ignore:This model is not worth using")
FONT = Path(matplotlib.get_data_path(), "fonts", "ttf", "DejaVuSerif.ttf")


def test_fonts_train_a_repeatable_model_and_a_broken_one_is_named(tmp_path):
    shutil.copy(FONT, tmp_path)
    (tmp_path / "bad.otf").write_text("no font")
    first, second = (an.fit_text(tmp_path, steps=2, batch_size=4, quiet=True) for _ in range(2))
    assert first.card["families"] == ["DejaVu Serif"]
    assert "bad.otf" in first.card["skipped"][0]
    assert all(map(torch.equal, first.parameters(), second.parameters()))


def test_the_command_trains_the_shipped_model_further_on_scans(tmp_path):
    page(dpi=150).save(tmp_path / "scan.png")
    output = tmp_path / "mine.safetensors"
    with pytest.raises(SystemExit, match="0"):
        main(f"fit {tmp_path} --text --from text --steps 2 --batch-size 16 -o {output}".split())
    canon = an.load(output)
    assert canon.card["worth_using"]
    assert not all(map(torch.equal, canon.parameters(), an.load("text").parameters()))
    assert miss(canon.estimate(batch(turned(page(), 140))).angle, 140) < 0.1


def test_every_page_of_a_scan_is_learned_from(tmp_path):
    text = page(dpi=75).convert("L")
    blank = Image.new("L", text.size, 255)
    blank.save(tmp_path / "scan.tif", save_all=True, append_images=[text, blank, text])
    assert 6 < len(Corpus(tmp_path).text_sheets(12, Random(0), False, True)) <= 12


def test_a_folder_with_nothing_to_learn_from_is_refused(tmp_path):
    with pytest.raises(ValueError, match="no fonts"):
        an.fit_text(tmp_path)
    Image.new("L", (300, 300), 255).save(tmp_path / "blank.png")
    with pytest.raises(ValueError, match="no scan with lines of text"):
        an.fit_text(tmp_path)


@pytest.mark.parametrize("options", [["--text", "--group", "shear"], ["--from", "text"]])
def test_options_that_do_not_go_together_are_refused(tmp_path, options):
    with pytest.raises(SystemExit, match="2"):
        main(["fit", str(tmp_path), "-o", str(tmp_path / "a.safetensors"), *options])


@pytest.mark.parametrize("size", [14, 45])
def test_the_size_of_a_scans_text_is_measured(size):
    ink = np.zeros((600, 900), np.uint8)
    prose(Setter(ink, FONT, size, Random(0)), Box(30, 30, 870, 570))
    assert text_size_of(1 - ink / np.float32(255)) == pytest.approx(size, rel=0.2)


@pytest.mark.parametrize("kind", TEXT_KINDS + EMPTY_KINDS)
def test_every_kind_of_page_renders_at_its_resolution(kind):
    rendered = render_page(kind, 80, Fonts([FONT]), inches=(2, 2.5))
    assert rendered.image.size == (200, 160)
    assert bool(rendered.text) == (kind in TEXT_KINDS)


def test_a_run_is_not_resumed_on_a_scan_that_changed_only_at_its_end(tmp_path):
    scan, state = page(dpi=150).convert("L"), tmp_path / "run.state"
    settings = {"steps": 2, "batch_size": 4, "resume": state, "quiet": True}
    scan.save(tmp_path / "scan.tif")
    an.fit_text(tmp_path, **settings)
    scan.paste(0, (0, scan.height - 20, scan.width, scan.height))
    scan.save(tmp_path / "scan.tif")
    with pytest.raises(CheckpointError, match="fonts and scans"):
        an.fit_text(tmp_path, **settings)


def test_it_learns_the_direction_of_lines(tmp_path):
    # Both pages have one seed, since so short a run does not carry over to another line spacing.
    page(dpi=150, inches=(6, 5)).save(tmp_path / "prose.png")
    angles = torch.arange(5, 180, 11)
    pages = [turned(page(dpi=75), angle) for angle in angles.tolist()]
    tiles = [
        batch(
            x.crop((x.width // 2 + dx, x.height // 2, x.width // 2 + dx + 32, x.height // 2 + 32))
        )
        for dx in (-40, -16, 8)
        for x in pages
    ]
    canon = an.fit_text(tmp_path, steps=400, batch_size=16, seed=1, quiet=True)
    pose = canon.pooling(canon.network(standardised(torch.cat(tiles) / 255)), 1)[0].pose
    errors = ((rotation_degrees(pose) - angles.repeat(3) + 90) % 180 - 90).abs()
    # Chance is 1/6. Untrained, an equivariant network is off by a steady angle, which for this
    # seed is 60 degrees.
    assert (errors < 15).float().mean() > 0.6

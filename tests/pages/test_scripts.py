import shutil
import unicodedata
from pathlib import Path
from random import Random

import matplotlib
import pytest
import torch
from PIL import features
from text_pages import page

import affinet as an
from affinet.pages.judge import NEITHER, UNKNOWN, TileJudge
from affinet.pages.rendering.corpus import Corpus
from affinet.pages.rendering.fonts import Fonts, face_of
from affinet.pages.rendering.scripts import Vocabulary, script_of
from affinet.pages.rendering.sheets import invented_sheet
from affinet.pages.training.examples import SheetStack

FONTS = Path(matplotlib.get_data_path(), "fonts", "ttf")
shaping = pytest.mark.skipif(not features.check("raqm"), reason="Pillow needs FriBiDi")


def folder_of(root, *places):
    for place in places:
        (root / place).mkdir(parents=True)
        shutil.copy(FONTS / "DejaVuSans.ttf", root / place)
    return root


@pytest.mark.parametrize(
    ("path", "found"),
    [
        ("a.ttf", ("", False)),
        ("Sans/Bold/a.ttf", ("", False)),
        ("print/Hebr/Bold/a.ttf", ("Hebr", False)),
        ("Jpan-vertical/a.png", ("Jpan-vertical", False)),
        ("unknown/Runr/a.ttf", ("Runr", True)),
    ],
)
def test_a_folder_names_the_script(path, found):
    root = Path("Arab")
    assert script_of(root / path, root) == found


@pytest.mark.parametrize(
    ("script", "name"), [("Hebr", "HEBREW"), ("Taml", "TAMIL"), ("Kore", "HANGUL"), ("Hani", "CJK")]
)
def test_words_are_in_their_script(script, name):
    rng = Random(0)
    words = Vocabulary(script, rng)
    letters = [x for _ in range(50) for x in words.word(rng) if x.isalpha()]
    assert sum(name in unicodedata.name(x) for x in letters) > 0.9 * len(letters) > 0


@shaping
def test_arabic_letters_are_joined():
    face, word = face_of(FONTS / "DejaVuSans.ttf", 30, "Arab"), "بببب"
    assert face.glyph(word).advance < 0.7 * sum(face.glyph(x).advance for x in word)


def test_a_font_that_lacks_the_script_is_named():
    fonts = Fonts([FONTS / "DejaVuSans.ttf", FONTS / "cmr10.ttf"], "Cyrl")
    assert fonts.paths == [FONTS / "DejaVuSans.ttf"]
    assert "cmr10.ttf" in fonts.broken[0]


def test_sheets_have_their_folders_script_and_unknown_ones_get_no_name(tmp_path):
    folder_of(tmp_path, "Latn", "Cyrl", "unknown/Geor", "Grek")
    corpus = Corpus(tmp_path)
    assert corpus.scripts == ["Cyrl", "Grek", "Latn"]
    sheets = corpus.text_sheets(150, Random(0), doubts=True, quiet=True)
    assert {sheet.script for sheet in sheets} == {"Cyrl", "Grek", "Latn", "unknown"}


def test_a_vertical_scan_is_laid_on_its_side(tmp_path):
    (tmp_path / "Hani-vertical").mkdir()
    page(dpi=150).rotate(-90, expand=True).save(tmp_path / "Hani-vertical" / "a.png")
    sheet, *_ = Corpus(tmp_path).text_sheets(4, Random(0), doubts=False, quiet=True)
    image = torch.tensor(sheet.image).float()
    assert sheet.script == "Hani-vertical"
    assert image.mean(1).std() > 1.3 * image.mean(0).std()


def test_invented_writing_is_never_given_a_way_up():
    sheets = [invented_sheet(Random(seed)) for seed in range(4)]
    judge = TileJudge(scripts=["Latn"])
    stack = SheetStack(sheets, judge, torch.device("cpu"))
    _, answers = stack[torch.arange(64) % 4].levelled(judge.size, judge.zoom)
    assert answers.nonzero()[:, 1].unique().tolist() == [NEITHER, UNKNOWN]


def test_a_fitted_judge_keeps_its_scripts_when_saved(tmp_path):
    canon = an.fit_text(folder_of(tmp_path, "Latn", "Cyrl"), steps=1, batch_size=4, quiet=True)
    canon.save(tmp_path / "mine.safetensors")
    assert an.load(tmp_path / "mine.safetensors").judge.scripts == ("", "Cyrl", "Latn")

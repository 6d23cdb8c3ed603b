import re
from pathlib import Path

import pytest
from PIL import Image

from affinet.tasks.demo import _straighten_page
from affinet.tasks.demo_picture import is_demo_picture


def test_the_demo_shows_the_gain_and_draws_it_over_its_earlier_picture(affinet):
    Path("old").mkdir()
    shown = Path(__file__).parents[2] / "docs" / "images" / "demo.png"
    Path("old/demo.png").write_bytes(shown.read_bytes())
    status, out, _ = affinet("demo", "-o", "old", "--seed", 1)
    assert status == 0
    upright, alone, behind = map(float, re.findall(r"([\d.]+)%", out))
    assert alone < 60 < 95 < behind <= upright
    assert float(re.findall(r"([\d.]+) pixels", out)[0]) < 2
    assert is_demo_picture(Path("old/demo.png"))
    assert Path("old/demo.png").read_bytes() != shown.read_bytes()


@pytest.mark.parametrize("seed", range(2, 6))
def test_the_page_is_found_at_any_angle(seed):
    page = _straighten_page(seed)
    assert page.error < 2
    assert page.after.width / page.after.height == pytest.approx(3.7 / 4.8, rel=0.03)


@pytest.mark.parametrize("kind", ["PNG", "JPEG"])
def test_somebodys_picture_is_kept(affinet, kind):
    Image.new("RGB", (50, 50)).save("demo.png", kind)
    theirs = Path("demo.png").read_bytes()
    status, _, err = affinet("demo", "-o", ".")
    assert (status, Path("demo.png").read_bytes()) == (1, theirs)
    assert "not an earlier demo's picture" in err

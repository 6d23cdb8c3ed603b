import re

import pytest
from PIL import Image

from affinet.cli.main import main


def test_the_demo_shows_the_gain_and_draws_it(tmp_path, capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["demo", "-o", str(tmp_path / "new")])
    upright, alone, behind = map(float, re.findall(r"([\d.]+)%", capsys.readouterr().out))
    assert alone < 50 < 95 < behind <= upright
    with Image.open(tmp_path / "new" / "demo.png") as picture:
        assert picture.width > 500

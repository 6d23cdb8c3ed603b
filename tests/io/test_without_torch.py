"""``affinet.io`` works where torch is not loaded."""

import subprocess
import sys

import pillow_heif
from PIL import Image

from affinet.io.formats import FORMATS

PROGRAM = """
import importlib, pkgutil, sys
import affinet.io
from affinet.io.reading import read_picture

for module in pkgutil.walk_packages(affinet.io.__path__, "affinet.io."):
    importlib.import_module(module.name)
for path in sys.argv[1:]:
    picture = read_picture(path)
    assert picture.to_array().std() > 0.1
    print(picture.format)
loaded = [name for name in ("torch", "affinet.geometry") if name in sys.modules]
assert not loaded, loaded
"""


def test_every_module_is_imported_and_every_format_read_without_torch(tmp_path):
    image = Image.linear_gradient("L").resize((32, 48)).convert("RGB")
    paths = [tmp_path / f"a{kind.suffixes[0]}" for kind in FORMATS.values()]
    for path in paths:
        (pillow_heif.from_pillow(image) if path.suffix == ".heic" else image).save(path)
    run = subprocess.run([sys.executable, "-c", PROGRAM, *paths], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    assert run.stdout.split() == list(FORMATS)

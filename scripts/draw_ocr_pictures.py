"""Draws the before and after picture of docs/pages.md, by running `affinet straighten`."""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont

from affinet.pages.rendering.fonts import Fonts
from affinet.pages.rendering.pages import render_page

PICTURE = Path(__file__).parents[1] / "docs" / "images" / "ocr.jpg"
CELL, CAPTION = 300, 26
# Kind, seed, inches, degrees turned, degrees sheared.
SAMPLES = [
    ("prose", 4, (2.6, 2.2), 152, 0),
    ("receipt", 2, (3.4, 2.4), -67, 0),
    ("table", 3, (2.4, 2.8), 20, 15),
    ("blank", 0, (2.6, 2.2), 0, 0),
]


def crooked(page: Image.Image, angle: float, shear: float) -> Image.Image:
    page, slope = page.convert("RGB"), shear / 56
    paper = page.resize((1, 1), Image.Resampling.NEAREST, (page.width - 9, 0, page.width, 9))
    style = {"resample": Image.Resampling.BICUBIC, "fillcolor": paper.getpixel((0, 0))}
    extra = round(slope * page.height)
    size, rows = (page.width + extra, page.height), (1, slope, -extra, 0, 1, 0)
    return page.transform(size, Image.Transform.AFFINE, rows, **style).rotate(
        angle, expand=True, **style
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("fonts", type=Path, help="folder of fonts that were not trained on")
    fonts = Fonts(sorted(parser.parse_args().fonts.iterdir()))
    sheet = Image.new("RGB", (CELL * len(SAMPLES), 2 * (CELL + CAPTION)), (60, 64, 72))
    draw, font = ImageDraw.Draw(sheet), ImageFont.load_default(15)
    with tempfile.TemporaryDirectory() as folder:
        before, after = Path(folder, "scans"), Path(folder, "out")
        before.mkdir()
        for kind, seed, inches, angle, shear in SAMPLES:
            page = render_page(kind, 200, fonts, seed, inches=inches).image
            crooked(page, angle, shear).save(before / f"{kind}.png")
        command = ["straighten", before, "--model", "text", "--shear", "-o", after]
        subprocess.run([sys.executable, "-m", "affinet", *command], check=True)
        for column, (kind, *_, shear) in enumerate(SAMPLES):
            same = (before / f"{kind}.png").read_bytes() == (after / f"{kind}.png").read_bytes()
            captions = (
                f"Before: {kind}" + ", sheared" * bool(shear),
                "After" + ": left alone" * same,
            )
            images = [Image.open(place / f"{kind}.png") for place in (before, after)]
            # Both rows are at one scale, so the grown canvas is cut to the cell.
            zoom = (CELL - 10) / max(images[0].size)
            for row, (image, caption) in enumerate(zip(images, captions, strict=True)):
                small = image.resize(
                    [round(n * zoom) for n in image.size], Image.Resampling.LANCZOS
                )
                width, height = (min(n, CELL - 10) for n in small.size)
                x, y = (small.width - width) // 2, (small.height - height) // 2
                left, top = column * CELL, row * (CELL + CAPTION)
                corner = (left + (CELL - width) // 2, top + CAPTION + (CELL - 10 - height) // 2)
                sheet.paste(small.crop((x, y, x + width, y + height)), corner)
                draw.text((left + CELL / 2, top + CAPTION / 2), caption, "white", font, "mm")
    sheet.save(PICTURE, quality=80)


if __name__ == "__main__":
    main()

"""Align frames from a belt to one golden sample, and show a defect as their difference.

python examples/inspect_parts.py OUT  # draws golden.png and frames/, and writes inspection.png
"""

import argparse
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFont
from torch.nn.functional import avg_pool2d

import affinet as an

SIZE = (640, 480)


def bracket(chipped: bool = False) -> Image.Image:
    """Its outline, drawn twice too large."""
    part = Image.new("L", (560, 560))
    draw = ImageDraw.Draw(part)
    draw.polygon([(110, 100), (230, 100), (230, 330), (470, 330), (470, 440), (110, 440)], 255)
    for x, y in (170, 160), (410, 385):
        draw.circle((x, y), 24, 0)
    if chipped:
        draw.polygon([(290, 440), (318, 408), (338, 440)], 0)
    return part


def photographed(parts: list[tuple], rail: bool = False, vignette: float = 0) -> Image.Image:
    """Each part is its outline, its angle and its middle."""
    frame = Image.new("L", (2 * SIZE[0], 2 * SIZE[1]), 105)
    if rail:
        frame.paste(235, (0, 0, frame.width, 80))
    for outline, angle, (x, y) in parts:
        frame.paste(
            205, (2 * x - 280, 2 * y - 280), outline.rotate(angle, Image.Resampling.BICUBIC)
        )
    ys, xs = np.mgrid[-1 : 1 : SIZE[1] * 1j, -1 : 1 : SIZE[0] * 1j]
    pixels = np.array(frame.reduce(2)) / (1 + vignette * (xs**2 + ys**2)) ** 2
    return Image.fromarray((pixels + np.random.default_rng(0).normal(0, 2, xs.shape)).astype("u1"))


def difference(view: torch.Tensor, golden: torch.Tensor) -> torch.Tensor:
    """Of two ``(1, H, W)`` images, once the view's light has been brought to the golden one's."""
    ratio = (view + 0.02) / (golden + 0.02)
    light = ratio[:, ::8, ::8]
    light = torch.nn.functional.pad(light, [6] * 4, "replicate").unfold(1, 13, 1).unfold(2, 13, 1)
    light = torch.nn.functional.interpolate(
        light.flatten(3).median(3).values[None], view.shape[1:], mode="bilinear"
    )[0]
    return avg_pool2d((view / light - golden).abs(), 3, 1, 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--steps", type=int)
    arguments = parser.parse_args()
    (frames := arguments.out / "frames").mkdir(parents=True, exist_ok=True)
    photographed([(bracket(), 0, (320, 240))]).save(golden := arguments.out / "golden.png")
    good = [(bracket(), 130, (250, 260)), (bracket(), 20, (650, 150))]
    photographed(good).save(frames / "good.png")
    photographed([(bracket(True), -65, (370, 270))], True, 0.2).save(frames / "chipped.png")

    canon = an.fit_reference(golden, steps=arguments.steps)
    reference = an.read_image(golden)
    near_part = avg_pool2d(canon.mask[None].float(), 31, 1, 15) > 0

    sheet, font = Image.new("L", (3 * 330 - 10, 2 * 270), 255), ImageFont.load_default(15)
    for row, name in enumerate(["good", "chipped"]):
        view = canon(frame := an.read_image(frames / f"{name}.png"))
        marks = difference(view.image[0], reference) * near_part
        print(f"{name}: {int((marks > 0.15).sum())} pixels differ from the golden sample")
        facts = f"Aligned: {view.angle.item():+.1f}°, confidence {view.confidence.item():.2f}"
        panels = {f"{name}.png": frame, facts: view.image[0], "Difference": 1 - 3 * marks}
        for column, (title, panel) in enumerate(panels.items()):
            picture = Image.fromarray((255 * panel[0].clamp(0, 1)).byte().numpy()).reduce(2)
            ImageDraw.Draw(picture).rectangle((0, 0, 319, 239), outline=160)
            sheet.paste(picture, (330 * column, 270 * row + 24))
            ImageDraw.Draw(sheet).text((330 * column, 270 * row + 3), title, 0, font)
    sheet.save(arguments.out / "inspection.png")


if __name__ == "__main__":
    main()

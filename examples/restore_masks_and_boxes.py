"""Run a model that knows only upright digits on warped ones, and map its masks and boxes back.

    python examples/restore_masks_and_boxes.py [picture.png]

The picture's rows are the model alone, the model on the straightened digits, and that restored.
"""

import argparse
import math

import torch
from PIL import Image, ImageDraw
from torch import Tensor

import affinet as an
from affinet.data import sample_digits

CANVAS = (112, 144)
COLOURS = torch.tensor([[255, 255, 255], [230, 120, 20], [40, 90, 170]], dtype=torch.uint8)


def find_top(images: Tensor) -> list[dict[str, Tensor]]:
    """Stands in for your model: label a digit's upper half 1 and the rest 2, and box the first."""
    found = []
    for digit in images[:, 0] > 0.4:
        rows = torch.arange(len(digit))[:, None]
        upper = rows <= digit.nonzero()[:, 0].float().mean()
        corners = (digit & upper).nonzero().flip(1)
        box = torch.cat([corners.amin(0), corners.amax(0) + 1]).float()
        found.append({"masks": digit * torch.where(upper, 1, 2), "boxes": box[None]})
    return found


def poses(count: int) -> an.Transform:
    """Enlarge, shear and rotate 28 x 28 digits about their centre, onto the canvas's centre."""
    angle = torch.linspace(40, 320, count) * math.pi / 180
    rotation = torch.stack([angle.cos(), -angle.sin(), angle.sin(), angle.cos()], 1).view(-1, 2, 2)
    linear = 3.5 * rotation @ torch.tensor([[1, 0.15], [0, 1]])
    shift = (torch.tensor(CANVAS[::-1]) - 1) / 2 - linear @ torch.tensor([13.5, 13.5])
    return an.Transform(torch.cat([linear, shift[..., None]], 2), (28, 28), CANVAS)


def draw(rows: list[list[dict[str, Tensor]]]) -> Image.Image:
    height, width = CANVAS
    sheet = Image.new("RGB", (width * len(rows[0]), height * len(rows)), "white")
    for row, results in enumerate(rows):
        for column, result in enumerate(results):
            tile = Image.fromarray(COLOURS[result["masks"]].numpy())
            ImageDraw.Draw(tile).rectangle(result["boxes"][0].tolist(), outline="black")
            sheet.paste(tile, (column * width + (width - tile.width) // 2, row * height))
    return sheet


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("picture", nargs="?", default="restored.png")
    picture = parser.parse_args().picture

    digits, labels = sample_digits()
    # A 0, 1 or 8 looks the same upside down, and a 6 like a 9, so these have no sure top.
    digits = digits[torch.isin(labels, torch.tensor([2, 3, 4, 5, 7]))][:6] / 255
    pose = poses(len(digits))
    images = pose.images(digits)
    truth = pose(find_top(digits))

    with torch.no_grad():
        view = an.load("digits")(images, size=112)
    in_view = find_top(view.image)
    restored = view.restore(in_view)  # an.Canonicalized(..., output="equivariant") does all three

    alone = find_top(images)
    for name, results in [("alone", alone), ("restored", restored)]:
        got, wanted = (torch.stack([one["masks"] for one in x]) for x in (results, truth))
        digit = (got > 0) & (wanted > 0)
        right = (got == wanted)[digit].float().mean()
        print(f"{name}: {right:.0%} of the foreground has the right label")
    draw([alone, in_view, restored]).save(picture)
    print(f"Wrote {picture}")


if __name__ == "__main__":
    main()

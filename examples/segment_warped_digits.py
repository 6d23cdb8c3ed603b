"""Train a U-Net on upright digits only, and segment rotated, scaled and sheared ones.

Each foreground pixel is labelled with its digit, so the network needs the whole shape. It trains
on 400 of the packaged MNIST digits, and is scored on the other 100.

    python examples/segment_warped_digits.py [--steps 1000] [--picture masks.png]
"""

import argparse
from pathlib import Path

import torch
from PIL import Image
from rich.console import Console
from rich.progress import track
from torch import Tensor
from torch.nn.functional import affine_grid, cross_entropy, grid_sample, pad

from affinet import PoseRanges
from affinet.data import sample_digits
from affinet.models import EquivariantUNet

BACKGROUND = 10
COLOURS = "e6194b 3cb44b ffe119 4363d8 f58231 911eb4 46f0f0 f032e6 bcf60c fabebe 000000"


def masks_of(images: Tensor, labels: Tensor) -> Tensor:
    return torch.where(images[:, 0] > 0.4, labels[:, None, None], BACKGROUND)


def warped(images: Tensor) -> Tensor:
    poses = PoseRanges(scale=(0.8, 1.6), shear=30).sample(len(images))
    canvas = pad(images, [18] * 4)
    grid = affine_grid(pad(poses.inverse(), [0, 1]), canvas.shape, align_corners=False)
    return grid_sample(canvas, grid, align_corners=False)


def draw(rows: list[Tensor], path: Path) -> None:
    sheet = torch.cat([torch.cat(list(row[:12]), 1) for row in rows]).byte().numpy()
    picture = Image.fromarray(sheet)
    picture.putpalette(bytes.fromhex(COLOURS))
    picture.save(path)
    print(f"{path}: the true masks, then each network's, with a colour for each digit")


def main(steps: int, picture: Path) -> dict[str, list[float]]:
    torch.manual_seed(0)
    digits, labels = sample_digits()
    images = digits / 255
    shape = {"widths": (12, 16, 32, 48), "side": 24}
    models = {
        "equivariant": EquivariantUNet("1 scalar", "11 scalar", group="affine", **shape),
        "plain U-Net": EquivariantUNet(1, 11, resample=False, convolutions=True, **shape),
    }
    tests = [(x, masks_of(x, labels[400:])) for x in (images[400:], warped(images[400:]))]
    right, rows = {}, [tests[1][1]]
    for name, model in models.items():
        optimiser = torch.optim.AdamW(model.parameters())
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 0.012, total_steps=steps)
        batches = torch.randint(400, (steps, 16))
        for batch in track(batches, name, console=Console(stderr=True), transient=True):
            optimiser.zero_grad()
            # Most pixels are background, and easy.
            weights = torch.tensor([1.0] * 10 + [0.2])
            cross_entropy(
                model(images[batch]), masks_of(images[batch], labels[batch]), weights
            ).backward()
            optimiser.step()
            schedule.step()
        right[name] = []
        for x, masks in tests:
            with torch.no_grad():
                found = model.eval()(x).argmax(1)
            right[name].append((found == masks)[masks != BACKGROUND].float().mean().item())
        rows.append(found)
        print(
            "{}: {:.0%} of the foreground right upright, {:.0%} warped".format(name, *right[name])
        )
    draw(rows, picture)
    return right


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--picture", type=Path, default=Path("masks.png"))
    main(**vars(parser.parse_args()))

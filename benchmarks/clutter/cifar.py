"""CIFAR-10, trained upright and at its own size, and tested rotated, enlarged or stretched.

FOLDER has train/CLASS/*.png and test/CLASS/*.png. README.md has the method.
"""

import math
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from rivals import SteerableCNN, lean_cnn
from timed import Record, batches, parser_for, run_all, train
from torch import Tensor, nn
from torch.nn.functional import affine_grid, cross_entropy, grid_sample

from affinet.models import LocalResNet

SIDE, SHIFT, GREY, HELD_OUT = 32, 2, 120, 5_000
# Sides of the central crops of the mirrored canvas. With only one, networks learn its border.
CROPS = (32, 32, 32, 40, 48, 64)
Poses = Callable[[int], Tensor]


def rotations(count: int) -> Tensor:
    angle = 2 * math.pi * torch.rand(count)
    return torch.stack([angle.cos(), -angle.sin(), angle.sin(), angle.cos()], 1).view(-1, 2, 2)


def fixed(matrix: list[list[float]]) -> Poses:
    return lambda count: torch.tensor(matrix).expand(count, 2, 2)


def enlarged(factor: float) -> Poses:
    return fixed([[factor, 0.0], [0.0, factor]])


def stretched(ratio: float) -> Poses:
    """Stretches of equal area, whose axes have this ratio, along any direction."""

    def draw(count: int) -> Tensor:
        axes = rotations(count)
        return axes @ torch.tensor([ratio**0.5, ratio**-0.5]).diag() @ axes.mT

    return draw


def sheared(slope: float) -> Poses:
    return fixed([[1.0, slope], [0.0, 1.0]])


def any_size(count: int) -> Tensor:
    return 2 ** torch.rand(count, 1, 1) * torch.eye(2)


def any_shape(count: int) -> Tensor:
    axes, half = rotations(count), 2 ** (torch.rand(count) / 2)
    return rotations(count) @ torch.stack([half, 1 / half], 1).diag_embed() @ axes.mT


UPRIGHT = enlarged(1.0)
# For each task: the side of the test canvas, the augmented CNN's poses, and the tests.
TASKS: dict[str, tuple[int, Poses, dict[str, Poses]]] = {
    "rotated": (SIDE, rotations, {"upright": UPRIGHT, "rotated": rotations}),
    "enlarged": (2 * SIDE, any_size, {f"x{k}": enlarged(k) for k in (1.0, 1.25, 1.5, 1.75, 2.0)}),
    "stretched": (
        SIDE,
        any_shape,
        {"upright": UPRIGHT, "rotated": rotations, "stretch 1.5": stretched(1.5)}
        | {"stretch 2": stretched(2), "shear 0.4": sheared(0.4), "shear 0.8": sheared(0.8)},
    ),
}
NETWORKS: dict[str, Callable[..., nn.Module]] = {
    "local": LocalResNet,
    "cnn": lean_cnn,
    "e2cnn": SteerableCNN,
}
RECIPE = {"rate": 0.02, "decay": 0.05, "batch": 64}
TUNED: dict[str, Record] = {
    "local": {"batch": 128, "sigma": 0.65},
    "cnn": {"pool": "blur"},
    "e2cnn": {"pool": "blur", "sigma": 0.45},
}
# Settings from so many minutes on. Each network does two to three times the work of the one before.
BY_TIME: dict[int, dict[str, Record]] = {
    0: {
        "local": {"rate": 0.035, "widths": (16, 48, 96, 128), "depths": (1, 1, 1, 1)},
        "cnn": {"rate": 0.03, "widths": (16, 48, 96, 128), "depths": (1, 1, 1, 1)},
        "e2cnn": {"rate": 0.05, "widths": (2, 4, 8, 12), "depths": (1, 1, 1, 1)},
    },
    5: {
        "local": {"rate": 0.028, "widths": (16, 48, 96, 160), "depths": (1, 2, 2, 1)},
        "cnn": {"widths": (16, 48, 96, 192), "depths": (1, 2, 2, 1)}
        | {"rate": 0.032, "decay": 0.03, "batch": 128},
        "e2cnn": {"rate": 0.035, "widths": (4, 6, 12, 18), "depths": (1, 1, 1, 1)},
    },
    30: {
        # Without added rotations it overfits first. Cutout and more decay only harmed the CNN.
        "local": {"widths": (32, 80, 160, 256), "depths": (1, 2, 3, 1), "sigma": 0.72}
        | {"rate": 0.022, "decay": 0.07, "cutout": 14},
        "cnn": {"widths": (32, 80, 160, 320), "depths": (1, 2, 3, 1)}
        | {"rate": 0.025, "decay": 0.025, "batch": 128},
        "e2cnn": {"rate": 0.025, "widths": (4, 8, 16, 24), "depths": (1, 2, 2, 1)},
    },
}


@cache
def read(folder: Path) -> tuple[Tensor, Tensor]:
    """Return uint8 images and their labels, in a fixed random order."""
    paths = sorted(folder.glob("*/*.png"))
    if not paths:
        raise SystemExit(f"{folder} holds no CLASS/*.png")
    classes = sorted({path.parent.name for path in paths})
    images = np.stack([np.asarray(Image.open(path).convert("RGB")) for path in paths])
    labels = torch.tensor([classes.index(path.parent.name) for path in paths])
    order = torch.randperm(len(paths), generator=torch.Generator().manual_seed(0))
    return torch.from_numpy(images)[order].permute(0, 3, 1, 2), labels[order]


def view(images: Tensor, poses: Tensor, shifts: Tensor, side: int, disc: bool) -> Tensor:
    """Warp onto a canvas that the images' mirror copies fill. Outside the disc it is mid grey."""
    inverse = torch.cat([poses.inverse() * side / SIDE, shifts[..., None] * 2 / SIDE], 2)
    grid = affine_grid(inverse, [len(images), 3, side, side], align_corners=False)
    values = (images.float() - GREY) / 64
    seen = grid_sample(values, grid, "bicubic", "reflection", align_corners=False)
    if disc:
        steps = torch.arange(side) - (side - 1) / 2
        seen *= (side / 2 - steps.hypot(steps[:, None])).clamp(0, 1)
    return seen.contiguous(memory_format=torch.channels_last)


def erased(images: Tensor, side: int) -> Tensor:
    """Cutout (DeVries and Taylor, 2017): a square at a random place becomes mid grey."""
    corners = torch.randint(1 - side, SIDE, (2, len(images), 1))
    rows, columns = (corners <= torch.arange(SIDE)) & (torch.arange(SIDE) < corners + side)
    return images.masked_fill(rows[:, None, :, None] & columns[:, None, None], GREY)


@torch.no_grad()
def scores(model: nn.Module, task: str, images: Tensor, labels: Tensor) -> dict[str, float]:
    side, _, tests = TASKS[task]
    found = {}
    for name, draw in tests.items():
        torch.manual_seed(0)
        # Shifts of up to half a pixel, so that every test is resampled alike.
        poses, shifts, right = draw(len(images)), torch.rand(len(images), 2) - 0.5, 0
        for part in torch.arange(len(images)).split(50):
            seen = view(images[part], poses[part], shifts[part], side, task != "enlarged")
            right += int((model(seen).argmax(1) == labels[part]).sum())
        found[name] = round(100 * right / len(images), 2)
    return found


def run(arguments, method: str, settings: Record) -> tuple[nn.Module, Record]:
    task = arguments.task
    images, labels = read(arguments.folder / "train")
    test = images[-HELD_OUT:], labels[-HELD_OUT:]
    if not arguments.validation:
        test = read(arguments.folder / "test")
    rate, decay, batch = (settings.pop(name) for name in RECIPE)
    cutout = settings.pop("cutout", 0)
    model = NETWORKS[method](3, 10, **settings)
    draw = TASKS[task][1] if method == "cnn" else UPRIGHT
    places = batches(len(images) - HELD_OUT * arguments.validation, batch)

    def loss() -> Tensor:
        chosen, mirror = next(places), torch.ones(batch, 1, 2)
        mirror[:, 0, 0] = 2 * torch.randint(2, [batch]) - 1
        shifts = SHIFT * (2 * torch.rand(batch, 2) - 1)
        side = SIDE if task != "enlarged" else CROPS[int(torch.randint(len(CROPS), ()))]
        shown = erased(images[chosen], cutout) if cutout else images[chosen]
        seen = view(shown, draw(batch) * mirror, shifts, side, task != "enlarged")
        return cross_entropy(model(seen), labels[chosen], label_smoothing=0.1)

    steps = train(model, loss, arguments.minutes, rate, decay)
    results = {"epochs": round(steps * batch / len(images), 2), "images": len(test[0])}
    return model, results | {"scores": scores(model, task, *test)}


def main() -> None:
    parser = parser_for(__doc__, list(NETWORKS), minutes=10)
    parser.add_argument("--task", choices=TASKS, default="rotated")
    arguments = parser.parse_args()
    settings = BY_TIME[max(start for start in BY_TIME if start <= arguments.minutes)]
    run_all(
        f"cifar-{arguments.task}",
        arguments,
        lambda method: RECIPE | TUNED[method] | settings[method],
        partial(run, arguments),
    )


if __name__ == "__main__":
    main()

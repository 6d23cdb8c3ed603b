"""KTH-TIPS, trained at the three middle distances and tested at the nearest and the farthest.

FOLDER has CLASS/*scale_N_*.png, where N runs from 1, the nearest, to 9. README.md has the method.
"""

import re
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path

import numpy as np
import torch
from cifar import rotations
from PIL import Image
from rivals import SteerableCNN, lean_cnn
from timed import Record, batches, parser_for, run_all, train
from torch import Tensor, nn
from torch.nn.functional import affine_grid, cross_entropy, grid_sample

from affinet.models import LocalResNet

# Photos are halved. One step of distance changes the scale by 2 ** 0.25.
CROP, TRAINED = 48, (4, 5, 6)
TESTS = {"nearest": 1, "farthest": 9}
VALIDATION = {"near": 2, "far": 8}

NETWORKS: dict[str, Callable[..., nn.Module]] = {
    "similarity": partial(LocalResNet, group="similarity"),
    "scale": partial(LocalResNet, group="scale"),
    "cnn-similarity": lean_cnn,
    "cnn-scale": lean_cnn,
    "e2cnn": SteerableCNN,
}
# `contrast` is the largest random change of a crop's contrast, in octaves.
RECIPE = {"rate": 0.02, "decay": 0.05, "batch": 27, "contrast": 1.0}
_LOCAL = {"widths": (16, 32, 64), "depths": (1, 1, 1), "sigma": 0.45}
_CNN = {"widths": (16, 32, 64), "depths": (1, 1, 2), "pool": "average", "head": True}
SETTINGS: dict[str, Record] = {
    "similarity": _LOCAL,
    "scale": _LOCAL,
    "cnn-similarity": _CNN | {"widths": (8, 24, 48)},
    "cnn-scale": _CNN,
    "e2cnn": {"widths": (2, 4, 8), "depths": (1, 1, 1), "pool": "max"},
}


@cache
def read(folder: Path) -> list[tuple[Tensor, int, int]]:
    """Return each grey photo, with a mean of 0 and a deviation of 1, its class and its distance."""
    paths = sorted(folder.glob("*/*scale_*.png"))
    if not paths:
        raise SystemExit(f"{folder} holds no CLASS/*scale_*.png")
    classes, photos = sorted({path.parent.name for path in paths}), []
    for path in paths:
        grey = torch.tensor(np.asarray(Image.open(path).convert("F").reduce(2)))
        distance = int(re.findall(r"scale_(\d)", path.name)[0])
        photos.append(
            ((grey - grey.mean()) / grey.std(), classes.index(path.parent.name), distance)
        )
    return photos


def crop(photo: Tensor, pose: Tensor) -> Tensor:
    """A random window, warped by `pose`. The photo's mirror copies fill what it lacks."""
    linear = (CROP / torch.tensor(photo.shape[::-1])).diag() @ pose.inverse()
    centre = (2 * torch.rand(2) - 1) * (1 - linear.abs().sum(1)).clamp_min(0)
    inverse = torch.cat([linear, centre[:, None]], 1)
    grid = affine_grid(inverse[None], [1, 1, CROP, CROP], align_corners=False)
    return grid_sample(photo[None, None], grid, "bicubic", "reflection", align_corners=False)


@torch.no_grad()
def accuracy(model: nn.Module, photos: list[tuple[Tensor, int, int]]) -> float:
    right = sum(int(model(photo[None, None]).argmax() == label) for photo, label, _ in photos)
    return round(100 * right / len(photos), 1)


def run(arguments, method: str, settings: Record) -> tuple[nn.Module, Record]:
    photos = read(arguments.folder)
    trained = [photo for photo in photos if photo[2] in TRAINED]
    rate, decay, batch, contrast = (settings.pop(name) for name in RECIPE)
    # The rivals see each photo at scales that reach the tests' own.
    octaves = settings.pop("octaves", 0.75 * ("cnn" in method))
    model = NETWORKS[method](1, 1 + max(label for _, label, _ in photos), **settings)
    places = batches(len(trained), batch)

    def loss() -> Tensor:
        chosen = [trained[place] for place in next(places)]
        poses = rotations(batch) if method == "cnn-similarity" else torch.eye(2)
        poses = poses * 2 ** (octaves * (2 * torch.rand(batch, 1, 1) - 1))
        crops = [crop(photo, pose) for (photo, *_), pose in zip(chosen, poses, strict=True)]
        labels = torch.tensor([label for _, label, _ in chosen])
        gains = 2 ** (contrast * (2 * torch.rand(batch, 1, 1, 1) - 1))
        return cross_entropy(model(gains * torch.cat(crops)), labels, label_smoothing=0.1)

    steps = train(model, loss, arguments.minutes, rate, decay)
    tests = {
        name: [photo for photo in photos if photo[2] == distance]
        for name, distance in (VALIDATION if arguments.validation else TESTS).items()
    }
    return model, {
        "epochs": round(steps * batch / len(trained), 1),
        "images": [len(test) for test in tests.values()],
        "scores": {name: accuracy(model, test) for name, test in tests.items()},
    }


def main() -> None:
    arguments = parser_for(__doc__, list(NETWORKS), minutes=1).parse_args()
    run_all(
        "textures", arguments, lambda method: RECIPE | SETTINGS[method], partial(run, arguments)
    )


if __name__ == "__main__":
    main()
